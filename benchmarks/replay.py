"""The speed of `lineal replay` on a whole generated round, over that of the release 0.1.0.

The command replays every root and checks the dataset hash. Its clock includes its start, and its memory is
the sum over its processes, without Postgres. The release would take most of an hour, so it replays a sample:
a smaller round that its own generator, rules and schema make from the same stream of positions. It does so
once before our replay and then again after it, and each time gives one ratio of the time for a root.
Their range is the baseline's alone, since our replay runs once: `spread.py` repeats the whole.

Today's rules read the template teacher's sentences with the strict fact check, and the release's read them
with the loose one. So `old_round` compares like with like: our command on the release's own rows, once they
have been migrated. At that size its start and its first seconds in one process weigh on it.

`lineal why` and `lineal status` are timed on the large round, each as a new process with warm caches.
"""

import argparse
import json
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from sqlalchemy import text

from benchmarks.generated_round import EXPERIMENT, private_workspace
from benchmarks.growth import store_once
from benchmarks.latency import LINEAL, median_seconds, python
from lineal.workspace.database import reading

RELEASE = "27adc01"
TARGETS = {"seconds": 600, "ratio": 5, "why_seconds": 0.5, "status_seconds": 0.5}
HERE = Path(__file__).parent
_ROWS = " + ".join(
    f"(SELECT count(*) FROM {table})" for table in ("roots", "children", "merges", "claims", "examples")
)


@contextmanager
def release() -> Iterator[tuple[Callable[..., dict], Path]]:
    """Yields a caller of the functions in `replay_release.py`, with the release's code, and its workspace."""
    with tempfile.TemporaryDirectory(prefix="lineal-release-") as name:
        folder = Path(name).resolve()
        files = subprocess.run(["git", "archive", RELEASE], cwd=HERE.parent, stdout=subprocess.PIPE)
        if files.returncode:
            raise SystemExit(
                f"This needs a clone that has the commit {RELEASE}. Try `git fetch --unshallow`."
            )
        package = folder / "lineal"
        package.mkdir()
        subprocess.run(["tar", "-x", "-C", package], input=files.stdout, check=True)
        (package / "__init__.py").touch()
        (package / "benchmarks").rename(folder / "benchmarks")
        shutil.copy(HERE / "replay_release.py", folder / "benchmarks")

        def call(function: str, *arguments: int) -> dict:
            program = (
                f"import json, benchmarks.replay_release as r; print(json.dumps(r.{function}(*{arguments})))"
            )
            variables = os.environ | {"LINEAL_HOME": str(folder / "workspace"), "PYTHONPATH": str(folder)}
            done = subprocess.run(
                [sys.executable, "-c", program], cwd=folder, env=variables, stdout=subprocess.PIPE, check=True
            )
            return json.loads(done.stdout.splitlines()[-1])

        try:
            yield call, folder / "workspace"
        finally:
            call("stop")


def _megabytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return sum(one.memory_info().rss for one in [process, *process.children(recursive=True)]) >> 20
    return 0


def _children_cpu() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def time_replay(workers: int | None) -> dict:
    with reading() as connection:
        roots, rows = connection.execute(text(f"SELECT (SELECT count(*) FROM roots), {_ROWS}")).one()
    command = [sys.executable, "-P", *LINEAL, "replay", EXPERIMENT, "--round", "1", "--json"]
    sizes = []
    cpu = _children_cpu()
    began = time.perf_counter()
    with subprocess.Popen(
        [*command, *([f"--workers={workers}"] if workers else [])], stdout=subprocess.PIPE
    ) as run:
        process = psutil.Process(run.pid)
        printed = None
        while printed is None:
            sizes.append(_megabytes(process))
            with suppress(subprocess.TimeoutExpired):
                printed = run.communicate(timeout=0.5)[0]
    seconds = time.perf_counter() - began
    if run.returncode or json.loads(printed)["checked"] != rows + 1:  # The dataset hash counts as one.
        raise SystemExit(f"The replay of {rows} rows failed: {printed[:2000].decode()}")
    fifths = (sizes[len(sizes) * part // 5 : len(sizes) * (part + 1) // 5] for part in range(5))
    return {
        "roots": roots,
        "rows_checked": rows + 1,
        "seconds": round(seconds, 1),
        "ms_per_root": round(1000 * seconds / roots, 3),
        "python_cpu_ms_per_root": round(1000 * (_children_cpu() - cpu) / roots, 3),
        "peak_megabytes_in_each_fifth": [max(some, default=0) for some in fifths],
    }


def time_questions() -> dict:
    with reading() as connection:
        examples = connection.scalar(text("SELECT max(id) FROM examples"))
    rng = random.Random(0)
    return {
        "why_seconds": median_seconds(lambda: python(*LINEAL, "why", rng.randint(1, examples)), 11),
        "status_seconds": median_seconds(lambda: python(*LINEAL, "status", EXPERIMENT), 11),
    }


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", type=Path, help="a workspace to keep, or one that an earlier run kept")
    parser.add_argument("--roots", type=int, default=400_000, help="of the round to make, if there is none")
    parser.add_argument("--sample", type=int, default=10_000, help="the roots of the release's round")
    parser.add_argument("--repeats", type=int, choices=range(2, 100), default=3, metavar="N", help="of that")
    parser.add_argument("--workers", type=int, help="passed on to `lineal replay`")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    with release() as (call, old_home):
        with private_workspace(options.home):
            store_once(options.roots)
            sample = call("store", options.sample)["roots"]
            theirs = [call("time_replay")]
            ours = time_replay(options.workers)
            print("replay:", json.dumps(ours), file=sys.stderr)
            theirs += [call("time_replay") for _ in range(options.repeats - 1)]
            print("release:", json.dumps(theirs), file=sys.stderr)
            questions = time_questions()
        with private_workspace(old_home):
            old = time_replay(options.workers)
    times = [round(1000 * one["seconds"] / sample, 3) for one in theirs]
    ratios = sorted(round(taken / ours["ms_per_root"], 2) for taken in times)
    baseline = {
        "commit": RELEASE,
        "roots": sample,
        "rows_checked": theirs[0]["rows"],
        "ms_per_root": times,
        "python_cpu_ms_per_root": [round(1000 * one["cpu"] / sample, 3) for one in theirs],
    }
    old["ratio"] = round(statistics.median(times) / old["ms_per_root"], 2)
    cores = len(os.sched_getaffinity(0))
    report = {"cores": cores, "lineal": ours, "release": baseline, "old_round": old, **questions}
    print(json.dumps(report | {"targets": TARGETS, "ratios": ratios, "ratio": statistics.median(ratios)}))


if __name__ == "__main__":
    main()
