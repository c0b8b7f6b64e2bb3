"""Alembic revisions of Lineal's database."""
