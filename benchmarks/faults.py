"""Fault injection: kills `lineal run` at seeded moments, stops its servers, and fills its store.

After each fault the same command runs again. The baseline is an undisturbed run, whose dataset hashes,
weights and numbers of rows the others must end with. `ratio` is the share of faults after which all of
that held. It needs Linux, and works in a temporary workspace of its own.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count, pairwise
from pathlib import Path

import psutil

from benchmarks.fault_audit import audit
from benchmarks.fault_runs import Run, alive, family, prepare_forks
from lineal.workspace.daemons import Daemon
from lineal.workspace.database import reopen_database
from lineal.workspace.doors import page_token
from lineal.workspace.postgres import stop_postgres
from lineal.workspace.services import down, start_mlflow_pages
from lineal.workspace.settings import current_workspace
from lineal.workspace.store import Store

RECIPES = {
    "queen": (
        "queen-smoke",
        "rounds=2",
        "round.shard=16",
        "round.roots=48",
        "held_out.positions=16",
        "expert.positions=32",
        "curriculum.positions=32",
        "seeding.positions=64",
        "seeding.train.steps=120",
        "seeding.train.batch=8",
        "seeding.train.snapshot_every=40",
        "train.snapshot_every=5",
    ),
    "depgpo": (
        "depgpo-smoke",
        "rounds=2",
        "warm_start.training.snapshot_every=50",
        "rollouts.updates=3",
        "update.snapshot_every=2",  # So that an epoch resumes both from stored batches and from a snapshot.
    ),
    "rcopd": ("rcopd-smoke", "rounds=2", "rollouts.shard_size=8", "update.snapshot_every=2"),
}
OUTAGES = ("store full", "postgres stopped", "prefect killed", "postgres killed", "mlflow killed")
PROMPT_SECONDS = 30


@dataclass(frozen=True, order=True)
class Moment:
    stored: int
    seconds: float
    """After so much is stored."""
    snapshot: bool


@dataclass
class Outcome:
    faults: list = field(default_factory=list)
    problems: list = field(default_factory=list)
    survived: int = 0
    resumed_from_step: int = 0


def undisturbed(recipe, name, scratch, fresh):
    """Runs it through, and returns each stretch between two commits as a moment at that stretch's end."""
    run, seen = Run(recipe, name, scratch, fresh), {}
    for state in run.states():
        seen.setdefault(state.stored, (time.monotonic(), state.round == 0 and bool(state.snapshot)))
    status, said = run.finish()
    if status:
        raise SystemExit(f"The undisturbed run failed:\n{said}")
    marks = pairwise(item for item in seen.items() if item[0])
    return [Moment(stored, end - begin, snapshot) for (stored, (begin, snapshot)), (_, (end, _)) in marks]


def choose(stretches, number, seed):
    """One is always within long training, just after its first snapshot."""
    chance = random.Random(seed)
    first = next(one for one in stretches if one.snapshot)
    others = [one for one in stretches if one is not first]
    more = chance.sample(others * (1 + number // len(others)), number - 1)
    spread = [Moment(one.stored, chance.uniform(0, one.seconds), one.snapshot) for one in more]
    return sorted([Moment(first.stored, 0, True), *spread])


@contextmanager
def inflicted(fault, run):
    workspace, ballast = current_workspace(), Path(Store().root, "ballast")
    if fault == "run killed":
        run.process.kill()
    elif fault == "postgres stopped":
        stop_postgres(workspace)
    elif fault == "store full":
        assert Store().free_bytes() < 1e9, "only a small store is filled"
        with suppress(OSError), ballast.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))
    else:
        for process in family(Daemon(workspace, fault.split()[0]).process()):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    yield
    ballast.unlink(missing_ok=True)


def strike(run, fault):
    """Returns the seconds until the run ended, and what was wrong with how it did."""
    helpers, began = run.helpers(), time.monotonic()
    with inflicted(fault, run):
        status, said = run.finish()
    seconds, errors = (
        time.monotonic() - began,
        [line for line in said.splitlines() if line.startswith("Error:")],
    )
    wanted = {"run killed": (-signal.SIGKILL, 0), "mlflow killed": (0, 0)}.get(fault, (1, 1))
    wrong = []
    if (status, len(errors)) != wanted or "Traceback" in said:
        wrong.append(f"it ended with status {status}, saying {said[-2000:]!r}")
    elif errors and fault.split()[0] not in errors[0].lower():
        wrong.append(f"its message names another cause: {errors[0]}")
    if fault.startswith(("postgres", "prefect")) and seconds > PROMPT_SECONDS:
        wrong.append(f"it took {seconds:.0f} s to end")
    psutil.wait_procs([one for one in helpers if alive(one)], timeout=5)
    for orphan in filter(alive, helpers):
        wrong.append(f"it left the process {orphan.name()}")
        orphan.kill()
    return seconds, wrong


def disturb(recipe, reference, label, plan, scratch, outcome):
    """Inflicts each (fault, moment) in turn. Those for which an experiment ends too soon go to another."""
    for name in (f"{reference}-{label}-{number}" for number in count(1)):
        if not plan:
            return
        hits, problems, run = 0, [], None
        while run is None or run.process.exitcode:
            shared = {}
            if plan and plan[0][0] == "mlflow killed":  # The embedded mirror has no server to lose.
                reopen_database()
                start_mlflow_pages()
                shared["MLFLOW_TRACKING_URI"] = Daemon(current_workspace(), "mlflow").url()
                shared["MLFLOW_TRACKING_TOKEN"] = page_token(current_workspace())
            run = Run(recipe, name, scratch, **shared)
            if state := plan and run.reach(plan[0][1]):
                fault, _ = plan.pop(0)
                seconds, wrong = strike(run, fault)
                hits, problems = hits + 1, problems + [f"{name}, {fault}: {one}" for one in wrong]
                where = f"round {state.round}, {state.doing}"
                outcome.faults.append(
                    {"fault": fault, "experiment": name, "where": where, "seconds_to_end": round(seconds, 1)}
                )
                print(f"{name}: {fault} in {where}; ended after {seconds:.1f} s", *wrong, file=sys.stderr)
            elif (ended := run.finish())[0] or not hits:
                raise SystemExit(f"{name} failed, or ended before any fault could land:\n{ended[1]}")
            outcome.resumed_from_step += run.log.read_text().count(" from step ")
            if state and not run.process.exitcode:  # It outlived the fault; the same command catches up.
                Run(recipe, name, scratch).finish()
        problems += audit(name, reference)
        outcome.problems += problems
        outcome.survived += 0 if problems else hits


def inject(name, recipe, kills, outages, seed, scratch, fresh=True):
    """Runs one method's faults in the current workspace. `fresh` gives the baseline its own interpreter."""
    prepare_forks()
    reopen_database()
    outcome, stretches = Outcome(), undisturbed(recipe, name, scratch, fresh)
    if kills:
        plan = [("run killed", moment) for moment in choose(stretches, kills, seed)]
        disturb(recipe, name, "killed", plan, scratch, outcome)
        if not outcome.resumed_from_step:
            outcome.problems.append(f"{name}: no training resumed from a saved step")
    if outages:
        moments = choose(stretches[: len(stretches) * 3 // 4], len(outages), seed + 1)
        disturb(recipe, name, "outages", list(zip(outages, moments, strict=True)), scratch, outcome)
    return outcome


@contextmanager
def small_disk(folder, megabytes):
    """A file system of that size, mounted where only a child process has it, and reached through that."""
    folder.mkdir()
    script = f'mount -t tmpfs -o size={megabytes}m tmpfs "$0" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        if not child.stdout.readline():
            raise OSError("A small disk needs user namespaces, as the sandbox does.")
        yield f"/proc/{child.pid}/root{folder}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--kills", type=int, default=10, help="for each method")
    parser.add_argument("--outages", nargs="*", choices=OUTAGES, default=OUTAGES)
    parser.add_argument("--seed", type=int, default=0)
    options, began = parser.parse_args(), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for switch in ("LINEAL_DATABASE_URL", "PREFECT_API_URL", "MLFLOW_TRACKING_URI"):
        os.environ.pop(switch, None)
    with (
        tempfile.TemporaryDirectory(prefix="lineal-faults-") as scratch,
        small_disk(Path(scratch, "disk"), 128) as disk,
    ):
        os.environ.update(LINEAL_HOME=f"{scratch}/workspace", LINEAL_STORE=disk)
        try:
            outcomes = [
                inject(name, RECIPES[name], options.kills, options.outages, options.seed, scratch)
                for name in options.methods
            ]
        finally:
            down()
            for child in multiprocessing.active_children():  # A run that an interruption has left.
                child.kill()
    faults = [fault for one in outcomes for fault in one.faults]
    problems = [problem for one in outcomes for problem in one.problems]
    stops = [one["seconds_to_end"] for one in faults if one["fault"].startswith(("postgres", "prefect"))]
    report = {
        "kills": sum(one["fault"] == "run killed" for one in faults),
        "outages": sum(one["fault"] != "run killed" for one in faults),
        "resumed_from_a_saved_step": sum(one.resumed_from_step for one in outcomes),
        "slowest_exit_after_a_server_stopped": max(stops, default=None),
        "problems": problems,
        "seconds": round(time.monotonic() - began),
        "ratio": round(sum(one.survived for one in outcomes) / max(len(faults), 1), 3),
    }
    print(json.dumps(report))
    raise SystemExit(1 if problems else 0)


if __name__ == "__main__":
    main()
