"""Starts the processes of a training run, one for each GPU, and calls functions in all of them."""

import functools
import multiprocessing
import os
import pickle
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist

from lineal.methods.errors import InputError, ProcessDied, RunError
from lineal.methods.garbage import collect_less
from lineal.methods.workers import exit_with_parent
from lineal.models.weights import free_device

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

PATIENCE = timedelta(hours=12)
"""How long a process waits for the others, as while the main one stores a snapshot. NCCL's own limit is 10
minutes. A process that dies is noticed at once by its parent, not by this limit."""


def launched() -> bool:
    """Whether this is already one of several training processes, as under `torchrun`."""
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def is_main_process() -> bool:
    """Whether this process is the one that reports and saves."""
    return not launched() or os.environ["RANK"] == "0"


class Resident(Generic[T]):
    """An object that lives in each of `processes` new processes, until `close`.

    `build` and later arguments must pickle. With one process, or under a launcher, it lives in this one.
    """

    def __init__(self, processes: int, build: Callable[[], T]) -> None:
        self._pipes: list[Connection] = []
        self._stack = ExitStack()
        if processes == 1 or launched():
            self._here = [build()]
            self._stack.callback(self._here.clear)
            return
        if 0 < torch.cuda.device_count() < processes:
            raise InputError(
                f"{processes} processes need as many GPUs; this host has {torch.cuda.device_count()}."
            )
        with ExitStack() as stack:
            self._start(processes, stack)
            self._ask(build)
            self._stack = stack.pop_all()

    def _start(self, processes: int, stack: ExitStack) -> None:
        context = multiprocessing.get_context("spawn")
        threads = max(1, torch.get_num_threads() // processes)
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="lineal-group-"))
        for rank in range(processes):
            ours, theirs = context.Pipe()
            worker = context.Process(target=_serve, args=(rank, processes, threads, folder, theirs))
            worker.start()
            theirs.close()
            stack.callback(ours.close)
            stack.callback(worker.join)
            stack.callback(worker.kill)
            self._pipes.append(ours)

    def _ask(self, request: object) -> Any:
        message = pickle.dumps(request)
        for pipe in self._pipes:
            with suppress(ConnectionError):  # `_collect` reports a process that has died.
                pipe.send_bytes(message)
        return _collect(self._pipes)

    def call(self, function: Callable[Concatenate[T, P], R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls `function(object, ...)` in every process. Returns the first one's result, or any one's error.

        After an error, only `close` may be called.
        """
        if self._pipes:
            return cast(R, self._ask((function, args, kwargs)))
        return function(self._here[0], *args, **kwargs)

    def close(self) -> None:
        self._stack.close()


def run_in_processes(processes: int, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Calls a module-level function in each of `processes` new processes, and returns the first one's result.

    With one process, or under a launcher, it is a plain call. The first error ends all, and is raised here.
    """
    with closing(Resident(processes, object)) as resident:
        result = resident.call(_call_alone, functools.partial(function, *args, **kwargs))
    free_device()
    return result


def _call_alone(_: object, call: Callable[[], R]) -> R:
    return call()


@contextmanager
def once_for_all(opening: AbstractContextManager[T]) -> Iterator[T]:
    """Enters a context, such as a download, in the main process only, and gives its value to all on its host.

    All processes must call this together.
    """
    if not dist.is_initialized() or os.environ.get("LOCAL_WORLD_SIZE") != os.environ.get("WORLD_SIZE"):
        with opening as value:
            yield value
        return
    with ExitStack() as stack:
        shared = [stack.enter_context(opening) if is_main_process() else None]
        dist.broadcast_object_list(shared)
        yield cast(T, shared[0])
        dist.barrier()


def _collect(pipes: Sequence[Connection]) -> Any:
    results: dict[int, Any] = {}
    while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in results]:
        rank = pipes.index(wait(waiting)[0])
        try:
            results[rank], error = pickle.loads(pipes[rank].recv_bytes())
        except (EOFError, ConnectionError):
            raise ProcessDied(f"Training process {rank} died, perhaps for lack of memory.") from None
        if error is not None:
            raise error
    return results[0]


def _join_group(rank: int, count: int, threads: int, folder: str) -> None:
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count)
    )
    os.environ["OMP_NUM_THREADS"] = str(threads)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(threads)
    if torch.cuda.is_available():
        torch.cuda.set_device(rank)
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    place = Path(folder, "group").as_uri()
    dist.init_process_group(backend, place, timeout=PATIENCE, rank=rank, world_size=count)


def _serve(rank: int, count: int, threads: int, folder: str, pipe: Connection) -> None:
    collect_less()
    watcher = threading.Thread(target=exit_with_parent, daemon=True)
    watcher.start()

    def answer(message: bytes) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        pipe.send_bytes(message)

    try:
        build = pipe.recv_bytes()
        _join_group(rank, count, threads, folder)
        resident = pickle.loads(build)()
        result = None
        while True:
            answer(pickle.dumps((result if rank == 0 else None, None)))
            function, args, kwargs = pickle.loads(pipe.recv_bytes())
            result = function(resident, *args, **kwargs)
    except KeyboardInterrupt:
        pass  # The parent has been interrupted too, and ends this process.
    except Exception as error:
        error.add_note(f"In training process {rank}:\n{traceback.format_exc()}")
        try:
            pickle.loads(message := pickle.dumps((None, error)))
        except Exception:  # Not every exception can be pickled and unpickled.
            message = pickle.dumps((None, RunError(f"Training process {rank} failed: {error!r}")))
        with suppress(ConnectionError):
            answer(message)
    watcher.join()  # Exiting here would make the other processes fail, and hide the real error.
