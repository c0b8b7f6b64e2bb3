"""Stores and reads the results of engine searches."""

import json
from collections.abc import Iterable, Mapping

from sqlalchemy import Connection, select, text
from sqlalchemy.dialects.postgresql import insert

from lineal.db.bulk import integers
from lineal.db.queen.tables import engines
from lineal.db.tables import components
from lineal.methods.queen.scores import Line, Lines, Score, Search


def canonical(search: Search) -> Search:
    """The search without its FEN's move number, which engines ignore."""
    return Search(search.fen.rpartition(" ")[0], search.nodes, search.lines)


def register_engine(connection: Connection, identity: str, name: str) -> int:
    connection.execute(insert(engines).values(identity=identity, name=name).on_conflict_do_nothing())
    return int(connection.execute(select(engines.c.id).where(engines.c.identity == identity)).scalar_one())


def engine_of(connection: Connection, round_id: int) -> int | None:
    """The engine that a round ran with."""
    query = select(engines.c.id).join(components, components.c.identity == engines.c.identity)
    found: int | None = connection.scalar(
        query.where(components.c.round_id == round_id, components.c.role == "engine")
    )
    return found


# OFFSET 0 keeps this an index probe for each search, also while the table's statistics are stale.
_READ = text("""
SELECT wanted.place, l.cp, l.mate, l.moves
FROM ROWS FROM (json_array_elements_text(CAST(:positions AS json)), unnest(CAST(:nodes AS int[])),
                unnest(CAST(:lines AS smallint[])))
         WITH ORDINALITY AS wanted(position, nodes, lines, place),
     LATERAL (SELECT * FROM engine_lines l
              WHERE (l.position, l.nodes, l.lines, l.engine_id)
                    = (wanted.position, wanted.nodes, wanted.lines, :engine)
              OFFSET 0) l
ORDER BY wanted.place, l.rank
""")


def read_searches(connection: Connection, engine_id: int, searches: Iterable[Search]) -> dict[Search, Lines]:
    """Those of the `canonical` searches that are stored."""
    if not (wanted := list(dict.fromkeys(searches))):
        return {}
    positions, nodes, lines = zip(*wanted, strict=True)
    found: dict[Search, Lines] = {}
    values = {"positions": json.dumps(positions), "nodes": integers(nodes), "lines": integers(lines)}
    for place, cp, mate, moves in connection.execute(_READ, values | {"engine": engine_id}).all():
        search = wanted[place - 1]
        found[search] = (*found.get(search, ()), Line(Score(cp, mate), tuple(moves.split())))
    return found


# A shard stores many small batches, so this is one statement. Writers that keep one order cannot deadlock.
_WRITE = text("""
INSERT INTO engine_lines (position, nodes, lines, engine_id, rank, cp, mate, moves)
SELECT r ->> 0, CAST(r ->> 1 AS int), CAST(r ->> 2 AS smallint), CAST(r ->> 3 AS bigint),
       CAST(r ->> 4 AS smallint), CAST(r ->> 5 AS int), CAST(r ->> 6 AS int), r ->> 7
FROM jsonb_array_elements(CAST(:rows AS jsonb)) AS r
ON CONFLICT DO NOTHING
""")


def write_searches(connection: Connection, engine_id: int, results: Mapping[Search, Lines]) -> None:
    """`results` are keyed by `canonical` searches."""
    rows = (
        (*search, engine_id, rank, line.score.cp, line.score.mate, " ".join(line.moves))
        for search, lines in results.items()
        for rank, line in enumerate(lines)
    )
    if results:
        connection.execute(_WRITE, {"rows": json.dumps(sorted(rows, key=lambda row: row[:5]))})


def skip_disk_wait(connection: Connection) -> None:
    """Lets this transaction commit before it is on disk. The next ordinary commit flushes it too."""
    connection.exec_driver_sql("SET LOCAL synchronous_commit = off")
