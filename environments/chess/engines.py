"""UCI engine processes that are restarted when they crash or hang, and never outlive Python."""

import contextlib
import os
import re
import select
import shlex
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from lineal.methods.errors import InputError, Outage

Job = TypeVar("Job")
Answer = TypeVar("Answer")
Options = Mapping[str, str | int | bool]

PATIENCE = 60.0
"""Seconds that an engine gets for any answer, on top of the time that its nodes need."""
ERROR_BUDGET = 5
MAX_REPLY_BYTES = 64 << 20

_SHORTEST_SEARCH = 0.0007
_LONGEST_SLEEP = 0.02
"""In seconds. An engine that prints much must not fill its pipe meanwhile."""
_NAME = re.compile(r"^id name (.+?)\s*$", re.MULTILINE)
_OPTION = re.compile(r"^option name (.+?) type ", re.MULTILINE)


class EngineFailure(Exception):
    """An engine exited, timed out or gave an invalid answer. The job can be tried on a new process."""


class Engine:
    """One process, in a process group that ends when we do.

    A busy or stuck engine does not notice that its input was closed. So a shell in its group waits on a
    pipe that only we hold, and kills the group when that closes, as it does even on SIGKILL.
    """

    def __init__(self, command: Sequence[str], patience: float) -> None:
        self.name = os.path.basename(command[0])
        self._patience = patience
        self._known_options: list[str] = []
        self._options: dict[str, str | int | bool] = {}
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", "read line; kill -s KILL 0"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                process_group=self._guard.pid,
            )
        except OSError as error:
            self._guard.communicate()
            raise EngineFailure(f"it could not be started ({error.strerror})") from None
        assert self._process.stdin and self._process.stdout
        self._input = self._process.stdin
        self._output = self._process.stdout
        self._poll = select.poll()
        self._poll.register(self._output, select.POLLIN)

    def greet(self) -> None:
        greeting = self.ask("uci\n", "uciok")
        if named := _NAME.search(greeting):
            self.name = named[1]
        self._known_options = _OPTION.findall(greeting)

    def option_commands(self, options: Options) -> str:
        """Commands for the options that change, which the caller must send.

        An engine would ignore a misspelt option, and so might play at full strength.
        """
        commands = ""
        for name, value in options.items():
            if self._options.get(name) == value:
                continue
            if name.lower() not in map(str.lower, self._known_options):
                known = ", ".join(self._known_options) or "none"
                raise InputError(f"{self.name} has no option {name!r}. Its options are: {known}.")
            self._options[name] = value
            commands += (
                f"setoption name {name} value {str(value).lower() if type(value) is bool else value}\n"
            )
        return commands

    def ask(self, commands: str, until: str, seconds: float = 0, times: int = 1) -> str:
        """Sends commands, and returns the output up to the `times`-th line that starts with `until`."""
        try:
            self._input.write(commands.encode())
        except OSError:
            raise EngineFailure("it ended") from None
        allowed = self._patience + seconds
        deadline = time.monotonic() + allowed
        marker = f"\n{until}".encode()
        reply = bytearray(b"\n")
        counted = 0
        while times > 0:
            if times > 1:
                # Waking for every line that the engine prints would cost a tenth of a short search.
                time.sleep(min((times - 1) * _SHORTEST_SEARCH, _LONGEST_SLEEP))
            left = deadline - time.monotonic()
            if left <= 0 or not self._poll.poll(min(left, 86_400) * 1000):
                raise EngineFailure(f"it gave no '{until}' within {allowed:.3g} s")
            if not (chunk := self._output.read(1 << 16)):
                raise EngineFailure("it ended")
            reply += chunk
            if len(reply) > MAX_REPLY_BYTES:
                raise EngineFailure(f"it wrote over {MAX_REPLY_BYTES >> 20} MB without a '{until}'")
            whole_lines = reply.rfind(b"\n")
            times = times - reply.count(marker, counted, whole_lines)
            counted = whole_lines
        return reply[1 : reply.find(b"\n", reply.rfind(marker, 0, counted) + 1)].decode(errors="replace")

    def kill(self) -> None:
        # The group's id is safe to use until the guard has been waited for.
        if self._guard.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.kill()
        self._process.wait()
        self._input.close()
        self._output.close()
        if self._guard.returncode is None:
            self._guard.communicate()


class Engines:
    """Up to `workers` processes of one engine, which share out jobs. They start when first needed.

    One starts at once, to show that the command works, unless an earlier start has given its `name`.
    """

    def __init__(
        self,
        command: Sequence[str],
        options: Options,
        workers: int = 1,
        patience: float = PATIENCE,
        error_budget: int = ERROR_BUDGET,
        *,
        name: str = "",
    ) -> None:
        if workers < 1:
            raise InputError(f"An engine needs at least one worker, not {workers}.")
        self._command = command
        self._options = options
        self._patience = patience
        self._error_budget = error_budget
        self._engines: list[Engine | None] = [None] * workers
        self._lock = threading.Lock()
        self.name = name
        self.restarts = 0
        if name:
            return
        try:
            self._engines[0] = self._start()
        except EngineFailure as failure:
            raise InputError(
                f"{shlex.join(command)} does not work as a UCI engine: {failure}. "
                "Check that it runs on this machine and answers the command 'uci'."
            ) from None

    def _start(self) -> Engine:
        engine = Engine(self._command, self._patience)
        try:
            engine.greet()
            engine.ask(f"{engine.option_commands(self._options)}isready\n", "readyok")
        except BaseException:
            engine.close()
            raise
        self.name = engine.name
        return engine

    def map(self, work: Callable[[Engine, Job], Answer], jobs: Sequence[Job]) -> list[Answer]:
        """Returns the answers in order. If an engine fails, its job is tried again, within the budget."""
        waiting = deque(enumerate(jobs))
        answers: dict[int, Answer] = {}
        failures: list[EngineFailure] = []
        stopped = threading.Event()

        def attempt(slot: int, index: int, job: Job) -> None:
            while not stopped.is_set():
                try:
                    engine = self._engines[slot] = self._engines[slot] or self._start()
                    answers[index] = work(engine, job)
                    return
                except EngineFailure as failure:
                    self._discard(slot)
                    failures.append(failure)
                    if len(failures) > self._error_budget:
                        raise Outage(
                            f"{self.name} failed {len(failures)} times in one batch, last on {job}: "
                            f"{failure}. Check its memory and its binary, then run again."
                        ) from None
                    self.restarts += 1

        def serve(slot: int) -> None:
            try:
                while not stopped.is_set():
                    try:
                        index, job = waiting.popleft()
                    except IndexError:
                        return
                    attempt(slot, index, job)
            except BaseException:
                stopped.set()
                raise

        slots = range(min(len(self._engines), len(jobs)))
        with self._lock, ThreadPoolExecutor(len(self._engines)) as threads:
            try:
                list(threads.map(serve, slots))
            except BaseException:
                # Ctrl-C must not wait for the searches in progress.
                stopped.set()
                for engine in filter(None, self._engines):
                    engine.kill()
                threads.shutdown()
                self.close()
                raise
        return [answers[index] for index in range(len(jobs))]

    def _discard(self, slot: int) -> None:
        engine = self._engines[slot]
        self._engines[slot] = None
        if engine:
            engine.close()

    def close(self) -> None:
        for slot in range(len(self._engines)):
            self._discard(slot)
