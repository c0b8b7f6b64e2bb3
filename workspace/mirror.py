"""Mirrors Postgres into MLflow: a run per training task, a model version per checkpoint, and aliases.

Each pass compares MLflow with the rows, so it catches up after an outage or a deletion, even of everything.
"""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from lineal.db.locks import Busy
from lineal.db.mirror import (
    checkpoints_of,
    mirroring,
    trees,
)
from lineal.db.rounds import branch, experiment_names, get_experiment, refuse_imported
from lineal.methods.errors import Outage
from lineal.workspace.database import database, reading
from lineal.workspace.mirror_data import SAMPLES_TAG, send_samples
from lineal.workspace.mirror_runs import find_run, mirror_runs
from lineal.workspace.mirror_versions import mirror_versions, set_aliases
from lineal.workspace.mirror_weights import copies_uri, copying_is_on, update_copies
from lineal.workspace.mlflow_server import artifact_root, prepare_mlflow, tracking_uri
from lineal.workspace.settings import QUIET, Workspace, current_workspace, masked

if TYPE_CHECKING:  # MLflow is slow to import, and reads variables then that `_client` must set first.
    from mlflow import MlflowClient
    from mlflow.entities import Run

log = logging.getLogger(__name__)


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
        last = mirror_runs(client, connection, experiment_id, _experiment(client, name), rebuild=rebuild)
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
    aliases = mirror_versions(client, connection, name, along, stored, copies)
    if weights or not (held and wanted):
        set_aliases(client, connection, name, aliases)
