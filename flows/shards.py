"""Runs a stage's shards: those not yet stored, here or on the recipe's runner, within the error budget."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from prefect import Task
from prefect.futures import as_completed
from prefect.task_runners import ProcessPoolTaskRunner, TaskRunner, ThreadPoolTaskRunner

from lineal.db.locks import Claim
from lineal.methods.errors import Outage
from lineal.recipes.base import RunnerSettings
from lineal.tasks.rounds import done_shards, load_round
from lineal.workspace.progress import progress

log = logging.getLogger(__name__)


def task_runner(settings: RunnerSettings) -> TaskRunner[Any]:
    if settings.kind == "local" and settings.workers > 1:
        return ProcessPoolTaskRunner(max_workers=settings.workers)
    return ThreadPoolTaskRunner(max_workers=1)


def _run(task: Task[..., Any], calls: Sequence[tuple[Any, ...]], settings: RunnerSettings) -> Iterator[None]:
    if settings.kind == "local" and settings.workers == 1:
        for call in calls:
            yield task(*call)
        return
    futures = [task.submit(*call) for call in calls]
    for future in as_completed(futures):
        if future.state.is_completed():
            yield None
    for future in futures:  # Only now, so that nothing is still running when a shard is tried again.
        future.result()


def run_shards(
    task: Task[..., Any], claim: Claim, stage: str, count: int, *arguments: Any, title: str
) -> None:
    """Calls `task(claim, number, *arguments)` for each missing shard. It must end in `commit_shard`."""
    settings, done = load_round(claim).recipe.runner, done_shards(claim, stage)
    if len(done) >= count:
        return
    with progress(title, count, len(done)) as advance:
        for retries_left in range(settings.retries, -1, -1):
            calls = [(claim, number, *arguments) for number in range(count) if number not in done]
            if _attempt(_run(task, calls, settings), advance, retries_left):
                return
            done = done_shards(claim, stage)


def _attempt(results: Iterator[None], advance: Callable[[int], None], retries_left: int) -> bool:
    try:
        for _ in results:
            advance(1)
    except Outage as outage:
        if not retries_left:
            raise
        log.warning("%s Trying again.", outage)
        return False
    return True
