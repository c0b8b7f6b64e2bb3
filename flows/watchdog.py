"""Ends a run promptly, with one message, when one of the workspace's own servers goes away."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from lineal.methods.errors import Outage
from lineal.workspace.daemons import Daemon
from lineal.workspace.postgres import accepts
from lineal.workspace.settings import Workspace

_SECONDS = 1.0


class _ServerStopped(BaseException):
    """A server has stopped. This is not an Exception, so that no handler takes it for a shard's failure."""


def _interrupt(*_: object) -> NoReturn:
    raise _ServerStopped


def stopped_server(workspace: Workspace) -> str | None:
    uses_cluster = not (workspace.database_url and workspace.prefect_url)
    if uses_cluster and not Daemon(workspace, "postgres").process() and not accepts(workspace):
        return "Postgres"
    return None if workspace.prefect_url or Daemon(workspace, "prefect").process() else "Prefect"


@contextmanager
def _interrupting(workspace: Workspace) -> Iterator[None]:
    """Checks the servers from a thread, since training may not contact them for minutes."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    ended = threading.Event()
    main = threading.get_ident()

    def watch() -> None:
        while not ended.wait(_SECONDS):
            if stopped_server(workspace):
                signal.pthread_kill(main, signal.SIGUSR2)
                return

    before = signal.signal(signal.SIGUSR2, _interrupt)
    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        ended.set()
        thread.join()
        signal.signal(signal.SIGUSR2, before)


@contextmanager
def watching(workspace: Workspace) -> Iterator[None]:
    """Raises an `Outage` that names the stopped server, in place of whatever error its absence caused."""
    try:
        with _interrupting(workspace):
            yield
    except (Exception, _ServerStopped) as error:
        closing = workspace.database_url is None and not accepts(workspace)
        name = "Postgres" if closing else stopped_server(workspace)
        if name or isinstance(error, _ServerStopped):
            raise Outage(
                f"The workspace's {name or 'Postgres or Prefect'} server stopped during the run. "
                "Run the same command again: it starts the server and resumes."
            ) from error
        raise
