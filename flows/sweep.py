"""Runs every setting of a grid under several seeds, and compares them: what `lineal sweep` does."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lineal.db.experiments import IMAGE_ROLE, changed_components, check_name, pinned_components
from lineal.flows.arms import try_arms
from lineal.flows.method import Component, method_of
from lineal.lineage.arms import (
    Arm,
    ArmState,
    arm_state,
    check_jobs,
    operational_changes,
    refuse_stale,
    rounds_made,
    stale_error,
)
from lineal.lineage.sweep_results import SettingResult, plot_differences, tabulate
from lineal.methods.errors import InputError
from lineal.recipes.base import Recipe
from lineal.recipes.grid import Grid, Setting, check_comparable, expand, first_round_part, slug, title
from lineal.recipes.keys import check_values, flatten
from lineal.recipes.loading import load_recipe, revise_recipe
from lineal.workspace.database import has_database, reading, reopen_database
from lineal.workspace.progress import progress
from lineal.workspace.settings import current_workspace

MOST_JOBS = 256


@dataclass(frozen=True)
class SweptArm:
    name: str
    """Its experiment."""
    setting: dict[str, Any]
    """For a start, only the keys that may change round 0."""
    seed: int
    start: str | None
    """The experiment whose round 0 it shares. None for such a start itself."""
    state: ArmState
    error: str | None


@dataclass(frozen=True)
class Sweep:
    name: str
    metric: str
    seeds: list[int]
    arms: list[SweptArm]
    """The starts, and then each setting's arms."""
    results: list[SettingResult]
    """One for each setting. A dry run has none."""
    notes: list[str]
    """What the seeds vary, and what they do not."""
    plot: Path | None

    @property
    def failed(self) -> list[SweptArm]:
        return [arm for arm in self.arms if arm.state == "failed"]


@dataclass(frozen=True)
class _Layout:
    settings: list[Setting]
    starts: list[Arm]
    arms: list[list[Arm]]
    """Each setting's, in the order of their seeds."""
    setting_of: dict[str, Setting]

    @property
    def every(self) -> list[Arm]:
        """Seed by seed, so that an unfinished sweep has tried every setting."""
        return [*self.starts, *(arm for of_seed in zip(*self.arms, strict=True) for arm in of_seed)]


def _lay_out(name: str, recipe: str, grid: Grid, overrides: Mapping[str, Any], seeds: int) -> _Layout:
    """Every start has the recipe's own seed, since round 0 may draw the held-out items from it."""
    settings = expand(grid, overrides, seeds)
    recipes = [load_recipe(recipe, {**overrides, **setting}) for setting in settings]
    check_comparable(settings, recipes)
    tags = (f"sweep:{name}",)
    starts: dict[str, Arm] = {}
    layout = _Layout(settings, [], [], {})

    def add(setting: Setting, suffix: str, keys: Setting, rounds: int | None, parent: str | None) -> Arm:
        own_name = "-".join(filter(None, (name, slug(setting), suffix)))
        if own_name in layout.setting_of:
            other = title(layout.setting_of[own_name])
            raise InputError(f"{other} and {title(setting)} would both be named {own_name}.")
        check_name(own_name)
        layout.setting_of[own_name] = setting
        return Arm(own_name, recipe, {**overrides, **keys}, rounds, parent, tags)

    for setting, resolved in zip(settings, recipes, strict=True):
        part = first_round_part(setting, resolved)
        if title(part) not in starts:
            starts[title(part)] = add(part, "start", setting, 0, None)
        parent = starts[title(part)].name
        numbers = range(resolved.seed, resolved.seed + seeds)
        layout.arms.append([add(setting, f"seed{n}", setting | {"seed": n}, None, parent) for n in numbers])
    layout.starts.extend(starts.values())
    return layout


class _Inputs:
    """The inputs of rounds as they are now. Each recipe's are checked once."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, int], list[Component]] = {}

    def of(self, recipe: Recipe, number: int) -> list[Component]:
        key = (recipe.model_dump_json(exclude={"gate"}), min(number, 1))  # Later rounds need what 1 needs.
        if key not in self._found:
            recipe.runner.check_installed()
            self._found[key] = method_of(recipe).components(recipe, key[1])
        return self._found[key]

    def change(self, arm: Arm) -> str:
        """How the inputs of the arm's own rounds differ from the present ones."""
        for made in rounds_made(arm.name)[bool(arm.parent) : arm.last_round + 1]:
            if made.rules_version != made.recipe.RULES_VERSION:
                return f"the method's rules: version {made.rules_version} -> {made.recipe.RULES_VERSION}"
            with reading() as connection:
                pinned = pinned_components(connection, made.id)
            moved = operational_changes(made.stored_recipe, arm.resolved)
            now = self.of(revise_recipe(made.stored_recipe, moved), made.number)
            roles = {role for role, _, _ in (*pinned, *now) if not role.startswith(IMAGE_ROLE)}
            if changes := changed_components(pinned, now, roles):
                return "; ".join(changes)
        return ""


def _check(layout: _Layout, inputs: _Inputs) -> None:
    """Refuses bad inputs, arms that would be measured on different sets, and stored arms of another kind."""
    first = layout.arms[0][0]
    stored = has_database()
    if stored:
        reopen_database()
    for arm in layout.every:
        refuse_stale(arm)
    with progress("Arms checked", len(layout.every)) as advance:
        for arm in layout.every:
            own = inputs.of(arm.resolved, 1 if arm.parent else 0)
            firsts = inputs.of(first.resolved, 1)
            held_out = {one.role for one in (*own, *firsts) if one.role.startswith(("validation", "test"))}
            if arm.parent and (changes := changed_components(firsts, own, held_out)):
                raise InputError(
                    f"{first.name} and {arm.name} would be measured on different held-out sets "
                    f"({'; '.join(changes)}), so they could not be compared item by item."
                )
            if stored and (change := inputs.change(arm)):
                raise stale_error(arm, change)
            advance(1)


def _notes(layout: _Layout, seeds: Sequence[int]) -> list[str]:
    if len(seeds) > 1:
        notes = [
            f"The seeds {seeds[0]} to {seeds[-1]} vary the sampling and training from round 1 on. They vary "
            "neither round 0 nor the held-out items."
        ]
    else:
        notes = ["With one seed, an interval covers only the choice of items, and not the luck of training."]
    if len(layout.starts) == 1:
        return [*notes, "All arms share one round 0, so the differences hold for that start."]
    keys = " and ".join(layout.setting_of[layout.starts[0].name])
    return [
        *notes,
        f"Round 0 may depend on {keys}, so there are {len(layout.starts)} starts. Each is trained once, so a "
        "difference between two starts holds their luck too, and no interval covers that.",
    ]


def _plot_path(plot: str | Path | None) -> Path | None:
    if plot is None:
        return None
    path = Path(os.path.abspath(os.path.expanduser(plot)))
    if path.suffix.lower() != ".png" or os.path.isdir(path):
        raise InputError(f"The plot is a PNG file, so {path} cannot be it. Give a name that ends in .png.")
    if not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise InputError(f"The plot cannot be written, since {path.parent} is no folder of yours.")
    return path


def sweep(
    recipe: str | Path,
    grid: Grid,
    *,
    seeds: int = 3,
    name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    jobs: int = 1,
    metric: str | None = None,
    plot: str | Path | None = None,
    dry_run: bool = False,
) -> Sweep:
    """Runs each combination of the values in `grid` under `seeds` seeds, and compares it with the first.

    `grid` maps recipe keys to lists of values. Each arm is a fork whose name starts with `name`, which is by
    default the recipe's name and `-sweep`. `jobs` arms run at a time; with more than one, call this under
    `if __name__ == "__main__"`. The same call resumes. An arm that fails raises nothing: it is in `failed`.

    `metric` is by default the method's headline metric, and `plot` a PNG file in the workspace. A dry run
    checks the grid and the inputs, and lists the arms.
    """
    if not 1 <= jobs <= MOST_JOBS:
        raise InputError(f"There can be 1 to {MOST_JOBS} jobs, and not {jobs}.")
    check_values(overrides or {}, "The settings")
    path = _plot_path(plot)
    name = f"{Path(recipe).stem}-sweep" if name is None else name
    layout = _lay_out(name, str(recipe), grid, flatten(overrides or {}), seeds)
    numbers = [arm.resolved.seed for arm in layout.arms[0]]
    metric = metric or layout.starts[0].resolved.HEADLINE
    check_jobs(layout.every, jobs)
    _check(layout, inputs := _Inputs())
    faults: dict[str, str] = {}
    results = []
    if not dry_run:
        faults = try_arms(layout.every, jobs, name)
        for arm in layout.every:
            if change := inputs.change(arm):
                faults.setdefault(arm.name, f"Its input changed while the sweep ran ({change}).")
            elif arm.parent in faults:
                faults.setdefault(arm.name, f"Its round 0 is that of {arm.parent}, which failed.")
            elif arm_state(arm) != "done":
                faults.setdefault(arm.name, "It was deleted, renamed or rolled back while the sweep ran.")
        results = tabulate(layout.settings, layout.arms, metric, faults)
        path = path or current_workspace().folder("sweeps") / f"{name}.png"
        plot_differences(results, metric, path)
    arms = [
        SweptArm(
            arm.name,
            layout.setting_of[arm.name],
            arm.resolved.seed,
            arm.parent,
            "failed" if arm.name in faults else arm_state(arm),
            faults.get(arm.name),
        )
        for own in (layout.starts, *layout.arms)
        for arm in own
    ]
    return Sweep(name, metric, numbers, arms, results, _notes(layout, numbers), None if dry_run else path)
