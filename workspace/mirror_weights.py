"""Keeps a shared MLflow's copies of the weights, since its users cannot reach the checkpoint store.

A tree of rounds has each file once, under its hash, among the artifacts of its very first run. That run is
the last to be deleted, because every fork inherits it. The workspace's own MLflow needs no copies.
"""

from __future__ import annotations

import logging
import os
import posixpath
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from lineal.db.checkpoints import StoredFile
from lineal.db.mirror import kept_weights
from lineal.methods.errors import RunError
from lineal.workspace.store import Store

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run
    from mlflow.store.artifact.artifact_repo import ArtifactRepository

log = logging.getLogger(__name__)

_FOLDER = "weights"
_WORTH_A_NOTE = 100e6


def copies_uri(first: Run) -> str:
    return f"{first.info.artifact_uri}/{_FOLDER}"


def copying_is_on() -> bool:
    return os.environ.get("LINEAL_MLFLOW_WEIGHTS", "").lower() not in ("0", "false", "no", "off")


def _artifacts(client: MlflowClient, run: Run) -> ArtifactRepository:
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return get_artifact_repository(run.info.artifact_uri, client.tracking_uri)


def _copies(artifacts: ArtifactRepository) -> dict[str, int | None]:
    """Sizes by hash. A file that a user has put there is left out."""
    sizes = {posixpath.basename(one.path): one.file_size for one in artifacts.list_artifacts(_FOLDER)}
    return {name: size for name, size in sizes.items() if len(name) == 64 and name.isalnum()}


def _copy(artifacts: ArtifactRepository, file: StoredFile) -> None:
    from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

    store = Store()
    if store.is_local and isinstance(artifacts, LocalArtifactRepository):
        target = Path(artifacts.artifact_dir, _FOLDER, file.sha256)
        with suppress(OSError):  # On the store's own disk, a hard link takes no room.
            target.parent.mkdir(parents=True, exist_ok=True)
            target.hardlink_to(store.blob(file.sha256))
            return
    with store.checkout([file._replace(path=file.sha256)]) as folder:
        artifacts.log_artifact(str(folder / file.sha256), _FOLDER)


def update_copies(
    client: MlflowClient, connection: Connection, root_id: int, first: Run, wanted: Container[int] = ()
) -> None:
    """Removes the files that the tree has let go of, and sends those that the `wanted` checkpoints lack."""
    artifacts = _artifacts(client, first)
    present = _copies(artifacts)  # Before the rows are read, so that what a fork sends meanwhile stays.
    kept = kept_weights(connection, root_id)
    for sha256 in present.keys() - {row.sha256 for row in kept}:
        artifacts.delete_artifacts(f"{_FOLDER}/{sha256}")
    missing = {
        row.sha256: StoredFile(row.path, row.sha256, row.bytes)
        for row in kept
        if row.checkpoint_id in wanted and present.get(row.sha256) != row.bytes
    }
    if (size := sum(file.bytes for file in missing.values())) >= _WORTH_A_NOTE:
        log.info("Copying %.1f GB of weights to MLflow", size / 1e9)
    unreadable = []
    for file in missing.values():
        if file.sha256 in present:  # Its upload was cut short.
            artifacts.delete_artifacts(f"{_FOLDER}/{file.sha256}")
        try:
            _copy(artifacts, file)
        except RunError as error:  # One file that the store has lost must not hold up the others.
            unreadable.append(error)
    if unreadable:
        raise unreadable[0]


def remove_copies(client: MlflowClient, run: Run) -> None:
    """Frees their room at once. A deleted run would keep them in MLflow's bin."""
    artifacts = _artifacts(client, run)
    for sha256 in _copies(artifacts):
        artifacts.delete_artifacts(f"{_FOLDER}/{sha256}")
