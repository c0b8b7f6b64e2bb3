"""Reads a round's roots a page at a time, each with its children, claims, merge and example."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from sqlalchemy import Connection, Row, text

from lineal.db.bulk import integers
from lineal.db.queen.decisions import Values
from lineal.db.queen.samples import count_samples

PAGE = 256
"""Sampled positions in a page."""


@dataclass
class StoredRoot:
    row: Values
    children: dict[int, Values] = field(default_factory=dict)
    """By their `place` among the root's candidates."""
    claims: dict[int, Values] = field(default_factory=dict)
    merge: Values | None = None
    example: Values | None = None
    call: Values | None = None
    """The chat call of its merge or, in round 0, of the teacher."""


@dataclass
class Chain:
    """A sampled position, and its roots by depth."""

    sample_id: int
    fen: str
    roots: dict[int, StoredRoot]


def _rows(connection: Connection, table: str, column: str, ids: Sequence[int]) -> list[Values]:
    # OFFSET 0 keeps this an index probe for each id. With stale statistics, = ANY would scan the table.
    query = f"""SELECT t.* FROM unnest(CAST(:ids AS bigint[])) AS wanted(id),
                LATERAL (SELECT * FROM {table} t WHERE t.{column} = wanted.id OFFSET 0) t"""
    if not ids:
        return []
    found = connection.execute(text(query), {"ids": integers(ids)})
    names = tuple(found.keys())
    return [dict(zip(names, row, strict=True)) for row in found.all()]


def read_chains(connection: Connection, sample_ids: Sequence[int]) -> list[Chain]:
    roots = {row["id"]: StoredRoot(row) for row in _rows(connection, "roots", "sample_id", sample_ids)}
    for row in _rows(connection, "children", "root_id", list(roots)):
        roots[row["root_id"]].children[row["place"]] = row
    for row in _rows(connection, "claims", "root_id", list(roots)):
        roots[row["root_id"]].claims[row["number"]] = row
    for row in _rows(connection, "merges", "root_id", list(roots)):
        roots[row["root_id"]].merge = row
    for row in _rows(connection, "examples", "root_id", list(roots)):
        roots[row["root_id"]].example = row
    call_ids = {key: (root.merge or root.row)["call_id"] for key, root in roots.items()}
    calls = {
        row["id"]: row for row in _rows(connection, "chat_calls", "id", [*filter(None, call_ids.values())])
    }
    by_sample: dict[int, dict[int, StoredRoot]] = defaultdict(dict)
    for key, root in roots.items():
        root.call = calls.get(call_ids[key])
        by_sample[root.row["sample_id"]][root.row["depth"]] = root
    sampled = _rows(connection, "samples", "id", sample_ids)
    return [Chain(row["id"], row["fen"], by_sample[row["id"]]) for row in sampled]


_SAMPLES = text("""
SELECT s.id FROM generate_series(CAST(:first AS int), CAST(:last AS int)) AS wanted(number),
LATERAL (SELECT id FROM samples s WHERE (s.round_id, s.purpose, s.number) = (:round, 'roots', wanted.number)
         OFFSET 0) s
""")


def round_pages(connection: Connection, round_id: int) -> list[range]:
    """The numbers of the round's sampled positions, a page at a time."""
    numbers = range(count_samples(connection, round_id, "roots"))
    return [numbers[first : first + PAGE] for first in numbers[::PAGE]]


def read_page(connection: Connection, round_id: int, page: range) -> list[Chain]:
    ids = connection.scalars(_SAMPLES, {"round": round_id, "first": page[0], "last": page[-1]}).all()
    return read_chains(connection, ids)


def stray_examples(connection: Connection, round_id: int) -> Sequence[Row[int, int, int]]:
    """Finds this round's examples whose sample is another round's, which only an edit by hand can cause."""
    query = """SELECT x.id, x.round_id, t.round_id FROM examples x JOIN roots t ON t.id = x.root_id
               JOIN samples s ON s.id = t.sample_id WHERE x.round_id = :round AND s.round_id <> :round"""
    return connection.execute(text(query), {"round": round_id}).all()
