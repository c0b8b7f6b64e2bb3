"""A short version of benchmarks/faults.py."""

import signal
import sys

import pytest

from benchmarks.fault_audit import audit, row_counts
from benchmarks.faults import inject, small_disk
from lineal.methods.errors import Outage
from lineal.workspace.daemons import Daemon
from lineal.workspace.postgres import stop_postgres
from lineal.workspace.settings import current_workspace
from lineal.workspace.store import Store
from tests import tiny
from tests.toy import Toy
from tests.workspaces import another_workspace, sharing_prefect, switched

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The sandbox and the small disk need Linux.")

SHORT = {
    "queen": ("queen-smoke", *tiny.flags(tiny.QUEEN)[1::2]),
    "depgpo": (
        "depgpo-smoke",
        "generator.demonstrations=60",
        "warm_start.training.steps=60",
        "warm_start.training.snapshot_every=20",
    ),
}


@pytest.mark.parametrize("method", SHORT)
def test_a_run_killed_in_training_resumes_and_ends_as_an_undisturbed_one(method, tmp_path):
    outcome = inject(f"faults-{method}", SHORT[method], 1, (), 0, tmp_path, fresh=False)
    assert outcome.problems == [] and outcome.survived == outcome.resumed_from_step == 1
    counts = row_counts(f"faults-{method}")
    assert counts["children" if method == "queen" else "steps"] > 0


@pytest.fixture
def toys(tmp_path):
    """Two experiments that will hold the same weights."""
    hit, undisturbed = Toy(tmp_path), Toy(tmp_path)
    undisturbed.recipe.write_text(hit.recipe.read_text())
    return hit, undisturbed


def ending(process):
    said = process.stderr.read()
    assert process.wait() == 1 and "Traceback" not in said and "Warning" not in said, said
    return said.splitlines()[-1]


def test_a_run_whose_prefect_is_killed_says_so_and_resumes(toys):
    hit, undisturbed = toys
    with hit.held(1) as process:
        Daemon(current_workspace(), "prefect").stop(signal.SIGKILL)
        assert "Prefect server stopped during the run" in ending(process)
    hit.run(1)
    undisturbed.run(1)
    assert audit(hit.name, undisturbed.name) == []
    undisturbed.run(2)
    assert len(audit(hit.name, undisturbed.name)) == 3


def test_a_run_whose_postgres_stops_says_so_and_resumes(toys, tmp_path):
    hit, _ = toys
    with sharing_prefect(), another_workspace(tmp_path / "home") as own:
        with hit.held(1) as process:
            stop_postgres(own)
            assert "Postgres server stopped during the run" in ending(process)
        assert [(one.state, one.attempt) for one in hit.run(1).rounds] == [("done", 1)] * 2


def test_a_full_store_stops_the_round_and_leaves_no_half_file(toys, tmp_path):
    hit, undisturbed = toys
    with small_disk(tmp_path / "disk", 4) as disk, switched(LINEAL_STORE=disk):
        Store().fs.pipe_file(f"{disk}/ballast", bytes(3_700_000))
        with pytest.raises(Outage, match="No space left on device"):
            hit.run(1, size=300_000)
        assert {info["size"] for info in Store().fs.find(disk, detail=True).values()} == {3_700_000, 300_000}
        Store().remove(f"{disk}/ballast")
        hit.run(1)
        undisturbed.run(1, size=300_000)
        assert audit(hit.name, undisturbed.name) == []
