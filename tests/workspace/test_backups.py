import json

import pytest

from lineal.flows.run import run
from lineal.methods.errors import RunError
from lineal.workspace.mirror import mlflow_client
from lineal.workspace.store import Store
from lineal.workspace.verifying import verify
from tests.toy import Toy
from tests.workspaces import another_workspace, sharing_prefect, switched

SMALL = {"warm_start.training.steps": 30, "generator.demonstrations": 60, "evaluation.splits": []}


@pytest.fixture(scope="module")
def original(workspace, tmp_path_factory, lineal):
    """A workspace with a real experiment and an interrupted toy, and its backup."""
    folder = tmp_path_factory.mktemp("original")
    toy = Toy(folder)
    with sharing_prefect(), another_workspace(folder / "home"):
        run("depgpo-smoke", name="kept", overrides=SMALL)
        toy.run(0)
        with toy.signal("fail"), pytest.raises(RunError):
            toy.run(1)
        made = lineal("workspace", "backup", folder / "backup", "--json").json
        assert made["experiments"] == ["kept", toy.name]
        yield folder / "backup", toy


def test_a_restored_backup_replays_clean_and_continues_training(original, tmp_path, lineal):
    backup, toy = original
    expected = run(name="kept", rounds=2).rounds
    with another_workspace(tmp_path / "restored"):
        lineal("sql", "SELECT 1")  # A workspace that has been opened, but holds nothing, will do.
        lineal("workspace", "restore", backup)
        assert verify().files > 5 and verify().problems == []
        replayed = lineal("replay", "kept", "--json").json
        assert replayed["checked"] > 0 and replayed["mismatches"] == 0
        assert mlflow_client().get_model_version_by_alias("kept", "head").tags["lineal.label"] == "Policy-1"
        continued = run(name="kept", rounds=2).rounds
        assert [one.dataset_hash for one in continued] == [one.dataset_hash for one in expected]
        assert [(one.state, one.attempt) for one in toy.run(1).rounds] == [("done", 1)] * 2


def test_nothing_is_overwritten(original, lineal):
    backup, _ = original
    assert "Set LINEAL_HOME to a new folder" in lineal("workspace", "restore", backup, expect=2).stderr
    assert "exists" in lineal("workspace", "backup", backup, expect=2).stderr


def test_a_backup_mends_a_damaged_store(original, tmp_path, lineal):
    backup, _ = original
    Store().fs.pipe_file(Store().blob(min((backup / "blobs").iterdir()).name), b"rot")
    assert "damaged" in lineal("workspace", "backup", tmp_path / "bad", expect=1).stderr
    assert list(tmp_path.iterdir()) == []
    assert lineal("workspace", "backup", tmp_path / "rows", "--database-only", "--json").json["files"] == 0
    lineal("workspace", "restore", backup, "--files-only")
    assert verify().problems == []


def test_a_bad_backup_is_refused_before_anything_is_made(original, tmp_path, lineal):
    copy = tmp_path / "copy"
    lineal("workspace", "backup", copy)
    with switched(LINEAL_HOME=tmp_path / "new"):
        assert "is not a backup" in lineal("workspace", "restore", tmp_path, expect=2).stderr
        min((copy / "blobs").iterdir()).write_text("rot")
        assert "missing or damaged" in lineal("workspace", "restore", copy, expect=2).stderr
        index = json.loads((copy / "backup.json").read_text())
        (copy / "backup.json").write_text(json.dumps({**index, "schema": "9999"}))
        assert "Upgrade Lineal" in lineal("workspace", "restore", copy, expect=2).stderr
    assert not (tmp_path / "new").exists()


def test_the_mirror_is_rebuilt(original, lineal):
    _, toy = original
    client = mlflow_client()
    client.delete_run(client.get_model_version_by_alias(toy.name, "head").run_id)
    client.delete_registered_model(toy.name)
    for _ in range(2):
        assert lineal("workspace", "mirror", toy.name, "--json").json == {"experiments": [toy.name]}
    [version] = client.search_model_versions(f"name = '{toy.name}'")
    assert client.get_model_version_by_alias(toy.name, "head").version == version.version
    assert [point.value for point in client.get_metric_history(version.run_id, "loss")] == [1.0]
