"""Starts and stops a workspace's servers together."""

import os
import sys
from collections.abc import Sequence
from urllib.parse import urlsplit

from lineal.workspace.daemons import Daemon, exclusively, stop_open_pages
from lineal.workspace.database import reopen_database
from lineal.workspace.doors import with_token
from lineal.workspace.mirror import catch_up, mlflow_client, warm_mirror
from lineal.workspace.mlflow_server import tracking_uri
from lineal.workspace.postgres import stop_postgres
from lineal.workspace.prefect_server import launch_prefect, prefect_environment
from lineal.workspace.settings import Workspace, current_workspace, masked

WORK_POOL = "lineal"
_MOST_FLOW_RUNS = 8  # Each is a process, and a worker that was down finds many ticks waiting.
_STOP_ORDER = ("worker", "ui", "mlflow", "prefect")


def client_environment() -> dict[str, str]:
    """The variables under which `prefect`, `mlflow` and `lineal` all use this workspace."""
    workspace = current_workspace()
    reopen_database()
    found = {**workspace.environment(), **prefect_environment(workspace)}
    if workspace.mlflow_url is None:
        warm_mirror()
        catch_up()
        found["MLFLOW_TRACKING_URI"] = found["LINEAL_EMBEDDED_MLFLOW_TRACKING_URI"] = tracking_uri(workspace)
    return found


def _launch(workspace: Workspace, name: str, arguments: Sequence[str], **variables: str) -> Daemon:
    """Runs `python -m` with these arguments, in which PORT stands for the server's own."""
    stop_open_pages(workspace)
    daemon = Daemon(workspace, name)
    with exclusively(workspace, name):
        if not daemon.process():
            command = [str(daemon.port()) if argument == "PORT" else argument for argument in arguments]
            environment = {**os.environ, **workspace.environment(), **variables}
            daemon.launch([sys.executable, "-P", "-m", *command], environment, cwd=os.getcwd())
    return daemon


def start_worker() -> None:
    """Starts the Prefect worker that runs scheduled rounds. It creates its work pool if there is none."""
    workspace = current_workspace()
    pool = ["--pool", WORK_POOL, "--type", "process", "--limit", str(_MOST_FLOW_RUNS)]
    arguments = ["prefect", "worker", "start", *pool, "--install-policy", "never"]
    daemon = Daemon(workspace, "worker")
    seen = 0 if daemon.process() or not daemon.log.exists() else daemon.log.stat().st_size
    variables = {
        "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO",  # The worker's console is its log file.
        "PREFECT_LOGGING_EXTRA_LOGGERS": "lineal",
        "PREFECT_RUNNER_AUTO_INSTALL_DEPENDENCIES": "false",
        "PREFECT_WORKER_QUERY_SECONDS": "3",
        "PYTHONUNBUFFERED": "1",
    }
    _launch(workspace, "worker", arguments, **variables, **prefect_environment(workspace))
    daemon.wait_until(lambda: b"started!" in daemon.log.read_bytes()[seen:])


def start_mlflow_pages() -> None:
    workspace = current_workspace()
    if workspace.mlflow_url is None:
        mlflow_client()
        application = ["uvicorn", "--factory", "lineal.workspace.mlflow_server:create_app"]
        address = ["--host", "127.0.0.1", "--port", "PORT"]
        # At the level "info", the log would hold each request's address, and so the token.
        options = ["--workers", "1", "--lifespan", "off", "--log-level", "warning", "--no-proxy-headers"]
        arguments = application + address + options
        daemon = _launch(workspace, "mlflow", arguments, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
        daemon.wait_until(lambda: daemon.serves("/health"))


def start_lineage_pages() -> None:
    daemon = _launch(current_workspace(), "ui", ["lineal.cli.main", "ui", "--quiet", "--port", "PORT"])
    daemon.wait_until(lambda: daemon.serves("/style.css"))


def _roots() -> dict[str, str | None]:
    workspace = current_workspace()
    shared_mlflow = workspace.mlflow_url if (workspace.mlflow_url or "").startswith("http") else None
    return {
        "lineage": Daemon(workspace, "ui").url(),
        "prefect": (workspace.prefect_url or "").rstrip("/").removesuffix("/api")
        or Daemon(workspace, "prefect").url(),
        "mlflow": shared_mlflow or Daemon(workspace, "mlflow").url(),
    }


def addresses() -> dict[str, str | None]:
    """What links to each service's pages begin with, or None if they are not up."""
    found = _roots()
    has_login = not current_workspace().prefect_url or os.environ.get("PREFECT_API_AUTH_STRING")
    if found["prefect"] and has_login:
        found["prefect"] += "/v2"  # Prefect's older pages show a visitor who is signed out only a 404.
    return found


def lasting_address(name: str) -> str | None:
    """Where the pages of "lineage" or "mlflow" are, or will be after `lineal up`. It holds no password.

    Others read a shared Prefect, so pages that this host has not started get no address then.
    """
    workspace = current_workspace()
    if found := _roots()[name]:
        url = urlsplit(found)
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}"
    if workspace.prefect_url or (name == "mlflow" and workspace.mlflow_url):
        return None
    daemon = Daemon(workspace, "ui" if name == "lineage" else name)
    with exclusively(workspace, daemon.name):
        return f"http://127.0.0.1:{daemon.port()}"


def _entrances() -> dict[str, str]:
    """The addresses to give a user: the workspace's own with their token, shared ones without a password."""
    workspace = current_workspace()
    guarded = ("lineage",) if workspace.mlflow_url else ("lineage", "mlflow")
    return {
        name: with_token(workspace, url) if name in guarded else masked(url)
        for name, url in _roots().items()
        if url
    }


def up() -> dict[str, str]:
    """Starts the database, Prefect, its worker and the web pages as needed. Returns the pages' addresses."""
    reopen_database()
    launch_prefect(current_workspace())
    start_lineage_pages()
    start_mlflow_pages()
    start_worker()
    catch_up()
    return _entrances()


def down() -> list[str]:
    """Stops the servers that the workspace started, and returns their names. Shared ones are left alone."""
    workspace = current_workspace()
    stopped = [name for name in _STOP_ORDER if Daemon(workspace, name).stop()]
    return [*stopped, "postgres"] if stop_postgres(workspace) else stopped
