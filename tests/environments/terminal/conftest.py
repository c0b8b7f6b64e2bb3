import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def tmp_path():
    """Not under /dev/shm. A sandbox has its own /dev, which would hide a host's file that leaked into it."""
    with tempfile.TemporaryDirectory(prefix="lineal-test-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield Path(folder).resolve()
