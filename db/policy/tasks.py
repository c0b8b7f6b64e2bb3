"""Stores and reads a round's tasks, their soundness checks, and the warm start's demonstrations."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from psycopg.types.json import Jsonb
from sqlalchemy import Connection, Row, delete, exists, func, select, text, update
from sqlalchemy.dialects.postgresql import insert

from lineal.db.bulk import copy_missing, copy_rows, storable
from lineal.db.policy.tables import demonstrations, round_tasks, task_checks, tasks
from lineal.db.tables import components, shards
from lineal.methods.hashing import content_hash
from lineal.methods.policy.agents import Message
from lineal.methods.policy.groups import Split
from lineal.methods.policy.held_out import TaskIdentity


def write_tasks(connection: Connection, instructions: Mapping[str, str]) -> dict[str, int]:
    """Stores the tasks that are new, and returns the ids of all. Both are keyed by the task's hash."""
    copy_missing(connection, tasks, ("sha256", "instruction"), instructions.items())
    query = select(tasks.c.sha256, tasks.c.id).where(tasks.c.sha256 == func.any(list(instructions)))
    return dict(connection.execute(query).all())


def write_round_tasks(connection: Connection, rows: Sequence[Mapping[str, object]]) -> None:
    """A task that the round already has keeps its state, and gets the new path."""
    new = insert(round_tasks)
    key = round_tasks.primary_key
    connection.execute(new.on_conflict_do_update(constraint=key, set_={"path": new.excluded.path}), rows)
    if unreadable := [row for row in rows if row["state"] in ("unsound", "untried")]:
        # A round that an earlier release began may hold a task that this one refuses.
        refused = {"state": new.excluded.state, "problem": new.excluded.problem}
        connection.execute(new.on_conflict_do_update(constraint=key, set_=refused), unreadable)


def reuse_checks(connection: Connection, round_id: int, sandbox: str) -> bool:
    """Marks as usable the tasks that have passed a check in this sandbox. Returns whether others remain."""
    passed = select(task_checks.c.task_id).where(
        task_checks.c.sandbox == sandbox, task_checks.c.problem.is_(None)
    )
    unchecked = (round_tasks.c.round_id == round_id) & (round_tasks.c.state == "unchecked")
    connection.execute(
        update(round_tasks).where(unchecked, round_tasks.c.task_id.in_(passed)).values(state="usable")
    )
    return bool(connection.scalar(select(exists().where(unchecked))))


def write_check(
    connection: Connection, task: Row[Any], sandbox: str, state: str, problem: str | None
) -> None:
    """Stores the result of checking `task`, which is a row of `given_tasks`. An outage is no result."""
    found = {"problem": problem and storable(problem)}
    if state != "untried":
        latest = insert(task_checks).values(task_id=task.task_id, sandbox=sandbox, **found)
        connection.execute(latest.on_conflict_do_update(constraint=task_checks.primary_key, set_=found))
    this = update(round_tasks).filter_by(round_id=task.round_id, split=task.split, task_id=task.task_id)
    connection.execute(this.values(state=state, **found))


def forget_tasks(connection: Connection, round_id: int) -> None:
    """Deletes the round's list of tasks and its done marks, so that the next run checks the tasks again."""
    for table in (shards, round_tasks):
        connection.execute(delete(table).filter_by(round_id=round_id))


def given_tasks(connection: Connection, round_id: int) -> Sequence[Row[Any]]:
    """The round's tasks in every state, in an order that depends only on their content."""
    query = select(round_tasks, tasks.c.sha256, tasks.c.instruction).join(tasks)
    order = (round_tasks.c.split, tasks.c.sha256.collate("C"))
    return connection.execute(query.where(round_tasks.c.round_id == round_id).order_by(*order)).all()


def usable_tasks(connection: Connection, round_id: int, split: Split) -> Sequence[Row[int, str]]:
    query = select(tasks.c.id, tasks.c.sha256).join(round_tasks).order_by(tasks.c.sha256.collate("C"))
    return connection.execute(query.filter_by(round_id=round_id, split=split, state="usable")).all()


def usable_by_source(connection: Connection, round_id: int, split: Split) -> dict[str, int]:
    """How many usable tasks the split has from each source, by that source's hash."""
    query = """
        SELECT s.sha256, count(*) FROM round_tasks rt JOIN sources s ON s.id = rt.source_id
        WHERE rt.round_id = :round AND rt.split = :split AND rt.state = 'usable' GROUP BY 1"""
    return dict(connection.execute(text(query), {"round": round_id, "split": split}).all())


def earlier_tasks(connection: Connection, round_ids: Sequence[int], split: Split) -> list[TaskIdentity]:
    """The tasks that were usable in this split in any of these rounds."""
    query = select(tasks.c.sha256, tasks.c.instruction, round_tasks.c.name).join(round_tasks).distinct()
    usable = query.filter_by(split=split, state="usable").where(round_tasks.c.round_id.in_(round_ids))
    return [TaskIdentity(*row) for row in connection.execute(usable)]


def move_to_validation(connection: Connection, round_id: int, hashes: Collection[str]) -> None:
    query = """
        WITH moved AS (
            UPDATE round_tasks SET state = 'held_out'
            WHERE round_id = :round AND split = 'train'
              AND task_id IN (SELECT id FROM tasks WHERE sha256 = ANY(:hashes))
            RETURNING *
        )
        INSERT INTO round_tasks (round_id, split, task_id, name, path, source_id, state)
        SELECT round_id, 'validation', task_id, name, path, source_id, 'usable' FROM moved"""
    connection.execute(text(query), {"round": round_id, "hashes": list(hashes)})


def follow_moved_folders(connection: Connection, round_id: int) -> None:
    """Gives the tasks that were moved into validation the paths at which they were last seen."""
    query = """
        UPDATE round_tasks held SET path = given.path FROM round_tasks given
        WHERE (held.round_id, held.split) = (:round, 'validation')
          AND (given.round_id, given.split, given.task_id) = (:round, 'train', held.task_id)"""
    connection.execute(text(query), {"round": round_id})


def rename_component(connection: Connection, round_id: int, role: str, identity: str, name: str) -> None:
    this = update(components).filter_by(round_id=round_id, role=role, identity=identity)
    connection.execute(this.values(name=storable(name)))


def write_demonstrations(
    connection: Connection, round_id: int, found: Iterable[tuple[int, str, object, str, int | None]]
) -> None:
    """Each demonstration is given as its source's id, its place there, its messages, state and trajectory."""
    rows = (
        (round_id, number, source_id, place, Jsonb(messages), *rest)
        for number, (source_id, place, messages, *rest) in enumerate(found)
    )
    copy_rows(connection, demonstrations, demonstrations.c.keys()[1:], rows)


def kept_demonstrations(connection: Connection, round_id: int) -> list[list[Message]]:
    query = select(demonstrations.c.messages).filter_by(round_id=round_id, state="kept")
    return list(connection.scalars(query.order_by(demonstrations.c.number)))


def demonstrated_tasks(connection: Connection, round_id: int) -> set[str]:
    """The hashes of the tasks behind the stored trajectories that a warm start trained on."""
    query = """
        SELECT k.sha256 FROM demonstrations d JOIN trajectories t ON t.id = d.trajectory_id
        JOIN groups g ON g.id = t.group_id JOIN tasks k ON k.id = g.task_id
        WHERE d.round_id = :round AND d.state = 'kept'"""
    return set(connection.scalars(text(query), {"round": round_id}))


def records_hash(records: Iterable[Sequence[Any]]) -> str:
    digest = hashlib.sha256()
    for record in records:
        digest.update(content_hash(*record).encode())
    return digest.hexdigest()


def demonstration_states(connection: Connection, round_id: int) -> dict[str, int]:
    query = "SELECT state, count(*) FROM demonstrations WHERE round_id = :round GROUP BY 1 ORDER BY 2 DESC, 1"
    return dict(connection.execute(text(query), {"round": round_id}).all())


def demonstrations_hash(connection: Connection, round_id: int) -> str:
    return records_hash(kept_demonstrations(connection, round_id))
