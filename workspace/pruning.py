"""Deletes checkpoint files that are not needed, and checks that the next round will fit in the store."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row

from lineal.db.locks import freeing_files
from lineal.db.retention import StoredPart, blob_sizes, checkpoint_bytes, closed_runs, mark_freed, spare_parts
from lineal.db.rounds import experiment_names, get_experiment, get_round, record_event
from lineal.methods.errors import InputError, Outage
from lineal.recipes.base import RetentionSettings
from lineal.workspace.database import database, reading
from lineal.workspace.mirror import try_mirror
from lineal.workspace.settings import current_workspace, masked
from lineal.workspace.store import Store


@dataclass(frozen=True)
class Pruned:
    """What a prune deleted, or with `dry_run` would delete."""

    parts: list[StoredPart]
    snapshots: int
    """The number of snapshots of training runs that will never resume."""
    bytes: int
    """The bytes freed. A file that a kept checkpoint shares stays, and does not count."""
    dry_run: bool


def in_units(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _free(
    connection: Connection, experiment: Row[Any], weights: int | None, states: int | None
) -> list[StoredPart]:
    kept = RetentionSettings.model_validate(experiment.recipe["retention"])
    parts = spare_parts(connection, experiment, weights or kept.weights, states or kept.optimizer_states)
    if parts:
        mark_freed(connection, parts)
        listed = ", ".join(f"{one.part} of {one.label} (checkpoint {one.checkpoint_id})" for one in parts)
        record_event(connection, experiment.id, "pruned", listed)
    return parts


def prune(
    experiment: str | None = None,
    *,
    weights: int | None = None,
    optimizer_states: int | None = None,
    dry_run: bool = False,
) -> Pruned:
    """Deletes the weights and optimizer state of old rounds.

    `weights` and `optimizer_states` are the numbers of latest rounds to keep them for, by default as each
    recipe says. Rows are marked before files are deleted, so the next prune finishes an interrupted one. A
    file that no row names is left alone.
    """
    if any(count is not None and count < 1 for count in (weights, optimizer_states)):
        raise InputError("At least the head's round is kept. Give 1 or more.")
    store = Store()
    with freeing_files(database()) as connection:
        names = experiment_names(connection) if experiment is None else [experiment]
        chosen = [get_experiment(connection, name) for name in names]
        freed = {one.name: _free(connection, one, weights, optimizer_states) for one in chosen}
        blobs = {store.blob(sha256): size for sha256, size in blob_sizes(connection, freed=True).items()}
        closed = closed_runs(connection)
        (connection.rollback if dry_run else connection.commit)()
        snapshots = store.run_sizes(closed)
        going = {path: size for path, size in blobs.items() if store.fs.exists(path)} | snapshots
        for path in () if dry_run else going:
            store.remove(path)
    if current_workspace().mlflow_url and not dry_run:  # A shared MLflow has copies of the weights.
        for name, own in freed.items():
            if any(one.part == "weights" for one in own) and not try_mirror(name):
                break
    parts = [part for own in freed.values() for part in own]
    return Pruned(parts, len(snapshots), sum(going.values()), dry_run)


def check_room(experiment: Row[Any], retention: RetentionSettings) -> None:
    """Refuses a round whose checkpoint, taken to be as large as the head's, would not fit."""
    store = Store()
    if (free := store.free_bytes()) is None:
        return
    with reading() as connection:
        head = get_round(connection, experiment.head_id).checkpoint_id if experiment.head_id else None
        size = checkpoint_bytes(connection, head)
    if free < size + retention.free_gigabytes * 1e9:
        raise Outage(
            f"The checkpoint store {masked(store.url)} has {in_units(free)} free. The next round needs "
            f"{in_units(size)}, and {retention.free_gigabytes:g} GB to spare (retention.free_gigabytes). "
            "Make room (`lineal workspace prune`), then run the same command again."
        )
