"""Recomputes stored decisions from stored evidence, under a round's own recipe or under a variation."""

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection

from lineal.db.rounds import Round, branch, get_experiment, round_on_branch, rounds_of, unfinished_round
from lineal.db.sessions import turn_off_jit
from lineal.lineage.method import LISTED, Difference, Replayed, extras_of, lineage_of
from lineal.lineage.replay_workers import ReplayWorkers
from lineal.methods.errors import InputError
from lineal.recipes.base import Recipe
from lineal.recipes.keys import flatten, within
from lineal.recipes.loading import revise_recipe
from lineal.workspace.database import reading
from lineal.workspace.progress import progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RoundReplay:
    id: int
    number: int
    state: str
    checked: int
    mismatches: int
    changed: int
    needs_evidence: int


@dataclass(frozen=True)
class Replay:
    experiment: str
    settings: dict[str, Any]
    checked: int
    """Stored rows that were recomputed."""
    mismatches: int
    """Rows that do not follow from their evidence under their own recipe."""
    changed: int
    """Rows that the overrides would change, add or remove."""
    needs_evidence: int
    """Cases that the overrides leave undecided, because they need evidence that the run never gathered."""
    outcomes: dict[str, int]
    mismatched: list[Difference]
    """The mismatches column by column, up to 1,000."""
    changes: list[Difference]
    rounds: list[RoundReplay]


def _refuse_unused_keys(recipe: Recipe, overrides: Mapping[str, Any]) -> None:
    used = getattr(lineage_of(recipe), "REPLAYABLE", None)
    for key in overrides:
        if within(key, recipe.OPERATIONAL) or (used is not None and not within(key, used)):
            choice = f" It can vary {', '.join(used)}." if used else ""
            raise InputError(
                f"No stored decision depends on {key}, so a replay cannot show its effect.{choice} "
                "To try another key, use `lineal fork`."
            )


def _chosen_rounds(
    connection: Connection, experiment: str, number: int | None, round_id: int | None, *, every: bool
) -> list[Round]:
    stored = get_experiment(connection, experiment)
    if round_id is not None:
        if found := [item for item in rounds_of(connection, experiment) if item.id == round_id]:
            return found
        raise InputError(f"The round with the id {round_id} is not one of {experiment}'s.")
    unfinished = unfinished_round(connection, stored.id)
    if number is not None:
        is_next = unfinished is not None and unfinished.number == number
        return [unfinished if unfinished and is_next else round_on_branch(connection, experiment, number)]
    along = [*branch(connection, stored.head_id), *filter(None, [unfinished])]
    if found := rounds_of(connection, experiment) if every else along:
        return found
    raise InputError(f"{experiment} has no round yet. Start it with `lineal run --name {experiment}`.")


def _round_of_unit(connection: Connection, recipe: Recipe, keyword: str, unit_id: int) -> int:
    """The id of the round that holds a unit. `keyword` is the one that named it, and "unit" fits any."""
    method = extras_of(recipe, f"be replayed one {keyword} at a time", "UNIT", "round_of")
    if keyword not in ("unit", method.UNIT):
        flag = method.UNIT if method.UNIT in ("merge", "trajectory") else "unit"
        raise InputError(f"A {recipe.method} experiment has no {keyword}. Use --{flag}.")
    return method.round_of(connection, unit_id)


def _replay_round(
    connection: Connection, stored: Round, overrides: dict[str, Any], only: int | None, workers: ReplayWorkers
) -> Replayed:
    report = Replayed()
    recipe = revise_recipe(stored.stored_recipe, overrides) if overrides else stored.recipe
    method = lineage_of(recipe)
    if only is not None or not hasattr(method, "round_replayer"):
        method.replay_round(connection, stored, recipe, report, only)
        return report
    replayer = method.round_replayer(connection, stored, recipe)
    parts = replayer.parts()
    with progress(
        f"{replayer.counted} of round {stored.number}", sum(part.size for part in parts)
    ) as advance:
        for part, found in zip(parts, workers.reports(replayer, parts, stored, overrides), strict=True):
            report.add(found)
            advance(part.size)
    return report


def _check_hash(connection: Connection, stored: Round, report: Replayed) -> None:
    """Compares the dataset hash, unless a row differs already, which would report one change twice."""
    hashed = getattr(lineage_of(stored.recipe), "dataset_hash", None)
    if hashed and stored.dataset_hash and not report.differing:
        recomputed = {"dataset_hash": hashed(connection, stored)}
        report.compare("rounds", stored.id, {"dataset_hash": stored.dataset_hash}, recomputed)


def replay(
    experiment: str,
    *,
    round_number: int | None = None,
    round_id: int | None = None,
    merge: int | None = None,
    trajectory: int | None = None,
    unit: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    workers: int | None = None,
) -> Replay:
    """Replays every round that the experiment made or inherited, or one round, merge or trajectory.

    `unit` is the id of whatever kind of row the method replays alone, as `merge` and `trajectory` are.
    With `overrides`, which map dotted recipe keys to values, it replays the head's branch twice: as it was,
    and with them. Nothing is ever written.

    A replay that takes more than a few seconds uses up to `workers` processes, by default one for each core.
    They import your own method or rule from its file, and would miss what you have changed in memory. So a
    round that names one stays in this process unless you give `workers`.
    """
    if workers is not None and workers < 1:
        raise InputError(f"The number of workers must be at least 1, not {workers}.")
    if sum(choice is not None for choice in (round_number, round_id, merge, trajectory, unit)) > 1:
        raise InputError("Choose one of a round's number, a round's id, a merge, a trajectory and a unit.")
    overrides = flatten(overrides or {})
    units = {"merge": merge, "trajectory": trajectory, "unit": unit}
    keyword = next((name for name, given in units.items() if given is not None), "unit")
    only = units[keyword]
    with reading() as connection, closing(ReplayWorkers(connection, workers)) as pool:
        turn_off_jit(connection)
        recipe = revise_recipe(get_experiment(connection, experiment).recipe, overrides)
        _refuse_unused_keys(recipe, overrides)
        if only is not None:
            round_id = _round_of_unit(connection, recipe, keyword, only)
        chosen = _chosen_rounds(connection, experiment, round_number, round_id, every=not overrides)
        varied = [revise_recipe(item.stored_recipe, overrides) for item in chosen]
        own = []
        others = []
        for item, variation in zip(chosen, varied, strict=True):
            if item.rules_version not in (recipe.RULES_VERSION, *recipe.EARLIER_RULES):
                log.warning(
                    "Round %d ran with version %d of the rules, and this is %d. Expect mismatches.",
                    item.number,
                    item.rules_version,
                    recipe.RULES_VERSION,
                )
            own.append(_replay_round(connection, item, {}, only, pool))
            if only is None:
                _check_hash(connection, item, own[-1])
            differs = variation != item.recipe
            others.append(_replay_round(connection, item, overrides, only, pool) if differs else Replayed())
    return _summed(experiment, overrides, chosen, own, others)


def _summed(
    experiment: str,
    overrides: dict[str, Any],
    chosen: list[Round],
    own: list[Replayed],
    others: list[Replayed],
) -> Replay:
    rounds = [
        RoundReplay(
            item.id, item.number, item.state, was.checked, was.differing, now.differing, now.needs_evidence
        )
        for item, was, now in zip(chosen, own, others, strict=True)
    ]
    return Replay(
        experiment,
        overrides,
        checked=sum(item.checked for item in rounds),
        mismatches=sum(item.mismatches for item in rounds),
        changed=sum(item.changed for item in rounds),
        needs_evidence=sum(item.needs_evidence for item in rounds),
        outcomes=dict(sum((report.outcomes for report in others), Counter[str]()).most_common()),
        mismatched=[found for report in own for found in report.differences][:LISTED],
        changes=[found for report in others for found in report.differences][:LISTED],
        rounds=rounds,
    )
