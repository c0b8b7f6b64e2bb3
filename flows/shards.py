"""Runs the shards of a stage that are not yet stored, on the recipe's runner, and retries after outages."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from prefect import State, Task
from prefect.client.schemas import TaskRun

from lineal.db.locks import Claim
from lineal.db.rounds import record_event
from lineal.flows.runners import Call, Ending, LocalProcesses, Runner, WorkerLost
from lineal.methods.errors import Outage, RunError
from lineal.recipes.base import RunnerSettings
from lineal.tasks.rounds import commit, done_shards, load_round
from lineal.workspace.progress import progress
from lineal.workspace.settings import masked

log = logging.getLogger(__name__)

MOST_LOSSES = 3
"""Once this many workers have died on one shard, the shard is taken to be the cause and the round stops."""
_runner: ContextVar[Runner] = ContextVar("runner")


@contextmanager
def shard_workers(settings: RunnerSettings) -> Iterator[None]:
    """Inside this block, `run_shards` uses the workers that `settings` asks for. Outside, this process."""
    settings.check_installed()
    if settings.kind == "ray":
        from lineal.flows.runners_ray import RayWorkers

        runner: Runner = RayWorkers(settings)
    else:
        runner = LocalProcesses(settings.workers) if settings.workers > 1 else Runner()
    token = _runner.set(runner)
    try:
        yield
    finally:
        _runner.reset(token)
        runner.close()


def free_gpus(release: Callable[[], None] | None = None) -> None:
    """Ends the workers that hold GPUs, which training may need. Later shards get new workers.

    Given `release`, a module-level function that frees a process's GPU, local workers call it and live on.
    Without workers, this process calls it.
    """
    _runner.get(Runner()).free_gpus(release)


def run_shards(
    task: Task[..., Any], claim: Claim, stage: str, count: int, *arguments: Any, title: str
) -> None:
    """Calls `task(claim, number, *arguments)` for each missing shard. The task must call `commit_shard`."""
    settings = load_round(claim).recipe.runner
    done = done_shards(claim, stage)
    if len(done) >= count:
        return
    retried = task.with_options(retries=settings.retries, retry_condition_fn=partial(_after_outage, claim))
    waiting = deque((claim, number, *arguments) for number in range(count) if number not in done)
    with progress(title, count, len(done)) as advance:
        if fault := _attempt(_runner.get(Runner()).run(retried, waiting), waiting, stage, advance):
            raise fault


def _after_outage(claim: Claim, task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    """Prefect asks this of a failed shard that has retries left. Any other error would only come again."""
    if outage := isinstance(state.data, Outage):
        log.warning("%s Trying again.", masked(state.data))
        with suppress(Exception), commit(claim) as connection:  # A worker's own log is not stored.
            detail = f"{task.name}: {masked(state.data)}"
            record_event(connection, claim.writer.experiment_id, "retried", detail, round_id=claim.round_id)
    return outage


def _attempt(
    endings: Iterator[Ending], waiting: deque[Call], stage: str, advance: Callable[[int], None]
) -> Exception | None:
    """Returns the first fault, if any. After a fault no new shard starts, and the running ones finish."""
    first = None
    losses = Counter[int]()
    for call, fault in endings:
        claim, number = call[:2]
        # A stored shard counts despite a fault. Its worker may have died after the commit, or a worker that
        # was presumed dead may have committed the shard first.
        if fault is None or number in done_shards(claim, stage):
            advance(1)
            continue
        if isinstance(fault, WorkerLost):
            losses[number] += 1
            if losses[number] < MOST_LOSSES:
                if first is None:
                    log.warning("Shard %d of '%s' runs again: %s.", number, stage, fault)
                    waiting.append(call)
                continue
            fault = RunError(
                f"Shard {number} of '{stage}' was lost {MOST_LOSSES} times: {fault}, perhaps for lack of "
                "memory. Lower runner.workers, then run the same command again."
            )
        first = first or fault
        waiting.clear()
    return first
