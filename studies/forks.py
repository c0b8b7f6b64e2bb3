"""Runs many short forks in processes that live on, since starting Lineal anew would take a fifth of each."""

from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from lineal.flows.run import run
from lineal.lineage.fork import fork
from lineal.recipes.loading import load_recipe
from studies.arms import Arm, by_round, refuse_stale


def _rounds_made(arm: Arm) -> int:
    return len(by_round(arm.name, "reward"))


def _last_round(arm: Arm) -> int:
    return load_recipe(arm.recipe, arm.settings).rounds if arm.rounds is None else arm.rounds


def _finish(arm: Arm) -> None:
    if arm.parent and not _rounds_made(arm):
        fork(arm.parent, arm.name, at=0)
    # An arm that collapses is a result, and must be measured.
    run(
        arm.recipe, name=arm.name, rounds=_last_round(arm), overrides={**arm.settings, "gate.collapse": False}
    )


def finish_arms(arms: Sequence[Arm], jobs: int = 1) -> None:
    """Skips the arms that are finished, and resumes the others. One job runs in this process."""
    for arm in arms:
        refuse_stale(arm)
    waiting = [arm for arm in arms if _rounds_made(arm) <= _last_round(arm)]
    if jobs == 1:
        for arm in waiting:
            _finish(arm)
        return
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        list(pool.map(_finish, waiting))
