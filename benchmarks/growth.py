"""Time per root to store and replay a round, over that for a round a tenth of its size.

Rows are generated (see `generated_round`), stored by the real writers and replayed by the real rules, which
must find no mismatch. Each size has a new database, and each step a process of its own, whose peak memory is
reported. Storing includes the passes over the whole round that come before training. Generating the rows is
not timed.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from sqlalchemy import text

from benchmarks.generated_round import (
    EXPERIMENT,
    GeneratedRound,
    Mined,
    mined_pool,
    private_workspace,
    shards_of,
)
from lineal.db.queen.datasets import claim_counts, dataset_hash, example_ids, funnel
from lineal.db.rounds import round_on_branch
from lineal.lineage.method import Replayed, lineage_of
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
        for step in (claim_counts, dataset_hash, example_ids):
            step(connection, made.round.id)
    made.close()
    with database().connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.execute(text("ANALYZE"))  # As autovacuum will have, in a round that takes hours.
        size = connection.scalar(text("SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"))
    return {**watch.per_root(roots), "bytes_per_root": int(size // roots)}


class Enough(Exception):
    pass


@dataclass
class Counting(Replayed):
    """Counts roots, and ends the replay after `most`."""

    roots: int = 0
    most: int | None = None

    def compare(self, table: str, *row: Any, **named: Any) -> None:
        if table == "roots":
            if self.roots == self.most:
                raise Enough
            self.roots += 1
        super().compare(table, *row, **named)


def replay(roots: int, most: int | None) -> dict[str, float]:
    report, watch = Counting(most=most), Stopwatch()
    with watch.running(), reading() as connection, suppress(Enough):
        this = round_on_branch(connection, EXPERIMENT)
        lineage_of(this.recipe).replay_round(connection, this, this.recipe, report)
    if report.differing or report.needs_evidence or report.roots != min(roots, most or roots):
        raise SystemExit(f"The replay of {report.roots} roots failed: {report.differences[:3]}")
    return {**watch.per_root(report.roots), "rows_checked": report.checked, "mismatches": report.differing}


def in_new_process(function: Callable[..., dict[str, float]], *arguments: Any) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        found = process.submit(function, *arguments).result()
    print(function.__name__, json.dumps(found), file=sys.stderr)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--roots", type=int, default=400_000, help="the larger round")
    parser.add_argument("--positions", type=int, help="the pool; by default one for every 80 roots")
    parser.add_argument("--replayed", type=int, help="replay only this many roots of each round")
    parser.add_argument("--home", type=Path, help="keep the larger round's workspace in this new folder")
    args = parser.parse_args()
    pool, sizes = mined_pool(args.positions or max(50, args.roots // 80)), {}
    for name, roots, home in (("large", args.roots, args.home), ("small", args.roots // 10, None)):
        with private_workspace(home):
            stored = in_new_process(store, pool, roots)
            sizes[name] = {"store": stored, "replay": in_new_process(replay, roots, args.replayed)}

    def ratio(figure: str) -> float:
        large, small = (sum(step[figure] for step in size.values()) for size in sizes.values())
        return round(large / small, 3)

    ratios = {"cpu_ratio": ratio("cpu_ms_per_root"), "ratio": ratio("ms_per_root")}
    print(json.dumps({"positions": len(pool), **sizes, **ratios}))


if __name__ == "__main__":
    main()
