"""The embedded Prefect server. This module starts it and finds it, without importing Prefect."""

import logging
import os
import secrets
import sys

from lineal.workspace.daemons import Daemon, exclusively
from lineal.workspace.postgres import embedded_url, start_postgres
from lineal.workspace.settings import QUIET, Workspace

log = logging.getLogger(__name__)


def prefect_secret(workspace: Workspace) -> str:
    """`user:password`, for Prefect's API and its login. The other pages' token is derived from it."""
    path = workspace.folder("prefect") / "secret"
    with exclusively(workspace, "secret"):
        if not path.exists() or not path.read_text():
            path.touch(mode=0o600)
            path.write_text(f"lineal:{secrets.token_urlsafe(24)}")
        return path.read_text()


def launch_prefect(workspace: Workspace) -> None:
    """Starts the embedded server without waiting for it, so that the caller can load its own imports."""
    daemon = Daemon(workspace, "prefect")
    if workspace.prefect_url:
        return
    start_postgres(workspace)
    with exclusively(workspace, "prefect"):
        if daemon.process():
            return
        log.info("Starting the workspace's Prefect server")
        port = daemon.port()
        home = workspace.folder("prefect")
        environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")},
            **QUIET,
            "PREFECT_HOME": str(home),
            "PREFECT_API_URL": f"http://127.0.0.1:{port}/api",
            "PREFECT_SERVER_API_AUTH_STRING": prefect_secret(workspace),
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": embedded_url(workspace, "prefect", "asyncpg"),
            "PREFECT_SERVER_DATABASE_TIMEOUT": "120",
            "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "true",
            "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "20",
            # By default each state of each task is a transaction of its own.
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        }
        address = ["--host", "127.0.0.1", "--port", str(port)]
        daemon.launch([sys.executable, "-m", "prefect", "server", "start", *address], environment)


def prefect_environment(workspace: Workspace) -> dict[str, str]:
    """Waits until the workspace's Prefect answers, and returns the variables that a client needs."""
    if workspace.prefect_url:
        return {"PREFECT_API_URL": workspace.prefect_url}
    launch_prefect(workspace)
    daemon = Daemon(workspace, "prefect")
    daemon.wait_until(lambda: daemon.serves("/api/health"))
    api = f"http://127.0.0.1:{daemon.port()}/api"
    return {
        "PREFECT_API_URL": api,
        "LINEAL_EMBEDDED_PREFECT_API_URL": api,
        "PREFECT_API_AUTH_STRING": prefect_secret(workspace),
        "PREFECT_HOME": str(workspace.folder("prefect")),
    }
