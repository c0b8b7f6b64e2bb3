"""Runs shards on this machine: in the flow's own process, or in worker processes.

Prefect's task runners are not used, because they cannot replace a worker that died or stop one in mid-task.
A worker is sent the flow's context with each shard, so Prefect still shows the shard as a task of the flow.
"""

import multiprocessing
import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import cloudpickle
from prefect import Task
from prefect.context import hydrated_context, serialize_context
from prefect.events.worker import EventsWorker

from lineal.methods.garbage import collect_less
from lineal.methods.workers import exit_with_parent

Call = tuple[Any, ...]
"""A shard's arguments."""
Ending = tuple[Call, Exception | None]
"""A call that has ended, with its error if it failed."""

FLUSH_SECONDS = 10
"""How long a worker may take to send its tasks' states to Prefect."""


class WorkerLost(Exception):
    """The process or node that was running a shard died. The shard itself may be fine."""


class Runner:
    """Runs shards one at a time in this process.

    Subclasses use workers, which last for the whole round so that each loads its model only once.
    """

    def run(self, task: Task[..., Any], waiting: deque[Call]) -> Iterator[Ending]:
        """Yields each call as it ends, until none waits or runs. The caller may edit `waiting` meanwhile."""
        while waiting:
            call = waiting.popleft()
            fault = None
            try:
                task(*call)
            except Exception as error:
                fault = error
            yield call, fault

    def free_gpus(self, release: Callable[[], None] | None = None) -> None:
        """Frees the GPUs that shards have used: by calling `release` where they ran, or by ending workers."""
        if release:
            release()

    def close(self) -> None:
        """Ends all workers."""


def pack(task: Task[..., Any], call: Call) -> bytes:
    """Serialises a shard for `run_packed`, with Prefect's settings and the current flow run."""
    packed: bytes = cloudpickle.dumps((task, call, serialize_context()))
    return packed


def run_packed(packed: bytes) -> Exception | None:
    """Runs a shard in a worker. Returns its error, if any, in a form that can be sent back."""
    try:
        task, call, context = pickle.loads(packed)
        with hydrated_context(context):
            try:
                task(*call)
            finally:
                # The states are sent in the background, and would be lost if the next shard killed us.
                waiter = threading.Thread(target=EventsWorker.instance().wait_until_empty, daemon=True)
                waiter.start()
                waiter.join(FLUSH_SECONDS)
    except Exception as error:
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            return RuntimeError(f"{type(error).__name__}: {error}")
        return error
    return None


def visible_gpus() -> list[str]:
    """This process's GPUs, as CUDA_VISIBLE_DEVICES names them. A method without torch needs none."""
    count = sys.modules["torch"].cuda.device_count() if "torch" in sys.modules else 0
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


def _serve(pipe: Any, gpu: str | None) -> None:
    """Answers each message: a packed shard, or a function to call."""
    collect_less()
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    threading.Thread(target=exit_with_parent, daemon=True).start()
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            message = pipe.recv()
            pipe.send(run_packed(message) if isinstance(message, bytes) else message())


class LocalProcesses(Runner):
    """Runs shards in up to `workers` processes. One that dies is replaced, and the others go on.

    The workers are spread over this host's GPUs, and each sees only its own.
    """

    def __init__(self, workers: int) -> None:
        self._most = workers
        self._processes: dict[Any, multiprocessing.process.BaseProcess] = {}
        """Each worker's process, by our end of the pipe to it."""
        self._gpus: dict[Any, str] = {}

    def run(self, task: Task[..., Any], waiting: deque[Call]) -> Iterator[Ending]:
        running: dict[Any, Call] = {}
        try:
            while waiting or running:
                while waiting and len(running) < self._most:
                    idle = self._idle_worker(running)
                    running[idle] = waiting.popleft()
                    with suppress(ConnectionError):  # If the worker has just died, `recv` reports it.
                        idle.send(pack(task, running[idle]))
                pipe: Any = wait(list(running))[0]
                try:
                    fault = pipe.recv()
                except (EOFError, OSError):
                    self._kill(pipe)
                    fault = WorkerLost("its process died")
                yield running.pop(pipe), fault
        finally:
            for pipe in running.keys() & self._processes.keys():
                self._kill(pipe)

    def free_gpus(self, release: Callable[[], None] | None = None) -> None:
        if self._gpus and release is None:
            self.close()
        for pipe in list(self._gpus):
            try:
                pipe.send(release)
                pipe.recv()
            except (EOFError, OSError):
                self._kill(pipe)

    def close(self) -> None:
        for pipe in self._processes:
            pipe.close()  # The worker then exits by itself.
        for pipe, process in list(self._processes.items()):
            process.join(FLUSH_SECONDS)
            self._kill(pipe)

    def _idle_worker(self, running: dict[Any, Call]) -> Any:
        """Returns the pipe to a live worker that has no shard, and starts one if there is none."""
        for pipe in [pipe for pipe in self._processes if pipe not in running]:
            if self._processes[pipe].is_alive():
                return pipe
            self._kill(pipe)
        gpu = min(visible_gpus(), key=list(self._gpus.values()).count, default=None)
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, gpu))
            process.start()
        self._processes[ours] = process
        if gpu is not None:
            self._gpus[ours] = gpu
        return ours

    def _kill(self, pipe: Any) -> None:
        process = self._processes.pop(pipe)
        self._gpus.pop(pipe, None)
        process.kill()
        process.join()
        pipe.close()
