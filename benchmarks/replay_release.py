"""The baseline's half of `replay.py`. It is copied into the release's files, and imports theirs."""

import time
from pathlib import Path

from sqlalchemy import text

from benchmarks import growth
from benchmarks.generated_round import EXPERIMENT, mined_pool
from lineal.db.queen.datasets import dataset_hash
from lineal.db.rounds import round_on_branch, set_round
from lineal.lineage import replay
from lineal.workspace.database import database
from lineal.workspace.services import down

POSITIONS = 500
"""The release keeps nothing from one root to the next, so a small pool takes it as long as a large one."""


def store(roots: int) -> dict:
    assert Path(replay.__file__).is_relative_to(Path.cwd()), f"{replay.__file__} is not the release's"
    growth.store(mined_pool(min(roots, POSITIONS)), roots)
    with database().begin() as connection:
        head = round_on_branch(connection, EXPERIMENT)
        set_round(connection, head.id, dataset_hash=dataset_hash(connection, head.id))
        return {"roots": connection.scalar(text("SELECT count(*) FROM roots"))}


def time_replay() -> dict:
    """Imports and connecting are left out: they would weigh more in a sample than in a whole round."""
    database()
    began = time.perf_counter()
    cpu = time.process_time()
    report = replay.replay(EXPERIMENT, number=1)
    assert not report.mismatches, report.mismatched[:3]
    return {"seconds": time.perf_counter() - began, "cpu": time.process_time() - cpu, "rows": report.checked}


def stop() -> dict:
    down()
    return {}
