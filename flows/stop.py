"""Stops what is running on an experiment, from any process or host that reaches its database."""

import time
from dataclasses import dataclass
from uuid import UUID

from lineal.db.activity import ask_to_stop
from lineal.db.locks import is_held
from lineal.db.rounds import EVALUATOR, get_experiment
from lineal.db.ticks import schedule_state
from lineal.methods.errors import InputError, LinealError, RunError
from lineal.workspace.database import database, reading


@dataclass(frozen=True)
class Halted:
    experiment: str
    stopped: str | None
    """The process that was stopped. None if nothing was running."""
    schedule_paused: bool
    """Whether it had an active schedule, which is now paused."""


def stop(experiment: str, *, seconds: float = 120) -> Halted:
    """Interrupts the experiment's run, tick, import or evaluation as Ctrl-C would, so that it can resume.

    Its schedule is paused first, since the next tick would resume the round. The call returns once the
    experiment is free, and raises if that takes more than `seconds`.
    """
    with reading() as connection:
        stored = get_experiment(connection, experiment)
        scheduled = schedule_state(connection, stored.id) is not None
        if stored.recorded_by not in (None, EVALUATOR) and is_held(connection, stored.id):
            raise InputError(
                f"{experiment} is held by {stored.holder}. That is your own program: end it there."
            )
    paused = False
    if scheduled:
        from lineal.flows.schedule import pause_if_active  # Prefect is slow to import.

        try:
            paused = pause_if_active(experiment, "The experiment was stopped.")
        except LinealError as error:
            _interrupt(experiment, stored.id, seconds)
            raise RunError(
                f"{experiment} is stopped, but its schedule could not be paused. {error}"
            ) from error
    return Halted(experiment, _interrupt(experiment, stored.id, seconds), paused)


def _interrupt(experiment: str, experiment_id: int, seconds: float) -> str | None:
    """Returns the holder that was asked to stop, if there was one."""
    deadline = time.monotonic() + seconds
    asked: dict[UUID, str] = {}
    while True:
        with database().begin() as connection:
            if not is_held(connection, experiment_id):
                return next(reversed(asked.values()), None)
            held = get_experiment(connection, experiment)
            if held.owner not in asked and ask_to_stop(connection, held.id, held.owner):
                asked[held.owner] = held.holder
        if time.monotonic() > deadline:
            raise RunError(
                f"After {seconds:g} s, {experiment} is still held by {held.holder}. Ask again, or kill that "
                "process: its round can resume all the same."
            )
        time.sleep(0.2)
