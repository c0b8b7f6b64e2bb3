"""The share of a real Queen round's time that goes to Postgres, Prefect and MLflow.

The round has the smoke recipe's model and the demo's engine limit, batches and training steps. Any larger
model or search lowers the share. The baseline is the rest of the same round: the flow's stack is sampled by
the clock, and a moment belongs to the innermost frame that is either a service's (its client, our code for
it, and waiting for it) or other code of ours. Round 0 comes first and is not timed, so the servers are up and
imports are done.

The services also work in the background. `cpu_share` counts their processes' CPU time too.
"""

import argparse
import json
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

import psutil
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker

from benchmarks.generated_round import private_workspace
from lineal.flows.run import run
from lineal.workspace.daemons import Daemon
from lineal.workspace.settings import current_workspace

SERVICES = ("postgres", "prefect", "mlflow")
_OWNERS = {
    "mlflow": ("mlflow", "lineal.workspace.mirror"),
    "prefect": (
        "prefect",
        "lineal.flows.session",
        "lineal.workspace.prefect_server",
        "lineal.flows.flow_runs",
        "lineal.flows.reports",
        "lineal.flows.markdown",
    ),
    "postgres": (
        "sqlalchemy",
        "psycopg",
        "lineal.db",
        "lineal.workspace.database",
        "lineal.workspace.postgres",
    ),
    "engine": ("lineal.environments",),
    "model": ("lineal.models",),
    "rules": ("lineal.methods",),
    "other": ("lineal",),
}


def owner_of(frame: FrameType | None) -> str:
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        for owner, prefixes in _OWNERS.items():
            if module.startswith(prefixes):
                return owner if owner != "postgres" or not _for_mlflow(frame) else "mlflow"
        frame = frame.f_back
    return "other"


def _for_mlflow(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__") != "lineal.workspace.mirror":
        frame = frame.f_back
    return frame is not None


@contextmanager
def sampled() -> Iterator[dict[str, float]]:
    """Seconds by owner. A signal waits for a call into C to return, so each counts from the last."""
    seconds, last = dict.fromkeys(_OWNERS, 0.0), time.perf_counter()

    def sample(_: int, frame: FrameType | None) -> None:
        nonlocal last
        before, last = last, time.perf_counter()
        seconds[owner_of(frame)] += last - before

    previous = signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
    try:
        yield seconds
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def cpu_seconds() -> Counter[str]:
    """Of the servers, and of this process with the engines that it has ended."""
    found = Counter({"flow": sum(psutil.Process().cpu_times()[:4])})
    for name in ("postgres", "prefect"):
        server = Daemon(current_workspace(), name).process()
        assert server is not None
        for process in (server, *server.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                found[name] += sum(process.cpu_times()[:4])
    return found


def measure(roots: int, nodes: int) -> dict[str, object]:
    name = run("queen-smoke", name=f"overhead-{int(time.time())}", rounds=0).name
    sizes = {"round.roots": roots, "round.shard": 600, "sampling.batch": 256, "engine.nodes": nodes}
    before = cpu_seconds()
    with sampled() as seconds:
        run(name=name, rounds=1, overrides={**sizes, "train.steps": roots // 20, "train.batch": 32})
    cpu = cpu_seconds() - before
    share, servers = sum(seconds[one] for one in SERVICES) / sum(seconds.values()), cpu.total() - cpu["flow"]
    return {
        "seconds": {owner: round(taken, 2) for owner, taken in seconds.items()},
        "cpu_seconds": {owner: round(taken, 2) for owner, taken in cpu.items()},
        "cpu_share": round((share * cpu["flow"] + servers) / cpu.total(), 4),
        "ratio": round(share, 4),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--roots", type=int, default=5000)
    parser.add_argument("--nodes", type=int, default=300)
    parser.add_argument("--home", type=Path, help="a workspace to keep")
    args = parser.parse_args()
    with private_workspace(args.home):
        found = measure(args.roots, args.nodes)
        # At exit they would call a server that has gone, and complain after the last line.
        EventsWorker.drain_all(timeout=10)
        APILogWorker.drain_all(timeout=10)
    print(json.dumps({"roots": args.roots, "nodes": args.nodes, **found}))


if __name__ == "__main__":
    main()
