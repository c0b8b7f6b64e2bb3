"""Gets explanations from a child process, so that the server never loads torch and can give memory back."""

import asyncio
import gc
import logging
import multiprocessing
import os
import signal
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import chess
import psutil
from starlette.concurrency import run_in_threadpool

from lineal.methods.errors import LinealError, RunError
from lineal.methods.garbage import collect_less
from lineal.tasks.queen.players import Checkpoint, Explained
from lineal.workspace.console import console_notes
from lineal.workspace.settings import masked

MOST_WAITING = 8
"""Questions that may wait or run at once. One runs at a time."""
ANSWER_SECONDS = 600
IDLE_SECONDS = 600
KEPT_ANSWERS = 256
KEPT_MODELS = 4
KEPT_BYTES = 2 * 10**9
"""The weights that stay loaded, by the size of their files. A larger checkpoint is loaded alone."""


class Question(NamedTuple):
    checkpoint: Checkpoint
    """Its weights are never loaded in the server."""
    size: int
    fen: str
    raw: bool

    @property
    def model_key(self) -> tuple[object, ...]:
        return self.checkpoint.name, self.checkpoint.place, self.checkpoint.recipe.model_dump_json()

    @property
    def key(self) -> tuple[object, ...]:
        return *self.model_key, self.fen, self.raw


class LoadedModels:
    """The checkpoints that the child process used last."""

    def __init__(self) -> None:
        self.kept: dict[tuple[object, ...], Question] = {}

    def checkpoint_for(self, question: Question) -> Checkpoint:
        if (first := self.kept.pop(question.model_key, None)) is None:
            first = question
            self._make_room(question)
        self.kept[question.model_key] = first
        return first.checkpoint

    def _make_room(self, question: Question) -> None:
        while self.kept and (
            len(self.kept) >= KEPT_MODELS
            or question.size + sum(one.size for one in self.kept.values()) > KEPT_BYTES
        ):
            del self.kept[next(iter(self.kept))]
            gc.collect()
        if question.size > (free := psutil.virtual_memory().available):
            raise RunError(
                f"{question.checkpoint.name} has {question.size / 1e9:.1f} GB of weights, and this machine "
                f"has {free / 1e9:.1f} GB of memory free."
            )


def _end_with(parent: BaseProcess) -> None:
    parent.join()
    os._exit(0)


def _serve(pipe: Connection) -> None:
    """The child process. It answers each question with an `Explained`, or with why it cannot."""
    collect_less()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches it too, and should print no traceback.
    threading.Thread(target=_end_with, args=[multiprocessing.parent_process()], daemon=True).start()
    models = LoadedModels()
    with console_notes(), suppress(EOFError, ConnectionError):
        while True:
            pipe.send(_explained(models, pipe.recv()))


def _explained(models: LoadedModels, question: Question) -> Explained | str:
    try:
        return models.checkpoint_for(question).explain(chess.Board(question.fen), raw=question.raw)
    except LinealError as error:
        return masked(error)
    except Exception as error:  # Such as a device that is out of memory.
        logging.getLogger(__name__).exception("%s failed", question.checkpoint.name)
        return masked(f"The model failed with {type(error).__name__}: {error}")


class Explainer:
    def __init__(self) -> None:
        self._answers: dict[tuple[object, ...], Explained] = {}
        self._waiting = 0
        self._turn = asyncio.Lock()
        self._child: tuple[BaseProcess, Connection] | None = None
        self._idle: asyncio.TimerHandle | None = None

    async def explain(self, question: Question) -> Explained:
        """Raises RunError. If the visitor leaves, a question that waits is dropped, and one that has started
        is finished and kept."""
        if found := self._answers.get(question.key):
            return found
        if self._waiting >= MOST_WAITING:
            raise RunError(f"{self._waiting} other explanations are waiting. Reload the page in a moment.")
        self._waiting += 1
        try:
            async with self._turn:
                return self._answers.get(question.key) or await self._in_turn(question)
        finally:
            self._waiting -= 1

    async def _in_turn(self, question: Question) -> Explained:
        if self._idle:
            self._idle.cancel()
        try:
            return await run_in_threadpool(self._ask, question)
        finally:
            self._idle = asyncio.get_running_loop().call_later(IDLE_SECONDS, self.stop)

    def _ask(self, question: Question) -> Explained:
        pipe = self._pipe()
        try:
            pipe.send(question)
            if not pipe.poll(ANSWER_SECONDS):
                self.stop()
                raise RunError(f"There was no answer in {ANSWER_SECONDS} s. `lineal explain` has no limit.")
            answer: Explained | str = pipe.recv()
        except (EOFError, OSError):
            self.stop()
            raise RunError(
                "The model's process ended, perhaps for lack of memory. Reload the page to try again."
            ) from None
        if isinstance(answer, str):
            raise RunError(answer)
        self._answers[question.key] = answer
        if len(self._answers) > KEPT_ANSWERS:
            del self._answers[next(iter(self._answers))]
        return answer

    def _pipe(self) -> Connection:
        if self._child is None or not self._child[0].is_alive():
            self.stop()
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=[theirs], name="explainer", daemon=True)
            process.start()
            theirs.close()
            self._child = process, ours
        return self._child[1]

    def stop(self) -> None:
        """Ends the child process, and so frees its memory. The next question starts another."""
        if self._child:
            process, pipe = self._child
            self._child = None
            process.kill()
            process.join()
            pipe.close()
