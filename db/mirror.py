"""The queries of the MLflow mirror.

`artifact_roots` and `move_root` work on the embedded MLflow's own tables, because its API cannot change the
absolute addresses of artifacts.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, Engine, Row, func, select, text, update

from lineal.db.locks import Busy, try_lock
from lineal.db.tables import checkpoints, training_metrics

_MIRROR_LOCKS = 0x4C494E32
_PATIENCE_SECONDS = 2.0

NO_FOLDER = "lineal://workspace/mlflow"
"""The placeholder address of artifacts, until `move_root` replaces it with the real folder."""

ELAPSED = "system/elapsed_seconds"
"""The curve that says when each step's system metrics were measured, from the start of the run."""

_ROOT = "^((?:file|lineal)://.*(?:/mlflow|-artifacts))(?:/0)?$"
_ADDRESSES = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
    ("trace_tags", "value"),
)


@contextmanager
def mirroring(engine: Engine, experiment_id: int, *, wait: bool = True) -> Iterator[Connection]:
    """Lets one process at a time mirror an experiment, with no transaction open while it waits.

    Without `wait`, it raises `Busy` if another process still has the lock after a few seconds.
    """
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.detach()  # The lock ends with the session.
        if wait:
            connection.execute(select(func.pg_advisory_lock(_MIRROR_LOCKS, experiment_id)))
        elif not try_lock(connection, _PATIENCE_SECONDS, _MIRROR_LOCKS, experiment_id):
            raise Busy("Another process is writing this experiment to MLflow.")
        yield connection


def runs_of(connection: Connection, experiment_id: int) -> Sequence[Row[Any]]:
    """The experiment's training runs, each with its checkpoint, its MLflow status, and when it ended."""
    query = """
    SELECT t.*, t.xmin::text AS row_version, c.id AS checkpoint_id,
           CASE WHEN c.id IS NOT NULL THEN 'FINISHED' WHEN r.state = 'running' THEN 'RUNNING'
                ELSE 'KILLED' END AS status,
           coalesce(c.created_at, greatest(t.started_at, (
               SELECT max(happened_at) FROM events
               WHERE experiment_id = r.experiment_id AND round_id = r.id))) AS ended_at
    FROM training_runs t JOIN rounds r ON r.id = t.round_id
    LEFT JOIN checkpoints c ON c.training_run_id = t.id
    WHERE r.experiment_id = :experiment ORDER BY t.id"""
    return connection.execute(text(query), {"experiment": experiment_id}).all()


def curves_after(connection: Connection, training_run_id: int, step: int) -> Sequence[Row[str, float, int]]:
    curves = training_metrics.c
    later = (curves.training_run_id == training_run_id) & (curves.step > step)
    return connection.execute(select(curves.name, curves.value, curves.step).where(later)).all()


def note_run(connection: Connection, run: Row[Any], mlflow_run_id: str, *, complete: bool) -> None:
    """Stores the run's MLflow id. It counts as mirrored only if its row is unchanged since `runs_of`."""
    query = """UPDATE training_runs SET mlflow_run_id = :mlflow_run_id,
                   mirrored_at = CASE WHEN :complete AND xmin::text = :seen THEN clock_timestamp() END
               WHERE id = :id"""
    values = {"mlflow_run_id": mlflow_run_id, "complete": complete, "seen": run.row_version, "id": run.id}
    connection.execute(text(query), values)


def checkpoints_of(connection: Connection, experiment_id: int, along: list[int]) -> Sequence[Row[Any]]:
    """The experiment's own checkpoints, and those of the rounds `along` its head's branch."""
    query = """SELECT c.*, t.key, t.mlflow_run_id, r.experiment_id = :experiment AS own,
                      (SELECT json_agg(json_build_array(path, sha256, bytes) ORDER BY path)
                       FROM checkpoint_files WHERE checkpoint_id = c.id AND part = 'weights') AS files
               FROM checkpoints c JOIN training_runs t ON t.id = c.training_run_id
               JOIN rounds r ON r.id = c.round_id
               WHERE r.experiment_id = :experiment OR r.id = ANY(:along) ORDER BY c.id"""
    return connection.execute(text(query), {"experiment": experiment_id, "along": along}).all()


def trees(connection: Connection, round_ids: Sequence[int] | None = None) -> Sequence[Row[Any]]:
    """The trees that hold these rounds, or all trees.

    Each has the `root_id` of its round 0, those of the `round_ids` that lie in it, and the `mlflow_run_id`
    of its very first training run.
    """
    query = """
    WITH RECURSIVE above(round_id, id, parent_id) AS (
        SELECT id, id, parent_id FROM rounds WHERE CASE WHEN :every THEN number = 0 ELSE id = ANY(:ids) END
        UNION ALL
        SELECT a.round_id, r.id, r.parent_id FROM above a JOIN rounds r ON r.id = a.parent_id)
    SELECT a.id AS root_id, array_agg(a.round_id) AS round_ids,
           (SELECT mlflow_run_id FROM training_runs t WHERE t.round_id = a.id ORDER BY t.id LIMIT 1)
    FROM above a WHERE a.parent_id IS NULL GROUP BY a.id"""
    return connection.execute(text(query), {"every": round_ids is None, "ids": list(round_ids or ())}).all()


def kept_weights(connection: Connection, root_id: int) -> Sequence[Row[Any]]:
    """The weight files that have not been freed, of every checkpoint in a tree. The newest come first."""
    query = """
    WITH RECURSIVE tree(id) AS (
        SELECT id FROM rounds WHERE id = :root
        UNION ALL
        SELECT r.id FROM rounds r JOIN tree ON r.parent_id = tree.id)
    SELECT f.* FROM tree JOIN checkpoints c ON c.round_id = tree.id
    JOIN checkpoint_files f ON f.checkpoint_id = c.id
    WHERE f.part = 'weights' AND f.freed_at IS NULL ORDER BY c.id DESC"""
    return connection.execute(text(query), {"root": root_id}).all()


def note_version(connection: Connection, checkpoint_id: int, version: str) -> None:
    this = checkpoints.c.id == checkpoint_id
    connection.execute(update(checkpoints).where(this).values(mlflow_version=version))


def checkpoint_names(connection: Connection) -> set[str]:
    """Every checkpoint label and alias in the database."""
    rows = connection.execute(select(checkpoints.c.label, checkpoints.c.alias).distinct())
    return {name for row in rows for name in row if name}


def artifact_roots(connection: Connection) -> set[str]:
    """The folders that Lineal has given to MLflow's default experiment and to its own."""
    query = """SELECT substring(artifact_location FROM :root) FROM experiments WHERE experiment_id = 0
               OR experiment_id IN (SELECT experiment_id FROM runs JOIN tags USING (run_uuid)
                                    WHERE key = 'lineal.key')"""
    return {root for root in connection.scalars(text(query), {"root": _ROOT}) if root}


def move_root(connection: Connection, old: str, new: str) -> None:
    """Rewrites artifacts' addresses. It lifts the columns' length limits, which a long path may exceed."""
    for table, column in _ADDRESSES:
        connection.execute(text(f"ALTER TABLE {table} ALTER COLUMN {column} TYPE varchar"))
        moving = f"""UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1)
                     WHERE starts_with({column} || '/', :old || '/')"""
        connection.execute(text(moving), {"old": old, "new": new})
