"""Carries a rename or a deletion over to MLflow. Either can be repeated after an interruption."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from lineal.db.mirror import trees
from lineal.methods.errors import InputError, LinealError, Outage
from lineal.workspace.database import database
from lineal.workspace.mirror import first_line, mlflow_client, noting_fault
from lineal.workspace.mirror_runs import find_run, our_runs
from lineal.workspace.mirror_versions import describe_model, model_versions
from lineal.workspace.mirror_weights import remove_copies, update_copies
from lineal.workspace.mlflow_server import purge_runs
from lineal.workspace.settings import current_workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run
    from mlflow.entities.model_registry import ModelVersion

log = logging.getLogger(__name__)

_RENAMED = "lineal.renamed"


@contextmanager
def _reaching_mlflow() -> Iterator[MlflowClient]:
    try:
        yield mlflow_client()
    except LinealError:
        raise
    except Exception as error:
        raise Outage(f"MLflow cannot be written: {first_line(error)}. Check MLFLOW_TRACKING_URI.") from error


def _has_model(client: MlflowClient, name: str) -> bool:
    return bool(client.search_registered_models(f"name = '{name}'"))


def _rename_experiment(client: MlflowClient, old: str, new: str) -> str | None:
    """Returns its id, if MLflow has it. One in MLflow's bin still holds its name, so it is restored."""
    if (found := client.get_experiment_by_name(old)) is None:
        return None
    if found.lifecycle_stage != "active":
        client.restore_experiment(found.experiment_id)
    client.rename_experiment(found.experiment_id, new)
    return str(found.experiment_id)


def _retired(name: str) -> str:
    """A name that no experiment of Lineal's can have."""
    return f"{name} (deleted {datetime.now(UTC):%Y-%m-%d %H:%M:%S.%f})"


def rename_in_mlflow(old: str, new: str, mark: str) -> None:
    """`mark` identifies the experiment, so that what an interrupted call has renamed is known again.

    The mirror may have made stand-ins under the old name since then. They give way to the originals.
    """
    with _reaching_mlflow() as client:
        home = client.get_experiment_by_name(new)
        model = client.get_registered_model(new) if _has_model(client, new) else None
        if any(one and one.tags.get(_RENAMED) != mark for one in (home, model)):
            raise InputError(
                f"MLflow has an experiment or a registered model {new} already. Rename that one in MLflow, "
                "or choose another name."
            )
        if (found := client.get_experiment_by_name(old)) and found.lifecycle_stage != "active":
            client.restore_experiment(found.experiment_id)
        if found and not home:
            client.set_experiment_tag(found.experiment_id, _RENAMED, mark)
        _rename_experiment(client, old, _retired(old) if home else new)
        if _has_model(client, old) and model:
            client.delete_registered_model(old)
        elif _has_model(client, old):
            client.set_registered_model_tag(old, _RENAMED, mark)
            client.update_registered_model(old, describe_model(new))
            client.rename_registered_model(old, new)


def _checkpoint_of(version: ModelVersion) -> str:
    return f"{version.tags.get('lineal.checkpoint_id')}:{version.tags.get('lineal.content_hash')}"


def refuse_promoted(name: str, lost: Iterable[str]) -> None:
    """A version that was copied to another model has no weights of its own. Checkpoints are ID:HASH."""
    with _reaching_mlflow() as client:
        copies = [
            f"models:/{one.name}/{one.version}"
            for checkpoint in lost
            for one in client.search_model_versions(
                f"tags.`lineal.content_hash` = '{checkpoint.partition(':')[2]}'"
            )
            if one.name != name and _checkpoint_of(one) == checkpoint
        ]
    if copies:
        raise InputError(
            f"{name} cannot be deleted, since {', '.join(copies)} in MLflow would lose its weights. Delete "
            "that version first, or keep its round with `lineal fork`."
        )


def _remove_versions(client: MlflowClient, name: str, checkpoints: Collection[str]) -> None:
    """Every fork has versions of its own for what it inherits. A version of other weights stays."""
    if not _has_model(client, name):
        return
    versions = model_versions(client, name)
    ours = [one for one in versions if _checkpoint_of(one) in checkpoints]
    if len(ours) == len(versions):
        client.delete_registered_model(name)
        return
    for one in ours:
        client.delete_model_version(name, one.version)


def _free_copies(client: MlflowClient, going: Iterable[Run]) -> None:
    """A deleted fork's weights lie with the first run of its tree, which stays."""
    faults: list[str] = []
    for run in going:
        if run.data.tags.get("lineal.round_number") == "0":
            with noting_fault(faults, run):
                remove_copies(client, run)
    with database().connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        for tree in trees(connection):
            if tree.mlflow_run_id and (first := find_run(client, tree.mlflow_run_id)):
                with noting_fault(faults, first):
                    update_copies(client, connection, tree.root_id, first)
    if faults:
        log.warning("MLflow may still hold deleted weights, since %s", faults[0])


def remove_from_mlflow(
    name: str, keys: Collection[str], run_ids: Iterable[str], checkpoints: Collection[str]
) -> None:
    """Removes these checkpoints from the registered model `name`, and the runs with these keys.

    MLflow cannot move a run. So the runs that forks inherit, and those that users logged, stay in the MLflow
    experiment, which gives up its name.
    """
    workspace = current_workspace()
    with _reaching_mlflow() as client:
        _remove_versions(client, name, checkpoints)
        homes = {run.info.experiment_id for run_id in run_ids if (run := find_run(client, run_id))}
        homes |= {found.experiment_id for found in [client.get_experiment_by_name(name)] if found}
        going = [
            run for home in homes for run in our_runs(client, home) if run.data.tags["lineal.key"] in keys
        ]
        if workspace.mlflow_url:
            _free_copies(client, going)
        for run in going:
            if run.info.lifecycle_stage == "active":
                client.delete_run(run.info.run_id)
        if workspace.mlflow_url is None:
            purge_runs(workspace, [run.info.run_id for run in going])
        _rename_experiment(client, name, _retired(name))
        for home in map(client.get_experiment, homes):
            is_ours = " (deleted " in home.name and home.lifecycle_stage == "active"
            if is_ours and not client.search_runs([home.experiment_id], max_results=1):
                client.delete_experiment(home.experiment_id)
