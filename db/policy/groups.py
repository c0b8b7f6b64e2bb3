"""Plans an epoch's updates and groups, and reads the figures of what they sampled."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, Select, and_, func, select, text, update

from lineal.db.bulk import copy_missing
from lineal.db.policy.tables import groups, round_tasks, tasks, trajectories, updates
from lineal.methods.policy.groups import Split

_FAULTS = """count(t.error) AS errors, count(*) FILTER (WHERE t.flags <> '{}') AS flagged,
             count(t.failure) AS verifier_failures"""


class Draw(NamedTuple):
    """Names the groups of a round that are sampled together."""

    split: Split
    batch: int
    """The number of the update, or of the evaluation run."""
    draw: int = 0
    """How many times groups of this batch have been replaced so far."""

    @property
    def stage(self) -> str:
        return f"{self.split}-{self.batch}-{self.draw}"


def plan_updates(connection: Connection, round_id: int, count: int) -> None:
    copy_missing(connection, updates, ("round_id", "number"), [(round_id, n + 1) for n in range(count)])


def get_update(connection: Connection, **columns: int) -> Row[Any]:
    """The update with this `id`, or with this `round_id` and `number`."""
    return connection.execute(select(updates).filter_by(**columns)).one()


def mark_applied(connection: Connection, update_id: int, figures: Mapping[str, object]) -> None:
    """Of `figures`, stores those that have a column. The others are only curves."""
    columns = {name: value for name, value in figures.items() if name in updates.c}
    this = update(updates).filter_by(id=update_id)
    connection.execute(this.values(applied_at=func.clock_timestamp(), **columns))


def set_weights_hash(connection: Connection, update_id: int, weights_hash: str | None) -> None:
    connection.execute(update(updates).filter_by(id=update_id).values(weights_hash=weights_hash))


def count_applied(connection: Connection, round_id: int) -> int:
    query = select(func.count(updates.c.applied_at)).where(updates.c.round_id == round_id)
    return connection.execute(query).scalar_one()


def latest_version_id(connection: Connection, round_id: int) -> int | None:
    """The id of the epoch's last update that changed the weights."""
    query = select(updates.c.id).where(updates.c.round_id == round_id, updates.c.weights_hash.is_not(None))
    return connection.execute(query.order_by(updates.c.number.desc()).limit(1)).scalar()


def write_groups(
    connection: Connection, round_id: int, draw: Draw, task_ids: Sequence[int], **columns: int | None
) -> None:
    """Plans one group for each task, unless it is planned already. `columns` are the same for all."""
    rows = [(round_id, *draw, slot, task_id, *columns.values()) for slot, task_id in enumerate(task_ids)]
    copy_missing(connection, groups, ("round_id", *Draw._fields, "slot", "task_id", *columns), rows)


def mark_group(connection: Connection, group_id: int, *, flat: bool, replaced: bool) -> None:
    connection.execute(update(groups).filter_by(id=group_id).values(flat=flat, replaced=replaced))


def groups_with_tasks() -> Select[Any]:
    """Each group, with its task's `sha256`, `name` and `path`."""
    same = and_(*(round_tasks.c[key] == groups.c[key] for key in ("round_id", "split", "task_id")))
    joined = groups.join(tasks).join(round_tasks, same)
    return select(groups, tasks.c.sha256, round_tasks.c.name, round_tasks.c.path).select_from(joined)


def drawn_groups(connection: Connection, round_id: int, draw: Draw) -> Sequence[Row[Any]]:
    of_draw = [groups.c[key] == value for key, value in draw._asdict().items()]
    query = groups_with_tasks().where(groups.c.round_id == round_id, *of_draw)
    return connection.execute(query.order_by(groups.c.slot)).all()


def aggregate(
    connection: Connection, columns: str, round_id: int, split: Split, batch: int | None
) -> dict[str, float]:
    """Aggregates over a split's trajectories `t` and groups `g`: those of one batch, or with None, of all."""
    query = f"""
        SELECT {columns} FROM groups g JOIN trajectories t ON t.group_id = g.id
        WHERE g.round_id = :round AND g.split = :split AND g.batch = coalesce(:batch, g.batch)"""
    row = connection.execute(text(query), {"round": round_id, "split": split, "batch": batch}).one()
    return {name: float(value) for name, value in row._mapping.items() if value is not None}


def count_faults(connection: Connection, round_id: int, split: Split) -> dict[str, float]:
    return aggregate(connection, _FAULTS, round_id, split, None)


def training_figures(connection: Connection, round_id: int, batch: int | None) -> dict[str, float]:
    """The reward is the mean over first draws only, since replacing flat groups would bias it."""
    columns = f"""
        avg(t.reward) FILTER (WHERE g.draw = 0) AS reward,
        avg(g.flat::int) AS flat_share,
        avg((SELECT count(*) FROM steps WHERE trajectory_id = t.id)) AS steps,
        avg((t.ending = 'context_full')::int) AS context_full_share,
        {_FAULTS}"""
    return aggregate(connection, columns, round_id, "train", batch)


def held_out_rewards(connection: Connection, round_id: int, split: Split) -> Sequence[Row[int, str, float]]:
    """The `batch` (its run), task `sha256` and `reward` of every sample. A missing reward counts as 0."""
    reward = func.coalesce(trajectories.c.reward, 0.0).label("reward")
    query = select(groups.c.batch, tasks.c.sha256, reward).select_from(groups.join(tasks).join(trajectories))
    return connection.execute(query.where(groups.c.round_id == round_id, groups.c.split == split)).all()
