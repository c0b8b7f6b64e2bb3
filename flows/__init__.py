"""Prefect flows: the order of work in a round."""
