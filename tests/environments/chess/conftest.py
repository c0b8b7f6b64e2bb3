from pathlib import Path

import pytest

from lineal.environments.chess.files import read_records
from lineal.environments.chess.records import Record, Skipped


@pytest.fixture
def write(tmp_path):
    def write(content):
        (tmp_path / "file").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "file"

    return write


@pytest.fixture
def read(write):
    """The records and the skips of a file with the given content."""

    def read(content):
        items = list(read_records(content if isinstance(content, Path) else write(content)))
        return [i for i in items if isinstance(i, Record)], [i for i in items if isinstance(i, Skipped)]

    return read


@pytest.fixture
def real():
    folder = Path(__file__).parents[4] / "shared" / "data" / "chess"
    if not folder.is_dir():
        pytest.skip("the real chess files are absent")
    return folder
