"""Progress on stderr: a bar in a terminal, and a line now and then in a log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

log = logging.getLogger(__name__)

LINE_SECONDS = 20
_open: list[Progress] = []


@dataclass(eq=False)
class Count:
    """Where a bar stands. Its rate leaves out what an earlier run had done."""

    description: str
    total: int | None
    done: int
    rate: float | None = None

    @property
    def seconds_left(self) -> float | None:
        return max(0, self.total - self.done) / self.rate if self.total and self.rate else None


_counts: ContextVar[list[Count]] = ContextVar("counts")


def open_counts() -> list[Count]:
    """The list that the enclosing `counting` keeps, or else a new one."""
    return _counts.get([])


@contextmanager
def counting(counts: list[Count]) -> Iterator[None]:
    """Keeps the open bars of this block in `counts`, outermost first, for another thread to read."""
    token = _counts.set(counts)
    try:
        yield
    finally:
        _counts.reset(token)


@contextmanager
def _display() -> Iterator[Progress]:
    """Nested bars share one display."""
    if _open:
        yield _open[0]
        return
    columns = (TextColumn("  {task.description}", markup=False), BarColumn(), MofNCompleteColumn())
    with Progress(
        *columns,
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        disable=not sys.stderr.isatty(),
    ) as display:
        _open.append(display)
        try:
            yield display
        finally:
            _open.clear()


@contextmanager
def progress(description: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. The outermost bar logs its count and time when it ends."""
    outermost = not _open
    started = time.monotonic()
    said = started
    count = Count(description, total, done)
    counts = open_counts()
    with _display() as display:
        bar = display.add_task(description, total=total, completed=done)

        def advance(amount: int = 1) -> None:
            nonlocal said
            count.done += amount
            count.rate = (count.done - done) / max(time.monotonic() - started, 1e-6) or None
            display.advance(bar, amount)
            if display.disable and time.monotonic() - said > LINE_SECONDS:
                said = time.monotonic()
                log.info("  %s: %s%s", description, count.done, f" of {total}" if total else "")

        counts.append(count)
        try:
            yield advance
        finally:
            counts.remove(count)
            display.remove_task(bar)
    if outermost:
        log.info("  %s: %s in %.1f s", description, count.done, time.monotonic() - started)
