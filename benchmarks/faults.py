"""Fault injection: kills `lineal run` at seeded moments, stops its servers, and fills its store.

After each fault the same command runs again. The baseline is an undisturbed run, whose dataset hashes,
weights and numbers of rows the others must end with. `ratio` is the share of faults after which all of
that held. It needs Linux, and works in a temporary workspace of its own.
"""

import argparse
import json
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
from sqlalchemy import exc, text

from benchmarks.fault_audit import audit
from lineal.methods.errors import Outage
from lineal.workspace.daemons import Daemon
from lineal.workspace.database import reading, reopen_database
from lineal.workspace.postgres import stop_postgres
from lineal.workspace.services import down, start_mlflow_pages
from lineal.workspace.settings import current_workspace
from lineal.workspace.store import Store

RECIPES = {
    "queen": (
        "queen-smoke",
        "rounds=2",
        "round.shard=16",
        "seeding.train.snapshot_every=40",
        "train.snapshot_every=5",
    ),
    "depgpo": ("depgpo-smoke", "rounds=2", "warm_start.training.snapshot_every=50"),
}
OUTAGES = ("store full", "postgres stopped", "prefect killed", "postgres killed", "mlflow killed")
PROMPT_SECONDS = 30
PATIENCE_SECONDS = 600

# `stored` grows with every shard, snapshot, update and checkpoint, so it measures progress on any machine.
_STATE = """
WITH own AS (SELECT r.* FROM rounds r JOIN experiments e ON e.id = r.experiment_id WHERE e.name = :name),
runs AS (SELECT t.*, c.id AS made FROM training_runs t JOIN own ON own.id = t.round_id
         LEFT JOIN checkpoints c ON c.training_run_id = t.id)
SELECT (SELECT count(*) FROM shards JOIN own ON own.id = round_id) + (SELECT count(made) FROM runs)
       + (SELECT count(*) FROM training_metrics JOIN runs ON runs.id = training_run_id) AS stored,
       (SELECT holder FROM experiments WHERE name = :name),
       (SELECT max(number) FROM own WHERE state = 'running') AS round,
       (SELECT max(snapshot_step) FROM runs) AS snapshot,
       coalesce((SELECT 'in training run ' || max(name) FROM runs WHERE made IS NULL),
                (SELECT 'after a shard of ' || stage FROM shards JOIN own ON own.id = round_id
                 ORDER BY done_at DESC LIMIT 1)) AS doing
"""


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


def _alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _family(process):
    return [process, *process.children(recursive=True)] if process else []


class Run:
    """One `lineal run`, in a process of its own."""

    def __init__(self, recipe, name, scratch, **variables):
        settings = [part for one in (*recipe[1:], "retention.free_gigabytes=0") for part in ("--set", one)]
        command = [sys.executable, "-m", "lineal.cli.main", "run", recipe[0], "--name", name, *settings]
        self.name, self.log, self.started = name, Path(scratch, f"{name}.log"), time.monotonic()
        with self.log.open("w") as log:
            environment = {**os.environ, "TMPDIR": str(scratch), **variables}
            self.process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=log, env=environment)

    def states(self):
        """The experiment's state, again and again, for as long as this process holds it."""
        while self.process.poll() is None:
            if time.monotonic() - self.started > PATIENCE_SECONDS:
                self.process.kill()
            with suppress(Outage, exc.DBAPIError):  # The run may have yet to start Postgres again.
                with reading() as connection:
                    state = connection.execute(text(_STATE), {"name": self.name}).one()
                if f"pid {self.process.pid}," in (state.holder or ""):
                    yield state
            time.sleep(0.04)

    def reach(self, moment):
        """Waits also until this process has stored something, so is past its imports. None if it ends."""
        inherited = due = None
        for state in self.states():
            inherited = state.stored if inherited is None else inherited
            if due is None and state.stored > inherited and state.stored >= moment.stored:
                due = time.monotonic() + moment.seconds
            if due is not None and time.monotonic() >= due and state.round is not None:
                return state
        return None

    def helpers(self):
        """The processes that it has started, servers aside."""
        servers = [Daemon(current_workspace(), name).process() for name in ("postgres", "prefect")]
        return set(self.process.children(recursive=True)) - {p for one in servers for p in _family(one)}

    def finish(self):
        """Its exit status, and what it said."""
        for _ in self.states():
            time.sleep(0.1)
        return self.process.wait(), self.log.read_text()


def undisturbed(recipe, name, scratch):
    """Runs it through, and returns each stretch between two commits as a moment at that stretch's end."""
    run, seen = Run(recipe, name, scratch), {}
    for state in run.states():
        seen.setdefault(state.stored, (time.monotonic(), state.round == 0 and bool(state.snapshot)))
    status, said = run.finish()
    if status:
        raise SystemExit(f"The undisturbed run failed:\n{said}")
    marks = pairwise(item for item in seen.items() if item[0])
    return [Moment(stored, end - begin, snapshot) for (stored, (begin, snapshot)), (_, (end, _)) in marks]


def choose(stretches, number, seed):
    """The first is within long training, just after a snapshot."""
    chance = random.Random(seed)
    first = chance.choice([one for one in stretches if one.snapshot])
    others = [one for one in stretches if one is not first]
    more = chance.sample(others * (1 + number // len(others)), number - 1)
    spread = [Moment(one.stored, chance.uniform(0, one.seconds), one.snapshot) for one in more]
    return sorted([Moment(first.stored, 0, True), *spread])


@contextmanager
def inflicted(fault, run):
    workspace, ballast = current_workspace(), Path(Store().root, "ballast")
    if fault == "run killed":
        run.process.send_signal(signal.SIGKILL)
    elif fault == "postgres stopped":
        stop_postgres(workspace)
    elif fault == "store full":
        assert Store().free_bytes() < 1e9, "only a small store is filled"
        with suppress(OSError), ballast.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))
    else:
        for process in _family(Daemon(workspace, fault.split()[0]).process()):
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
    psutil.wait_procs([one for one in helpers if _alive(one)], timeout=5)
    for orphan in filter(_alive, helpers):
        wrong.append(f"it left the process {orphan.name()}")
        orphan.kill()
    return seconds, wrong


def disturb(recipe, reference, label, plan, scratch, outcome):
    """Inflicts each (fault, moment) in turn. Those for which an experiment ends too soon go to another."""
    for name in (f"{reference}-{label}-{number}" for number in count(1)):
        if not plan:
            return
        hits, problems, run = 0, [], None
        while run is None or run.process.returncode:
            shared = {}
            if plan and plan[0][0] == "mlflow killed":  # The embedded mirror has no server to lose.
                reopen_database()
                start_mlflow_pages()
                shared["MLFLOW_TRACKING_URI"] = Daemon(current_workspace(), "mlflow").url()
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
            if state and not run.process.returncode:  # It outlived the fault; the same command catches up.
                Run(recipe, name, scratch).finish()
        problems += audit(name, reference)
        outcome.problems += problems
        outcome.survived += 0 if problems else hits


def inject(name, recipe, kills, outages, seed, scratch):
    """Runs one method's faults in the current workspace."""
    reopen_database()
    outcome, stretches = Outcome(), undisturbed(recipe, name, scratch)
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
            for child in psutil.Process().children():  # A run that an interruption has left.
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
