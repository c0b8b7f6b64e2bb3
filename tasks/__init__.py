"""Prefect tasks: load by id, call a method, store in one transaction."""
