"""Pruning, verifying, and the check of free space."""

from uuid import uuid4

import pytest

from lineal.db import locks
from lineal.db.checkpoints import manifest
from lineal.db.experiments import create_experiment
from lineal.db.rounds import get_round
from lineal.lineage.rollback import rollback
from lineal.methods.errors import RunError
from lineal.workspace.database import database, reading
from lineal.workspace.pruning import prune
from lineal.workspace.store import Store
from lineal.workspace.verifying import verify
from tests.toy import Toy
from tests.workspaces import switched


@pytest.fixture
def toy(tmp_path):
    return Toy(tmp_path)


def freed(result):
    return {(part.label, part.part) for part in result.parts}


def files_of(made):
    with reading() as connection:
        return {file.path: Store().blob(file.sha256) for file in manifest(connection, made.checkpoint_id)}


def test_prune_frees_only_what_no_head_fork_or_reference_needs(toy, lineal):
    made = toy.run(4).rounds
    with database().begin() as connection:
        point = get_round(connection, made[2].id)
        create_experiment(
            connection, f"{toy.name}-fork", point.recipe, {}, head_id=point.id, forked_from_id=point.id
        )
    first = files_of(made[1])
    assert prune(toy.name).parts == []
    assert "no experiment ''" in lineal("workspace", "prune", "", "--weights", 1, expect=2).stderr
    planned = prune(toy.name, weights=1, dry_run=True)
    assert freed(planned) == {(f"Toy-{n}", part) for n in (1, 3) for part in ("weights", "optimizer")}
    assert planned.bytes == 4000 and files_of(made[1]) == first and Store().fs.exists(first["own"])

    done = lineal("workspace", "prune", toy.name, "--weights", 1, "--json").json
    assert done["bytes"] == 4000 and done["parts"] == [part._asdict() for part in planned.parts]
    assert not Store().fs.exists(first["own"]) and Store().fs.exists(first["shared"])
    assert freed(prune(toy.name, optimizer_states=1)) == {("Toy-0", "optimizer")}
    assert prune(toy.name, weights=1).bytes == 0 and verify(toy.name).problems == []
    assert "were freed" in lineal("rollback", toy.name, "--to", 1, expect=1).stderr
    assert toy.run(5).head.number == 5
    assert "1 or more" in lineal("workspace", "prune", "--weights", 0, expect=2).stderr


def test_retention_applies_after_each_round(toy, sql):
    toy.run(3, retention__optimizer_states=1, retention__weights=2)
    kept = sql(f"""SELECT DISTINCT label, part
                   FROM checkpoint_lineage JOIN checkpoint_files USING (checkpoint_id)
                   WHERE experiment = '{toy.name}' AND freed_at IS NULL ORDER BY 1, 2""")
    assert [" ".join(row.values()) for row in kept] == [
        "Toy-0 weights",
        "Toy-2 weights",
        "Toy-3 optimizer",
        "Toy-3 weights",
    ]


def test_a_snapshot_stays_until_its_round_is_given_up(toy, sql):
    with toy.signal("fail"), pytest.raises(RunError, match="told to fail"):
        toy.run(0)
    [row] = sql("SELECT key FROM training_runs ORDER BY id DESC LIMIT 1")
    prune(toy.name, weights=1)
    assert Store().run_sizes({str(row["key"])})
    rollback(toy.name)
    assert prune(toy.name).snapshots >= 1 and not Store().run_sizes({str(row["key"])})


def test_files_that_no_row_names_yet_are_safe(toy, tmp_path, monkeypatch):
    toy.run(2)
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / "weights").write_text(toy.name)
    [unnamed] = Store().add(tmp_path / "new", uuid4())
    monkeypatch.setattr(locks, "STORE_PATIENCE_SECONDS", 0.2)
    refusals, add = [], Store.add

    def add_and_prune(store, folder, key):
        added = add(store, folder, key)
        with pytest.raises(locks.Busy) as refusal:
            prune(toy.name, weights=1)
        refusals.append(refusal)
        return added

    monkeypatch.setattr(Store, "add", add_and_prune)
    toy.run(3)
    assert len(refusals) == 2
    assert prune(toy.name, weights=1).bytes and Store().fs.exists(Store().blob(unnamed.sha256))


def test_verify_names_damaged_and_missing_files(toy, tmp_path, lineal):
    with switched(LINEAL_STORE=tmp_path / "store"):
        zero, one = toy.run(1).rounds
        assert lineal("workspace", "verify", toy.name, "--json").json["files"] == 5
        Store().fs.pipe_file(files_of(zero)["own"], b"other bytes")
        Store().remove(files_of(one)["own"])
        problems = lineal("workspace", "verify", toy.name, "--json", expect=1).json["problems"]
    assert [(bad["label"], bad["path"], bad["problem"]) for bad in problems] == [
        ("Toy-0", "own", "damaged"),
        ("Toy-1", "own", "missing"),
    ]


def test_a_remote_store_is_written_verified_and_pruned(toy):
    with switched(LINEAL_STORE=f"memory://{toy.name}"):
        toy.run(2)
        assert prune(toy.name, weights=1).bytes == 2000
        assert verify(toy.name).problems == [] and len(Store().fs.find(Store().root)) == 5


def test_a_round_that_would_not_fit_does_not_start(toy, lineal):
    toy.run(0)
    refused = lineal("run", toy.recipe, "--set", "retention.free_gigabytes=1e9", expect=1).stderr
    assert "retention.free_gigabytes" in refused and "lineal workspace prune" in refused
    assert len(lineal("status", toy.name, "--json").json["rounds"]) == 1
