"""Creates experiments and rounds, and records or refuses a change to their recipe or components."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row, exc, func, select, update
from sqlalchemy.dialects.postgresql import insert

from lineal.db.bulk import storable
from lineal.db.rounds import (
    Round,
    get_experiment,
    get_round,
    record_event,
    rounds_of,
    set_round,
    unfinished_round,
)
from lineal.db.tables import components, deletions, events, experiments, rounds, training_runs
from lineal.methods.errors import InputError
from lineal.methods.hashing import derive_seed
from lineal.recipes.base import Recipe
from lineal.recipes.keys import describe, difference, flatten, paths, within
from lineal.recipes.loading import revise_recipe

Pinned = Sequence[tuple[str, str, str]]
"""Components, each as role, identity and name."""
IMAGE_ROLE = "image "
"""The start of an image's role. A round pins its images itself, and keeps to them when it resumes."""


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", name):
        raise InputError(
            f"{name!r} cannot name an experiment. Use up to 100 letters, digits, '-', '_' and '.', "
            "starting with a letter or digit."
        )


def _refuse_half_deleted(connection: Connection, name: str) -> None:
    """Call it after taking the name, which waits for a deletion that is under way."""
    if connection.scalar(select(deletions.c.name).filter_by(name=name)):
        raise InputError(
            f"The deletion of an earlier {name} is unfinished. Finish it with `lineal delete {name}`, "
            "or choose another name."
        )


def present_name(connection: Connection, name: str) -> str:
    """Follows a rename, if no experiment has this name now. So a recipe that names one need not change."""
    if connection.scalar(select(experiments.c.id).filter_by(name=storable(name))):
        return name
    renamed = (events.c.kind == "renamed") & (func.split_part(events.c.detail, " -> ", 1) == storable(name))
    query = select(experiments.c.name).join(events, events.c.experiment_id == experiments.c.id).where(renamed)
    return connection.scalar(query.order_by(events.c.id.desc()).limit(1)) or name


def _refuse_spoken_for(connection: Connection, name: str, taker: str | None = None) -> None:
    """Refuses the former name of an experiment while a recipe still means that one by it."""
    if (meant := present_name(connection, name)) in (name, taker):
        return
    naming = experiments.c.recipe.contains({"warm_start": {"experiments": [name]}})
    if user := connection.scalar(select(func.min(experiments.c.name)).where(naming)):
        raise InputError(
            f"{user} has {name} in warm_start.experiments, and means the experiment that is now {meant}. "
            "Choose another name."
        )


def create_experiment(
    connection: Connection, name: str, recipe: Recipe, overrides: Mapping[str, Any], **columns: object
) -> int | None:
    """Returns the new experiment's id, or None if the name is taken."""
    check_name(name)
    _refuse_spoken_for(connection, name)
    row = insert(experiments).values(
        name=name,
        method=recipe.method,
        recipe=recipe.model_dump(mode="json"),
        overrides=dict(overrides),
        **columns,
    )
    made: int | None = connection.scalar(row.on_conflict_do_nothing().returning(experiments.c.id))
    _refuse_half_deleted(connection, name)
    return made


def lock_experiment(connection: Connection, name: str) -> Row[Any]:
    """Reads the experiment, and keeps its row from changing until this transaction ends. A run may go on."""
    connection.execute(
        select(experiments.c.id).filter_by(name=storable(name)).with_for_update(key_share=True)
    )
    return get_experiment(connection, name)


def set_experiment(connection: Connection, experiment_id: int, **columns: object) -> None:
    connection.execute(update(experiments).filter_by(id=experiment_id).values(**columns))


def rename_experiment(connection: Connection, experiment: Row[Any], name: str) -> None:
    old = experiment.name
    _refuse_spoken_for(connection, name, old)
    try:
        renaming = update(experiments).filter_by(id=experiment.id, name=old).values(name=name)
        if name == old or not connection.execute(renaming).rowcount:
            raise InputError(f"{old} has that name already, or has just been renamed.")
    except exc.IntegrityError:
        raise InputError(f"There is an experiment {name} already. Choose another name.") from None
    _refuse_half_deleted(connection, name)
    # A fork that shares no round is tied to its parent only by the name in this event.
    of_its_forks = (events.c.kind == "forked") & (func.split_part(events.c.detail, ";", 1) == f"from {old}")
    rest = func.substr(events.c.detail, len(f"from {old}") + 1, type_=events.c.detail.type)
    later = events.c.happened_at > experiment.created_at  # An earlier one names a deleted namesake.
    connection.execute(update(events).where(of_its_forks, later).values(detail=f"from {name}" + rest))
    its_runs = training_runs.c.round_id.in_(select(rounds.c.id).filter_by(experiment_id=experiment.id))
    connection.execute(update(training_runs).where(its_runs).values(mirrored_at=None))
    record_event(connection, experiment.id, "renamed", f"{old} -> {name}")


def recipe_changes(old: Mapping[str, Any], new: Recipe) -> dict[str, tuple[Any, Any]]:
    """Compares after filling in defaults, so that a key which a later release adds is not a change."""
    return difference(revise_recipe(old).model_dump(mode="json"), new.model_dump(mode="json"))


def lasting_defaults(connection: Connection, experiment: Row[Any]) -> dict[str, Any]:
    """Gives the earlier defaults and meanings that an older experiment still has, so that it keeps them."""
    recipe = revise_recipe(experiment.recipe)
    kept = recipe.kept_meanings(flatten(experiment.recipe))
    if not any(item.rules_version in recipe.EARLIER_RULES for item in rounds_of(connection, experiment.name)):
        return kept
    values = flatten(recipe.model_dump(mode="json"))
    return kept | {key: old for key, old in recipe.EARLIER_DEFAULTS.items() if values[key] == old}


def _changed_paths(changes: Mapping[str, tuple[Any, Any]], recipe: Recipe) -> set[str]:
    """The changed keys that hold paths. Only the files' hashes can tell whether the content changed too."""
    holders = {re.sub(r"\.\d+$", "", key) for key, _ in paths(recipe)}
    return {key for key, (old, _) in changes.items() if key in holders and old}


def _still_there(old: str | list[str]) -> bool:
    return all(map(os.path.exists, [old] if isinstance(old, str) else old))


def refuse_fixed_changes(old: Mapping[str, Any], recipe: Recipe) -> None:
    """Refuses a change to a key that only round 0 reads, since it would have no effect."""
    changes = recipe_changes(old, recipe)
    # Later rounds do not hash these files, so one has moved only if it is gone from where it was.
    moved = {key for key in _changed_paths(changes, recipe) if not _still_there(changes[key][0])}
    if fixed := {k: v for k, v in changes.items() if within(k, ("method", *recipe.FIXED)) and k not in moved}:
        raise InputError(
            f"Round 0 has settled {describe(fixed)}, so this change would have no effect. "
            "Start a new experiment with --name."
        )


def _advice_to_discard(unfinished: Round) -> str:
    discard = f"lineal rollback {unfinished.experiment} --discard"
    return f"Put it back to resume, or give up that round with `{discard}`."


def _prepare_tables(connection: Connection, recipe: Recipe) -> None:
    if recipe.TABLES:
        from lineal.db.differences import prepare_own_tables  # Alembic is slow to import.

        prepare_own_tables(connection, recipe.TABLES)


def adopt_recipe(
    connection: Connection, experiment: Row[Any], recipe: Recipe, overrides: Mapping[str, Any]
) -> dict[str, tuple[Any, Any]]:
    """Makes this the experiment's recipe and records the change, or refuses it. Returns what changed."""
    if experiment.method != recipe.method:
        raise InputError(
            f"{experiment.name} is a {experiment.method} experiment. Give this one another --name."
        )
    _prepare_tables(connection, recipe)
    if experiment.head_id is not None:
        refuse_fixed_changes(experiment.recipe, recipe)
    changes = recipe_changes(experiment.recipe, recipe)
    dumped = recipe.model_dump(mode="json")
    if unfinished := unfinished_round(connection, experiment.id):
        harmless = (*recipe.OPERATIONAL, *_changed_paths(changes, recipe))
        if material := {key: change for key, change in changes.items() if not within(key, harmless)}:
            raise InputError(
                f"Round {unfinished.number} of {experiment.name} is unfinished, and the recipe has changed "
                f"since it began ({describe(material)}). {_advice_to_discard(unfinished)}"
            )
        set_round(connection, unfinished.id, recipe=dumped)
    if changes:
        record_event(connection, experiment.id, "recipe_changed", describe(changes))
    connection.execute(
        update(experiments)
        .where(experiments.c.id == experiment.id)
        .values(recipe=dumped, overrides=dict(overrides))
    )
    return changes


def note_recipe_file(
    connection: Connection, experiment_id: int, file: Path | None, keys: Mapping[str, Any] | None
) -> None:
    seen = {"recipe_file": storable(str(file)) if file else None, "recipe_file_keys": keys}
    connection.execute(update(experiments).where(experiments.c.id == experiment_id).values(seen))


def pinned_components(connection: Connection, round_id: int) -> list[tuple[str, str, str]]:
    query = select(components.c.role, components.c.identity, components.c.name).where(
        components.c.round_id == round_id
    )
    return [(role, identity, name) for role, identity, name in connection.execute(query)]


def _name_each(names: Mapping[str, str], but: Mapping[str, str]) -> str:
    return ", ".join(f"{names[key]} [{key[:12]}]" for key in sorted(names.keys() - but.keys())) or "nothing"


def changed_components(before: Pinned, now: Pinned, roles: Iterable[str]) -> list[str]:
    """Describes each of these roles whose content differs."""
    found = []
    for role in sorted(roles):
        old = {identity: name for its_role, identity, name in before if its_role == role}
        new = {identity: name for its_role, identity, name in now if its_role == role}
        if old.keys() != new.keys():
            found.append(f"{role}: {_name_each(old, but=new)} -> {_name_each(new, but=old)}")
    return found


def open_round(
    connection: Connection, experiment: Row[Any], recipe: Recipe, pinned: Pinned
) -> tuple[Round, str]:
    """Resumes the unfinished round, or starts the one after the head. Also describes changed components."""
    _prepare_tables(connection, recipe)
    if unfinished := unfinished_round(connection, experiment.id):
        before = pinned_components(connection, unfinished.id)
        roles = {role for role, _, _ in (*before, *pinned) if not role.startswith(IMAGE_ROLE)}
        changed = changed_components(before, pinned, roles)
        if unfinished.rules_version not in (recipe.RULES_VERSION, *recipe.EARLIER_RULES):
            changed.append(
                f"the method's rules: version {unfinished.rules_version} -> {recipe.RULES_VERSION}"
            )
        if changed:
            raise InputError(
                f"Round {unfinished.number} of {experiment.name} is unfinished, and its input has changed "
                f"since it began ({'; '.join(changed)}). {_advice_to_discard(unfinished)}"
            )
        return unfinished, ""
    number = next_number(connection, experiment)
    # Inherited rounds count too, or a fork that is rolled back past one would draw its samples again.
    earlier = [item.attempt for item in rounds_of(connection, experiment.name) if item.number == number]
    attempt = 1 + max(earlier, default=0)
    row = insert(rounds).values(
        experiment_id=experiment.id,
        parent_id=experiment.head_id,
        number=number,
        attempt=attempt,
        state="running",
        recipe=recipe.model_dump(mode="json"),
        seed=derive_seed(recipe.seed, number, attempt),
        rules_version=recipe.RULES_VERSION,
        lineal_version=version("lineal"),
    )
    round_id = connection.execute(row.returning(rounds.c.id)).scalar_one()
    for role, identity, name in pinned:
        values = {"round_id": round_id, "role": role, "identity": identity, "name": storable(name)}
        connection.execute(insert(components).values(values).on_conflict_do_nothing())
    before = pinned_components(connection, experiment.head_id) if experiment.head_id else []
    shared_roles = {role for role, _, _ in before} & {role for role, _, _ in pinned}
    if change := "; ".join(changed_components(before, pinned, shared_roles)):
        record_event(connection, experiment.id, "components_changed", change, round_id=round_id)
    return get_round(connection, round_id), change


def next_number(connection: Connection, experiment: Row[Any] | None) -> int:
    return get_round(connection, experiment.head_id).number + 1 if experiment and experiment.head_id else 0


def abandon_unfinished(connection: Connection, experiment_id: int, reason: str = "") -> Round | None:
    """Marks the unfinished round, if there is one, as abandoned. Its rows are kept."""
    if unfinished := unfinished_round(connection, experiment_id):
        set_round(connection, unfinished.id, state="abandoned")
        record_event(connection, experiment_id, "abandoned", reason, round_id=unfinished.id)
    return unfinished
