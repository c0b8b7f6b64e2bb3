"""The helpers that declare tables and views. Every table, column and view has a comment."""

import importlib
import pkgutil
import re
from dataclasses import dataclass
from typing import Any

from sqlalchemy import (
    BigInteger,
    CheckConstraint,
    Column,
    DateTime,
    ForeignKey,
    Identity,
    MetaData,
    Table,
    func,
)
from sqlalchemy.schema import SchemaItem

from lineal import db
from lineal.methods.errors import InputError

OWN_PREFIX = "own_"
"""Starts the name of every table of a plugged-in method. No release of Lineal uses it for anything else."""

SOURCE_HASH = {"names": "a source"}
"""The `info` of a column that holds a source's hash with no foreign key. Its rows go when the source does."""

metadata = MetaData(
    naming_convention={
        "pk": "%(table_name)s_pkey",
        "fk": "%(table_name)s_%(column_0_N_name)s_fkey",
        "uq": "%(table_name)s_%(column_0_N_name)s_key",
        "ix": "%(table_name)s_%(column_0_N_name)s_idx",
        "ck": "%(table_name)s_%(constraint_name)s_check",
    }
)


@dataclass(frozen=True)
class View:
    name: str
    comment: str
    query: str

    def statements(self) -> list[str]:
        comment = self.comment.replace("'", "''")
        return [
            f"CREATE VIEW {self.name} AS\n{self.query.strip()}",
            f"COMMENT ON VIEW {self.name} IS '{comment}'",
        ]


views: list[View] = []


ON_HEAD_BRANCH = """r.id IN (SELECT round_id FROM experiment_rounds WHERE on_head_branch AND NOT inherited)
           AS on_head_branch"""
"""A view's column that is true for rounds on the head's branch. The view must alias `rounds` as `r`."""


def view(name: str, comment: str, query: str) -> None:
    """Declares a view. One that reads another must be declared after it."""
    views.append(View(name, comment, query))


def lineal_tables() -> list[Table]:
    """Imports every module in `lineal.db`, since any may declare tables and views, and returns the tables."""
    for module in pkgutil.walk_packages(db.__path__, "lineal.db."):
        importlib.import_module(module.name)
    return [table for name, table in metadata.tables.items() if not name.startswith(OWN_PREFIX)]


def check_own_name(name: str) -> None:
    if not re.fullmatch(rf"{OWN_PREFIX}[a-z0-9_]{{1,40}}", name):
        raise InputError(
            f"A method's own table cannot be named {name!r}. Use {OWN_PREFIX} and then up to 40 lower-case "
            "letters, digits and '_'. The prefix keeps it apart from Lineal's tables in every release."
        )


def own_table(name: str, *parts: SchemaItem, comment: str) -> Table:
    """Declares a table of a plugged-in method, for its recipe's `TABLES`. `parts` are columns and keys."""
    check_own_name(name)
    if name in metadata.tables:  # The method's module has been imported again, as in a notebook.
        metadata.remove(metadata.tables[name])
    return Table(name, metadata, *parts, comment=comment)


def identity() -> Column[Any]:
    return Column("id", BigInteger, Identity(), primary_key=True, comment="The row's id.")


def required(name: str, kind: Any, comment: str, **options: Any) -> Column[Any]:
    return Column(name, kind, nullable=False, comment=comment, **options)


def optional(name: str, kind: Any, comment: str, **options: Any) -> Column[Any]:
    return Column(name, kind, nullable=True, comment=comment, **options)


def link(
    name: str, table: str, comment: str, *, nullable: bool = False, cycle: bool = False, **options: Any
) -> Column[Any]:
    """A foreign key to `table`'s id. With `cycle`, for tables that refer to each other, it is deferred."""
    late: dict[str, Any] = {"use_alter": True, "deferrable": True, "initially": "DEFERRED"} if cycle else {}
    return Column(
        name, BigInteger, ForeignKey(f"{table}.id", **late), nullable=nullable, comment=comment, **options
    )


def stamp(name: str, comment: str) -> Column[Any]:
    return required(name, DateTime(timezone=True), comment, server_default=func.clock_timestamp())


def one_of(column: str, *values: str) -> CheckConstraint:
    return CheckConstraint(f"{column} IN ({', '.join(repr(value) for value in values)})", name=column)
