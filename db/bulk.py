"""Bulk writes through COPY, inside the caller's transaction."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, cast

import psycopg
from psycopg import sql
from sqlalchemy import Connection, Table, text

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


def storable(value: str) -> str:
    """Replaces NUL and lone surrogates, which Postgres refuses. Rules must see text as it is stored."""
    if value.isascii() and "\x00" not in value:  # Nearly all text, and many times faster than the pattern.
        return value
    return _UNSTORABLE.sub("\ufffd", value)


def integers(values: Iterable[int]) -> str:
    """An array as text, for a query to cast. The driver takes ten times as long over a list."""
    return "{" + ",".join(map(str, values)) + "}"


def driver(connection: Connection) -> psycopg.Connection[Any]:
    """A connection that holds a lock is detached from the pool, and then has no `driver_connection`."""
    return cast(psycopg.Connection[Any], connection.connection.dbapi_connection)


def reserve_ids(connection: Connection, table: Table, count: int) -> list[int]:
    """Draws ids for rows that are yet to be written, so that other rows of the batch can refer to them."""
    query = text(
        "SELECT array_agg(nextval((SELECT pg_get_serial_sequence(:t, 'id')::regclass))) "
        "FROM generate_series(1, :n)"
    )
    return connection.scalar(query, {"t": table.name, "n": count}) or []


def _names(columns: Sequence[str]) -> sql.Composed:
    return sql.SQL(", ").join(map(sql.Identifier, columns))


def _copy(connection: Connection, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    statement = sql.SQL("COPY {} ({}) FROM STDIN").format(sql.Identifier(table), _names(columns))
    with driver(connection).cursor() as cursor, cursor.copy(statement) as copy:
        for row in rows:
            copy.write_row(row)


def copy_rows(
    connection: Connection, table: Table, columns: Sequence[str], rows: Iterable[Sequence[Any]]
) -> None:
    """Appends rows, each a sequence in the order of `columns`. Arrays are given as lists."""
    _copy(connection, table.name, columns, rows)


def copy_missing(
    connection: Connection, table: Table, columns: Sequence[str], rows: Iterable[Sequence[Any]]
) -> None:
    """Like `copy_rows`, but skips rows whose key exists. COPY cannot, so they pass through a table."""
    names = _names(columns)
    target = sql.Identifier(table.name)
    execute = driver(connection).execute
    execute(sql.SQL("CREATE TEMP TABLE incoming AS SELECT {} FROM {} WITH NO DATA").format(names, target))
    _copy(connection, "incoming", columns, rows)
    # Writers that insert in one order cannot deadlock on each other's rows.
    insert = "INSERT INTO {0} ({1}) SELECT {1} FROM incoming ORDER BY {1} ON CONFLICT DO NOTHING"
    execute(sql.SQL(insert).format(target, names))
    execute("DROP TABLE incoming")
