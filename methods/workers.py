"""What every worker process that Lineal starts has in common."""

import multiprocessing
import os


def exit_with_parent() -> None:
    """Run it in a thread. Otherwise a worker whose parent was killed would go on, with its model loaded."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
