"""What passes between a run and other processes: its log, the stage that it is in, and a request to stop."""

from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any
from uuid import UUID

from sqlalchemy import (
    BigInteger,
    Connection,
    DateTime,
    Double,
    Row,
    Table,
    Text,
    Uuid,
    func,
    select,
    text,
    update,
)
from sqlalchemy.dialects.postgresql import insert

from lineal.db.locks import Writer, actor
from lineal.db.schema import identity, link, metadata, optional, required

log_lines = Table(
    "log_lines",
    metadata,
    identity(),
    link("experiment_id", "experiments", "The experiment.", index=True),
    required("level", Text, "info, warning or error."),
    required("message", Text, "What the run said."),
    required("logged_at", DateTime(timezone=True), "When."),
    comment="A note, warning or error of a run, an import or an evaluation.",
)

activities = Table(
    "activities",
    metadata,
    link("experiment_id", "experiments", "The experiment.", primary_key=True),
    required("owner", Uuid, "The writer's token, as in experiments."),
    optional("stage", Text, "What it is counting, such as training steps; none between stages."),
    optional("done", BigInteger, "How many are done."),
    optional("total", BigInteger, "How many there are, if that is known."),
    optional("rate", Double, "How many it does in a second; none until one is done."),
    optional("ends_at", DateTime(timezone=True), "When the stage ends at that rate."),
    optional("stop_asked_by", Text, "Who has asked it to stop, until it has seen that."),
    comment="What a run is doing. It is current only while that run holds the experiment.",
)

_STAGE = """
SELECT stage AS name, done, total, rate,
       CASE WHEN ends_at IS NOT NULL
            THEN greatest(0, date_part('epoch', ends_at - clock_timestamp())) END AS seconds_left
FROM activities a JOIN experiments e ON (e.id, e.owner) = (a.experiment_id, a.owner)
WHERE e.id = :experiment AND stage IS NOT NULL"""
_LOG = """
SELECT * FROM (
    SELECT false AS is_event, id, logged_at AS at, level AS kind, message, NULL AS actor,
           NULL::int AS round_number, NULL::int AS from_number
    FROM log_lines WHERE experiment_id = :experiment AND id > :after
    UNION ALL
    SELECT true, v.id, v.happened_at, v.kind, v.detail, v.actor, r.number, old.number
    FROM events v LEFT JOIN rounds r ON r.id = v.round_id LEFT JOIN rounds old ON old.id = v.from_round_id
    WHERE v.experiment_id = :experiment AND v.id <> ALL(CAST(:seen AS bigint[]))
) said ORDER BY at, id"""


def _of(writer: Writer) -> Any:
    return (activities.c.experiment_id == writer.experiment_id) & (activities.c.owner == writer.token)


def begin_activity(connection: Connection, writer: Writer) -> None:
    fresh = dict.fromkeys(activities.c.keys()) | {
        "experiment_id": writer.experiment_id,
        "owner": writer.token,
    }
    row = insert(activities).values(fresh)
    connection.execute(row.on_conflict_do_update(constraint=activities.primary_key, set_=fresh))


def write_stage(
    connection: Connection, writer: Writer, seconds_left: float | None, **columns: object
) -> None:
    ends_at = None if seconds_left is None else func.clock_timestamp() + timedelta(seconds=seconds_left)
    connection.execute(update(activities).where(_of(writer)).values(ends_at=ends_at, **columns))


def read_stage(connection: Connection, experiment_id: int) -> Row[Any] | None:
    return connection.execute(text(_STAGE), {"experiment": experiment_id}).first()


def ask_to_stop(connection: Connection, experiment_id: int, owner: UUID) -> bool:
    """Returns False if this writer does not listen, or not yet."""
    asking = update(activities).where(_of(Writer(experiment_id, owner))).values(stop_asked_by=actor())
    return bool(connection.execute(asking).rowcount)


def take_stop_request(connection: Connection, writer: Writer) -> str | None:
    """Who has asked this writer to stop. Each request is given once."""
    asker: str | None = connection.scalar(select(activities.c.stop_asked_by).where(_of(writer)))
    if asker:
        connection.execute(update(activities).where(_of(writer)).values(stop_asked_by=None))
    return asker


def write_log(connection: Connection, experiment_id: int, lines: Sequence[dict[str, Any]]) -> None:
    connection.execute(insert(log_lines).values(experiment_id=experiment_id), lines)


def read_log(
    connection: Connection, experiment_id: int, after: int, seen: Collection[int]
) -> Sequence[Row[Any]]:
    """The lines whose id is above `after` and the events whose id is not in `seen`, by time.

    Events come from many transactions, so they may appear in another order than that of their ids.
    """
    asked = {"experiment": experiment_id, "after": after, "seen": list(seen)}
    return connection.execute(text(_LOG), asked).all()
