"""Epochs on made-up batches, for the ways in which weights reach a worker, a checkpoint and a user."""

import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch
from uuid import uuid4

import pytest
import torch
from mlflow.artifacts import download_artifacts
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import load_model

from lineal.db.experiments import create_experiment, open_round
from lineal.db.locks import Claim, writing
from lineal.db.policy.groups import count_applied, get_update, latest_version_id, plan_updates
from lineal.db.rounds import get_experiment, move_head
from lineal.db.training_runs import finish_round
from lineal.lineage.export import export
from lineal.methods.policy.turns import Experience, Turn
from lineal.models.decoders import Decoder
from lineal.models.policy.versions import write_merged
from lineal.recipes.loading import load_recipe
from lineal.tasks.policy import versions
from lineal.tasks.policy.checkpoints import store_checkpoint
from lineal.tasks.policy.learner import advantage_course, resident_learner
from lineal.tasks.policy.updates import apply_update
from lineal.tasks.rounds import commit, load_round
from lineal.tasks.training_runs import TrainingRun, checkout
from lineal.workspace.database import database, reading, reopen_database
from lineal.workspace.mirror import mirror, mlflow_client
from lineal.workspace.pruning import prune
from lineal.workspace.verifying import verify
from tests.models.tiny import hashes, tiny_decoder
from tests.workspaces import another_workspace

LORA = {"lora.rank": 2}
UPDATES = 3


@pytest.fixture(scope="module", autouse=True)
def own_workspace(tmp_path_factory):
    """These rounds have no trajectories, which other tests would not expect."""
    with another_workspace(tmp_path_factory.mktemp("learner") / "home"):
        reopen_database()
        yield
        versions.release_policy()


def read_batch(connection, update_id):
    first = 20 + get_update(connection, id=update_id).number
    return [Experience([Turn([5, 6], [first + sign, 9], [-5.6, -5.6])], [float(sign)]) for sign in (1, -1)]


def figures(*_):
    return {"context_full_share": 0.0, "flat_share": 0.0}


def same(one, other):
    theirs = other.model.state_dict()
    return all(value.equal(theirs[name]) for name, value in one.model.state_dict().items())


def stored(checkpoint_id):
    with checkout(checkpoint_id) as folder:
        return Decoder.load(folder)


class Training:
    """One run of an experiment whose round 0 holds a new model. A worker samples beside its learner."""

    def __init__(self, name, recipe, writer):
        self.name, self.recipe, self.writer = name, recipe, writer
        self.workers_policy = []

    def open(self):
        with database().begin() as connection:
            this, _ = open_round(connection, get_experiment(connection, self.name), self.recipe, [])
        return Claim(this.id, self.writer)

    def close(self, claim, checkpoint_id):
        with patch.object(versions, "_held", self.workers_policy):
            versions.release_policy()  # A worker lasts for one round.
        this = load_round(claim)
        with commit(claim) as connection:
            finish_round(connection, this.id, state="done", checkpoint_id=checkpoint_id, dataset_hash="")
            move_head(connection, this.experiment_id, this.parent_id, this.id, "advanced")
        return checkpoint_id

    def adopt(self, weights, optimizer=None):
        claim = self.open()
        this = load_round(claim)
        run = TrainingRun(claim, "given", this.start_id)
        return self.close(claim, run.finish(weights, f"Policy-{this.number}", optimizer=optimizer))

    def sampled(self, claim, checkpoint_id, version_id):
        """The version as this process samples it, which must be as the worker does."""
        own = versions.sampling_policy(claim, checkpoint_id, version_id, "fp32")
        with patch.object(versions, "_held", self.workers_policy):
            assert same(own, versions.sampling_policy(claim, checkpoint_id, version_id, "fp32"))
        return own

    def epoch(self, stop_after=None):
        claim = self.open()
        with commit(claim) as connection:
            plan_updates(connection, claim.round_id, UPDATES)
            applied = count_applied(connection, claim.round_id)
        with resident_learner(claim, advantage_course(read_batch)) as learner:
            for number in range(applied + 1, UPDATES + 1):
                with reading() as connection:
                    version_id = latest_version_id(connection, claim.round_id)
                policy = self.sampled(claim, learner.start_id, version_id)
                assert same(policy, stored(learner.start_id)) == (number == 1)
                apply_update.fn(learner, number, figures, last=number == UPDATES)
                if number == stop_after:
                    raise KeyboardInterrupt
            made = store_checkpoint.fn(learner, figures)
        assert same(self.sampled(claim, made, None), stored(made))
        return self.close(claim, made)


@contextmanager
def training(folder, settings):
    name = f"epochs-{uuid4().hex[:8]}"
    shared = {"runner.workers": 2, "update.rate": 0.01, "update.snapshot_every": 2}
    recipe = load_recipe("depgpo-smoke", shared | settings)
    with database().begin() as connection:
        create_experiment(connection, name, recipe, {})
        experiment_id = get_experiment(connection, name).id
    tiny_decoder().save(folder / name)
    with writing(database(), experiment_id, "a test") as writer:
        run = Training(name, recipe, writer)
        run.adopt(folder / name)
        yield run


@pytest.mark.parametrize("settings", [{}, LORA], ids=["full", "lora"])
def test_a_worker_samples_the_learners_weights_and_interruptions_change_none(settings, tmp_path):
    with training(tmp_path, settings) as run:
        undisturbed = [run.epoch(), run.epoch()][-1]
    with training(tmp_path, settings) as run:
        run.epoch()
        for number in range(1, UPDATES + 1):
            with pytest.raises(KeyboardInterrupt):
                run.epoch(stop_after=number)
        assert same(stored(run.epoch()), stored(undisturbed))


def test_a_lora_checkpoint_as_the_release_stored_it_trains_on_and_its_base_outlives_it(tmp_path):
    with training(tmp_path, LORA) as run:
        first, second = run.epoch(), run.epoch()
    with checkout(first) as adapted, checkout(first, "optimizer") as state:
        write_merged(adapted, tmp_path / "merged")
        shutil.copytree(state, tmp_path / "state")
        shutil.copytree(adapted, tmp_path / "state/base", ignore=shutil.ignore_patterns("adapter*"))
    with training(tmp_path, LORA) as run:
        run.adopt(tmp_path / "merged", tmp_path / "state")
        made = run.epoch()
    assert prune(run.name, weights=1).parts
    assert verify().problems == []
    assert same(stored(made), stored(second))


def test_mlflow_hands_out_a_lora_checkpoint_merged(tmp_path, monkeypatch):
    with training(tmp_path, LORA) as run:
        made = run.epoch()
    mirror(run.name)
    for name in ("MLFLOW_TRACKING_URI", "LINEAL_EMBEDDED_MLFLOW_TRACKING_URI"):  # As `lineal env` sets them.
        monkeypatch.setenv(name, mlflow_client().tracking_uri)
    source = f"models:/{run.name}@head"

    def download(uri):
        return Path(download_artifacts(uri, dst_path=str(tmp_path / "download")))

    folder = download(source)
    assert same(load_model(str(folder)).get_raw_model().decoder, stored(made))
    (folder / "MLmodel").unlink()
    export(run.name, tmp_path / "export", format="checkpoint")
    (tmp_path / "export/lineage.json").unlink()
    assert hashes(folder) == hashes(tmp_path / "export")
    assert not list(folder.glob("adapter*"))
    assert same(Decoder.load(folder), stored(made))
    assert not torch.equal(
        *(one.model(torch.arange(4)[None]).logits for one in (stored(made), tiny_decoder()))
    )
    with pytest.raises(MlflowException, match="only the base"):
        download(f"{source}/model.safetensors")
    assert download(f"{source}/adapter_config.json").is_file()
