"""Deletes an experiment: first its rows, in one transaction, and then what is outside the database."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row

from lineal.db.bulk import storable
from lineal.db.deletions import (
    DeletedRows,
    delete_rows,
    excluding_experiments,
    finish_deletion,
    lost_checkpoints,
    unfinished_deletion,
    unheld_blobs,
)
from lineal.db.locks import freeing_files, locking, without_keepers, writing
from lineal.db.mirror import mirroring
from lineal.db.rounds import get_experiment
from lineal.flows.rename import close_dead_flows
from lineal.lineage.method import extras_of
from lineal.methods.errors import InputError, LinealError, Outage
from lineal.recipes.loading import revise_recipe
from lineal.workspace.database import database, reading
from lineal.workspace.mirror import try_mirror
from lineal.workspace.mirror_changes import refuse_promoted, remove_from_mlflow
from lineal.workspace.settings import masked
from lineal.workspace.store import Store


@dataclass(frozen=True)
class Deleted:
    """What a deletion removed, or with `dry_run` would remove."""

    experiment: str
    rows: dict[str, int]
    """Counts by table. Empty where the call only finishes an interrupted deletion."""
    kept: dict[str, list[int]]
    """The numbers of the rounds that stay, by the fork that takes them over."""
    files: int
    """Checkpoint files and folders of snapshots. A file that another checkpoint shares stays."""
    bytes: int
    mlflow_runs: int
    flow_runs: int
    """The runs in Prefect that its rows name. Their tasks, logs and artifacts go with them."""
    schedule: bool
    """Whether it had a schedule."""
    dry_run: bool


def _excluded_by_others(connection: Connection, experiment_id: int) -> dict[str, set[str]]:
    """What the exclusions of each other experiment stand for, where its method can tell."""
    found = {}
    for other in excluding_experiments(connection):
        method = None
        with suppress(InputError):
            recipe = revise_recipe(other.recipe)
            method = extras_of(recipe, "exclude", "excluded_contents")
        if method and other.id != experiment_id:
            found[other.name] = method.excluded_contents(connection, other.id, recipe.exclude)
    return found


def _delete_rows(connection: Connection, experiment: Row[Any]) -> DeletedRows:
    def weakened() -> list[str]:
        after = _excluded_by_others(connection, experiment.id)
        return [name for name in before.keys() & after.keys() if not before[name] <= after[name]]

    before = _excluded_by_others(connection, experiment.id)
    # A record's name is looked up among the inputs. If a method cannot tell which it needs, all stay.
    others = (one for one in excluding_experiments(connection) if one.id != experiment.id)
    unsure = any(one.recipe["exclude"].get("records") and one.name not in before for one in others)
    return delete_rows(connection, experiment, weakened, keep_inputs=unsure)


def _files(connection: Connection, remains: Row[Any], store: Store) -> dict[str, int]:
    """The paths to remove, each with its size."""
    snapshots = store.run_sizes({str(key) for key in remains.run_keys})
    blobs = map(store.blob, unheld_blobs(connection, remains.blobs))
    return {path: store.fs.size(path) for path in blobs if store.fs.exists(path)} | snapshots


def _remove_remains(remains: Row[Any], store: Store) -> None:
    """Each step skips what is gone already."""
    # Since the rows were deleted, a new checkpoint may have come to hold one of the files.
    with freeing_files(database()) as connection:
        for path in _files(connection, remains, store):
            store.remove(path)
    if remains.scheduled:
        from lineal.flows.schedule import drop_schedule  # Prefect is slow to import.

        drop_schedule(remains.name)
    if remains.flow_run_ids:
        from lineal.flows.history import remove_flow_runs

        remove_flow_runs(remains.flow_run_ids)
    if remains.mirrored:
        remove_from_mlflow(
            remains.name, {str(key) for key in remains.run_keys}, remains.mlflow_run_ids, remains.checkpoints
        )
    with database().begin() as connection:
        finish_deletion(connection, remains.name)


@contextmanager
def _transaction(experiment: Row[Any], *, dry_run: bool) -> Iterator[Connection]:
    """Keeps out runs, and what could start to use the rounds: an evaluation, a new fork, or the mirror."""
    if dry_run:
        with locking(database(), experiment.id), without_keepers(database(), experiment.id):
            pass  # It is refused as the deletion would be. Held on, the lock would pass for the last run's.
        with database().connect() as connection:
            yield connection  # It is never committed.
        return
    with writing(database(), experiment.id, "a deletion"), without_keepers(database(), experiment.id):
        close_dead_flows(experiment.name)
        with mirroring(database(), experiment.id), freeing_files(database()) as connection:
            yield connection
            connection.commit()


def delete(experiment: str, *, dry_run: bool = False) -> Deleted:
    """Deletes the experiment's rows, checkpoint files, schedule, and runs in MLflow and Prefect, unasked.

    Rounds that a fork inherits stay, and become that fork's own. The call is refused while the experiment
    runs, and if another one rests on it in some other way. If it is interrupted, the same call finishes it.
    """
    store = Store()
    deleted = DeletedRows({}, {})
    with reading() as connection:
        if remains := unfinished_deletion(connection, storable(experiment)):
            files = _files(connection, remains, store)
        else:
            stored = get_experiment(connection, experiment)
    if remains is None:
        with _transaction(stored, dry_run=dry_run) as connection:
            if get_experiment(connection, experiment).id != stored.id:
                raise InputError(f"Another experiment has taken the name {experiment}. Nothing was deleted.")
            deleted = _delete_rows(connection, stored)
            remains = unfinished_deletion(connection, experiment)
            assert remains is not None
            if lost := lost_checkpoints(connection, remains.checkpoints):
                refuse_promoted(experiment, lost)
            files = _files(connection, remains, store)
    if not dry_run:
        try:
            _remove_remains(remains, store)
        except (LinealError, OSError) as error:
            raise Outage(
                f"The rows of {experiment} are deleted, but not all else. {masked(error)} "
                f"`lineal delete {experiment}` removes the rest."
            ) from error
        for heir in deleted.kept:
            try_mirror(heir)
    return Deleted(
        experiment=experiment,
        rows=deleted.counts,
        kept=deleted.kept,
        files=len(files),
        bytes=sum(files.values()),
        mlflow_runs=len(remains.mlflow_run_ids),
        flow_runs=len(remains.flow_run_ids),
        schedule=remains.scheduled,
        dry_run=dry_run,
    )
