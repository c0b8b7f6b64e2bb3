"""Reads a schedule's history from an experiment's events. A tick is one scheduled attempt at a round."""

from datetime import datetime
from typing import Any, Literal

from sqlalchemy import Connection, Row, func, select

from lineal.db.tables import events

_FRESH_STARTS = ("advanced", "rolled_back", "scheduled", "schedule_paused")
_OUTCOMES = ("tick_done", "tick_failed", "tick_gated", "tick_stopped")


def _since_fresh_start(connection: Connection, experiment_id: int, kind: str) -> list[str]:
    """The details of such events since the head last moved, or the schedule was last set or paused."""
    own = events.c.experiment_id == experiment_id
    since = connection.scalar(select(func.max(events.c.id)).where(own, events.c.kind.in_(_FRESH_STARTS)))
    query = select(events.c.detail).where(own, events.c.kind == kind, events.c.id > (since or 0))
    return list(connection.scalars(query.order_by(events.c.id)))


def fruitless_ticks(connection: Connection, experiment_id: int) -> int:
    """Counts the ticks that have started a round since the head last moved or the schedule was set."""
    return len(_since_fresh_start(connection, experiment_id, "tick_started"))


def unanswered_collapse(connection: Connection, experiment_id: int) -> str | None:
    """Describes the latest collapse, unless the head has moved or the schedule was set or paused since."""
    found = _since_fresh_start(connection, experiment_id, "collapsed")
    return found[-1] if found else None


def ticked_since(connection: Connection, experiment_id: int, moment: datetime | None) -> bool:
    query = select(events.c.id).where(events.c.experiment_id == experiment_id, events.c.kind.in_(_OUTCOMES))
    return moment is not None and bool(connection.scalar(query.where(events.c.happened_at > moment).limit(1)))


def last_tick(connection: Connection, experiment_id: int) -> Row[Any] | None:
    """The schedule's latest event, other than a skipped tick."""
    kinds = ("scheduled", "schedule_paused", "tick_started", *_OUTCOMES)
    query = select(events).where(events.c.experiment_id == experiment_id, events.c.kind.in_(kinds))
    return connection.execute(query.order_by(events.c.id.desc()).limit(1)).first()


def schedule_state(connection: Connection, experiment_id: int) -> Literal["active", "paused"] | None:
    """What Lineal last did to the schedule. It asks no server, so it misses a change made in Prefect."""
    kinds = ("scheduled", "schedule_paused", "unscheduled")
    query = select(events.c.kind).where(events.c.experiment_id == experiment_id, events.c.kind.in_(kinds))
    last = connection.scalar(query.order_by(events.c.id.desc()).limit(1))
    return "active" if last == "scheduled" else "paused" if last == "schedule_paused" else None
