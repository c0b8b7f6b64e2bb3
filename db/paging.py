"""Keyset paging: a page starts after an id, so the last page costs no more than the first."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Row, text

from lineal.db.sessions import turn_off_jit

PAGE = 24
_WINDOW = 4000


@dataclass(frozen=True)
class Page:
    rows: Sequence[Row[Any]]
    after: int | None
    """Where the next page starts; None on the last."""
    searched: float | None = None
    """The share of the table that a scan had covered when its time ran out."""


@dataclass(frozen=True)
class Selection:
    """Which rows of a `Listing` a visitor wants, and in what order."""

    filters: Mapping[str, object] = field(default_factory=dict)
    sort: str = "id"
    descending: bool = False
    after: int = 0
    """The id of the last row on the page before."""


@dataclass(frozen=True)
class Listing:
    """The SQL of a list that can be filtered and sorted. A visitor's values are only ever bound."""

    rows: str
    """The tables and the condition that give all its rows, as they would follow FROM."""
    conditions: Mapping[str, str]
    """By filter. Each reads the parameter that has the filter's name."""
    sorts: Mapping[str, str]
    """Expressions that are never null. The one named `id` is unique, and breaks ties."""
    shown: str
    """Selects what is shown of the rows in `page`, which has their `id`."""

    def _matching(self, selection: Selection) -> str:
        return " AND ".join([self.rows, *(f"({self.conditions[name]})" for name in selection.filters)])

    def count(self, connection: Connection, selection: Selection, **values: object) -> int:
        query = text(f"SELECT count(*) FROM {self._matching(selection)}")
        return int(connection.execute(query, {**selection.filters, **values}).scalar_one())

    def _following(self, selection: Selection) -> str:
        """Reads the sort key of every matching row once, and keeps the first `:limit` beyond `:after`."""
        keys = f"{self.sorts[selection.sort]} AS key, {self.sorts['id']} AS id"
        beyond, way = ("<", "DESC") if selection.descending else (">", "ASC")
        last = f"SELECT {keys} FROM {self.rows} AND {self.sorts['id']} = :after"
        start = f"WHERE (key, id) {beyond} ({last})" if selection.after else ""
        # Without OFFSET 0, the planner may walk the primary key through every earlier round's rows.
        return f"""SELECT id, key FROM (SELECT {keys} FROM {self._matching(selection)} OFFSET 0) matching
                   {start} ORDER BY key {way}, id {way} LIMIT :limit"""

    def next_ids(
        self, connection: Connection, selection: Selection, most: int, **values: object
    ) -> list[int]:
        turn_off_jit(connection)
        asked = {**selection.filters, **values, "after": selection.after, "limit": most}
        return list(connection.scalars(text(self._following(selection)), asked))

    def page(self, connection: Connection, selection: Selection, **values: object) -> Page:
        way = "DESC" if selection.descending else "ASC"
        order = f"ORDER BY page.key {way}, page.id {way}"
        query = f"WITH page AS ({self._following(selection)}) {self.shown} {order}"
        turn_off_jit(connection)
        return fetch_page(connection, query, selection.after, **selection.filters, **values)


def says(column: str, parameter: str = "phrase") -> str:
    """A condition: the text holds the parameter's. The case of ASCII letters is ignored."""
    return f'strpos(lower(({column}) COLLATE "C"), lower(:{parameter} COLLATE "C")) > 0'


def bytes_say(column: str) -> str:
    """Like `says`, for bytes that need not be UTF-8."""
    lowered = f"""decode(lower(encode({column}, 'escape') COLLATE "C"), 'escape')"""
    return f"""position(convert_to(lower(:phrase COLLATE "C"), 'UTF8') IN {lowered}) > 0"""


def fetch_page(connection: Connection, query: str, after: int, **values: object) -> Page:
    """`query` gives the rows that follow the one whose `id` is `:after`, and at most `:limit` of them."""
    rows = connection.execute(text(query), {"after": after, "limit": PAGE + 1, **values}).all()
    return Page(rows[:PAGE], rows[PAGE - 1].id if len(rows) > PAGE else None)


def scan_page(
    connection: Connection,
    table: str,
    query: str,
    after: int,
    seconds: float,
    *,
    cost: int = 1,
    **values: object,
) -> Page:
    """Pages through a condition that no index serves, by reading `table` one window of ids at a time.

    `query` is as for `fetch_page`, goes by id, and stops at the id `:until`. After `seconds` the scan ends,
    and the next page continues from there. `cost` is roughly how many texts the query reads for each id.
    """
    deadline = time.monotonic() + seconds
    last = connection.scalar(text(f"SELECT coalesce(max(id), 0) FROM {table}"))
    width = max(1, _WINDOW // cost)
    rows: list[Row[Any]] = []
    turn_off_jit(connection)
    while after < last:
        window = {"after": after, "until": after + width, "limit": PAGE + 1}
        rows += connection.execute(text(query), window | values)
        after += width
        if len(rows) > PAGE:
            return Page(rows[:PAGE], rows[PAGE - 1].id)
        if after < last and time.monotonic() >= deadline:
            return Page(rows, after, after / last)
    return Page(rows, None)
