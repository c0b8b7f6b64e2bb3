"""Spreads the parts of a long replay over processes that all see the same snapshot of the database.

A worker is a new Python that imports only this module. One from `multiprocessing` would run the caller's
script again, and a forked one would inherit its threads' locks.
"""

import gc
import logging
import math
import os
import re
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing import connection as pipes
from pathlib import Path
from typing import Any

from sqlalchemy import Connection

from lineal.db.rounds import Round, get_round
from lineal.db.sessions import export_snapshot, free_connections, turn_off_jit, use_snapshot
from lineal.lineage.method import Part, Replayed, RoundReplayer, extras_of
from lineal.recipes.keys import flatten
from lineal.recipes.loading import revise_recipe
from lineal.workspace.database import reading
from lineal.workspace.settings import masked

log = logging.getLogger(__name__)

ALONE_SECONDS = 3.0
"""A replay starts workers only if it would take longer than this without them."""
_AHEAD = 4
"""The parts that each worker is given before the first of them is asked for."""
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_in_worker = False


class _Failed(Exception):
    """A worker has died, or could not replay a part."""


class _Worker:
    def __init__(self, snapshot: str) -> None:
        self._pipe, theirs = pipes.Pipe()
        program = f"from {__name__} import serve; serve({theirs.fileno()}, {snapshot!r})"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent, which then ends its workers.
            )

    def give(self, *job: Any) -> None:
        with suppress(ConnectionError):  # If the worker has died, `take` reports it.
            self._pipe.send(job)

    def take(self) -> Replayed:
        try:
            answer: Replayed | str = self._pipe.recv()
        except (EOFError, OSError):
            raise _Failed("its process died") from None
        if isinstance(answer, str):
            raise _Failed(answer)
        return answer

    def end(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._pipe.close()


class ReplayWorkers:
    """The workers of one replay, which start only once it proves long. `most` is `replay`'s `workers`."""

    def __init__(self, connection: Connection, most: int | None) -> None:
        self._connection = connection
        self._chosen = most is not None
        # A worker that imports a user's script may find a replay in it, which must not start more workers.
        self._most = 1 if _in_worker else most or usable_cores()
        self._workers: list[_Worker] = []
        self._snapshot = ""
        self._began = time.monotonic()

    def close(self) -> None:
        while self._workers:
            self._workers.pop().end()

    def reports(
        self, replayer: RoundReplayer, parts: Sequence[Part], stored: Round, overrides: Mapping[str, Any]
    ) -> Iterator[Replayed]:
        """The report of each part, in order. The replayer's recipe is the round's, with these overrides."""
        waiting = deque(parts)
        began = time.monotonic()
        shared = self._chosen or not _names_own_code({**flatten(stored.stored_recipe), **overrides})
        while waiting:
            now = time.monotonic()
            done = len(parts) - len(waiting)
            long = done and now - self._began + (now - began) / done * len(waiting) >= ALONE_SECONDS
            if shared and (long or self._workers):
                self._start_for(len(waiting))
            if shared and self._workers:
                yield from self._from_workers(waiting, stored, overrides)
            else:
                report = Replayed()
                replayer.replay(waiting.popleft().key, report)
                yield report

    def _start_for(self, parts: int) -> None:
        if not self._snapshot and min(self._most, parts) > 1:
            self._snapshot = export_snapshot(self._connection)
            # Rounds that are running must still be able to connect.
            self._most = min(self._most, free_connections(self._connection) // 2)
        if (wanted := min(self._most, parts)) > 1:
            while len(self._workers) < wanted:
                self._workers.append(_Worker(self._snapshot))

    def _from_workers(
        self, waiting: deque[Part], stored: Round, overrides: Mapping[str, Any]
    ) -> Iterator[Replayed]:
        """A part leaves `waiting` once its report is in. After a failure the rest is left to this process,
        which may know a rule that no worker can import, and otherwise raises the real error."""
        turns = deque(self._workers)
        asked: deque[_Worker] = deque()
        while waiting:
            while len(asked) < min(len(waiting), _AHEAD * len(turns)):
                turns[0].give(stored.id, overrides, waiting[len(asked)].key)
                asked.append(turns[0])
                turns.rotate()
            try:
                report = asked.popleft().take()
            except _Failed as error:
                log.warning("The replay goes on in one process, because a worker failed: %s", error)
                self._most = 1
                self.close()
                return
            waiting.popleft()
            yield report


def _names_own_code(keys: Mapping[str, Any]) -> bool:
    """Whether a value is a user's `module:object` that this process has loaded. The caller may have changed
    it in memory, and a worker would import it from its file."""
    named = (re.fullmatch(r"([\w.]+):\w+", value) for value in keys.values() if isinstance(value, str))
    return any(match and match[1] in sys.modules for match in named)


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # There is no such file, or the quota is "max".
        quota, period = map(int, CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def _exit_with_parent() -> None:
    os.read(0, 1)  # Nothing is ever written to it, and it closes when the parent ends, however that happens.
    os._exit(1)


def serve(handle: int, snapshot: str) -> None:
    """A worker's whole life. It answers each part with its report, or says why it cannot."""
    global _in_worker
    _in_worker = True
    gc.set_threshold(100_000)  # A part makes about that many objects, and frees them without the collector.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    pipe = pipes.Connection(handle)
    try:
        with reading() as connection:
            use_snapshot(connection, snapshot)
            turn_off_jit(connection)
            _answer(pipe, connection)
    except Exception as error:
        with suppress(ConnectionError):
            pipe.send(masked(error) or type(error).__name__)


def _answer(pipe: "pipes.Connection[Any, Any]", connection: Connection) -> None:
    current = None
    while True:
        round_id, overrides, key = pipe.recv()
        if current != (round_id, overrides):
            current = (round_id, overrides)
            stored = get_round(connection, round_id)
            recipe = revise_recipe(stored.stored_recipe, overrides)
            method = extras_of(recipe, "be replayed in parts", "round_replayer")
            replayer = method.round_replayer(connection, stored, recipe)
        report = Replayed()
        replayer.replay(key, report)
        pipe.send(report)
