"""Runs shards on Ray.

The workers are actors, each of which keeps its process, its GPUs and its model for the whole round. Ray tasks
would not do: Ray ends a GPU task's process afterwards, or, if told not to, may give that process a different
GPU from the one that holds its model.
"""

import logging
import math
import os
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any
from urllib.parse import urlsplit

import ray
from prefect import Task
from prefect.events.worker import EventsWorker
from ray.exceptions import RayActorError, RayError, RayTaskError

from lineal.flows.runners import FLUSH_SECONDS, Call, Ending, Runner, WorkerLost, pack, run_packed
from lineal.methods.errors import InputError, Outage, RunError
from lineal.methods.garbage import collect_less
from lineal.recipes.base import RunnerSettings
from lineal.workspace.settings import current_workspace

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 900
"""How long shards wait for a cluster that gives them no worker. An autoscaler needs minutes."""
_SHARED = ("LINEAL_DATABASE_URL", "PREFECT_API_URL", "LINEAL_STORE")
_OBJECT_STORE_BYTES = 2**27  # Only ids pass through it.


def check_shared(environment: Mapping[str, str], own_host: str, host: str) -> None:
    """Refuses a node on another host unless the services are shared. It would start an empty database."""
    if host != own_host and (unset := [name for name in _SHARED if name not in environment]):
        raise InputError(
            f"The Ray cluster has a node on {host}, which cannot reach this workspace's own services. "
            f"Set {', '.join(unset)} to shared ones."
        )


class Worker:
    """The Ray actor that runs shards."""

    def __init__(self) -> None:
        collect_less()

    def prepare(self, environment: dict[str, str], own_host: str) -> None:
        """Sets the workspace's variables. Ray's `runtime_env` would write their passwords to its logs."""
        check_shared(environment, own_host, socket.gethostname())
        for name in (*_SHARED, "MLFLOW_TRACKING_URI"):
            os.environ.pop(name, None)
        os.environ.update(environment)

    def run(self, packed: bytes) -> Exception | None:
        return run_packed(packed)

    def flush(self) -> None:
        """Sends Prefect the task states that are still queued."""
        EventsWorker.drain_all(timeout=FLUSH_SECONDS)


@contextmanager
def on_loopback() -> Iterator[None]:
    """Makes the Ray processes that start in this block listen on loopback only, and call no other host.

    This is Lineal's only use of Ray's private parts, and the reason for pinning Ray's minor version. If one
    of them is renamed, this raises before Ray starts.
    """
    from ray._private import node, ray_constants, utils

    def no_api_server(self: Any, **_: Any) -> None:
        self._webui_url = None

    replacements = [
        # Ray's API server asks the clouds' metadata addresses where it runs, even with the dashboard and
        # usage statistics off. No setting stops that, and shards do not need the server.
        (node.Node, "start_api_server", no_api_server),
        # The variable that is set below does the same, but Ray reads it only when it is imported.
        (ray_constants, "ENABLE_RAY_CLUSTER", False),
        # A node's agent then starts in its minimal form, which accepts no jobs over HTTP.
        (utils, "get_dashboard_dependency_error", ImportError),
    ]
    with ExitStack() as undo:
        for owner, name, value in replacements:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        for name in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED"):
            if name in os.environ:
                undo.callback(os.environ.update, {name: os.environ[name]})
            undo.callback(os.environ.pop, name)
            os.environ[name] = "0"
        yield


def _reach(address: str) -> str:
    """Checks that a cluster answers, and returns its IP address. Ray itself would retry for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError
        with socket.create_connection((parts.hostname, parts.port), timeout=10) as connection:
            return str(connection.getpeername()[0])
    except ValueError:
        raise InputError(f"runner.address is {address!r}, not the HOST:PORT of a Ray head.") from None
    except OSError as error:
        raise InputError(
            f"No Ray cluster answers at {address}: {error.strerror or error}. Start it, or unset "
            "runner.address to get one on this machine."
        ) from None


def _join(settings: RunnerSettings) -> None:
    """Connects to the cluster at `settings.address`, or starts one on this machine."""
    options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    if settings.address is None:
        options |= {
            "num_cpus": math.ceil(settings.workers * settings.cpus),
            "include_dashboard": False,
            "object_store_memory": _OBJECT_STORE_BYTES,
        }
    is_local = settings.address is None or _reach(settings.address).startswith(("127.", "::1"))
    with on_loopback() if is_local else nullcontext():
        try:
            ray.init(settings.address or "local", **options)
        except (ConnectionError, RuntimeError) as error:
            raise RunError(f"Ray could not be joined: {error}") from error


class RayWorkers(Runner):
    def __init__(self, settings: RunnerSettings) -> None:
        self.settings = settings
        self._idle: list[Any] = []
        self._preparing: dict[Any, Any] = {}
        """Workers that have not yet answered `prepare`, by the reference to that answer."""
        self._failed_starts = 0
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            _join(settings)

    def close(self) -> None:
        try:
            self._end_workers()
        finally:
            if self._owns_connection:
                ray.shutdown()

    def free_gpus(self, release: Callable[[], None] | None = None) -> None:
        if self.settings.gpus:
            self._end_workers()

    def _end_workers(self) -> None:
        with suppress(RayError):
            if flushes := [worker.flush.remote() for worker in self._idle]:
                ray.wait(flushes, num_returns=len(flushes), timeout=FLUSH_SECONDS + 5)
            for worker in (*self._idle, *self._preparing.values()):
                ray.kill(worker)
        self._idle = []
        self._preparing = {}

    def _check_cluster(self) -> None:
        cpus = self.settings.cpus
        gpus = self.settings.gpus
        nodes = [node for node in ray.nodes() if node["Alive"]]
        for node in nodes:
            check_shared(current_workspace().environment(), socket.gethostname(), node["NodeManagerHostname"])
        if not any(
            n["Resources"].get("CPU", 0) >= cpus and n["Resources"].get("GPU", 0) >= gpus for n in nodes
        ):
            lack = f"No Ray node has runner.cpus = {cpus:g} and runner.gpus = {gpus:g}."
            if self.settings.address is None:
                raise InputError(f"{lack} Ask for less, or set runner.address to a cluster that has them.")
            log.warning("%s Waiting for one to join.", lack)

    def _prepare(self, worker: Any = None) -> None:
        """Starts or checks a worker. It gets no shard until it answers, since Ray may have no room for it."""
        if worker is None:
            actor = ray.remote(num_cpus=self.settings.cpus, num_gpus=self.settings.gpus)(Worker)
            worker = actor.remote()
        ready = worker.prepare.remote(current_workspace().environment(), socket.gethostname())
        self._preparing[ready] = worker

    def _check_idle_workers(self) -> None:
        """Idle workers may have died with their node, and a shard that is sent to one would count as lost."""
        while self._idle:
            self._prepare(self._idle.pop())

    def _prepared(self, ready: Any) -> None:
        worker = self._preparing.pop(ready)
        try:
            ray.get(ready)
        except RayTaskError as error:
            raise error.cause from None
        except RayActorError as error:
            ray.kill(worker)
            self._failed_starts += 1
            if self._failed_starts > 3 * self.settings.workers:
                cause = str(error).strip().splitlines()[-1]
                raise RunError(f"Ray's workers do not start. Is Lineal on every node? {cause}") from error
            self._prepare()
        else:
            self._failed_starts = 0
            self._idle.append(worker)

    def _ended(self, answer: Any, worker: Any) -> Exception | None:
        try:
            fault: Exception | None = ray.get(answer)
        except RayActorError:
            ray.kill(worker)
            self._check_idle_workers()
            self._prepare()
            return WorkerLost("its Ray worker or node died")
        except Exception as error:
            fault = error
        self._idle.append(worker)
        return fault

    def run(self, task: Task[..., Any], waiting: deque[Call]) -> Iterator[Ending]:
        self._check_cluster()
        self._check_idle_workers()
        for _ in range(min(self.settings.workers, len(waiting)) - len(self._preparing)):
            self._prepare()
        running: dict[Any, tuple[Any, Call]] = {}
        last_active = time.monotonic()
        try:
            while waiting or running:
                while waiting and self._idle:
                    worker = self._idle.pop()
                    call = waiting.popleft()
                    running[worker.run.remote(pack(task, call))] = (worker, call)
                if running:
                    last_active = time.monotonic()
                elif time.monotonic() - last_active > PATIENCE_SECONDS:
                    raise Outage(f"Ray has given no worker for {PATIENCE_SECONDS} s. See `ray status`.")
                for ended in ray.wait([*running, *self._preparing], timeout=1)[0]:
                    if ended in running:
                        worker, call = running.pop(ended)
                        yield call, self._ended(ended, worker)
                    else:
                        self._prepared(ended)
        finally:
            for worker, _ in running.values():
                ray.kill(worker)
