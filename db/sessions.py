"""What Lineal does with a session: lifts its timeouts, reads the schema's revision, and shares its view."""

from typing import Any

import psycopg
from psycopg import sql
from sqlalchemy import Connection, text

from lineal.methods.errors import InputError
from lineal.migrations import VERSION_TABLE, known_revisions

_SETTINGS = {
    # Locks and snapshots are held while files are copied, and a bulk write takes as long as it takes.
    "idle_in_transaction_session_timeout": "0",
    "idle_session_timeout": "0",
    "lock_timeout": "0",
    "statement_timeout": "0",
    "transaction_timeout": "0",
    # If a client's host disappears, its locks are released after two minutes. An idle client keeps them.
    "tcp_keepalives_idle": "60",
    "tcp_keepalives_interval": "10",
    "tcp_keepalives_count": "6",
}
_WANTED = ", ".join(f"('{name}', '{value}')" for name, value in _SETTINGS.items())
LIFT_TIMEOUTS = f"""SELECT set_config(name, value, false)
                    FROM (VALUES {_WANTED}) AS wanted(name, value) JOIN pg_settings USING (name)"""
"""The join leaves out a setting that the server is too old to have."""


def lift_timeouts(session: psycopg.Connection[Any], _: object = None) -> None:
    """Overrides the timeouts of the server, the database and the role for this session, as pg_dump does."""
    session.execute(LIFT_TIMEOUTS)
    session.commit()


def revision_of(connection: Connection) -> str | None:
    """The schema's revision, or None for an empty database. Raises if it is newer than this release."""
    if connection.scalar(text("SELECT to_regclass(:name)"), {"name": VERSION_TABLE}) is None:
        return None
    revision: str | None = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if revision is not None and revision not in known_revisions():
        raise InputError(
            f"The database has schema {revision}, and this Lineal knows only up to {known_revisions()[-1]}. "
            "Upgrade Lineal, or restore a backup from before the database was migrated."
        )
    return revision


def turn_off_jit(connection: Connection) -> None:
    """For a transaction that repeats its queries many times: Postgres would compile each one anew."""
    connection.execute(text("SET LOCAL jit = off"))


def export_snapshot(connection: Connection) -> str:
    """Names this transaction's view of the database. Others can share it until the transaction ends."""
    return str(connection.scalar(text("SELECT pg_export_snapshot()")))


def use_snapshot(connection: Connection, name: str) -> None:
    """It must come first in a transaction with repeatable reads, which then waits only briefly for a lock.

    Whoever wants a whole table waits for the snapshot's owner, and keeps this transaction out meanwhile. If
    the owner is waiting for this transaction, that is a deadlock which Postgres cannot see.
    """
    connection.exec_driver_sql(sql.SQL("SET TRANSACTION SNAPSHOT {}").format(name).as_string())
    connection.exec_driver_sql("SET LOCAL lock_timeout = '10s'")


def free_connections(connection: Connection) -> int:
    query = """SELECT current_setting('max_connections')::int
                      - current_setting('superuser_reserved_connections')::int - sum(numbackends)
               FROM pg_stat_database"""
    return int(connection.execute(text(query)).scalar_one())
