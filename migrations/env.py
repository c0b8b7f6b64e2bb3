"""Alembic's entry point. `lineal.migrations.upgrade` hands it an open connection."""

from alembic import context

from lineal.migrations import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
with context.begin_transaction():
    context.run_migrations()
