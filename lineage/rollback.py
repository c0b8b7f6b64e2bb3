"""Rolls an experiment back by moving its head. Nothing is deleted."""

import logging
from typing import Any

from sqlalchemy import Connection, Row

from lineal.db.checkpoints import manifest
from lineal.db.experiments import abandon_unfinished, next_number
from lineal.db.locks import check_owner, writing
from lineal.db.rounds import (
    Round,
    get_experiment,
    get_round,
    move_head,
    refuse_imported,
    round_on_branch,
    rounds_of,
)
from lineal.db.ticks import schedule_state
from lineal.lineage.status import ExperimentStatus, experiment_status
from lineal.methods.errors import InputError
from lineal.workspace.database import database, reading
from lineal.workspace.mirror import try_mirror

log = logging.getLogger(__name__)


def finished_round(
    connection: Connection, experiment: str, number: int | None, round_id: int | None
) -> Round:
    """Finds a round by its number on the head's branch, or by its id on any branch of the experiment."""
    if round_id is None:
        return round_on_branch(connection, experiment, number)
    own = rounds_of(connection, experiment)
    found = next((item for item in own if item.id == round_id), None)
    if found is None:
        made = next((item for item in own if item.checkpoint_id == round_id), None)
        hint = (
            f"That is the id of the checkpoint {made.label}, whose round has the id {made.id}."
            if made
            else f"`lineal status {experiment}` lists them."
        )
        raise InputError(f"{experiment} has no round with the id {round_id}. {hint}")
    if found.checkpoint_id is None:
        raise InputError(f"The round with the id {round_id} is {found.state}, so it has no checkpoint.")
    return found


def _named(item: Round) -> str:
    return f"round {item.number} ({item.label}, id {item.id})"


def _roll_back(connection: Connection, experiment: Row[Any], target: Round | None, reason: str) -> list[str]:
    """Returns what it did, in sentences."""
    said = []
    if abandoned := abandon_unfinished(connection, experiment.id, reason):
        said.append(f"The unfinished round {abandoned.number} (id {abandoned.id}) is abandoned.")
    if target and target.id != experiment.head_id:
        assert target.checkpoint_id is not None
        manifest(connection, target.checkpoint_id)  # Refuses a round whose weights were freed.
        move_head(connection, experiment.id, experiment.head_id, target.id, "rolled_back", reason)
        if experiment.head_id is None:
            said.append(f"The head is now {_named(target)}.")
        else:
            old = get_round(connection, experiment.head_id)
            said.append(
                f"The head has moved from {_named(old)} to {_named(target)}. "
                f"`lineal rollback {experiment.name} --to-id {experiment.head_id}` moves it back."
            )
    return said or ["Nothing has changed: the head stays, and no round was unfinished."]


def _schedule_advice(connection: Connection, name: str) -> list[str]:
    experiment = get_experiment(connection, name)
    number = next_number(connection, experiment)
    state = schedule_state(connection, experiment.id)
    if state is None or number > experiment.recipe["rounds"]:
        return []
    again = " again" if any(item.number == number for item in rounds_of(connection, name)) else ""
    if state == "paused":
        return [
            f"Its schedule is paused. `lineal schedule {name} --resume` lets it build round {number}{again}."
        ]
    return [
        f"Its schedule will build round {number}{again} at the next tick. "
        f"`lineal schedule {name} --pause` prevents that."
    ]


def rollback(
    experiment: str, *, to: int | None = None, to_id: int | None = None, reason: str = "", wait: bool = False
) -> ExperimentStatus:
    """Makes the round with the number `to`, or the id `to_id`, the head. Nothing is deleted.

    An unfinished round is abandoned. With neither argument, that is all that happens. The event records
    `reason`, and who called. With `wait`, a run or tick that holds the experiment is waited for, and the
    rollback comes before the next one.
    """
    if to is not None and to_id is not None:
        raise InputError("Give a round's number or its id, not both.")
    with reading() as connection:
        stored = get_experiment(connection, experiment)
    refuse_imported(stored, "roll back to")
    with writing(database(), stored.id, "a rollback", wait=wait) as writer:
        with database().begin() as connection:
            check_owner(connection, writer)
            if (held := get_experiment(connection, experiment)).id != stored.id:
                raise InputError(f"Another experiment has taken the name {experiment}. Nothing was changed.")
            target = (
                None if (to, to_id) == (None, None) else finished_round(connection, experiment, to, to_id)
            )
            said = [*_roll_back(connection, held, target, reason), *_schedule_advice(connection, experiment)]
        for sentence in said:
            log.info("%s", sentence)
        try_mirror(experiment)
    return experiment_status(experiment)
