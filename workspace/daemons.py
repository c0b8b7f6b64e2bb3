"""Background servers of a workspace: started once, left up, and found again by their process id."""

import fcntl
import json
import logging
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from lineal.methods.errors import Outage
from lineal.workspace.settings import Workspace, masked

log = logging.getLogger(__name__)

START_SECONDS = 240
STOP_SECONDS = 20


@contextmanager
def exclusively(workspace: Workspace, name: str) -> Iterator[None]:
    """Lets one process at a time through. The kernel frees the lock of one that dies."""
    with (workspace.folder("run") / f"{name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _answers(url: str) -> bool:
    """Whether a local server answers a GET, even if only to ask for the token. Proxies are bypassed."""
    import urllib.error  # A command that needs only the database starts sooner without these.
    import urllib.request

    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10):
            return True
    except urllib.error.HTTPError as error:
        return error.code == 401
    except OSError:
        return False


def _living(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _started(process: psutil.Process) -> float:
    """The start time, in a form that setting the clock does not change. Linux counts it from boot."""
    return process.create_time() - (psutil.boot_time() if psutil.LINUX else 0)


@dataclass(frozen=True)
class Daemon:
    workspace: Workspace
    name: str

    @property
    def log(self) -> Path:
        return self.workspace.folder("logs") / f"{self.name}.log"

    def _file(self, suffix: str) -> Path:
        return self.workspace.home / "run" / f"{self.name}.{suffix}"

    def process(self) -> psutil.Process | None:
        """The running server, or None. A reused process id or a record copied from elsewhere gives None."""
        try:
            record = json.loads(self._file("json").read_text())
            process = psutil.Process(record["pid"])
            same_start = abs(_started(process) - record["started"]) < 1.5
            same_home = record["home"] == str(self.workspace.home)
        except (OSError, ValueError, psutil.Error):
            return None
        return process if same_start and same_home and _living(process) else None

    def port(self) -> int:
        """The running server's loopback port. A stopped one reuses its last if free, so links stay valid."""
        last = 0
        with suppress(OSError, ValueError):
            last = int(self._file("port").read_text())
        if last and self.process():
            return last
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("127.0.0.1", last))
            except OSError:
                probe.bind(("127.0.0.1", 0))
            port: int = probe.getsockname()[1]
        self.workspace.folder("run")
        self._file("port").write_text(str(port))
        return port

    def url(self) -> str | None:
        return f"http://127.0.0.1:{self.port()}" if self.process() else None

    def serves(self, path: str) -> bool:
        """Whether our process answers on its port. Another user's program there must never get a secret."""
        if (process := self.process()) is None:
            return False
        port = self.port()
        with suppress(psutil.NoSuchProcess):
            ours = [one.laddr for one in process.net_connections() if one.status == psutil.CONN_LISTEN]
            return ("127.0.0.1", port) in ours and _answers(f"http://127.0.0.1:{port}{path}")
        return False

    def is_open(self) -> bool:
        """Whether it is running without a token, as the servers of Lineal 0.1.0 did."""
        with suppress(OSError, ValueError):
            return not json.loads(self._file("json").read_text()).get("guarded") and bool(self.process())
        return False

    def launch(self, command: Sequence[str], environment: Mapping[str, str], **options: Any) -> None:
        """Starts the server without waiting. Call it inside `exclusively`, if the server is not running."""
        options.setdefault("cwd", self.workspace.home)
        with self.log.open("ab") as output:
            child = psutil.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )
        record = {"pid": child.pid, "started": _started(child), "home": str(self.workspace.home)}
        self._file("json").write_text(json.dumps({**record, "guarded": True}))
        _CHILDREN.append(child)

    def wait_until(self, ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not ready():
            if self.process() is None or time.monotonic() > deadline:
                last = " | ".join(self.log.read_text(errors="replace").strip().splitlines()[-3:])
                raise Outage(
                    f"The workspace's {self.name} server did not start: {masked(last)} (see {self.log})"
                )
            time.sleep(0.1)

    def stop(self, first_signal: int = 15) -> bool:
        """Ends the server and all that it started. Says whether it was running."""
        if (process := self.process()) is None:
            return False
        family = [process]
        with suppress(psutil.NoSuchProcess):
            family += process.children(recursive=True)
            process.send_signal(first_signal)
        _wait([process], STOP_SECONDS)
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for member in filter(_living, family):
                with suppress(psutil.NoSuchProcess):
                    end(member)
            _wait(family, 5)
        self._file("json").unlink(missing_ok=True)
        return True


def stop_open_pages(workspace: Workspace) -> None:
    """Stops servers left running by Lineal 0.1.0, which let in every user of the machine."""
    for name in ("ui", "mlflow"):
        daemon = Daemon(workspace, name)
        if daemon.is_open():
            with exclusively(workspace, name):
                if daemon.is_open() and daemon.stop():
                    log.warning("Stopped the %s server, which had no token. `lineal up` starts it.", name)


def _wait(processes: Sequence[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(_living, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    reap()


_CHILDREN: list[psutil.Popen] = []


def reap() -> None:
    """Collects the servers that this process started and that have ended."""
    _CHILDREN[:] = [child for child in _CHILDREN if child.poll() is None]
