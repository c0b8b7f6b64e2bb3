"""How long questions take on a generated round of many roots. `ratio` is the worst time over its target.

Each figure is a median, with warm caches. Commands are new processes, so their imports count. The baseline of
a query is `SELECT 1`, and that of a command is a Python that does nothing. `replay.py` times `why` and
`status`.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from sqlalchemy import text

from benchmarks.generated_round import EXPERIMENT, private_workspace
from benchmarks.growth import store_once
from lineal.workspace.database import reading

TARGETS = {
    "example_provenance": 0.02,
    "round_funnel": 2.0,
    "import": 0.1,
    "help": 0.5,
}
LINEAL = ("-m", "lineal.cli.main")


def median_seconds(action: Callable[[], object], repeats: int) -> float:
    taken = []
    for _ in range(repeats):
        began = time.perf_counter()
        action()
        taken.append(time.perf_counter() - began)
    return round(statistics.median(taken), 4)


def python(*arguments: object) -> None:
    """The first call leaves Python's bytecode behind, as installing a wheel does."""
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    subprocess.run(
        [sys.executable, "-P", *map(str, arguments)], env=variables, check=True, capture_output=True
    )


def measure(repeats: int) -> dict[str, float]:
    rng = random.Random(0)
    with reading() as connection:
        last = connection.scalar(text("SELECT max(id) FROM examples"))
        one = text("SELECT * FROM example_provenance WHERE example_id = :id")
        funnel = text(f"SELECT * FROM round_funnel WHERE experiment = '{EXPERIMENT}' AND round_number = 1")
        actions: dict[str, Callable[[], object]] = {
            "select_1": lambda: connection.scalar(text("SELECT 1")),
            "example_provenance": lambda: connection.execute(one, {"id": rng.randint(1, last)}).one(),
            "round_funnel": lambda: connection.execute(funnel).all(),
            "bare_python": lambda: python("-c", "pass"),
            "import": lambda: python("-c", "import lineal"),
            "help": lambda: python(*LINEAL, "--help"),
        }
        seconds = {name: median_seconds(action, repeats) for name, action in actions.items()}
        return {"roots": sum(row.roots for row in connection.execute(funnel)), **seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", type=Path, help="a workspace to keep, or one that an earlier run kept")
    parser.add_argument("--roots", type=int, default=100_000, help="of the round to make, if there is none")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with private_workspace(args.home):
        store_once(args.roots)
        found = measure(args.repeats)
    ratio = max(found[name] / target for name, target in TARGETS.items())
    print(json.dumps({**found, "targets": TARGETS, "ratio": round(ratio, 3)}))


if __name__ == "__main__":
    main()
