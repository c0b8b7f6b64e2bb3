"""Reads a group's trajectories step by step, with only the start of each long text."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, text

from lineal.db.depgpo.listings import TASK
from lineal.db.paging import Page, fetch_page

MOST_CHARACTERS = 300
_READ = MOST_CHARACTERS * 4 + 1
"""Enough bytes or characters of a text to tell whether it has more than can be shown."""
MOST_COMMANDS = 8
_GROUP = f"""
SELECT g.id, g.round_id, g.split, g.batch, g.flat, g.replaced, rt.name AS task, k.instruction
FROM groups g {TASK} JOIN tasks k ON k.id = g.task_id WHERE g.id = :id"""
_COLUMNS = f"""
SELECT t.id, t.reward, t.ending, left(coalesce(t.error, t.failure), {_READ}) AS problem, t.flags, k.fallback,
       substr(t.verifier_output, 1, {_READ}) AS output
FROM trajectories t LEFT JOIN trajectory_credits k ON k.trajectory_id = t.id
WHERE t.id = ANY(:ids) AND t.id > :after ORDER BY t.id LIMIT :limit"""
_STEPS = f"""
SELECT s.trajectory_id, s.step, s.outcome, left(s.reply, {_READ}) AS reply, c.weight, c.advantage,
       (SELECT count(*) FROM commands WHERE (trajectory_id, step) = (s.trajectory_id, s.step)) AS commands
FROM steps s LEFT JOIN step_credits c USING (trajectory_id, step) WHERE s.trajectory_id = ANY(:ids)"""
_COMMANDS = f"""
SELECT c.trajectory_id, c.step, c.number, c.exit_status, n.credit, left(c.text, {_READ}) AS text,
       substr(c.output, 1, {_READ}) AS output
FROM (SELECT *, row_number() OVER (PARTITION BY trajectory_id, step ORDER BY number) AS place
      FROM commands WHERE trajectory_id = ANY(:ids)) c LEFT JOIN command_nodes n USING (id)
WHERE c.place <= {MOST_COMMANDS} ORDER BY c.trajectory_id, c.number"""


def find_group(connection: Connection, group_id: int) -> Row[Any] | None:
    return connection.execute(text(_GROUP), {"id": group_id}).first()


def describe_group(connection: Connection, group_id: int) -> Row[Any] | None:
    query = f"SELECT id AS page, task AS detail, round_id FROM ({_GROUP}) found"
    return connection.execute(text(query), {"id": group_id}).first()


def verdicts_of(connection: Connection, trajectory_ids: Sequence[int], after: int) -> Page:
    return fetch_page(connection, _COLUMNS, after, ids=list(trajectory_ids))


def steps_of(connection: Connection, trajectory_ids: Sequence[int]) -> dict[tuple[int, int], Row[Any]]:
    """By trajectory and step."""
    rows = connection.execute(text(_STEPS), {"ids": list(trajectory_ids)})
    return {(row.trajectory_id, row.step): row for row in rows}


def commands_of(
    connection: Connection, trajectory_ids: Sequence[int]
) -> dict[tuple[int, int], list[Row[Any]]]:
    """Each step's first `MOST_COMMANDS`, by trajectory and step."""
    found: dict[tuple[int, int], list[Row[Any]]] = {}
    for row in connection.execute(text(_COMMANDS), {"ids": list(trajectory_ids)}):
        found.setdefault((row.trajectory_id, row.step), []).append(row)
    return found
