"""Mirrors Postgres into MLflow: a run per training task, a model version per checkpoint, and aliases.

Each pass compares MLflow with the rows, so it catches up after an outage or a deletion, even of everything.
"""

from __future__ import annotations

import functools
import logging
import os
import re
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, Row

from lineal.db.bulk import storable
from lineal.db.metrics import read_metrics
from lineal.db.mirror import (
    checkpoint_names,
    checkpoints_of,
    curves_after,
    mirroring,
    note_run,
    note_version,
    runs_of,
)
from lineal.db.rounds import Round, branch, experiment_names, get_experiment, get_round, refuse_imported
from lineal.methods.errors import Outage
from lineal.recipes.keys import flatten
from lineal.workspace.database import database, reading
from lineal.workspace.mlflow_server import artifact_root, prepare_mlflow, tracking_uri
from lineal.workspace.settings import QUIET, Workspace, current_workspace, masked

if TYPE_CHECKING:  # MLflow is slow to import, and reads variables then that `_client` must set first.
    from mlflow import MlflowClient
    from mlflow.entities import Run
    from mlflow.entities.model_registry import ModelVersion

log = logging.getLogger(__name__)

_BATCH = 1000


@functools.cache
def _client(workspace: Workspace) -> MlflowClient:
    # The mirror catches up later, so a round does not wait minutes for a server that is down.
    for name, value in {
        **QUIET,
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
        "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
        "MLFLOW_LOGGING_LEVEL": "WARNING",
        "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    }.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    if workspace.mlflow_url is None:
        prepare_mlflow(workspace)
    uri = tracking_uri(workspace)
    return MlflowClient(uri, uri)


def mlflow_client() -> MlflowClient:
    return _client(current_workspace())


def warm_mirror() -> None:
    """Imports and prepares MLflow while other servers start. Errors are left for `try_mirror` to report."""
    with suppress(Exception):
        mlflow_client()


def mirror(experiment: str, *, rebuild: bool = False) -> None:
    """Brings MLflow up to date with one experiment. `rebuild` also resends what looks complete."""
    with reading() as connection:
        stored = get_experiment(connection, experiment)
        along = branch(connection, stored.head_id)
    if stored.imported:  # It has no training run and no checkpoint.
        return
    # A fork's inherited versions name the runs of the experiments that made them.
    for name in dict.fromkeys([*(item.experiment for item in along), experiment]):
        _mirror_one(name, rebuild=rebuild and name == experiment)


def _mirror_one(name: str, *, rebuild: bool) -> None:
    client = mlflow_client()  # It sets the variables that MLflow reads when it is first imported.
    with reading() as connection:
        experiment_id = get_experiment(connection, name).id
    with mirroring(database(), experiment_id) as connection:
        get_experiment(connection, name)  # It may have been renamed or deleted during the wait.
        _mirror_runs(client, connection, experiment_id, _experiment(client, name), rebuild=rebuild)
        _mirror_versions(client, connection, name)


def first_line(error: Exception) -> str:
    return masked(str(getattr(error.__cause__, "orig", error)).strip().partition("\n")[0])[:300]


def rebuild_mirror(experiment: str | None = None) -> list[str]:
    """Puts back whatever MLflow lacks, for one experiment or for all. Returns their names."""
    with reading() as connection:
        if experiment:
            refuse_imported(get_experiment(connection, experiment), "mirror")
        asked = [experiment] if experiment else experiment_names(connection)
        names = [name for name in asked if not get_experiment(connection, name).imported]
    for name in names:
        try:
            mirror(name, rebuild=True)
        except Exception as error:
            raise Outage(
                f"MLflow cannot be written: {first_line(error)}. Check MLFLOW_TRACKING_URI."
            ) from error
    return names


def try_mirror(experiment: str) -> bool:
    """Mirrors an experiment. A failure is only a warning, since MLflow can be rebuilt from Postgres."""
    try:
        mirror(experiment)
    except Exception as error:
        cause = first_line(error)
        log.warning("MLflow is behind (%s). The next run, or `lineal workspace mirror`, catches up.", cause)
        return False
    return True


def catch_up() -> None:
    """`try_mirror` for every experiment, until one fails."""
    with reading() as connection:
        names = experiment_names(connection)
    for name in names:
        if not try_mirror(name):
            return


def _experiment(client: MlflowClient, name: str) -> str:
    if (found := client.get_experiment_by_name(name)) is None:
        workspace = current_workspace()
        place = None if workspace.mlflow_url else artifact_root(workspace)
        found = client.get_experiment(client.create_experiment(name, place))
    if found.lifecycle_stage != "active":
        client.restore_experiment(found.experiment_id)
    return str(found.experiment_id)


def _mirror_runs(
    client: MlflowClient, connection: Connection, experiment_id: int, target: str, *, rebuild: bool
) -> None:
    """Sends the training runs that are behind, and those missing from the MLflow experiment `target`."""
    present = _runs_by_key(client, target)
    for run in runs_of(connection, experiment_id):
        found = present.get(str(run.key)) or _taken_over(client, run)
        if rebuild or not _is_mirrored(run, found):
            made_in = get_round(connection, run.round_id)
            opened = _open_run(client, target, run, made_in, found)
            _send(client, connection, run, made_in, opened)
            complete = run.status == "FINISHED" or made_in.state == "abandoned"
            note_run(connection, run, opened.info.run_id, complete=complete)


def find_run(client: MlflowClient, run_id: str) -> Run | None:
    from mlflow.exceptions import MlflowException

    try:
        return client.get_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def _taken_over(client: MlflowClient, run: Row[Any]) -> Run | None:
    """The run of a round that has passed from a deleted experiment. It stays where it is, with its id."""
    found = find_run(client, run.mlflow_run_id) if run.mlflow_run_id else None
    usable = (
        found and found.info.lifecycle_stage == "active" and found.data.tags.get("lineal.key") == str(run.key)
    )
    return found if usable else None


def our_runs(client: MlflowClient, target: str) -> list[Run]:
    """The runs that Lineal made in an MLflow experiment, deleted ones too."""
    from mlflow.entities import ViewType

    ours = "tags.`lineal.key` != ''"
    page = client.search_runs([target], ours, ViewType.ALL)
    runs = list(page)
    while page.token:
        page = client.search_runs([target], ours, ViewType.ALL, page_token=page.token)
        runs += page
    return runs


def _runs_by_key(client: MlflowClient, target: str) -> dict[str, Run]:
    """If several runs have one key, an active one with parameters is preferred."""
    runs = our_runs(client, target)
    runs.sort(key=lambda run: (run.info.lifecycle_stage == "active", bool(run.data.params), run.info.run_id))
    return {run.data.tags["lineal.key"]: run for run in runs}


def _is_mirrored(run: Row[Any], found: Run | None) -> bool:
    if found is None or run.mirrored_at is None or found.info.end_time is None:
        return False
    info = found.info
    return (info.run_id, info.lifecycle_stage, info.status) == (run.mlflow_run_id, "active", run.status)


def _milliseconds(moment: datetime) -> int:
    return int(moment.timestamp() * 1000)


def _open_run(client: MlflowClient, target: str, run: Row[Any], made_in: Round, found: Run | None) -> Run:
    from mlflow.entities import Param

    if found is None:
        attempt = f" (attempt {made_in.attempt})" if made_in.attempt > 1 else ""
        name = f"round {made_in.number}: {run.name}{attempt}"
        found = client.create_run(target, _milliseconds(run.started_at), {"lineal.key": str(run.key)}, name)
    elif found.info.lifecycle_stage != "active":
        client.restore_run(found.info.run_id)
    missing = [
        Param(key, storable(masked(value))[:6000])
        for key, value in flatten(made_in.stored_recipe).items()
        if key not in found.data.params  # MLflow refuses to change one.
    ]
    for begin in range(0, len(missing), 100):
        client.log_batch(found.info.run_id, params=missing[begin : begin + 100])
    return found


def _send(client: MlflowClient, connection: Connection, run: Row[Any], made_in: Round, opened: Run) -> None:
    from mlflow.entities import Metric, RunTag

    run_id = opened.info.run_id
    since = _milliseconds(run.started_at)
    sent = int(opened.data.tags.get("lineal.steps", -1))
    curves = curves_after(connection, run.id, sent)
    points = [Metric(_metric_name(name), value, since + step, step) for name, value, step in curves]
    tags = {
        "lineal.steps": max((point.step for point in points), default=sent),
        "lineal.experiment": made_in.experiment,
        "lineal.round_id": made_in.id,
        "lineal.round_number": made_in.number,
        "lineal.training_run_id": run.id,
        "lineal.checkpoint_id": run.checkpoint_id,
        "lineal.dataset_hash": made_in.dataset_hash,
        "prefect.flow_run_id": made_in.prefect_flow_run_id,
    }
    if run.checkpoint_id and run.checkpoint_id == made_in.checkpoint_id:
        for name, figure in read_metrics(connection, [made_in.id])[made_in.id].items():
            if figure.value not in (None, opened.data.metrics.get(_metric_name(name))):
                points.append(Metric(_metric_name(name), figure.value, since, made_in.number))
    remaining = iter(points)
    while batch := list(islice(remaining, _BATCH)):
        client.log_batch(run_id, metrics=batch)
    known = [RunTag(key, str(value)) for key, value in tags.items() if value is not None]
    client.log_batch(run_id, tags=known)
    if run.status == "RUNNING":
        client.update_run(run_id, run.status)
    else:
        client.set_terminated(run_id, run.status, _milliseconds(run.ended_at))


def _metric_name(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)


def describe_model(name: str) -> str:
    return f"The checkpoints of the Lineal experiment {name}."


def _mirror_versions(client: MlflowClient, connection: Connection, name: str) -> None:
    """Registers each checkpoint, inherited ones too, as a version of a model named after the experiment.

    Versions are identified by their tags and never by their stored number, because users delete versions and
    MLflow numbers those of a recreated model from 1 again.
    """
    if not client.search_registered_models(f"name = '{name}'"):
        client.create_registered_model(name, description=describe_model(name))
    experiment = get_experiment(connection, name)
    along = branch(connection, experiment.head_id)
    round_ids = [item.id for item in along]
    present = _versions(client, name)
    wanted: dict[str, str] = {}
    for checkpoint in checkpoints_of(connection, experiment.id, round_ids):
        identity = (checkpoint.content_hash, str(checkpoint.id), checkpoint.mlflow_run_id)
        version = present.get(identity) or _register(client, name, checkpoint)
        if checkpoint.own and checkpoint.mlflow_version != version:
            note_version(connection, checkpoint.id, version)
        if checkpoint.round_id in round_ids:
            wanted |= {_alias(label): version for label in (checkpoint.label, checkpoint.alias) if label}
            if checkpoint.id == along[-1].checkpoint_id:
                wanted["head"] = version
    _set_aliases(client, name, wanted, ours={*map(_alias, checkpoint_names(connection))})


def model_versions(client: MlflowClient, model: str) -> list[ModelVersion]:
    page = client.search_model_versions(f"name = '{model}'")
    versions = list(page)
    while page.token:
        page = client.search_model_versions(f"name = '{model}'", page_token=page.token)
        versions += page
    return versions


def _versions(client: MlflowClient, model: str) -> dict[tuple[str | None, ...], str]:
    """Version numbers by hash, checkpoint and run. The hash alone repeats if a round takes no step."""
    versions = model_versions(client, model)
    versions.sort(key=lambda one: -int(one.version))  # The original wins over a user's copy of it.
    tags = ("lineal.content_hash", "lineal.checkpoint_id")
    return {(*map(one.tags.get, tags), one.run_id): str(one.version) for one in versions}


def _register(client: MlflowClient, model: str, checkpoint: Row[Any]) -> str:
    """The files stay in Lineal's store, from which `lineal.workspace.mlflow_files` hands them to MLflow."""
    tags = {
        "lineal.checkpoint_id": checkpoint.id,
        "lineal.content_hash": checkpoint.content_hash,
        "lineal.label": checkpoint.label,
        "lineal.parent_id": checkpoint.parent_id or "",
        "lineal.round_id": checkpoint.round_id,
    }
    source = f"lineal://checkpoints/{checkpoint.content_hash}"
    made = client.create_model_version(model, source, checkpoint.mlflow_run_id, tags, await_creation_for=0)
    return str(made.version)


def _alias(label: str) -> str:
    """Makes a label a valid alias. MLflow reserves `latest` and names such as `v3`."""
    alias = re.sub(r"[^\w-]", "-", label.lower())
    return f"label-{alias}" if re.fullmatch(r"head|latest|v\d+", alias) else alias


def _set_aliases(client: MlflowClient, model: str, wanted: dict[str, str], ours: set[str]) -> None:
    present = {alias: str(version) for alias, version in client.get_registered_model(model).aliases.items()}
    for alias in (present.keys() - wanted.keys()) & ours:  # Aliases that users have set are left alone.
        client.delete_registered_model_alias(model, alias)
    for alias, version in wanted.items():
        if present.get(alias) != version:
            client.set_registered_model_alias(model, alias, version)
