"""A study's arms are ordinary experiments and forks, made by the commands that a user would type."""

import argparse
import json
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lineal.db.metrics import read_measurements
from lineal.db.rounds import branch, find_experiment, get_experiment
from lineal.workspace.database import reading
from lineal.workspace.settings import current_workspace

Items = dict[str, float]
"""A metric's value on each held-out position or task."""


@dataclass(frozen=True)
class Arm:
    name: str
    origin: str
    """A recipe; or, for a `fork`, the experiment whose round 0 it shares."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    fork: bool = False
    rounds: int | None = None


def parser(description: str | None, name: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--name", default=name, help="what the experiments' names start with")
    made.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change the recipe")
    made.add_argument("--jobs", type=int, default=2, help="arms at a time")
    made.add_argument("--plot", type=Path, help="by default a PNG file in the workspace's studies folder")
    return made


def plot_path(args: argparse.Namespace, study: str) -> Path:
    path: Path = args.plot or current_workspace().folder("studies") / f"{args.name}-{study}.png"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _lineal(arm: Arm, *words: str) -> None:
    print(f"lineal {shlex.join(words)}", file=sys.stderr)
    log = current_workspace().folder("studies") / f"{arm.name}.log"
    with log.open("a") as file:
        command = [sys.executable, "-m", "lineal.cli.main", *words]
        if subprocess.run(command, stdout=file, stderr=file).returncode:
            last = "\n".join(log.read_text(errors="replace").splitlines()[-5:])
            raise SystemExit(f"{arm.name} stopped. The end of {log}:\n{last}")


def _run(arm: Arm) -> None:
    flags = [word for key, value in arm.settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]
    with reading() as connection:
        exists = find_experiment(connection, arm.name) is not None
    if arm.fork and not exists:
        _lineal(arm, "fork", arm.origin, arm.name, "--at", "0", *flags)
    last = [] if arm.rounds is None else ["--rounds", str(arm.rounds)]
    _lineal(arm, "run", *([] if arm.fork else [arm.origin]), "--name", arm.name, *last, *flags)


def run_arms(arms: Sequence[Arm], jobs: int) -> None:
    with reading():  # Starts the database once, before the arms ask for it.
        pass
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(_run, arms))


def by_round(experiment: str, metric: str) -> list[Items]:
    """Along the head's branch. It is empty for a round that was not measured so."""
    with reading() as connection:
        rounds = branch(connection, get_experiment(connection, experiment).head_id)
        found = [read_measurements(connection, one.id) for one in rounds]
    return [next((items for (name, _), items in one.items() if name == metric), {}) for one in found]
