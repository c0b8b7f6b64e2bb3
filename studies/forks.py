"""Runs many short forks in processes that live on, since starting Lineal anew would take a fifth of each."""

import signal
import threading
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context

from lineal.flows.run import run
from lineal.lineage.fork import fork
from lineal.methods.errors import RunError
from lineal.methods.workers import exit_with_parent
from lineal.recipes.loading import load_recipe
from studies.arms import Arm, by_round, refuse_stale


def _rounds_made(arm: Arm) -> int:
    return len(by_round(arm.name, "reward"))


def _last_round(arm: Arm) -> int:
    return load_recipe(arm.recipe, arm.settings).rounds if arm.rounds is None else arm.rounds


def _finish(arm: Arm) -> str | None:
    """What stopped the arm, if anything did. One that collapses is a result, and must be measured."""
    overrides = {**arm.settings, "gate.collapse": False}
    try:
        if arm.parent and not _rounds_made(arm):
            fork(arm.parent, arm.name, at=0)
        run(arm.recipe, name=arm.name, rounds=_last_round(arm), overrides=overrides)
    except RunError as error:
        return f"{arm.name} stopped: {error}"
    return None


def _start_worker() -> None:
    """A worker ends with the study, so that it holds no experiment's lock when the study starts again."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _finish_in_workers(arms: Sequence[Arm], jobs: int) -> list[str | None]:
    try:
        with ProcessPoolExecutor(jobs, get_context("spawn"), _start_worker) as pool:
            return list(pool.map(_finish, arms))
    except BrokenProcessPool:
        raise RunError("A worker was killed, perhaps for memory. Run again, with fewer --jobs.") from None


def finish_arms(arms: Sequence[Arm], jobs: int = 1) -> None:
    """Skips the arms that are finished, and resumes the others. One job runs in this process."""
    for arm in arms:
        refuse_stale(arm)
    waiting = [arm for arm in arms if _rounds_made(arm) <= _last_round(arm)]
    endings = map(_finish, waiting) if jobs == 1 else _finish_in_workers(waiting, jobs)
    if faults := [ending for ending in endings if ending]:
        raise RunError("\n".join(faults))
