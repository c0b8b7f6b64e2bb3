"""Mirrors Postgres into MLflow: a run per training task, a model version per checkpoint, and aliases.

Each pass compares MLflow with the rows, so it catches up after an outage or a deletion, even of everything.
"""

from __future__ import annotations

import functools
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, Row

from lineal.db.bulk import storable
from lineal.db.checkpoints import StoredFile, has_adapter
from lineal.db.locks import Busy
from lineal.db.metrics import read_metrics
from lineal.db.mirror import (
    ELAPSED,
    checkpoint_names,
    checkpoints_of,
    curves_after,
    mirroring,
    note_run,
    note_version,
    runs_of,
    trees,
)
from lineal.db.rounds import Round, branch, experiment_names, get_experiment, get_round, refuse_imported
from lineal.methods.errors import InputError, Outage
from lineal.recipes.keys import flatten
from lineal.workspace.database import database, reading
from lineal.workspace.mirror_data import SAMPLES_TAG, send_dataset, send_samples
from lineal.workspace.mirror_weights import copies_uri, copying_is_on, update_copies
from lineal.workspace.mlflow_models import DESCRIPTION_TAG, ModelDescription
from lineal.workspace.mlflow_server import artifact_root, prepare_mlflow, tracking_uri
from lineal.workspace.settings import QUIET, Workspace, current_workspace, masked

if TYPE_CHECKING:  # MLflow is slow to import, and reads variables then that `_client` must set first.
    from mlflow import MlflowClient
    from mlflow.entities import Run
    from mlflow.entities.model_registry import ModelVersion

log = logging.getLogger(__name__)

_BATCH = 1000
_GIVEN_NAME = "lineal.name"
"""The name that Lineal gave a run. One that has another name was renamed by a user, and keeps it."""


class ArtifactsBehind(Outage):
    """MLflow has the runs, versions and aliases, but not all of the samples and weights."""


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


def mirror(experiment: str, *, rebuild: bool = False, artifacts: bool = True) -> None:
    """Brings MLflow up to date with one experiment. `rebuild` also resends what looks complete.

    Without `artifacts`, samples and weights are left for a later pass, and so is an experiment that another
    process is mirroring. So such a pass never waits for an upload.
    """
    with reading() as connection:
        stored = get_experiment(connection, experiment)
        along = branch(connection, stored.head_id)
    if stored.imported:  # It has no training run and no checkpoint.
        return
    # A fork's inherited versions name the runs of the experiments that made them.
    faults: list[str] = []
    for name in dict.fromkeys([*(item.experiment for item in along), experiment]):
        with suppress(Busy):
            _mirror_one(name, faults, rebuild=rebuild and name == experiment, artifacts=artifacts)
    if faults:
        raise ArtifactsBehind(faults[0])


def _mirror_one(name: str, faults: list[str], *, rebuild: bool, artifacts: bool) -> None:
    client = mlflow_client()  # It sets the variables that MLflow reads when it is first imported.
    with reading() as connection:
        experiment_id = get_experiment(connection, name).id
    with mirroring(database(), experiment_id, wait=artifacts) as connection:
        get_experiment(connection, name)  # It may have been renamed or deleted during the wait.
        last = _mirror_runs(client, connection, experiment_id, _experiment(client, name), rebuild=rebuild)
        _mirror_models(client, connection, name, faults, weights=artifacts)
        for run, made_in in last if artifacts else ():
            if rebuild or SAMPLES_TAG not in run.data.tags:
                with noting_fault(faults, run):
                    send_samples(client, run, made_in)
                    continue
                break  # The next would wait for the same artifact store.


@contextmanager
def noting_fault(faults: list[str], run: Run) -> Iterator[None]:
    """An artifact store is a service of its own. All else goes on if it is down, or refuses this client."""
    try:
        yield
    except Exception as error:
        faults.append(
            f"the artifacts in {masked(run.info.artifact_uri)} are not up to date: {first_line(error)}"
        )


def first_line(error: Exception) -> str:
    return masked(str(getattr(error.__cause__, "orig", error)).strip().partition("\n")[0])[:300]


def rebuild_mirror(experiment: str | None = None) -> list[str]:
    """Puts back whatever MLflow lacks, for one experiment or for all. Returns their names."""
    with reading() as connection:
        if experiment:
            refuse_imported(get_experiment(connection, experiment), "mirror")
        asked = [experiment] if experiment else experiment_names(connection)
        names = [name for name in asked if not get_experiment(connection, name).imported]
    faults = []
    for name in names:
        try:
            mirror(name, rebuild=True)
        except ArtifactsBehind as error:
            faults.append(error)
        except Exception as error:
            raise Outage(
                f"MLflow cannot be written: {first_line(error)}. Check MLFLOW_TRACKING_URI."
            ) from error
    if faults:
        raise Outage(f"MLflow has the runs and versions, but {faults[0]}")
    return names


def try_mirror(experiment: str, *, artifacts: bool = True) -> bool:
    """Mirrors an experiment. A failure is only a warning, since MLflow can be rebuilt from Postgres.

    Returns whether MLflow itself could be written.
    """
    try:
        mirror(experiment, artifacts=artifacts)
    except Exception as error:
        cause = first_line(error)
        log.warning("MLflow is behind (%s). The next run, or `lineal workspace mirror`, catches up.", cause)
        return isinstance(error, ArtifactsBehind)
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
) -> list[tuple[Run, Round]]:
    """Sends the training runs that are behind, and those missing from the MLflow experiment `target`.

    Returns the last run of each finished round.
    """
    present = _runs_by_key(client, target)
    last = []
    for run in runs_of(connection, experiment_id):
        made_in = get_round(connection, run.round_id)
        found = present.get(str(run.key)) or _taken_over(client, run)
        if rebuild or found is None or not _is_mirrored(run, made_in, found):
            found = _open_run(client, target, run, made_in, found)
            _send(client, connection, run, made_in, found)
            complete = run.status == "FINISHED" or made_in.state == "abandoned"
            note_run(connection, run, found.info.run_id, complete=complete)
        if _is_last(run, made_in):
            last.append((found, made_in))
    return last


def _is_last(run: Row[Any], made_in: Round) -> bool:
    return run.checkpoint_id is not None and run.checkpoint_id == made_in.checkpoint_id


def _run_name(run: Row[Any], made_in: Round) -> str:
    attempt = f" (attempt {made_in.attempt})" if made_in.attempt > 1 else ""
    return f"{made_in.experiment} round {made_in.number}: {run.name}{attempt}"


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


def _is_mirrored(run: Row[Any], made_in: Round, found: Run) -> bool:
    if run.mirrored_at is None or found.info.end_time is None:
        return False
    if found.data.tags.get(_GIVEN_NAME) != _run_name(run, made_in):
        return False
    info = found.info
    return (info.run_id, info.lifecycle_stage, info.status) == (run.mlflow_run_id, "active", run.status)


def _milliseconds(moment: datetime) -> int:
    return int(moment.timestamp() * 1000)


def _open_run(client: MlflowClient, target: str, run: Row[Any], made_in: Round, found: Run | None) -> Run:
    from mlflow.entities import Param

    name = _run_name(run, made_in)
    if found is None:
        found = client.create_run(target, _milliseconds(run.started_at), {"lineal.key": str(run.key)}, name)
    elif found.info.lifecycle_stage != "active":
        client.restore_run(found.info.run_id)
    if found.info.run_name in (found.data.tags.get(_GIVEN_NAME), name.partition(" ")[2]):
        client.update_run(found.info.run_id, name=name)  # Lineal 0.1.0 left the experiment out.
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
    measured = {step: since + int(1000 * value) for name, value, step in curves if name == ELAPSED}
    points = []
    for name, value, step in curves:
        moment = measured.get(step, since) if name.startswith("system/") else since + step
        points.append(Metric(_metric_name(name), value, moment, step))
    tags = {
        "lineal.steps": max((point.step for point in points), default=sent),
        _GIVEN_NAME: _run_name(run, made_in),
        "lineal.experiment": made_in.experiment,
        "lineal.round_id": made_in.id,
        "lineal.round_number": made_in.number,
        "lineal.training_run_id": run.id,
        "lineal.checkpoint_id": run.checkpoint_id,
        "lineal.dataset_hash": made_in.dataset_hash,
        "prefect.flow_run_id": made_in.prefect_flow_run_id,
    }
    if _is_last(run, made_in):
        send_dataset(client, run_id, made_in)
        for name, figure in read_metrics(connection, [made_in.id])[made_in.id].items():
            if figure.value is not None and not _has_figure(client, opened, name, figure.value):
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


def _has_figure(client: MlflowClient, run: Run, name: str, value: float) -> bool:
    """A curve of the same name may have hidden it behind later steps."""
    latest = run.data.metrics.get(key := _metric_name(name))
    if latest is None or latest == value:
        return latest is not None
    history = client.get_metric_history(run.info.run_id, key)
    return any((one.timestamp, one.value) == (run.info.start_time, value) for one in history)


def _metric_name(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)


def describe_model(name: str) -> str:
    return f"The checkpoints of the Lineal experiment {name}."


def _mirror_models(
    client: MlflowClient, connection: Connection, name: str, faults: list[str], *, weights: bool
) -> None:
    """The weights go first, so that `head` never names a version that is still on its way."""
    experiment = get_experiment(connection, name)
    along = branch(connection, experiment.head_id)
    stored = checkpoints_of(connection, experiment.id, [item.id for item in along])
    shared = trees(connection, [one.round_id for one in stored]) if current_workspace().mlflow_url else ()
    held = [
        (tree, first)
        for tree in shared
        if tree.mlflow_run_id and (first := find_run(client, tree.mlflow_run_id))
    ]
    copies = {round_id: copies_uri(first) for tree, first in held for round_id in tree.round_ids}
    wanted = {one.id for one in stored} if copying_is_on() else set()
    for tree, first in held if weights else ():
        with noting_fault(faults, first):
            update_copies(client, connection, tree.root_id, first, wanted)
    aliases = _mirror_versions(client, connection, name, along, stored, copies)
    if weights or not (held and wanted):
        _set_aliases(client, name, aliases, ours={*map(_alias, checkpoint_names(connection))})


def _mirror_versions(
    client: MlflowClient,
    connection: Connection,
    name: str,
    along: Sequence[Round],
    stored: Sequence[Row[Any]],
    copies: Mapping[int, str],
) -> dict[str, str]:
    """Registers each checkpoint, inherited ones too, as a version of a model named after the experiment.

    Versions are identified by their tags and never by their stored number, because users delete versions and
    MLflow numbers those of a recreated model from 1 again. `copies` has the weights' address, by round.
    Returns the version that each alias should name.
    """
    if not client.search_registered_models(f"name = '{name}'"):
        client.create_registered_model(name, description=describe_model(name))
    on_branch = {item.id: item for item in along}
    present = _versions(client, name)
    wanted: dict[str, str] = {}
    for checkpoint in stored:
        made_in = on_branch.get(checkpoint.round_id) or get_round(connection, checkpoint.round_id)
        same = present[checkpoint.content_hash, str(checkpoint.id)]
        description = _describe(checkpoint, made_in, copies.get(made_in.id), same)
        if any(one.tags.get(DESCRIPTION_TAG) != description for one in same):
            _redescribe(client, same, description)
        version = next((str(one.version) for one in same if one.run_id == checkpoint.mlflow_run_id), None)
        version = version or _register(client, name, checkpoint, description)
        if checkpoint.own and checkpoint.mlflow_version != version:
            note_version(connection, checkpoint.id, version)
        if checkpoint.round_id in on_branch:
            wanted |= {_alias(label): version for label in (checkpoint.label, checkpoint.alias) if label}
            if checkpoint.id == along[-1].checkpoint_id:
                wanted["head"] = version
    return wanted


def _describe(checkpoint: Row[Any], made_in: Round, copies: str | None, same: Sequence[ModelVersion]) -> str:
    """`same` are the checkpoint's versions so far."""
    files = [StoredFile(*file) for file in checkpoint.files or ()]
    merged = has_adapter(files)
    try:
        serving = made_in.recipe.serving([file.path for file in files])
        merged = merged and made_in.recipe.MERGER is not None
    except InputError:  # The method is the user's own, and its code is not here.
        if known := next((one.tags[DESCRIPTION_TAG] for one in same if DESCRIPTION_TAG in one.tags), None):
            return str(known)
        serving = None
    return ModelDescription(
        label=checkpoint.label,
        method=made_in.stored_recipe["method"],
        files=list(files),
        merged=merged,
        serving=serving,
        copies=copies,
    ).model_dump_json()


def _redescribe(client: MlflowClient, same: Sequence[ModelVersion], description: str) -> None:
    """Also in other models, since a fork's version or a user's copy is read through the same source."""
    for run_id in {one.run_id for one in same}:
        for one in client.search_model_versions(f"run_id = '{run_id}'") if run_id else same:
            if one.tags.get("lineal.checkpoint_id") == same[0].tags["lineal.checkpoint_id"]:
                client.set_model_version_tag(one.name, one.version, DESCRIPTION_TAG, description)


def model_versions(client: MlflowClient, model: str) -> list[ModelVersion]:
    page = client.search_model_versions(f"name = '{model}'")
    versions = list(page)
    while page.token:
        page = client.search_model_versions(f"name = '{model}'", page_token=page.token)
        versions += page
    return versions


def _versions(client: MlflowClient, model: str) -> dict[tuple[str | None, ...], list[ModelVersion]]:
    """By hash and checkpoint, since the hash alone repeats if a round takes no step.

    An original comes before a user's copy of it.
    """
    found = defaultdict(list)
    for one in sorted(model_versions(client, model), key=lambda one: int(one.version)):
        found[tuple(map(one.tags.get, ("lineal.content_hash", "lineal.checkpoint_id")))].append(one)
    return found


def _register(client: MlflowClient, model: str, checkpoint: Row[Any], description: str) -> str:
    """`lineal.workspace.mlflow_files` makes the source a folder of weights."""
    tags = {
        "lineal.checkpoint_id": checkpoint.id,
        "lineal.content_hash": checkpoint.content_hash,
        "lineal.label": checkpoint.label,
        "lineal.parent_id": checkpoint.parent_id or "",
        "lineal.round_id": checkpoint.round_id,
        DESCRIPTION_TAG: description,
    }
    source = f"lineal://checkpoints/{checkpoint.key}"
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
