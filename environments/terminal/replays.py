"""Runs a fixed list of steps: once, or again with each step left out."""

from collections.abc import Sequence
from pathlib import Path

from lineal.environments.terminal.episode import Episode
from lineal.environments.terminal.results import StepResult, Verdict
from lineal.environments.terminal.task import Task
from lineal.methods.depgpo.settings import SandboxSettings


def run_steps(
    task: Task,
    steps: Sequence[str],
    settings: SandboxSettings,
    cache_dir: Path,
    traced: bool = True,
    with_solution: bool = False,
) -> tuple[list[StepResult], Verdict]:
    """One episode, with every step's result and the verdict."""
    with Episode(task, settings, cache_dir, traced=traced, with_solution=with_solution) as episode:
        return [episode.step(step) for step in steps], episode.verify()


def necessary_steps(
    task: Task, steps: Sequence[str], settings: SandboxSettings, cache_dir: Path, with_solution: bool = False
) -> list[bool | None] | None:
    """For each step, whether the reward falls without it, or None where the verifier then gave no reward.

    The whole result is None if the steps do not pass when run again. Two steps that can each replace the
    other are both unnecessary by this test.
    """

    def reward(kept: Sequence[str]) -> float | None:
        return run_steps(task, kept, settings, cache_dir, False, with_solution)[1].reward

    whole = reward(steps)
    if whole is None or whole <= 0:
        return None
    rewards = (
        reward([*steps[:place], *steps[place + 1 :]]) if step.strip() else whole
        for place, step in enumerate(steps)
    )
    return [None if without is None else without < whole for without in rewards]
