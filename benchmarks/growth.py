"""Time per root to store a round, over that for a round a tenth of its size.

Rows are generated (see `generated_round`) and stored by the real writers. Each size has a new database and a
process of its own, whose peak memory is reported. Storing includes the passes over the whole round that come
before training. Generating the rows is not timed.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
from sqlalchemy import text

from benchmarks.generated_round import (
    EXPERIMENT,
    POOL,
    GeneratedRound,
    Mined,
    mined_pool,
    private_workspace,
    shards_of,
)
from lineal.db.queen.datasets import claim_counts, dataset_hash, example_ids, funnel
from lineal.db.rounds import branch, find_experiment
from lineal.workspace.database import database, reading


class Stopwatch:
    """Wall time, and the CPU time of this process and its Postgres backend, which load distorts less."""

    def __init__(self) -> None:
        self.seconds = self.cpu_seconds = 0.0
        with reading() as connection:
            self._backend = psutil.Process(connection.scalar(text("SELECT pg_backend_pid()")))

    def _cpu(self) -> float:
        return time.process_time() + sum(self._backend.cpu_times()[:2])

    @contextmanager
    def running(self) -> Iterator[None]:
        began, cpu = time.perf_counter(), self._cpu()
        yield
        self.seconds += time.perf_counter() - began
        self.cpu_seconds += self._cpu() - cpu

    def per_root(self, roots: int) -> dict[str, float]:
        return {
            "roots": roots,
            "ms_per_root": round(1000 * self.seconds / roots, 3),
            "cpu_ms_per_root": round(1000 * self.cpu_seconds / roots, 3),
            "peak_megabytes": peak_megabytes(),
        }


def peak_megabytes() -> int:
    if sys.platform == "linux":  # There, getrusage would also count the parent's peak.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) // 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 2**20


def store(pool: list[Mined], roots: int) -> dict[str, float]:
    made, watch = GeneratedRound.open(), Stopwatch()
    for shard in shards_of(pool, roots):
        with watch.running():
            made.store(shard)
    with watch.running(), reading() as connection:
        assert sum(funnel(connection, made.round.id).values()) == roots
        for step in (claim_counts, example_ids):
            step(connection, made.round.id)
        hashed = dataset_hash(connection, made.round.id)
    made.close(hashed)
    with database().connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.execute(text("ANALYZE"))  # As autovacuum will have, in a round that takes hours.
        size = connection.scalar(text("SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"))
    return {**watch.per_root(roots), "bytes_per_root": int(size // roots)}


def store_once(roots: int) -> None:
    """Stores a round, unless the workspace has one from an earlier benchmark."""
    with reading() as connection:
        made = find_experiment(connection, EXPERIMENT)
        if made and len(branch(connection, made.head_id)) < 2:
            raise SystemExit("This workspace's generated round was never finished. Give a new folder.")
    if made is None:
        store(mined_pool(min(roots, POOL)), roots)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--roots", type=int, default=400_000, help="the larger round")
    parser.add_argument("--home", type=Path, help="keep the larger round's workspace in this new folder")
    args = parser.parse_args()
    pool = mined_pool(min(args.roots, POOL))
    sizes = {}
    for name, roots, home in (("large", args.roots, args.home), ("small", args.roots // 10, None)):
        with private_workspace(home), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            sizes[name] = process.submit(store, pool, roots).result()
        print(name, json.dumps(sizes[name]), file=sys.stderr)

    def ratio(figure: str) -> float:
        return round(sizes["large"][figure] / sizes["small"][figure], 3)

    ratios = {"cpu_ratio": ratio("cpu_ms_per_root"), "ratio": ratio("ms_per_root")}
    print(json.dumps({"positions": len(pool), **sizes, **ratios}))


if __name__ == "__main__":
    main()
