"""The slowest page of the lineage browser on a large round, over the 300 ms that a page may take.

Pages are fetched over HTTP from `lineal ui`, each time for another row or from another place in its list. The
baseline is the same list's last page by OFFSET, and the same searches as plain SQL, without any rendering.

To save time, one part in `--copies` of the round is stored by the real writers, and its rows are then copied.
"""

import argparse
import http.client
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlencode, urlsplit

from sqlalchemy import text

from benchmarks.generated_round import mined_pool, private_workspace
from benchmarks.growth import store
from lineal.db.queen import tables
from lineal.db.queen.listings import root_sources
from lineal.workspace.database import database, reading
from lineal.workspace.doors import page_token
from lineal.workspace.settings import current_workspace

LIMIT_MS = 300
ABSENT = "a phrase that no example has"
_LARGEST = """
SELECT round_id, experiment, sum(roots)::int AS roots, (array_agg(outcome ORDER BY roots))[1] AS rarest
FROM round_funnel GROUP BY 1, 2 ORDER BY 3 DESC LIMIT 1"""
_BASELINES = {
    "last page by OFFSET": "SELECT * FROM roots WHERE round_id = :round ORDER BY id OFFSET :roots - 24",
    "last page by score": "SELECT * FROM roots WHERE round_id = :round ORDER BY cp OFFSET :roots - 24",
    "FEN without an index": "SELECT id FROM roots WHERE fen = :fen",
    "absent phrase by ILIKE": f"SELECT id FROM examples WHERE readable ILIKE '%{ABSENT}%'",
}
_COPIED = (tables.samples, tables.roots, tables.children, tables.merges, tables.claims, tables.examples)


def copy_round(copies: int) -> None:
    """Repeats every sample and all that follows from it under new ids, until there are so many copies."""
    with database().begin() as connection:
        connection.execute(text("SET LOCAL session_replication_role = replica"))  # It checks no foreign key.
        last = {t: connection.scalar(text(f"SELECT max(id) FROM {t}")) for t in _COPIED if "id" in t.c}
        for table in _COPIED:
            steps = {key.parent.name: last.get(key.column.table) for key in table.foreign_keys}
            steps |= {"id": last.get(table), "number": last[table] if table is tables.samples else None}
            names = [column.name for column in table.c]
            values = (f"{name} + copy * {steps[name]}" if steps.get(name) else name for name in names)
            connection.execute(text(f"CREATE TEMP TABLE first_{table} AS TABLE {table}"))
            rows = f"SELECT {', '.join(values)} FROM first_{table}, CAST(:copy AS bigint) copy"
            for copy in range(1, copies):
                connection.execute(
                    text(f"INSERT INTO {table} OVERRIDING SYSTEM VALUE {rows}"), {"copy": copy}
                )


@contextmanager
def served() -> Iterator[http.client.HTTPConnection]:
    with subprocess.Popen([sys.executable, "-m", "lineal.cli.main", "ui"], stdout=subprocess.PIPE) as server:
        assert server.stdout is not None
        try:
            yield http.client.HTTPConnection(urlsplit(server.stdout.readline().decode()).netloc)
        finally:
            server.terminate()


def fetch(client: http.client.HTTPConnection, path: str) -> float:
    headers = {"Authorization": f"Bearer {page_token(current_workspace())}"}
    began = time.perf_counter()
    client.request("GET", path, headers=headers)
    response = client.getresponse()
    if not response.read() or response.status != 200:
        raise SystemExit(f"{path} answered {response.status}.")
    return 1000 * (time.perf_counter() - began)


def measure(repeats: int) -> dict[str, object]:
    with reading() as connection:
        round_id, experiment, roots, rarest = connection.execute(text(_LARGEST)).one()
        query = text("SELECT id, root_id, fen FROM examples WHERE round_id = :round")
        picks = random.Random(0).choices(connection.execute(query, {"round": round_id}).all(), k=repeats)
        source = next(iter(root_sources(connection, round_id)))
        first_id = connection.scalar(text("SELECT min(id) FROM roots WHERE round_id = :id"), {"id": round_id})
        baselines = {}
        for name, statement in _BASELINES.items():
            began = time.perf_counter()
            connection.execute(
                text(statement), {"round": round_id, "roots": roots, "fen": picks[0].fen}
            ).all()
            baselines[name] = round(1000 * (time.perf_counter() - began))
    times: dict[str, list[float]] = {}
    with served() as client:
        fetch(client, "/style.css")
        for example_id, root_id, fen in picks:
            for name, path in {
                "experiments": "/",
                "experiment": f"/experiments/{experiment}",
                "round": f"/rounds/{round_id}",
                "roots": f"/rounds/{round_id}/roots?after={root_id}",
                "rarest outcome": f"/rounds/{round_id}/roots?outcome={rarest}&after={root_id}",
                "roots by score": f"/rounds/{round_id}/roots?sort=-score&after={root_id}",
                "roots by outcome": f"/rounds/{round_id}/roots?sort=outcome&after={root_id}",
                "roots in a range": f"/rounds/{round_id}/roots?depth=0&min_score=0.2&after={root_id}",
                "roots of a source": f"/rounds/{round_id}/roots?source={source}&sort=score&after={root_id}",
                "end of a source": f"/rounds/{round_id}/roots?source={source}&sort=-id&after={first_id + 9}",
                "comparison": f"/compare?with={experiment}",
                "example": f"/examples/{example_id}",
                "search by id": f"/search?q={root_id}",
                "search by FEN": f"/search?{urlencode({'q': fen})}",
                "common phrase": "/search?q=pawn",
                "absent phrase": f"/search?{urlencode({'q': ABSENT})}&in=examples&after={example_id // 2}",
            }.items():
                times.setdefault(name, []).append(fetch(client, path))
    medians = {name: round(statistics.median(found)) for name, found in times.items()}
    return {
        "roots": roots,
        "median_ms": medians,
        "slowest_ms": {name: round(max(found)) for name, found in times.items()},
        "baseline_ms": baselines,
        "ratio": round(max(medians.values()) / LIMIT_MS, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--roots", type=int, default=400_000, help="the size of the generated round")
    parser.add_argument("--existing", action="store_true", help="use the current workspace's largest round")
    parser.add_argument("--copies", type=int, default=100, help="1 stores every root by the real writers")
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    if args.existing:
        print(json.dumps(measure(args.repeats)))
        return
    with private_workspace():
        stored = args.roots // args.copies
        store(mined_pool(max(50, min(stored // 10, args.roots // 400))), stored)
        copy_round(args.copies)
        with database().connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            # As autovacuum will have, in a round that takes hours.
            connection.execute(text("VACUUM roots, samples"))
            connection.execute(text("ANALYZE"))
        print(json.dumps(measure(args.repeats)))


if __name__ == "__main__":
    main()
