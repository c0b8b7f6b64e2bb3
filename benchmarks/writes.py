"""Rows a second through Queen's writers, over raw COPY of the same rows into the same tables.

The writers get the rules' records, and store them as a live shard does. The baseline gets the bytes that
Postgres dumped of those rows, ids included, so it formats nothing and checks for no duplicate. Both commit
each shard, under the same keys, indexes and checks. The sides take turns, on emptied tables.

`ratio_with_rendering` also charges the writers for an example's SAN text and position key, which the rules
make.
"""

import argparse
import json
import statistics
import time

import chess
from sqlalchemy import text

from benchmarks.generated_round import GeneratedRound, Mined, mined_pool, private_workspace, shards_of
from lineal.db.bulk import driver
from lineal.methods.queen.explanation import parse_explanation
from lineal.methods.queen.positions import position_key
from lineal.workspace.database import database

TABLES = ("samples", "engine_lines", "roots", "children", "merges", "claims", "examples")
Dump = dict[str, list[bytes]]


def dump() -> Dump:
    with database().begin() as connection, driver(connection).cursor() as cursor:
        rows = {}
        for table in TABLES:
            with cursor.copy(f"COPY {table} TO STDOUT") as copy:
                rows[table] = [bytes(row) for row in copy]
        return rows


def empty(made: GeneratedRound) -> None:
    made.stored = 0
    with database().begin() as connection:
        connection.execute(text(f"TRUNCATE {', '.join(TABLES)} RESTART IDENTITY CASCADE"))


def dumped_shards(made: GeneratedRound, shards: list[list[Mined]]) -> list[dict[str, bytes]]:
    """What each shard adds to each table."""
    found, known = [], {table: set[bytes]() for table in TABLES}
    for shard in shards:
        made.store(shard)
        new = {table: [row for row in rows if row not in known[table]] for table, rows in dump().items()}
        for table, rows in new.items():
            known[table].update(rows)
        found.append({table: b"".join(rows) for table, rows in new.items()})
    return found


def through_writers(made: GeneratedRound, shards: list[list[Mined]]) -> float:
    empty(made)
    began = time.perf_counter()
    for shard in shards:
        made.store(shard)
    return time.perf_counter() - began


def raw_copy(made: GeneratedRound, shards: list[dict[str, bytes]]) -> float:
    empty(made)
    with database().connect() as connection:
        raw, began = driver(connection), time.perf_counter()
        for shard in shards:
            for table, rows in shard.items():
                with raw.cursor().copy(f"COPY {table} FROM STDIN") as copy:
                    copy.write(rows)
            raw.commit()
        return time.perf_counter() - began


def rendering(shards: list[list[Mined]]) -> float:
    began = time.perf_counter()
    for root in (root for shard in shards for mined in shard for root in mined.chain):
        if root.example is not None:
            board = chess.Board(root.fen)
            position_key(board)
            parse_explanation(root.example).readable(board)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"roots": 2048, "positions": 128, "repeats": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    shards, pairs = list(shards_of(mined_pool(args.positions), args.roots)), []
    with private_workspace():
        made = GeneratedRound.open()
        dumped = dumped_shards(made, shards)
        for _ in range(args.repeats):
            ours, written = through_writers(made, shards), dump()
            pairs.append((ours, raw_copy(made, dumped)))
            if any(sorted(rows) != sorted(written[table]) for table, rows in dump().items()):
                raise SystemExit("The writers and raw COPY stored different rows.")
    rows, rendered = sum(map(len, written.values())), rendering(shards)
    found = {
        "rows": rows,
        "writers_per_second": round(statistics.median(rows / ours for ours, _ in pairs)),
        "copy_per_second": round(statistics.median(rows / raw for _, raw in pairs)),
        "ratio_with_rendering": round(statistics.median(raw / (ours + rendered) for ours, raw in pairs), 3),
        "ratio": round(statistics.median(raw / ours for ours, raw in pairs), 3),
    }
    print(json.dumps({**vars(args), **found}))


if __name__ == "__main__":
    main()
