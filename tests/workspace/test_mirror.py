import shutil
from pathlib import Path

import mlflow
import psycopg
import pytest
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from lineal.db.mirror import mirroring
from lineal.db.rounds import get_experiment
from lineal.workspace.database import database, reading
from lineal.workspace.mirror import mirror, mlflow_client
from lineal.workspace.mlflow_server import tracking_uri
from lineal.workspace.postgres import embedded_url
from lineal.workspace.services import client_environment
from lineal.workspace.store import Store
from tests.toy import Toy
from tests.workspaces import another_workspace, sharing_prefect, switched


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """Its head is round 2. Every test leaves it mirrored."""
    made = Toy(tmp_path_factory.mktemp("mirror"))
    made.run(2)
    return made


@pytest.fixture
def client(workspace):
    """The variables are those of `lineal env`."""
    uri = tracking_uri(workspace)
    with switched(MLFLOW_TRACKING_URI=uri, LINEAL_EMBEDDED_MLFLOW_TRACKING_URI=uri):
        yield mlflow_client()


@pytest.fixture
def check(client, sql):
    def mirrored(name):
        """Each alias leads to its own checkpoint and to that checkpoint's run, and the rows agree."""
        rows = sql(f"""SELECT c.*, t.mlflow_run_id FROM checkpoints c
                       JOIN experiment_rounds r USING (round_id)
                       JOIN training_runs t ON t.id = c.training_run_id
                       WHERE r.experiment = '{name}' AND r.on_head_branch ORDER BY c.id""")
        wanted = {row["label"].lower(): row for row in rows} | {"head": rows[-1]}
        assert client.get_registered_model(name).aliases.keys() == wanted.keys()
        for alias, row in wanted.items():
            version = client.get_model_version_by_alias(name, alias)
            assert version.tags["lineal.content_hash"] == row["content_hash"]
            assert version.run_id == row["mlflow_run_id"]
            run = client.get_run(version.run_id)
            assert (run.info.lifecycle_stage, run.info.status) == ("active", "FINISHED")
            assert run.info.end_time == int(row["created_at"].timestamp() * 1000)
            assert len(client.get_metric_history(version.run_id, "loss")) == 1 and run.data.params
            if run.data.tags["lineal.experiment"] == name:
                assert str(version.version) == row["mlflow_version"]

    return mirrored


def in_mlflow(workspace, statement, *values):
    with psycopg.connect(embedded_url(workspace, "mlflow")) as connection:
        connection.execute(statement, values or None)


def download(uri, folder):
    found = Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(folder)))
    return {path.name: path.read_text() for path in found.iterdir() if path.name != "MLmodel"}


def exported(lineal, reference, folder):
    lineal("export", reference, folder, "--format", "checkpoint")
    return {name: (folder / name).read_text() for name in ("own", "shared")}


@pytest.mark.parametrize("deleted", ["old version", "head's version", "model", "run", "experiment"])
def test_what_a_user_deletes_comes_back(deleted, toy, client, check):
    old = client.get_model_version_by_alias(toy.name, "toy-0")
    head = client.get_model_version_by_alias(toy.name, "head")
    {
        "old version": lambda: client.delete_model_version(toy.name, old.version),
        "head's version": lambda: client.delete_model_version(toy.name, head.version),
        "model": lambda: client.delete_registered_model(toy.name),
        "run": lambda: client.delete_run(old.run_id),
        "experiment": lambda: client.delete_experiment(client.get_run(old.run_id).info.experiment_id),
    }[deleted]()
    mirror(toy.name)
    check(toy.name)
    assert len(client.search_model_versions(f"name = '{toy.name}'")) == 3
    assert client.get_model_version_by_alias(toy.name, "toy-0").run_id == old.run_id


def test_a_number_that_now_belongs_to_another_version_is_not_trusted(toy, client, check):
    client.delete_registered_model(toy.name)
    client.create_registered_model(toy.name)
    for _ in range(4):
        client.create_model_version(toy.name, "s3://bucket/theirs")
    mirror(toy.name)
    check(toy.name)
    client.delete_registered_model(toy.name)
    mirror(toy.name)


def test_an_emptied_mlflow_is_filled_for_a_fork_too(toy, client, check, lineal, tmp_path):
    fork = f"{toy.name}-fork"
    lineal("fork", toy.name, fork)
    with (
        switched(MLFLOW_TRACKING_URI=f"sqlite:///{tmp_path}/other.db"),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.chdir(tmp_path)
        mirror(fork)
        other = mlflow_client()
        head = other.get_model_version_by_alias(fork, "head")
        assert other.get_run(head.run_id).data.tags["lineal.round_number"] == "2"
        copies = list(tmp_path.rglob("weights/*"))
        assert len(copies) == 4 and all(copy.samefile(Store().blob(copy.name)) for copy in copies)
    mirror(fork)
    check(fork)
    check(toy.name)


def test_a_stopped_run_has_an_end_and_finishes_later(client, check, tmp_path):
    failing = Toy(tmp_path)
    with failing.signal("fail"), pytest.raises(Exception, match="told to fail"):
        failing.run(0)
    [run] = client.search_runs([client.get_experiment_by_name(failing.name).experiment_id])
    assert run.info.status == "KILLED" and run.info.end_time >= run.info.start_time
    failing.run(0)
    check(failing.name)


def test_a_version_downloads_as_its_checkpoint(toy, client, lineal, tmp_path):
    head = exported(lineal, toy.name, tmp_path / "head")
    first = exported(lineal, f"{toy.name}@0", tmp_path / "first")
    assert download(f"models:/{toy.name}@head", tmp_path / "a") == head != first
    version = client.get_model_version_by_alias(toy.name, "toy-0")
    assert download(f"models:/{toy.name}/{version.version}", tmp_path / "b") == first
    assert download(version.source, tmp_path / "c") == first
    one = mlflow.artifacts.download_artifacts(f"models:/{toy.name}@head/own", dst_path=str(tmp_path / "d"))
    assert Path(one).read_text() == head["own"] and not Path(one).is_symlink()
    with pytest.raises(MlflowException, match="has no file 'absent'"):
        download(f"models:/{toy.name}@head/absent", tmp_path / "e")
    with switched(LINEAL_HOME=tmp_path / "other"), pytest.raises(MlflowException, match="Set LINEAL_HOME"):
        download(f"models:/{toy.name}@head", tmp_path / "f")
    assert not (tmp_path / "other").exists()


def test_damaged_and_freed_weights_are_not_downloaded(client, lineal, sql, tmp_path):
    pruned = Toy(tmp_path)
    pruned.run(2)
    lineal("workspace", "prune", pruned.name, "--weights", 1)
    with pytest.raises(MlflowException, match="were freed"):
        download(f"models:/{pruned.name}@toy-1", tmp_path / "a")
    head = client.get_model_version_by_alias(pruned.name, "head").tags["lineal.checkpoint_id"]
    own = f"checkpoint_id = {head} AND part = 'weights' AND path = 'own'"
    blob = Path(Store().blob(sql(f"SELECT sha256 FROM checkpoint_files WHERE {own}")[0]["sha256"]))
    whole = blob.read_bytes()
    blob.write_text("rot")
    try:
        with pytest.raises(MlflowException, match="damaged"):
            download(f"models:/{pruned.name}@head", tmp_path / "b")
    finally:
        blob.write_bytes(whole)


def test_what_the_release_mirrored_downloads_and_gets_its_end(
    toy, client, check, workspace, lineal, tmp_path
):
    head = client.get_model_version_by_alias(toy.name, "head")
    source = f"lineal://checkpoints/{head.tags['lineal.checkpoint_id']}"
    by_id = "UPDATE model_versions SET source = %s, storage_location = %s WHERE source = %s"
    in_mlflow(workspace, by_id, source, source, head.source)
    in_mlflow(workspace, "UPDATE runs SET end_time = NULL WHERE run_uuid = %s", head.run_id)
    for one in client.search_model_versions(f"run_id = '{head.run_id}'"):
        client.delete_model_version_tag(one.name, one.version, "lineal.model")
    first = client.get_model_version_by_alias(toy.name, "toy-0")
    for run_id, name in ((head.run_id, "round 2: toy"), (first.run_id, "The user's own")):
        client.delete_tag(run_id, "lineal.name")
        client.update_run(run_id, name=name)
    with pytest.raises(MlflowException, match="lineal workspace mirror"):
        download(f"models:/{toy.name}@head", tmp_path / "a")
    mirror(toy.name)
    check(toy.name)
    assert download(f"models:/{toy.name}@head", tmp_path / "a") == exported(lineal, toy.name, tmp_path / "b")
    names = [client.get_run(one.run_id).info.run_name for one in (head, first)]
    assert names == [f"{toy.name} round 2: toy", "The user's own"]
    assert client.get_model_version_by_alias(toy.name, "head").version == head.version
    other = client.create_model_version(
        toy.name, source, tags={"lineal.content_hash": "of another workspace"}
    )
    with pytest.raises(MlflowException, match="stands for 2 checkpoints"):
        download(f"models:/{toy.name}@head", tmp_path / "c")
    client.delete_model_version(toy.name, other.version)


def test_a_copy_keeps_artifacts_in_its_own_folder(tmp_path):
    copied = Toy(tmp_path)
    with sharing_prefect():
        with another_workspace(tmp_path / "original") as original:
            copied.run(0)
            run_id = mlflow_client().get_model_version_by_alias(copied.name, "head").run_id
            mlflow_client().log_text(run_id, "Before.", "first.txt")
            mlflow_client().delete_registered_model(copied.name)
        home = shutil.copytree(original.home, tmp_path / ("a long name " * 12).strip() / "copy")
        with another_workspace(home):
            uri = client_environment()["MLFLOW_TRACKING_URI"]
            client = mlflow.MlflowClient(uri, uri)
            assert client.get_model_version_by_alias(copied.name, "head").run_id == run_id
            artifacts = get_artifact_repository(client.get_run(run_id).info.artifact_uri)
            artifacts.log_artifact(copied.recipe)
            assert [one.path for one in artifacts.list_artifacts()] == ["first.txt", copied.recipe.name]
            client.log_text(client.create_run("0").info.run_id, "New.", "second.txt")
    assert [path.name for path in (original.home / "mlflow").rglob("*.*")] == ["first.txt"]
    assert len(list((home / "mlflow").rglob("*.*"))) == 3


def test_a_pass_during_training_does_not_wait_for_another_process(toy, client, check):
    client.delete_registered_model_alias(toy.name, "head")
    with reading() as connection:
        experiment_id = get_experiment(connection, toy.name).id
    with mirroring(database(), experiment_id):
        mirror(toy.name, artifacts=False)
    assert "head" not in client.get_registered_model(toy.name).aliases
    mirror(toy.name, artifacts=False)
    check(toy.name)


def test_a_stale_description_is_mended_in_every_model(toy, client, lineal):
    fork = f"{toy.name}-stale"
    lineal("fork", toy.name, fork)
    heads = [client.get_model_version_by_alias(name, "head") for name in (toy.name, fork)]
    for one in heads:
        client.set_model_version_tag(one.name, one.version, "lineal.model", "{}")
    mirror(toy.name)
    assert client.get_model_version_by_alias(fork, "head").tags == heads[1].tags


def test_a_promoted_version_holds_its_experiment_even_if_a_twin_has_the_weights(toy, client, lineal):
    twin = f"{toy.name}-twin"
    lineal("run", toy.recipe, "--name", twin, "--rounds", 0)
    promoted = client.copy_model_version(f"models:/{twin}@head", f"promoted-{twin}")
    original = client.get_model_version_by_alias(toy.name, "toy-0")
    assert promoted.tags["lineal.content_hash"] == original.tags["lineal.content_hash"]
    assert "would lose its weights" in lineal("delete", twin, "--yes", expect=2).stderr
