"""Python's garbage collector, as set in the processes that Lineal owns. A user's program keeps its own."""

import atexit
import gc


def collect_less() -> None:
    """Call it before the large imports.

    Prefect, MLflow and torch make over a million objects that live as long as the process. By default the
    collector walks them all many times while they are imported, and again at exit, which takes seconds.
    Young objects are still collected often, so a cycle that holds a step's tensors is soon freed.
    """
    gc.set_threshold(2000, 10, 100)
    atexit.register(gc.freeze)
