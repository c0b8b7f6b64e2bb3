"""Python's garbage collector, as set in the processes that Lineal owns. A user's program keeps its own."""

import atexit
import gc


def _after_the_first(*_: object) -> None:
    gc.set_threshold(2000, 10, 100)
    gc.callbacks.remove(_after_the_first)


def collect_less() -> None:
    """Call it before the large imports.

    Prefect, MLflow and torch make over a million objects that live as long as the process. By default the
    collector walks them all many times while they are imported, and again at exit, which takes seconds.
    Young objects are still collected often, so a cycle that holds a step's tensors is soon freed.
    The first collection is put off, so that a short command such as `status` ends without any.
    """
    gc.set_threshold(300_000)
    gc.callbacks.append(_after_the_first)
    atexit.register(gc.freeze)
