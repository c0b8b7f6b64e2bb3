"""Keeps a run's log and progress in the database, and interrupts the run when someone asks it to stop."""

import logging
import signal
import threading
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from types import FrameType
from typing import Any

from sqlalchemy import exc

from lineal.db.activity import begin_activity, take_stop_request, write_log, write_stage
from lineal.db.bulk import storable
from lineal.db.locks import Writer
from lineal.methods.errors import LinealError, RunError
from lineal.workspace.database import database
from lineal.workspace.progress import Count, counting
from lineal.workspace.settings import masked

log = logging.getLogger(__name__)

REPORT_SECONDS = 1.0
MOST_CHARACTERS = 20_000
"""A longer message is cut in the log."""
_LAST_REPORT_SECONDS = 5
_RESUME = "What was stored is kept. Run the same command again to resume."
_BETWEEN_STAGES: dict[str, Any] = dict.fromkeys(("stage", "done", "total", "rate", "seconds_left"))


class _StopRequested(KeyboardInterrupt):
    """A run winds down from this as it does from Ctrl-C."""


class _Reporter(logging.Handler):
    """Writes from a thread of its own, so that a run never waits for its log, nor fails with it."""

    def __init__(self, writer: Writer) -> None:
        super().__init__(logging.INFO)
        self.counts: list[Count] = []
        self.ended = threading.Event()
        self.stoppable = False
        self._writer = writer
        self._engine = database()
        self._lines: deque[dict[str, Any]] = deque()
        self._stage = _BETWEEN_STAGES
        self.asker: str | None = None
        self._earlier_handler = signal.getsignal(signal.SIGUSR1)

    def emit(self, record: logging.LogRecord) -> None:
        if _current.get(self) is self:  # Other threads may be running other experiments.
            self.add(record.levelname.lower(), record.getMessage())

    def add(self, level: str, message: str) -> None:
        stored = storable(masked(message))[:MOST_CHARACTERS]
        self._lines.append({"level": level, "message": stored, "logged_at": datetime.now(UTC)})

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        """A signal from elsewhere, such as a job scheduler's, still reaches the program's own handler."""
        if self.asker:
            raise _StopRequested(f"Stopped by {self.asker}")
        if callable(self._earlier_handler):
            self._earlier_handler(number, frame)
        elif self._earlier_handler == signal.SIG_DFL:
            raise _StopRequested("Stopped by the signal SIGUSR1")

    def keep_reporting(self) -> None:
        last = False
        while not last:
            last = self.ended.wait(REPORT_SECONDS)
            with suppress(LinealError, exc.SQLAlchemyError):  # The lines wait until the database is back.
                self._report()

    def _report(self) -> None:
        lines = list(self._lines.copy())
        stage = _BETWEEN_STAGES
        for count in self.counts[:1]:
            stage = {
                "stage": storable(count.description),
                "done": count.done,
                "total": count.total,
                "rate": count.rate,
                "seconds_left": count.seconds_left,
            }
        with self._engine.begin() as connection:
            if lines:
                write_log(connection, self._writer.experiment_id, lines)
            if stage != self._stage:
                write_stage(connection, self._writer, **stage)
            asker = take_stop_request(connection, self._writer)
        self._stage = stage
        for _ in lines:
            self._lines.popleft()
        if asker and self.stoppable:
            self.asker = asker
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)


_current: ContextVar[_Reporter] = ContextVar("reporter")


def stop_if_asked() -> None:
    """Repeats an interruption that a library has swallowed, as Prefect does at the very end of a flow."""
    if (reporter := _current.get(None)) and reporter.asker:
        raise _StopRequested(f"Stopped by {reporter.asker}")


def _failure(error: Exception) -> str:
    """Leaves out source lines and the errors that led to this one, since either may hold a key."""
    if isinstance(error, LinealError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    places = (f"{frame.filename}, line {frame.lineno}, in {frame.name}" for frame in frames)
    return "\n".join([f"{type(error).__name__}: {error}", *places])


@contextmanager
def reporting(writer: Writer) -> Iterator[None]:
    """Makes the work in this block known to `logs`, `status` and `stop`."""
    with database().begin() as connection:
        begin_activity(connection, writer)
    reporter = _Reporter(writer)
    thread = threading.Thread(target=reporter.keep_reporting, daemon=True)
    notes = logging.getLogger("lineal")
    with ExitStack() as stack:
        stack.callback(_current.reset, _current.set(reporter))
        stack.enter_context(counting(reporter.counts))
        notes.addHandler(reporter)
        stack.callback(notes.removeHandler, reporter)
        if in_main_thread := threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, reporter.on_signal))
        reporter.stoppable = in_main_thread
        thread.start()
        try:
            yield
        except _StopRequested as request:
            raise RunError(f"{request}. {_RESUME}") from None
        except KeyboardInterrupt:
            log.info("Interrupted. %s", _RESUME)
            raise
        except Exception as error:
            reporter.add("error", _failure(error))
            raise
        finally:
            reporter.stoppable = False
            if in_main_thread:
                signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            reporter.ended.set()
            thread.join(_LAST_REPORT_SECONDS)
