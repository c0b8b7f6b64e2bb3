"""An experiment's log: its events, and what its runs said."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Row

from lineal.db.activity import read_log
from lineal.db.locks import is_held
from lineal.db.rounds import get_experiment
from lineal.methods.errors import InputError
from lineal.workspace.database import reading

FOLLOW_SECONDS = 0.5


@dataclass(frozen=True)
class LogLine:
    at: datetime
    kind: str
    """`info`, `warning` or `error` for what a run said. Otherwise an event's kind, such as `rolled_back`."""
    message: str
    actor: str | None
    """For an event, the user and host that caused it."""


def _line(row: Row[Any]) -> LogLine:
    rounds = " -> ".join(f"round {one}" for one in (row.from_number, row.round_number) if one is not None)
    return LogLine(row.at, row.kind, ": ".join(filter(None, (rounds, row.message))), row.actor)


def _lines(experiment_id: int, last: int | None, follow: bool) -> Iterator[LogLine]:
    after = 0
    seen: set[int] = set()
    while True:
        with (
            reading() as connection
        ):  # Before the lines' snapshot, so that a run's last words are not missed.
            running = is_held(connection, experiment_id)
        with reading() as connection:
            rows = read_log(connection, experiment_id, after, seen)
        after = max((row.id for row in rows if not row.is_event), default=after)
        seen.update(row.id for row in rows if row.is_event)
        yield from map(_line, rows if last is None else rows[max(0, len(rows) - last) :])
        if not (follow and running):
            return
        last = None
        time.sleep(FOLLOW_SECONDS)


def logs(experiment: str, *, last: int | None = None, follow: bool = False) -> Iterator[LogLine]:
    """Yields the experiment's events and the notes of its runs, oldest first, or only the `last` few.

    With `follow`, it goes on yielding new lines until nothing holds the experiment.
    """
    if last is not None and last < 0:
        raise InputError(f"The number of lines cannot be {last}.")
    with reading() as connection:
        return _lines(get_experiment(connection, experiment).id, last, follow)
