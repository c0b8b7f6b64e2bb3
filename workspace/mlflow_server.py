"""The embedded MLflow: its tables, its server, and its artifacts, which follow a moved workspace."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import NullPool, create_engine

from lineal.db.mirror import NO_FOLDER, artifact_roots, move_root
from lineal.workspace.daemons import exclusively
from lineal.workspace.postgres import embedded_url, start_postgres
from lineal.workspace.settings import Workspace, current_workspace


def tracking_uri(workspace: Workspace) -> str:
    return workspace.mlflow_url or embedded_url(workspace, "mlflow", "psycopg")


def artifact_root(workspace: Workspace) -> str:
    """The folder for artifacts. Lineal logs only tables of samples, and users may add theirs to its runs."""
    return workspace.folder("mlflow").as_uri()


def _bring_home(workspace: Workspace, root: str) -> None:
    """Copies in the artifacts that Lineal 0.1.0 kept under /tmp for a workspace with a long path."""
    folder = Path(root.removeprefix("file://"))
    if folder.match("/tmp/lineal-*-artifacts") and folder.is_dir() and folder.lstat().st_uid == os.geteuid():
        shutil.copytree(folder, workspace.folder("mlflow"), symlinks=True, dirs_exist_ok=True)


def prepare_mlflow(workspace: Workspace) -> None:
    """Makes MLflow's tables if there are none, and points them at this workspace's own folder."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    start_postgres(workspace)
    uri = tracking_uri(workspace)
    with exclusively(workspace, "mlflow-schema"):
        SqlAlchemyStore(uri, NO_FOLDER)
        with create_engine(uri, poolclass=NullPool).begin() as connection:
            for old in artifact_roots(connection) - {artifact_root(workspace)}:
                _bring_home(workspace, old)
                move_root(connection, old, artifact_root(workspace))


def purge_runs(workspace: Workspace, run_ids: Iterable[str]) -> None:
    """Takes deleted runs out of MLflow's bin for good, with their artifacts.

    These are the calls of `mlflow gc`. That command would also empty the bin of all that users put there.
    """
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    store: Any = SqlAlchemyStore(tracking_uri(workspace), NO_FOLDER)
    for run_id in run_ids:
        get_artifact_repository(store.get_run(run_id).info.artifact_uri).delete_artifacts()
        store._hard_delete_run(run_id)


def _stored_file(request: Any) -> Any:
    """Streams a file straight from the checkpoint store, so that MLflow needs no copy of the weights."""
    from starlette.responses import PlainTextResponse, StreamingResponse

    from lineal.workspace.store import Store

    store = Store()
    sha256 = request.path_params["sha256"]
    if not (re.fullmatch("[0-9a-f]{64}", sha256) and store.fs.exists(store.blob(sha256))):
        return PlainTextResponse("The checkpoint store has no such file.", 404)

    def chunks() -> Iterator[bytes]:
        with store.fs.open(store.blob(sha256)) as file:
            while chunk := file.read(1 << 22):
                yield chunk

    return StreamingResponse(chunks(), media_type="application/octet-stream")


def create_app() -> Any:
    """MLflow's own server behind the workspace's token, as an application for uvicorn."""
    from mlflow.server import constants, handlers
    from mlflow.server.fastapi_app import app
    from starlette.routing import Route

    from lineal.workspace.doors import Door
    from lineal.workspace.mlflow_models import FILES_ROUTE

    workspace = current_workspace()
    uri = tracking_uri(workspace)
    root = artifact_root(workspace)
    # `mlflow server` hands these to its workers.
    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = uri
    os.environ[constants.REGISTRY_STORE_URI_ENV_VAR] = uri
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = root
    handlers.initialize_backend_stores(uri, uri, root)
    app.router.routes.insert(0, Route(FILES_ROUTE + "/{sha256}", _stored_file))
    return Door(app, workspace)
