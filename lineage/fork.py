"""A fork is a new experiment whose head is a round of another. It copies no rows and no weights."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sqlalchemy import Connection

from lineal.db.checkpoints import manifest
from lineal.db.experiments import check_name, create_experiment, recipe_changes
from lineal.db.locks import keep_files
from lineal.db.rounds import (
    Round,
    branch,
    get_experiment,
    get_round,
    record_event,
    refuse_imported,
    rounds_of,
)
from lineal.lineage.impact import exclusions, uses_in
from lineal.lineage.method import Asked, extras_of
from lineal.lineage.rollback import finished_round
from lineal.lineage.status import ExperimentStatus, experiment_status
from lineal.methods.errors import InputError
from lineal.recipes.base import Exclusions, Recipe
from lineal.recipes.keys import describe, flatten, within
from lineal.recipes.loading import revise_recipe
from lineal.workspace.database import database, reading
from lineal.workspace.mirror import try_mirror

log = logging.getLogger(__name__)


def _last_clean_round(
    connection: Connection, start: Round, wanted: Exclusions, *, chosen: bool
) -> Round | None:
    """The last round up to `start` that did not train on `wanted`, or None if round 0 did.

    If the user has `chosen` the start, it is refused instead of moved.
    """
    along = branch(connection, start.id)
    first = next((item for item in along if uses_in(connection, [item], wanted)), None)
    if first is None and not chosen:
        raise InputError(
            f"Nothing that rounds 0 to {start.number} trained on matches. Check the spelling with "
            f"`lineal impact`, or add --at {start.number} to exclude it from later rounds all the same."
        )
    if first is None:
        return start
    if chosen:
        raise InputError(
            f"Round {first.number} trained on what you exclude, so a fork at round {start.number} would "
            "inherit it. Leave out --at, and the fork starts before that round."
        )
    return along[first.number - 1] if first.number else None


def _pinned_exclusions(experiment: str, named: Round, wanted: Asked) -> Exclusions:
    """Lets the method store what the excluded items hold, so that their copies are excluded too."""
    method = extras_of(named.recipe, "be searched", "find_uses")
    if not hasattr(method, "pin_exclusions"):
        return wanted.exclusions()
    with database().begin() as connection:
        return method.pin_exclusions(connection, rounds_of(connection, experiment), wanted)


def _excluding(recipe: Recipe, wanted: Exclusions) -> dict[str, list[str]]:
    """The keys that add `wanted` to what the recipe excludes already."""
    return {
        f"exclude.{kind}": list(dict.fromkeys([*getattr(recipe.exclude, kind), *items]))
        for kind, items in wanted
        if items
    }


def _refuse_fixed(changes: Mapping[str, tuple[Any, Any]], recipe: Recipe, start: Round | None) -> None:
    fixed = ("method", *(recipe.FIXED if start else ()))
    if refused := {key: change for key, change in changes.items() if within(key, fixed)}:
        raise InputError(
            f"A fork shares round 0, which has settled {describe(refused)}. For this change, start a new "
            "experiment with `lineal run RECIPE --name NEW --set ...`."
        )


def fork(
    experiment: str,
    name: str,
    *,
    at: int | None = None,
    at_id: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    exclude_sources: Iterable[str | Path] = (),
    exclude_records: Iterable[str] = (),
    exclude_phrases: Iterable[str] = (),
) -> ExperimentStatus:
    """Creates the experiment `name`, which shares the rounds of `experiment` up to one of them.

    That round has the number `at` or the id `at_id`, and is by default the head. The fork's recipe is its
    parent's, changed by `overrides`. Continue it with `run(name=name)`.

    The `exclude_` arguments take what `impact` takes, and the fork never trains on that. By default it then
    starts at the last round that did not either. If round 0 did, the fork shares no round.
    """
    check_name(name)
    if at is not None and at_id is not None:
        raise InputError("Give a round's number or its id, not both.")
    given = flatten(overrides or {})
    start = None
    with reading() as connection:
        parent = get_experiment(connection, experiment)
        refuse_imported(parent, "fork from")
        revised = revise_recipe(parent.recipe, given)
        start = named = finished_round(connection, experiment, at, at_id)
        wanted = exclusions(connection, exclude_sources, exclude_records, exclude_phrases)
        if wanted != Asked():
            start = _last_clean_round(connection, named, wanted, chosen=(at, at_id) != (None, None))
    if wanted != Asked():
        given |= _excluding(revised, _pinned_exclusions(experiment, named, wanted))
    recipe = revise_recipe(parent.recipe, given)
    changes = recipe_changes(parent.recipe, recipe)
    _refuse_fixed(changes, recipe, start)
    values = flatten(recipe.model_dump(mode="json"))  # With paths made absolute.
    kept = {key: values.get(key, value) for key, value in (parent.overrides | given).items()}
    _create(name, recipe, kept, start, f"from {experiment}" + (f"; {describe(changes)}" if changes else ""))
    if start is None:
        log.warning(
            "Round 0 trained on what you exclude, so %s shares no checkpoint with %s. "
            "`lineal run --name %s` trains it from the start.",
            *(name, experiment, name),
        )
    return experiment_status(name)


def fork_first_round(experiment: str, name: str, recipe: Recipe, overrides: Mapping[str, Any]) -> None:
    """Forks at round 0 with exactly this recipe, whatever the parent's has become since."""
    with reading() as connection:
        start = finished_round(connection, experiment, 0, None)
    changes = recipe_changes(start.stored_recipe, recipe)
    material = {key: change for key, change in changes.items() if not within(key, recipe.OPERATIONAL)}
    _refuse_fixed(material, recipe, start)
    detail = f"from {experiment}" + (f"; {describe(changes)}" if changes else "")
    _create(name, recipe, overrides, start, detail)


def _create(
    name: str, recipe: Recipe, overrides: Mapping[str, Any], start: Round | None, detail: str
) -> None:
    start_id = start.id if start else None
    with database().begin() as connection:
        if start:
            keep_files(connection)  # Waits for a deletion that is under way.
            get_round(connection, start.id)
        made = create_experiment(
            connection, name, recipe, overrides, head_id=start_id, forked_from_id=start_id
        )
        if made is None:
            raise InputError(f"There is an experiment {name} already. Choose another name.")
        if start and start.checkpoint_id:
            manifest(connection, start.checkpoint_id)  # Refuses a round whose weights were freed.
        record_event(connection, made, "forked", detail, round_id=start_id)
    if start:
        try_mirror(name)
