"""Stores and reads what is known about the tasks and demonstrations that an exclusion names."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ARRAY, Connection, Integer, Row, Table, Text, func, select, text

from lineal.db.bulk import copy_missing
from lineal.db.schema import SOURCE_HASH, metadata, required

source_tasks = Table(
    "source_tasks",
    metadata,
    required(
        "source_sha256",
        Text,
        "The hash of the folder's tasks, as in sources.",
        primary_key=True,
        info=SOURCE_HASH,
    ),
    required("name", Text, "The task's folder's name.", primary_key=True),
    required("sha256", Text, "The hash of its files, as in tasks.", primary_key=True, index=True),
    required("instruction", Text, "What the policy is asked to do."),
    required("likeness", Text, "The hash of its files without metadata, comments, spacing or encoding."),
    comment="Every task of a folder, under each of its names.",
)

source_demonstrations = Table(
    "source_demonstrations",
    metadata,
    required("source_sha256", Text, "The file's hash.", primary_key=True, info=SOURCE_HASH),
    required("number", Integer, "Its place among the file's demonstrations.", primary_key=True),
    required("texts", ARRAY(Text), "The task and then each reply, with single spaces."),
    comment="The demonstrations of a file that a fork was told to exclude.",
)


class KnownTask(NamedTuple):
    source_sha256: str
    name: str
    sha256: str
    instruction: str
    likeness: str | None
    """A hash that survives saving the task again. None for a task that is only in `round_tasks`."""
    path: str | None = None


_KNOWN = """known AS (
    SELECT *, NULL AS path FROM source_tasks
    UNION
    SELECT o.sha256, rt.name, k.sha256, k.instruction, l.likeness, rt.path
    FROM (SELECT DISTINCT source_id, task_id, name, path FROM round_tasks) rt
    JOIN tasks k ON k.id = rt.task_id JOIN sources o ON o.id = rt.source_id
    LEFT JOIN (SELECT DISTINCT sha256, likeness FROM source_tasks) l ON l.sha256 = k.sha256
)"""


def named_tasks(
    connection: Connection, sources: Collection[str], records: Collection[str]
) -> list[KnownTask]:
    """Every task that was ever in one of these sources, or had one of these names or hashes."""
    query = f"""WITH {_KNOWN} SELECT * FROM known
        WHERE source_sha256 = ANY(:sources) OR name = ANY(:records) OR sha256 = ANY(:records)"""
    rows = connection.execute(text(query), {"sources": list(sources), "records": list(records)})
    return [KnownTask(*row) for row in rows]


def tasks_beside(connection: Connection, hashes: Collection[str]) -> list[KnownTask]:
    """The tasks that were in one folder with any of these, or in one round without being excluded."""
    query = f"""WITH {_KNOWN}, given AS (
            SELECT round_id, state, k.sha256 FROM round_tasks JOIN tasks k ON k.id = task_id
        )
        SELECT * FROM known
        WHERE source_sha256 IN (SELECT source_sha256 FROM known WHERE sha256 = ANY(:hashes))
           OR sha256 IN (SELECT sha256 FROM given WHERE state <> 'excluded'
                         AND round_id IN (SELECT round_id FROM given WHERE sha256 = ANY(:hashes)))"""
    return [KnownTask(*row) for row in connection.execute(text(query), {"hashes": list(hashes)})]


def tasks_of_round(connection: Connection, round_id: int) -> dict[int, KnownTask]:
    """The round's tasks, by id."""
    query = """
        SELECT k.id, o.sha256, rt.name, k.sha256, k.instruction,
               (SELECT min(likeness) FROM source_tasks l WHERE l.sha256 = k.sha256), rt.path
        FROM round_tasks rt JOIN tasks k ON k.id = rt.task_id JOIN sources o ON o.id = rt.source_id
        WHERE rt.round_id = :round"""
    return {row[0]: KnownTask(*row[1:]) for row in connection.execute(text(query), {"round": round_id})}


def known_likenesses(connection: Connection, hashes: Collection[str]) -> dict[str, str]:
    query = select(source_tasks.c.sha256, source_tasks.c.likeness)
    return dict(connection.execute(query.where(source_tasks.c.sha256 == func.any(list(hashes)))).all())


def write_source_tasks(connection: Connection, found: Iterable[KnownTask]) -> None:
    copy_missing(connection, source_tasks, source_tasks.c.keys(), [task[:-1] for task in found])


def source_states(connection: Connection, round_id: int, hashes: Collection[str]) -> Sequence[Row[Any]]:
    """For each source: its `sha256`, whether it `is_whole` in the database, and a folder's `path`."""
    query = """
        SELECT h.sha256,
               EXISTS (SELECT FROM source_tasks WHERE source_sha256 = h.sha256)
               OR EXISTS (SELECT FROM source_demonstrations WHERE source_sha256 = h.sha256)
               OR EXISTS (SELECT FROM sources WHERE sha256 = h.sha256
                          AND kind NOT IN ('tasks', 'trajectories'))
               OR EXISTS (SELECT FROM components WHERE round_id = :round AND identity = h.sha256) AS is_whole,
               (SELECT path FROM sources WHERE sha256 = h.sha256 AND kind = 'tasks') AS path
        FROM unnest(CAST(:hashes AS text[])) h(sha256)"""
    return connection.execute(text(query), {"round": round_id, "hashes": list(hashes)}).all()


def stored_demonstrations(connection: Connection, sources: Collection[str]) -> Iterator[Row[Any]]:
    """The `messages` that any round read from these sources, and the `template` that it put the task in."""
    query = """
        SELECT DISTINCT d.messages, r.recipe #>> '{agent,task}' AS template
        FROM demonstrations d JOIN rounds r ON r.id = d.round_id
        WHERE d.source_id IN (SELECT id FROM sources WHERE sha256 = ANY(:sources))"""
    return iter(connection.execute(text(query), {"sources": list(sources)}))


def trained_demonstrations(connection: Connection, round_id: int) -> Iterator[Row[Any]]:
    """The `id` and `messages` of each demonstration that the round kept, with its source's `sha256`."""
    query = """
        SELECT d.id, d.messages, o.sha256 FROM demonstrations d JOIN sources o ON o.id = d.source_id
        WHERE d.round_id = :round AND d.state = 'kept' ORDER BY d.id"""
    return iter(connection.execute(text(query), {"round": round_id}))


def pinned_demonstrations(connection: Connection, sources: Collection[str]) -> list[list[str]]:
    chosen = source_demonstrations.c.source_sha256 == func.any(list(sources))
    return list(connection.scalars(select(source_demonstrations.c.texts).where(chosen)))


def pin_demonstrations(connection: Connection, sha256: str, found: Iterable[Sequence[str]]) -> None:
    rows = [(sha256, number, list(texts)) for number, texts in enumerate(found)]
    copy_missing(connection, source_demonstrations, source_demonstrations.c.keys(), rows)
