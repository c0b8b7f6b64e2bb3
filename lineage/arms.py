"""An arm is an experiment that a sweep or a study wants: its recipe, last round and shared round 0."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from sqlalchemy import Connection

from lineal.db.experiments import adopt_recipe, check_name, create_experiment, recipe_changes
from lineal.db.rounds import Round, branch, find_experiment, get_experiment
from lineal.lineage.fork import fork_first_round
from lineal.lineage.notes import tag
from lineal.methods.errors import InputError
from lineal.recipes.base import Recipe
from lineal.recipes.keys import describe, flatten, within
from lineal.recipes.loading import load_recipe, revise_recipe
from lineal.workspace.database import database, has_database, reading

ArmState = Literal["new", "unfinished", "done", "failed"]

NO_GATE = {"gate.enabled": False, "gate.collapse": False}
"""A bad arm is a result. A gate would leave it unmeasured, and each restart would give it another try."""


@dataclass(frozen=True)
class Arm:
    name: str
    recipe: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    rounds: int | None = None
    """Where it stops, if not at its recipe's last round."""
    parent: str | None = None
    """The experiment whose round 0 it shares."""
    tags: tuple[str, ...] = ()

    @cached_property
    def written(self) -> Recipe:
        """The file is read once, so an edit while arms are running changes none of them."""
        return load_recipe(self.recipe, self.settings)

    @cached_property
    def resolved(self) -> Recipe:
        """The recipe under which it runs."""
        return revise_recipe(self.written.model_dump(mode="json"), NO_GATE)

    @property
    def last_round(self) -> int:
        return self.resolved.rounds if self.rounds is None else self.rounds

    def varied(self, suffix: str, settings: Mapping[str, Any], rounds: int | None = None) -> "Arm":
        return Arm(f"{self.name}-{suffix}", self.recipe, {**self.settings, **settings}, rounds)

    def fork(self, suffix: str, settings: Mapping[str, Any]) -> "Arm":
        return replace(self.varied(suffix, settings), parent=self.name)


def rounds_made(experiment: str) -> list[Round]:
    """The head's branch. It is empty if there is no such experiment."""
    with reading() as connection:
        found = find_experiment(connection, experiment)
        return branch(connection, found.head_id) if found else []


def arm_state(arm: Arm) -> ArmState:
    if not has_database():
        return "new"
    with reading() as connection:
        if (found := find_experiment(connection, arm.name)) is None:
            return "new"
        return "done" if len(branch(connection, found.head_id)) > arm.last_round else "unfinished"


def _recipe_change(stored: Mapping[str, Any], arm: Arm, *, settled: bool) -> str:
    """How a stored recipe differs from the arm's. For a `settled` round 0, only its checkpoint matters."""
    wanted = arm.resolved
    harmless = (*wanted.OPERATIONAL, *(wanted.LATER if settled else ()))
    changes = recipe_changes(stored, wanted)
    if "method" in changes:
        return describe({"method": changes["method"]})
    return describe({key: change for key, change in changes.items() if not within(key, harmless)})


def _made_otherwise(connection: Connection, arm: Arm) -> str | None:
    if (stored := find_experiment(connection, arm.name)) is None:
        return None
    if stored.imported:
        return "it is an import or an evaluation"
    made = branch(connection, stored.head_id)
    parent = find_experiment(connection, arm.parent) if arm.parent else None
    if arm.parent and not (made and parent and made[0] in branch(connection, parent.head_id)):
        return f"it is no fork of {arm.parent}"
    recipes = [(one.stored_recipe, not one.number) for one in made[bool(arm.parent) :]]
    if len(made) <= arm.last_round:
        recipes.append((stored.recipe, False))
    for recipe, settled in recipes:
        if change := _recipe_change(recipe, arm, settled=settled):
            return change
    if len(made) - 1 > max(arm.last_round, arm.resolved.rounds):
        return f"it has come to round {len(made) - 1} already"
    return None


def stale_error(arm: Arm, cause: str) -> InputError:
    return InputError(
        f"{arm.name} was made otherwise ({cause}). Choose another --name, or run `lineal delete {arm.name}`."
    )


def refuse_stale(arm: Arm) -> None:
    """`lineal run` would record a changed recipe and do nothing, and old figures would be reported."""
    check_name(arm.name)
    if has_database():
        with reading() as connection:
            if cause := _made_otherwise(connection, arm):
                raise stale_error(arm, cause)


def check_jobs(arms: Sequence[Arm], jobs: int) -> None:
    for arm in arms if jobs > 1 else ():
        if key := arm.resolved.sole_server():
            raise InputError(f"Arms would replace each other's weights on the server in {key}. Use --jobs 1.")


def operational_changes(stored: Mapping[str, Any], recipe: Recipe) -> dict[str, Any]:
    """The new values of keys that change no result, such as a server's address."""
    changes = recipe_changes(stored, recipe)
    return {key: new for key, (_, new) in changes.items() if within(key, recipe.OPERATIONAL)}


def prepare_arm(arm: Arm) -> dict[str, Any]:
    """Creates the arm's experiment if need be. Returns the keys to change in it, which change no result."""
    refuse_stale(arm)
    recipe = arm.resolved
    values = flatten(recipe.model_dump(mode="json"))  # With paths made absolute.
    given = {key: values.get(key, value) for key, value in (flatten(arm.settings) | NO_GATE).items()}
    if arm.parent is None:
        with database().begin() as connection:
            create_experiment(connection, arm.name, recipe, given)
    elif arm_state(arm) == "new":
        fork_first_round(arm.parent, arm.name, recipe, given)
    if arm.tags:
        tag(arm.name, arm.tags)
    with reading() as connection:
        return operational_changes(get_experiment(connection, arm.name).recipe, recipe)


def restore_gate(arm: Arm) -> None:
    """Gives a finished arm its recipe's own gate, which then guards its later rounds and its forks."""
    with database().begin() as connection:
        stored = find_experiment(connection, arm.name)
        if stored and any(stored.overrides.get(key) is False for key in NO_GATE):
            written = flatten(arm.written.model_dump(mode="json"))
            gate = {key: written[key] for key in NO_GATE}
            asked = {key: gate[key] for key in flatten(arm.settings) if key in gate}
            others = {key: value for key, value in stored.overrides.items() if key not in gate}
            adopt_recipe(connection, stored, revise_recipe(stored.recipe, gate), others | asked)
