"""Mirrors Postgres into MLflow: a run per training task, a model version per checkpoint, and aliases.

Every step can be repeated, so the mirror catches up after an outage and can be rebuilt from nothing.
"""

import functools
import logging
import os
import re
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, Row, func, select, text, update

from lineal.db.bulk import storable
from lineal.db.metrics import read_metrics
from lineal.db.rounds import Round, branch, get_experiment, get_round
from lineal.db.tables import checkpoints, experiments, rounds, training_metrics, training_runs
from lineal.methods.errors import Outage
from lineal.recipes.keys import flatten
from lineal.workspace.daemons import exclusively
from lineal.workspace.database import database
from lineal.workspace.postgres import embedded_url, socket_folder, start_postgres
from lineal.workspace.settings import QUIET, Workspace, current_workspace, masked

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

_MIRROR_LOCKS = 0x4C494E32
_BATCH = 1000


def tracking_uri(workspace: Workspace) -> str:
    return workspace.mlflow_url or embedded_url(workspace, "mlflow", "psycopg")


def artifact_root(workspace: Workspace) -> str:
    """Lineal logs no artifacts, but each run needs a place for them, in a column of 200 characters."""
    inside = workspace.folder("mlflow").as_uri()
    return inside if len(inside) <= 150 else f"{socket_folder(workspace).as_uri()}-artifacts"


@functools.cache
def _client(workspace: Workspace) -> "MlflowClient":
    # The mirror catches up later, so a round does not wait minutes for a server that is down.
    for name, value in {
        **QUIET,
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
        "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
        "MLFLOW_LOGGING_LEVEL": "WARNING",
    }.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    uri = tracking_uri(workspace)
    if workspace.mlflow_url is None:
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        start_postgres(workspace)
        with exclusively(workspace, "mlflow-schema"):
            SqlAlchemyStore(uri, artifact_root(workspace))
    return MlflowClient(uri, uri)


def mlflow_client() -> "MlflowClient":
    return _client(current_workspace())


def warm_mirror() -> None:
    """Pays for MLflow's import and first start while other servers come up. `try_mirror` reports faults."""
    with suppress(Exception):
        mlflow_client()


def mirror(experiment: str, *, rebuild: bool = False) -> None:
    """Brings MLflow up to date with one experiment. `rebuild` checks all that was mirrored before, too."""
    client = mlflow_client()
    with database().begin() as guard, database().connect() as connection:
        found = get_experiment(connection, experiment)
        guard.execute(select(func.pg_advisory_xact_lock(_MIRROR_LOCKS, found.id)))
        target = _experiment(client, experiment)
        query = select(training_runs).join(rounds, rounds.c.id == training_runs.c.round_id)
        query = query.where(rounds.c.experiment_id == found.id).order_by(training_runs.c.id)
        for run in connection.execute(
            query if rebuild else query.where(training_runs.c.mirrored_at.is_(None))
        ).all():
            _mirror_run(client, connection, target, run)
            connection.commit()
        _mirror_aliases(client, connection, experiment)


def _cause(error: Exception) -> str:
    return masked(str(getattr(error.__cause__, "orig", error)).strip().partition("\n")[0])[:300]


def rebuild_mirror(experiment: str | None = None) -> list[str]:
    """Puts back whatever MLflow lacks, for one experiment or for all. Returns their names."""
    with database().connect() as connection:
        every = select(experiments.c.name).order_by(experiments.c.id)  # A fork after what it inherits from.
        names = [get_experiment(connection, experiment).name] if experiment else [*connection.scalars(every)]
    for name in names:
        try:
            mirror(name, rebuild=True)
        except Exception as error:
            raise Outage(f"MLflow cannot be written: {_cause(error)}. Check MLFLOW_TRACKING_URI.") from error
    return names


def try_mirror(experiment: str) -> bool:
    """Postgres is the truth, so a mirror that fails is worth a warning and no more."""
    try:
        mirror(experiment)
    except Exception as error:
        cause = _cause(error)
        log.warning("MLflow is behind (%s). The next run, or `lineal workspace mirror`, catches up.", cause)
        return False
    return True


def _experiment(client: "MlflowClient", name: str) -> str:
    if (found := client.get_experiment_by_name(name)) is None:
        workspace = current_workspace()
        place = None if workspace.mlflow_url else artifact_root(workspace)
        found = client.get_experiment(client.create_experiment(name, place))
    if found.lifecycle_stage != "active":
        client.restore_experiment(found.experiment_id)
    if not client.search_registered_models(f"name = '{name}'"):
        client.create_registered_model(name, description=f"The checkpoints of the Lineal experiment {name}.")
    return str(found.experiment_id)


def _open_run(client: "MlflowClient", target: str, run: Row[Any], made_in: Round) -> Any:
    from mlflow.entities import Param

    for found in client.search_runs([target], f"tags.`lineal.key` = '{run.key}'"):
        if found.data.params:
            return found
        client.delete_run(found.info.run_id)  # Interrupted between the two calls below.
    name = f"round {made_in.number}: {run.name}" + (
        f" (attempt {made_in.attempt})" if made_in.attempt > 1 else ""
    )
    created = client.create_run(
        target, int(run.started_at.timestamp() * 1000), {"lineal.key": str(run.key)}, name
    )
    values = [
        Param(key, storable(masked(value))[:6000]) for key, value in flatten(made_in.stored_recipe).items()
    ]
    for begin in range(0, len(values), 100):
        client.log_batch(created.info.run_id, params=values[begin : begin + 100])
    return created


def _mirror_run(client: "MlflowClient", connection: Connection, target: str, run: Row[Any]) -> None:
    from mlflow.entities import Metric, RunTag

    made_in = get_round(connection, run.round_id)
    checkpoint = connection.execute(
        select(checkpoints).where(checkpoints.c.training_run_id == run.id)
    ).first()
    opened = _open_run(client, target, run, made_in)
    run_id, since = opened.info.run_id, int(run.started_at.timestamp() * 1000)
    sent = int(opened.data.tags.get("lineal.steps", -1))
    curves = training_metrics.c
    query = select(curves.name, curves.value, curves.step).where(
        curves.training_run_id == run.id, curves.step > sent
    )
    points = [Metric(name, value, since + step, step) for name, value, step in connection.execute(query)]
    tags = {
        "lineal.steps": max((point.step for point in points), default=sent),
        "lineal.experiment": made_in.experiment,
        "lineal.round_id": made_in.id,
        "lineal.round_number": made_in.number,
        "lineal.training_run_id": run.id,
        "lineal.checkpoint_id": checkpoint and checkpoint.id,
        "lineal.dataset_hash": made_in.dataset_hash,
        "prefect.flow_run_id": made_in.prefect_flow_run_id,
    }
    if checkpoint and checkpoint.id == made_in.checkpoint_id:
        for name, figure in read_metrics(connection, [made_in.id])[made_in.id].items():
            if figure.value is not None:
                points.append(Metric(re.sub(r"[^\w./ -]", "_", name), figure.value, since, made_in.number))
    remaining = iter(points)
    while batch := list(islice(remaining, _BATCH)):
        client.log_batch(run_id, metrics=batch)
    client.log_batch(
        run_id, tags=[RunTag(key, str(value)) for key, value in tags.items() if value is not None]
    )
    if checkpoint:
        version = _version(client, made_in.experiment, checkpoint, run_id)
        connection.execute(
            update(checkpoints).where(checkpoints.c.id == checkpoint.id).values(mlflow_version=version)
        )
    client.update_run(
        run_id, "FINISHED" if checkpoint else "RUNNING" if made_in.state == "running" else "KILLED"
    )
    caught_up = func.clock_timestamp() if checkpoint or made_in.state == "abandoned" else None
    connection.execute(
        update(training_runs)
        .where(training_runs.c.id == run.id)
        .values(mlflow_run_id=run_id, mirrored_at=caught_up)
    )


def _version(client: "MlflowClient", model: str, checkpoint: Row[Any], run_id: str | None) -> str:
    """A version points at the checkpoint. Its files stay in Lineal's store."""
    mine = f"tags.`lineal.checkpoint_id` = '{checkpoint.id}'"
    mine += f" AND tags.`lineal.content_hash` = '{checkpoint.content_hash}'"
    if found := client.search_model_versions(f"name = '{model}' AND {mine}"):
        return str(found[0].version)
    tags = {
        "lineal.checkpoint_id": checkpoint.id,
        "lineal.content_hash": checkpoint.content_hash,
        "lineal.label": checkpoint.label,
        "lineal.parent_id": checkpoint.parent_id or "",
        "lineal.round_id": checkpoint.round_id,
    }
    source = f"lineal://checkpoints/{checkpoint.id}"
    return str(client.create_model_version(model, source, run_id, tags, await_creation_for=0).version)


def _alias(label: str) -> str:
    return re.sub(r"[^\w-]", "-", label.lower())


def _mirror_aliases(client: "MlflowClient", connection: Connection, experiment: str) -> None:
    """`head` and the labels follow the head's branch. A fork registers what it inherited as its own."""
    along = branch(connection, get_experiment(connection, experiment).head_id)
    query = text("""SELECT c.*, t.mlflow_run_id FROM checkpoints c
                    JOIN training_runs t ON t.id = c.training_run_id
                    WHERE c.round_id = ANY(:rounds) ORDER BY c.id""")
    own = {item.id for item in along if item.experiment == experiment}
    wanted = {}
    for checkpoint in connection.execute(query, {"rounds": [item.id for item in along]}):
        version = checkpoint.mlflow_version if checkpoint.round_id in own else None
        version = version or _version(client, experiment, checkpoint, checkpoint.mlflow_run_id)
        names = [
            checkpoint.label,
            checkpoint.alias,
            "head" if checkpoint.id == along[-1].checkpoint_id else None,
        ]
        wanted.update({_alias(name): version for name in names if name})
    present = {
        alias: str(version) for alias, version in client.get_registered_model(experiment).aliases.items()
    }
    ours = {
        _alias(name)
        for row in connection.execute(select(checkpoints.c.label, checkpoints.c.alias).distinct())
        for name in row
        if name
    }
    for alias in (present.keys() - wanted.keys()) & ours:  # Aliases that users have set are left alone.
        client.delete_registered_model_alias(experiment, alias)
    for alias, version in wanted.items():
        if present.get(alias) != version:
            client.set_registered_model_alias(experiment, alias, version)
