"""Users' own SQL, run read-only."""

from dataclasses import dataclass
from typing import Any

import psycopg

from lineal.db.bulk import driver, storable
from lineal.methods.errors import InputError
from lineal.workspace.database import reading


@dataclass(frozen=True)
class Result:
    columns: list[str]
    """A repeated name gets a suffix, as in `id`, `id_2`, so that no value is lost from a row's object."""
    rows: list[tuple[Any, ...]]

    def records(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]


def _distinct(names: list[str]) -> list[str]:
    distinct: list[str] = []
    for name in names:
        unique, count = name, 1
        while unique in distinct or (count > 1 and unique in names):
            count += 1
            unique = f"{name}_{count}"
        distinct.append(unique)
    return distinct


def query(sql: str) -> Result:
    """Runs one statement in a read-only transaction."""
    with reading() as connection:
        connection.exec_driver_sql(
            "SELECT 1"
        )  # After a first query, the transaction cannot be made writable.
        try:
            # A prepared statement is a single one, so none can commit and go on.
            cursor = driver(connection).execute(storable(sql).encode(), prepare=True)
            if cursor.description is None:
                return Result([], [])
            return Result(_distinct([column.name for column in cursor.description]), cursor.fetchall())
        except psycopg.errors.ReadOnlySqlTransaction as error:
            raise InputError(f"Queries are read-only: {error.diag.message_primary}.") from None
        except psycopg.Error as error:
            message = error.diag.message_primary or str(error)
            raise InputError(
                f"The query failed: {message}. {error.diag.message_hint or ''}".strip()
            ) from None
