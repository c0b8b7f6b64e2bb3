"""Reads an epoch's summary, and lists its groups, trajectories and demonstrations."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, MappingResult, Row, select, text

from lineal.db.paging import Listing, Page, fetch_page, says
from lineal.db.policy.groups import groups_with_tasks
from lineal.db.policy.tables import groups, trajectories
from lineal.methods.errors import InputError

GROUPS_AT_ONCE = 16
_HAS = """g.split = 'train' AND EXISTS (
    SELECT FROM trajectories t JOIN trajectory_credits k ON k.trajectory_id = t.id
    WHERE t.group_id = g.id AND {})"""
FALLBACKS = ("no_relevant_write", "equal_credit", "incomplete_trace")
SELECTIONS = {
    **{split: f"g.split = '{split}'" for split in ("train", "validation", "test", "imported")},
    "flat": "g.split = 'train' AND g.flat",
    "redistributed": _HAS.format("t.error IS NULL AND k.fallback IS NULL"),
    **{reason: _HAS.format(f"t.error IS NULL AND k.fallback = '{reason}'") for reason in FALLBACKS},
    "errors": _HAS.format("t.error IS NOT NULL"),
    "flagged": _HAS.format("cardinality(t.flags) > 0"),
    "verifier_failed": _HAS.format("t.failure IS NOT NULL"),
}
"""The groups that a page can be limited to."""

_MEMBERS = """(
    SELECT json_agg(json_build_object('id', t.id, 'reward', t.reward, 'fallback', k.fallback)
                    ORDER BY t.sample)
    FROM trajectories t LEFT JOIN trajectory_credits k ON k.trajectory_id = t.id WHERE t.group_id = g.id)"""
TASK = "JOIN round_tasks rt ON (rt.round_id, rt.split, rt.task_id) = (g.round_id, g.split, g.task_id)"
_GROUPS = f"""
SELECT g.id, g.split, g.batch, g.flat, g.replaced, rt.name AS task, {_MEMBERS} AS trajectories
FROM (SELECT * FROM groups g WHERE g.round_id = :round AND g.id > :after AND g.flat IS NOT NULL AND {{}}
      ORDER BY g.id LIMIT :limit) g {TASK} ORDER BY g.id"""
_REWARDS = """
SELECT g.batch, avg(t.reward) FROM groups g JOIN trajectories t ON t.group_id = g.id
WHERE g.round_id = :round AND g.split = 'train' AND g.draw = 0 AND t.reward IS NOT NULL
GROUP BY 1 ORDER BY 1"""
OUTCOMES = {
    "passed": "t.reward >= 1",
    "failed": "t.reward < 1",
    "error": "t.error IS NOT NULL",
    "flagged": "cardinality(t.flags) > 0",
    "verifier_failed": "t.failure IS NOT NULL",
}
_OUTCOME = " ".join(f"WHEN '{name}' THEN {condition}" for name, condition in OUTCOMES.items())
_CREDIT = "CASE WHEN t.error IS NULL THEN coalesce(k.fallback, 'redistributed') ELSE '' END"
_STEPS = "(SELECT count(*) FROM steps WHERE trajectory_id = t.id)"
_JOINED = (
    f"JOIN groups g ON g.id = t.group_id {TASK} LEFT JOIN trajectory_credits k ON k.trajectory_id = t.id"
)
TRAJECTORIES = Listing(
    rows=f"trajectories t {_JOINED} WHERE g.round_id = :round",
    conditions={
        "task": f"""CASE WHEN EXISTS (SELECT FROM round_tasks WHERE round_id = :round AND name = :task)
                    THEN rt.name = :task ELSE {says("rt.name", "task")} END""",
        "split": "g.split = :split",
        "outcome": f"CASE CAST(:outcome AS text) {_OUTCOME} END",
        "ending": "t.ending = :ending",
        "fallback": f"""CASE CAST(:fallback AS text) WHEN 'any' THEN {_CREDIT} IN {FALLBACKS}
                        WHEN 'none' THEN {_CREDIT} = 'redistributed' ELSE {_CREDIT} = :fallback END""",
        "min_reward": "t.reward >= :min_reward",
        "max_reward": "t.reward <= :max_reward",
        "update": "g.split = 'train' AND g.batch = :update",
    },
    sorts={
        "id": "t.id",
        "task": "rt.name",
        "update": "CASE g.split WHEN 'train' THEN g.batch ELSE 0 END",
        "reward": "coalesce(t.reward, '-infinity')",
        "steps": _STEPS,
        "ending": "t.ending",
        "fallback": _CREDIT,
    },
    shown=f"""
SELECT t.id, t.group_id, t.reward, t.ending, left(t.error, 200) AS error, t.failure IS NOT NULL AS failure,
       t.flags, k.fallback, g.split, g.batch, rt.name AS task, {_STEPS} AS steps
FROM page JOIN trajectories t USING (id) {_JOINED}""",
)
"""A round's trajectories. Its parameter is `round`."""


def credit_usage(connection: Connection, round_id: int) -> Row[Any] | None:
    """The epoch's row of the view `credit_usage`. None if it has no training trajectories."""
    return connection.execute(
        text("SELECT * FROM credit_usage WHERE round_id = :id"), {"id": round_id}
    ).first()


def has_advantage(connection: Connection, round_id: int) -> bool:
    """Whether any step in the epoch's batches has an advantage. Some rules give one even in a flat group."""
    query = """SELECT EXISTS (SELECT FROM groups g JOIN trajectories t ON t.group_id = g.id
                              JOIN step_credits c ON c.trajectory_id = t.id
                              WHERE g.round_id = :round AND NOT g.replaced AND c.advantage <> 0)"""
    return bool(connection.scalar(text(query), {"round": round_id}))


def sampled_splits(connection: Connection, round_id: int) -> list[str]:
    query = text("SELECT DISTINCT split FROM groups WHERE round_id = :id AND flat IS NOT NULL")
    found = set(connection.scalars(query, {"id": round_id}))
    return [split for split in SELECTIONS if split in found]


def rewards_by_update(connection: Connection, round_id: int) -> list[tuple[int, float]]:
    """Each update's mean reward. Only first draws count, since replacing flat groups would bias it."""
    return [(batch, reward) for batch, reward in connection.execute(text(_REWARDS), {"round": round_id})]


def groups_of(connection: Connection, round_id: int, selection: str, after: int = 0) -> Page:
    return fetch_page(connection, _GROUPS.format(SELECTIONS[selection]), after, round=round_id)


def members_of(connection: Connection, group_id: int) -> Sequence[dict[str, Any]]:
    """The `id`, `reward` and `fallback` of each of a group's trajectories."""
    return (
        connection.scalar(text(f"SELECT {_MEMBERS} FROM groups g WHERE g.id = :id"), {"id": group_id}) or []
    )


def group_of(connection: Connection, trajectory_id: int) -> Row[Any]:
    if 0 < trajectory_id < 2**63:
        its = select(trajectories.c.group_id).where(trajectories.c.id == trajectory_id).scalar_subquery()
        if found := connection.execute(groups_with_tasks().where(groups.c.id == its)).first():
            return found
    raise InputError(f"No trajectory has the id {trajectory_id}. The view trajectory_outcomes lists them.")


def sampled_groups(connection: Connection, round_id: int) -> Iterator[Sequence[Row[Any]]]:
    """Yields a round's groups a few at a time, so that no caller holds a whole epoch's evidence."""
    query = groups_with_tasks().where(groups.c.round_id == round_id, groups.c.flat.is_not(None))
    rows = connection.execute(query.order_by(*groups.c["split", "batch", "draw", "slot"])).all()
    for start in range(0, len(rows), GROUPS_AT_ONCE):
        yield rows[start : start + GROUPS_AT_ONCE]


def kept_demonstrations(connection: Connection, round_id: int) -> MappingResult:
    """Streams the demonstrations that a round trained on, in order, each with its source."""
    query = text("""
        SELECT d.id AS demonstration_id, o.name AS source, o.sha256 AS source_sha256, d.place, d.messages
        FROM demonstrations d JOIN sources o ON o.id = d.source_id
        WHERE d.round_id = :round AND d.state = 'kept' ORDER BY d.number""")
    return connection.execute(query.execution_options(yield_per=1000), {"round": round_id}).mappings()


def has_weighted_messages(connection: Connection, round_id: int) -> bool:
    query = """SELECT EXISTS (SELECT FROM demonstrations
                              WHERE round_id = :round AND state = 'kept' AND messages @? '$[*].weight')"""
    return bool(connection.scalar(text(query), {"round": round_id}))


def describe_trajectory(connection: Connection, trajectory_id: int) -> Row[Any] | None:
    query = """SELECT t.id AS page, coalesce('reward ' || t.reward, 'no reward') AS detail, g.round_id
               FROM trajectories t JOIN groups g ON g.id = t.group_id WHERE t.id = :id"""
    return connection.execute(text(query), {"id": trajectory_id}).first()
