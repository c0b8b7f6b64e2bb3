"""Deletes the inputs that only a deleted experiment used, with all that is stored about them.

An input is a row that is pinned by its `sha256` and belongs to no round, such as a source or a task.
"""

from collections import Counter
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, func, select, text

from lineal.db.locks import HELD_EXPERIMENTS
from lineal.db.ownership import Ownership
from lineal.db.schema import SOURCE_HASH, lineal_tables
from lineal.db.tables import components, experiments, sources

_STILL_NAMED = """
SELECT identity FROM components
UNION SELECT jsonb_array_elements_text(recipe #> '{exclude,sources}') FROM experiments
UNION SELECT jsonb_array_elements_text(recipe #> '{exclude,sources}') FROM rounds"""
# No component names a generator, so a running round may have drawn from one that no row refers to yet.
_SPARE_SOURCE = f"""sha256 NOT IN ({_STILL_NAMED})
    AND (is_file OR NOT EXISTS (SELECT FROM experiments WHERE id IN ({HELD_EXPERIMENTS})))"""


class UsedInputs(NamedTuple):
    ids: dict[str, set[int]]
    """By table. Sources come first, since a list of what one holds keeps those inputs in use."""
    hashes: set[str]
    """Of what it excluded, and of its rounds' components, which include files that were never drawn from."""


def used_inputs(connection: Connection, owners: Ownership, going: dict[str, Any]) -> UsedInputs:
    pinned = select(components.c.identity).where(components.c.round_id.in_(going["rounds"]))
    excluded = select(experiments.c.recipe["exclude", "sources"]).filter_by(id=going["experiment"])
    hashes = {*connection.scalars(pinned), *(connection.scalar(excluded) or ())}
    named = select(sources.c.id).where(sources.c.sha256 == func.any(list(hashes)))
    ids = {sources.name: set(connection.scalars(named))}
    inputs = {table.name for table in lineal_tables() if {"id", "sha256"} <= set(table.c.keys())}
    for link in owners.every_link:
        if link.table in owners.tables and link.target in inputs.difference(owners.tables):
            query = f"""SELECT DISTINCT used.id FROM {link.table} t
                JOIN {link.target} used ON {link.joins("t", "used")} WHERE {owners.chosen(link.table, "t")}"""
            ids.setdefault(link.target, set()).update(connection.scalars(text(query), going))
    # A list of what a source holds may name inputs that no round was given.
    lists = [
        link for link in owners.every_link if link.target == sources.name and link.table not in owners.tables
    ]
    for listing in lists:
        for link in owners.every_link:
            if link.table == listing.table and link.target in inputs - {sources.name}:
                query = f"""SELECT used.id FROM {link.table} t JOIN sources o ON {listing.joins("t", "o")}
                    JOIN {link.target} used ON {link.joins("t", "used")} WHERE o.id = ANY(:ids)"""
                held = connection.scalars(text(query), {"ids": list(ids[sources.name])})
                ids.setdefault(link.target, set()).update(held)
    return UsedInputs(ids, hashes)


def delete_unused(connection: Connection, owners: Ownership, used: UsedInputs) -> Counter[str]:
    """Call it once the experiment's rows are gone. Returns the number of deleted rows by table."""
    counts = Counter[str]()
    hashes = set(used.hashes)
    # Such a table of Lineal's describes the input that its first key names, as a task's checks do.
    unowned = {table.name for table in lineal_tables()}.difference(owners.tables)
    first_keys = {link.table: link for link in reversed(owners.every_link) if link.table in unowned}
    for table, ids in used.ids.items():
        describing = [link for link in first_keys.values() if link.target == table]
        conditions = ["id = ANY(:ids)", _SPARE_SOURCE if table == sources.name else "true"]
        for link in owners.every_link:
            if link.target == table and link not in describing:
                conditions.append(f"NOT EXISTS (SELECT FROM {link.table} t WHERE {link.joins('t', 'used')})")
        query = f"SELECT id, sha256 FROM {table} used WHERE {' AND '.join(conditions)}"
        spare: dict[int, str] = dict(connection.execute(text(query), {"ids": list(ids)}).all())
        chosen = {"ids": list(spare)}
        for link in describing:
            about = f"DELETE FROM {link.table} t USING {table} used WHERE {link.joins('t', 'used')}"
            counts[link.table] += connection.execute(
                text(f"{about} AND used.id = ANY(:ids)"), chosen
            ).rowcount
        counts[table] += connection.execute(
            text(f"DELETE FROM {table} WHERE id = ANY(:ids)"), chosen
        ).rowcount
        hashes.update(spare.values())
    hashes -= set(connection.scalars(text(f"{_STILL_NAMED} UNION SELECT sha256 FROM sources")))
    for declared in lineal_tables():
        for column in (column for column in declared.columns if column.info == SOURCE_HASH):
            of_these = delete(declared).where(column == func.any(list(hashes)))
            counts[declared.name] += connection.execute(of_these).rowcount
    return +counts
