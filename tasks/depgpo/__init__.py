"""The Prefect tasks of a warm start and of an epoch."""
