"""Compares two checkpoints: how they were made, and whether their results differ by more than noise."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from sqlalchemy import Connection

from lineal.db.checkpoints import resolve_checkpoint
from lineal.db.experiments import pinned_components
from lineal.db.metrics import read_measurements, read_metrics
from lineal.db.rounds import EVALUATOR, Round, branch, get_experiment, get_round, measured_on, round_on_branch
from lineal.methods.errors import InputError
from lineal.methods.statistics import Estimate, mean_estimate, paired_difference
from lineal.recipes.base import Recipe
from lineal.recipes.keys import difference, within
from lineal.recipes.loading import revise_recipe
from lineal.workspace.database import reading

Verdict = Literal[
    "higher", "lower", "within noise", "luck of the seed", "identical", "too few items", "not paired"
]
_Results = dict[tuple[str, str], dict[str, float]]


@dataclass(frozen=True)
class Side:
    reference: str
    round_id: int
    round_number: int
    label: str | None
    dataset_hash: str | None
    attempt: int
    measured_on: list[str]


@dataclass(frozen=True)
class Changed:
    key: str
    a: Any
    b: Any


@dataclass(frozen=True)
class Metric:
    name: str
    a: Estimate | None
    b: Estimate | None
    difference: Estimate | None
    """B minus A, item by item, where both were measured on the same held-out set with the same settings."""
    verdict: Verdict
    """How B compares with A."""


@dataclass(frozen=True)
class Comparison:
    a: Side
    b: Side
    shared_round: int | None
    """The number of the last round that both descend from."""
    confidence: float
    recipe: list[Changed]
    components: list[Changed]
    metrics: list[Metric]
    earlier: list[Changed]
    """Other differences, between their earlier rounds."""
    only_seeds: bool
    """Whether they were made in the same way, from different seeds."""


def _resolve(connection: Connection, reference: str) -> tuple[Round, Recipe]:
    """A fork that has made no round yet is shown with the recipe that it will use."""
    if "@" not in reference and get_experiment(connection, reference).recorded_by == EVALUATOR:
        evaluation = round_on_branch(connection, reference)
        return evaluation, evaluation.recipe
    checkpoint = resolve_checkpoint(connection, reference)
    found = get_round(connection, checkpoint.round_id)
    if found.checkpoint_id != checkpoint.id:
        raise InputError(
            f"No round ended with {checkpoint.label}, so it has no metrics. Name a round: EXP@0."
        )
    if "@" not in reference and found.experiment != reference:
        return found, revise_recipe(get_experiment(connection, reference).recipe)
    return found, found.recipe


def _changed_components(connection: Connection, first: Round, second: Round) -> list[Changed]:
    """The pinned inputs that differ. Between round 0 and a later round, only the roles of both count."""
    a = sorted(pinned_components(connection, first.id))
    b = sorted(pinned_components(connection, second.id))
    roles_a = {role for role, _, _ in a}
    roles_b = {role for role, _, _ in b}
    changed = []
    for role in sorted(roles_a | roles_b if bool(first.number) == bool(second.number) else roles_a & roles_b):
        sides = [{key: f"{name} [{key[:12]}]" for its, key, name in side if its == role} for side in (a, b)]
        if sides[0].keys() != sides[1].keys():
            changed.append(Changed(role, *(", ".join(side.values()) or None for side in sides)))
    if first.rules_version != second.rules_version:
        changed.append(Changed("version of the rules", first.rules_version, second.rules_version))
    return changed


def _changed_keys(a: Recipe, b: Recipe) -> list[Changed]:
    keys = difference(a.model_dump(mode="json"), b.model_dump(mode="json"))
    return [Changed(key, *pair) for key, pair in keys.items()]


def _affecting_results(changes: list[Changed], recipe: Recipe) -> list[Changed]:
    return [item for item in changes if not within(item.key, ("seed", *recipe.OPERATIONAL))]


def _earlier_changes(
    connection: Connection, pairs: list[tuple[Round, Round]], known: list[Changed]
) -> list[Changed]:
    """Lists each difference that is not `known` once, under the first round that has it."""
    found = []
    for one, other in pairs:
        changes = [
            *_affecting_results(_changed_keys(one.recipe, other.recipe), one.recipe),
            *_changed_components(connection, one, other),
        ]
        found += [
            replace(item, key=f"round {one.number}: {item.key}") for item in changes if item not in known
        ]
        known = [*known, *changes]
    return found


def _side(connection: Connection, reference: str, item: Round) -> Side:
    held_out = measured_on(connection, item.id)
    return Side(reference, item.id, item.number, item.label, item.dataset_hash, item.attempt, held_out)


def _verdict(change: Estimate, *, identical: bool, only_seeds: bool) -> Verdict:
    if identical:
        return "identical"
    if change.low is None or change.high is None:
        return "too few items"
    if change.low <= 0 <= change.high:
        return "within noise"
    if only_seeds:
        return "luck of the seed"
    return "higher" if change.low > 0 else "lower"


def _paired(a: _Results, b: _Results, confidence: float, *, only_seeds: bool) -> dict[str, Metric]:
    """Compares each shared metric item by item. If several suites have it, the largest one is used."""
    found = {}
    for key in sorted(a.keys() & b.keys(), key=lambda key: (len(a[key]), key)):
        if change := paired_difference(a[key], b[key], confidence):
            items = sorted(a[key].keys() & b[key].keys())
            first, second = ([side[key][item] for item in items] for side in (a, b))
            means = mean_estimate(first, confidence), mean_estimate(second, confidence)
            verdict = _verdict(change, identical=first == second, only_seeds=only_seeds)
            found[key[0]] = Metric(key[0], *means, change, verdict)
    return found


def compare(a: str, b: str, confidence: float = 0.95) -> Comparison:
    """Compares the checkpoints with the references `a` and `b`: their recipes, inputs and held-out results.

    Results on the same held-out set are compared item by item, with intervals at the level `confidence`.
    """
    if not 0.5 < confidence < 1:
        raise InputError(f"The confidence must lie between 0.5 and 1, as 0.95 does; {confidence} does not.")
    with reading() as connection:
        first, recipe_a = _resolve(connection, a)
        second, recipe_b = _resolve(connection, b)
        if recipe_a.method != recipe_b.method:
            raise InputError(
                f"{a} is {recipe_a.method} and {b} is {recipe_b.method}, so they share no metric."
            )
        ancestors = list(zip(branch(connection, first.id), branch(connection, second.id), strict=False))
        shared = max((one.number for one, other in ancestors if one.id == other.id), default=None)
        apart = [(one, other) for one, other in ancestors if one.id != other.id]
        keys = _changed_keys(recipe_a, recipe_b)
        components = _changed_components(connection, first, second)
        earlier = _earlier_changes(connection, apart, [*keys, *components])
        alike = first.number == second.number and not _earlier_changes(connection, apart, [])
        only_seeds = alike and not first.of_evaluation and any(one.seed != other.seed for one, other in apart)
        before = read_measurements(connection, first.id)
        after = read_measurements(connection, second.id)
        paired = _paired(before, after, confidence, only_seeds=only_seeds)
        figures = read_metrics(connection, [first.id, second.id])
        sides = _side(connection, a, first), _side(connection, b, second)
    names = {name for side in figures.values() for name in side if not name.startswith("baseline/")}
    metrics = [
        paired.get(name)
        or Metric(name, figures[first.id].get(name), figures[second.id].get(name), None, "not paired")
        for name in sorted(
            names | paired.keys(), key=lambda name: (name != recipe_a.HEADLINE, name not in paired, name)
        )
    ]
    return Comparison(*sides, shared, confidence, keys, components, metrics, earlier, only_seeds)
