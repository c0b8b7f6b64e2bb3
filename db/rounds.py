"""Reads experiments and rounds, and moves an experiment's head (the round that it continues from)."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any
from uuid import UUID

from sqlalchemy import Connection, Row, insert, select, text, update

from lineal.db.bulk import storable
from lineal.db.locks import actor
from lineal.db.tables import components, events, experiments, rounds
from lineal.methods.errors import InputError, RunError

if TYPE_CHECKING:
    from lineal.recipes.base import Recipe

UNFINISHED = ("running", "stopped")
EVALUATOR = "lineal eval"
"""What an evaluation on terminal tasks has in `experiments.recorded_by`."""


@dataclass(frozen=True)
class Round:
    id: int
    experiment_id: int
    experiment: str
    parent_id: int | None
    number: int
    attempt: int
    state: str
    seed: int
    """Derive every seed of the round from this one, with `lineal.methods.hashing.derive_seed`."""
    rules_version: int
    stored_recipe: dict[str, Any]
    start_id: int | None
    """The parent round's checkpoint."""
    checkpoint_id: int | None
    label: str | None
    """Its checkpoint's label; for an import, the agents and models that it holds."""
    dataset_hash: str | None
    prefect_flow_run_id: UUID | None
    error: str | None
    imported: bool
    """Whether it has no checkpoint, because it was imported or recorded."""
    recorded_by: str | None

    @property
    def of_import(self) -> bool:
        """Whether `lineal import` made it. A recorded round is shaped like an ordinary epoch instead."""
        return self.imported and not self.recorded_by

    @property
    def of_evaluation(self) -> bool:
        return self.recorded_by == EVALUATOR

    @cached_property
    def recipe(self) -> "Recipe":
        from lineal.recipes.loading import revise_recipe  # `why` and `status` start sooner without pydantic.

        return revise_recipe(self.stored_recipe)


_ROUNDS = """
SELECT r.id, r.experiment_id, e.name, r.parent_id, r.number, r.attempt, r.state, r.seed, r.rules_version,
       r.recipe, parent.checkpoint_id, r.checkpoint_id, coalesce(c.label, r.policy), r.dataset_hash,
       r.prefect_flow_run_id, r.error, e.imported, e.recorded_by
FROM rounds r JOIN experiments e ON e.id = r.experiment_id
LEFT JOIN rounds parent ON parent.id = r.parent_id LEFT JOIN checkpoints c ON c.id = r.checkpoint_id
"""


def _rounds(connection: Connection, condition: str, **values: object) -> list[Round]:
    query = text(f"{_ROUNDS} WHERE {condition} ORDER BY r.number, r.id")
    return [Round(*row) for row in connection.execute(query, values)]


def get_round(connection: Connection, round_id: int) -> Round:
    if found := _rounds(connection, "r.id = :id", id=round_id):
        return found[0]
    raise InputError(f"No round has the id {round_id}.")


def branch(connection: Connection, round_id: int | None) -> list[Round]:
    """A round and its ancestors, from round 0 on."""
    return _rounds(
        connection,
        """r.id IN (WITH RECURSIVE up(id) AS (
               SELECT CAST(:id AS bigint) UNION SELECT parent_id FROM rounds JOIN up USING (id))
           SELECT id FROM up)""",
        id=round_id,
    )


def rounds_of(connection: Connection, experiment: str) -> list[Round]:
    """All the rounds that an experiment made or inherited, on any branch."""
    return _rounds(
        connection, "r.id IN (SELECT round_id FROM experiment_rounds WHERE experiment = :e)", e=experiment
    )


def rounds_left(connection: Connection) -> dict[int, str]:
    """The rounds off their experiment's head branch, by id: "rolled back", "gated" or "abandoned"."""
    query = """SELECT round_id, CASE state WHEN 'done' THEN 'rolled back' ELSE state END
               FROM experiment_rounds WHERE NOT inherited AND NOT on_head_branch AND state <> ALL(:s)"""
    return dict(connection.execute(text(query), {"s": list(UNFINISHED)}).all())


def unfinished_round(connection: Connection, experiment_id: int) -> Round | None:
    found = _rounds(
        connection, "r.experiment_id = :e AND r.state = ANY(:s)", e=experiment_id, s=list(UNFINISHED)
    )
    return found[0] if found else None


def experiment_names(connection: Connection, tags: Iterable[str] = ()) -> list[str]:
    """With `tags`, only of the experiments that have them all."""
    tagged = (experiments.c.tags.any_() == storable(tag) for tag in tags)
    return list(connection.scalars(select(experiments.c.name).where(*tagged).order_by(experiments.c.id)))


def find_experiment(connection: Connection, name: str) -> Row[Any] | None:
    return connection.execute(select(experiments).where(experiments.c.name == storable(name))).first()


def get_experiment(connection: Connection, name: str) -> Row[Any]:
    if found := find_experiment(connection, name):
        return found
    names = sorted(experiment_names(connection))
    close = difflib.get_close_matches(name, names, 5) or names[:10]
    hint = (
        f"There is: {', '.join(close)}." if close else "This workspace has none yet; `lineal run` makes one."
    )
    raise InputError(f"There is no experiment {name!r}. {hint}")


def refuse_imported(experiment: Row[Any], purpose: str) -> None:
    """`purpose` ends the error "It has no checkpoint to"."""
    if experiment.recorded_by:
        raise InputError(
            f"{experiment.name} was recorded by {experiment.recorded_by}, so Lineal has no checkpoint to "
            f"{purpose}."
        )
    if experiment.imported:
        raise InputError(
            f"{experiment.name} holds imported trajectories, so it has no checkpoint to {purpose}. "
            "`lineal import` adds to it."
        )


def round_on_branch(connection: Connection, experiment: str, number: int | None = None) -> Round:
    """The round with this number on the head's branch; without a number, the head."""
    stored = get_experiment(connection, experiment)
    along = branch(connection, stored.head_id)
    if not along and stored.recorded_by:
        raise InputError(f"{stored.recorded_by} has not finished a round of {experiment} yet.")
    if not along:
        command = "the same `lineal import`" if stored.imported else f"`lineal run --name {experiment}`"
        raise InputError(f"{experiment} has no finished round yet. Continue it with {command}.")
    if number is not None and not 0 <= number < len(along):
        raise InputError(
            f"{experiment} has no round {number}: its head's branch has rounds 0 to {len(along) - 1}."
        )
    return along[-1 if number is None else number]


def record_event(
    connection: Connection, experiment_id: int, kind: str, detail: str = "", **columns: object
) -> None:
    row = insert(events).values(experiment_id=experiment_id, kind=kind, detail=storable(detail), **columns)
    connection.execute(row.values(actor=storable(actor())))


def record_once(connection: Connection, experiment_id: int, kind: str, detail: str) -> bool:
    """Records the event unless the experiment has the same one. Returns whether it was new."""
    same = select(events.c.id).filter_by(experiment_id=experiment_id, kind=kind, detail=storable(detail))
    if connection.scalar(same.limit(1)):
        return False
    record_event(connection, experiment_id, kind, detail)
    return True


def round_notes(connection: Connection, round_id: int) -> list[str]:
    """The notes to show beside a round's metrics, such as that it made no update."""
    query = select(events.c.detail).where(events.c.round_id == round_id, events.c.kind == "no_update")
    return list(dict.fromkeys(connection.scalars(query.order_by(events.c.id))))


def measured_on(connection: Connection, round_id: int) -> list[str]:
    """Describes the held-out sets that a round was measured on: its validation and test components."""
    query = select(components.c.role, components.c.name).where(components.c.round_id == round_id)
    pinned = sorted(connection.execute(query), key=lambda row: row.role, reverse=True)
    return [f"{role}: {name}" for role, name in pinned if role.startswith(("validation ", "test "))]


def move_head(
    connection: Connection, experiment_id: int, old: int | None, new: int, kind: str, detail: str = ""
) -> None:
    """Moves the head from `old` to `new` and records the event. Raises if the head is not at `old`."""
    at_old = (experiments.c.id == experiment_id) & experiments.c.head_id.is_not_distinct_from(old)
    if not connection.execute(update(experiments).where(at_old).values(head_id=new)).rowcount:
        raise RunError("Someone else has moved the head meanwhile. See `lineal status`, then try again.")
    record_event(connection, experiment_id, kind, detail, from_round_id=old, round_id=new)


def set_round(connection: Connection, round_id: int, **columns: object) -> None:
    connection.execute(update(rounds).where(rounds.c.id == round_id).values(**columns))
