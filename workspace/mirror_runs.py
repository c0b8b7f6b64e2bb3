"""Mirrors each training task as an MLflow run, with its parameters, curves and figures."""

from __future__ import annotations

import re
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, Row

from lineal.db.bulk import storable
from lineal.db.metrics import read_metrics
from lineal.db.mirror import (
    ELAPSED,
    curves_after,
    note_run,
    runs_of,
)
from lineal.db.rounds import Round, get_round
from lineal.recipes.keys import flatten
from lineal.workspace.mirror_data import send_dataset
from lineal.workspace.settings import masked

if TYPE_CHECKING:  # MLflow is slow to import, and reads variables then that the mirror must set first.
    from mlflow import MlflowClient
    from mlflow.entities import Run

_BATCH = 1000
_GIVEN_NAME = "lineal.name"
"""The name that Lineal gave a run. One that has another name was renamed by a user, and keeps it."""


def mirror_runs(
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
