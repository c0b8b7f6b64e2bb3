"""Measures the machine during a training run. The names are those of MLflow's own system metrics."""

import sys
import time
from datetime import datetime

import psutil

from lineal.db.mirror import ELAPSED

EVERY_SECONDS = 10


def _cpu_seconds() -> tuple[float, float]:
    """The time that all cores have been busy, and the time that they have been idle."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system, times.idle + getattr(times, "iowait", 0.0)


def _gpu_figures() -> dict[str, float]:
    """Of this process's own device only, since asking another one would take memory on it."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return {}
    free, total = torch.cuda.mem_get_info()
    name = f"gpu_{torch.cuda.current_device()}_memory_usage"
    return {f"{name}_megabytes": (total - free) / 1e6, f"{name}_percentage": 100 * (total - free) / total}


class SystemMeter:
    """It has no thread. The run asks it at each step, and it answers at most once in `EVERY_SECONDS`."""

    def __init__(self, started_at: datetime) -> None:
        self._started = started_at.timestamp()
        self._cpu = _cpu_seconds()
        self._due = 0.0

    def read(self) -> dict[str, float]:
        if time.monotonic() < self._due:
            return {}
        self._due = time.monotonic() + EVERY_SECONDS
        before = self._cpu
        self._cpu = _cpu_seconds()
        busy, idle = (max(0.0, now - then) for now, then in zip(self._cpu, before, strict=True))
        memory = psutil.virtual_memory()
        figures = {
            "system_memory_usage_megabytes": memory.used / 1e6,
            "system_memory_usage_percentage": 100 * memory.used / memory.total,
            "process_memory_usage_megabytes": psutil.Process().memory_info().rss / 1e6,
            **({"cpu_utilization_percentage": 100 * busy / (busy + idle)} if busy + idle else {}),
            **_gpu_figures(),
        }
        named = {f"system/{name}": round(value, 1) for name, value in figures.items()}
        return named | {ELAPSED: round(time.time() - self._started, 3)}
