"""The Prefect flow of a sweep. Its tasks are arms, of which a few run at a time."""

import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr, suppress

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.logging.handlers import APILogHandler

from lineal.db.locks import sweeping
from lineal.db.rounds import find_experiment
from lineal.flows.flow_runs import WatchedRun
from lineal.flows.reports import announce
from lineal.flows.run import run
from lineal.flows.runners import Call, LocalProcesses, Runner, WorkerLost
from lineal.flows.session import SWEEP_TAG, mark_crashed, naming_outages, prefect_session
from lineal.flows.watchdog import stopped_server, watching
from lineal.lineage.arms import Arm, prepare_arm, restore_gate, rounds_made
from lineal.methods.errors import LinealError, RunError
from lineal.workspace.database import database, reading
from lineal.workspace.settings import current_workspace, masked, masking_errors

log = logging.getLogger(__name__)


class _ArmsFailed(RunError):
    """Ends the flow as failed, once every other arm has run."""


class _Batch:
    """A flow's arms, and why each failed. With slots, Prefect neither copies nor stores it."""

    __slots__ = ("arms", "faults")

    def __init__(self, arms: Sequence[Arm]) -> None:
        self.arms = {arm.name: arm for arm in arms}
        self.faults: dict[str, str] = {}


@contextmanager
def _off_the_console() -> Iterator[None]:
    """For a worker. Several arms' notes and bars would run into each other, and `lineal logs` has them."""
    notes = logging.getLogger("lineal")
    notes.setLevel(logging.INFO)
    notes.propagate = False
    with open(os.devnull, "w") as nowhere, redirect_stderr(nowhere):
        yield


@task(name="arm", task_run_name="{name}", cache_policy=NO_CACHE, persist_result=False)
@masking_errors
def _run_arm(name: str, batch: _Batch, in_worker: bool) -> None:
    arm = batch.arms[name]
    with _off_the_console() if in_worker else nullcontext():
        run(name=name, rounds=arm.last_round, overrides=prepare_arm(arm), keep_recipe=True)
    restore_gate(arm)


def _cause(fault: Exception) -> str:
    if isinstance(fault, WorkerLost):
        return "Its process died, perhaps for lack of memory. Run again, with fewer --jobs."
    return masked(fault if isinstance(fault, LinealError) else f"{type(fault).__name__}: {fault}")


def _run_batch(batch: _Batch, jobs: int, watched: WatchedRun) -> None:
    """An arm waits only for the arm whose round 0 it shares."""
    runner = LocalProcesses(jobs) if jobs > 1 else Runner()
    waiting: deque[Call] = deque()

    def queue(arm: Arm) -> None:
        if arm.parent and not rounds_made(arm.parent):
            batch.faults[arm.name] = f"It did not start, since {arm.parent} has no round 0."
        else:
            waiting.append((arm.name, batch, jobs > 1))

    blocked = [arm for arm in batch.arms.values() if arm.parent in batch.arms and not rounds_made(arm.parent)]
    for arm in batch.arms.values():
        if arm not in blocked:
            queue(arm)
    try:
        for ended, ((name, *_), fault) in enumerate(runner.run(_run_arm, waiting), 1):
            watched.stop_if_cancelled()  # An arm in this process takes the interruption for its own.
            if fault and stopped_server(current_workspace()):
                raise fault  # The next arm would undo a `lineal down`.
            if fault:
                batch.faults[name] = _cause(fault)
                log.warning("%s failed: %s", name, batch.faults[name])
                if isinstance(fault, WorkerLost):
                    announce(name, None, RunError(batch.faults[name]))
            else:
                log.info("%s is done (%d of %d)", name, ended, len(batch.arms))
            for arm in blocked:
                if arm.parent == name:
                    queue(arm)
    finally:
        runner.close()
    if batch.faults:
        raise _ArmsFailed(f"These arms did not finish: {', '.join(batch.faults)}.")


def run_sweep_flow(name: str, arms: Sequence[Arm], jobs: int) -> dict[str, str]:
    """Returns why each arm that did not finish failed."""
    batch = _Batch(arms)
    with naming_outages(), sweeping(database(), name) as identity, prefect_session():
        tag = f"{SWEEP_TAG}{name}:{identity}"
        with reading() as connection:
            begun = next(filter(None, (find_experiment(connection, arm.name) for arm in arms)), None)
        if begun:
            mark_crashed(begun, tag)
        watched = WatchedRun("sweep", f"sweep {name}", tag, name, None)
        try:
            with watching(current_workspace()), suppress(_ArmsFailed):
                watched.run(lambda: _run_batch(batch, min(jobs, len(arms)), watched))
        except KeyboardInterrupt:
            log.info("The sweep was interrupted. Run the same command again to resume it.")
            raise
        APILogHandler().flush()  # The caller may stop the server before Prefect's next batch is due.
    return batch.faults
