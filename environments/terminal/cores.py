"""Spreads sandboxes over the cores.

A traced call passes between a process and strace twice. On one core that is a switch; across two it is a
wake-up, which costs several times as much in a virtual machine.
"""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_in_use: Counter[int] = Counter()
_lock = threading.Lock()


@contextmanager
def reserved_cores(count: int | None) -> Iterator[list[int]]:
    """The cores with the fewest of this process's sandboxes; all of them for None."""
    # Among equals, take this thread's: the scheduler has found room there, and the thread is about to wait.
    here = int(Path("/proc/thread-self/stat").read_bytes().rpartition(b")")[2].split()[36])
    with _lock:
        cores = sorted(os.sched_getaffinity(0), key=lambda core: (_in_use[core], core != here))[:count]
        _in_use.update(cores)
    try:
        yield cores
    finally:
        with _lock:
            _in_use.subtract(cores)
