import os
import shutil

import pytest
import torch

from lineal.methods.errors import InputError, RunError
from lineal.models.distributed import is_main_process, run_in_processes
from lineal.models.queen.tuning import fine_tune
from lineal.models.training import Hooks
from lineal.recipes.models import DecoderSettings, TrainSettings
from tests.models.failing import fail_in_second_process
from tests.models.queen.small import king_questions, small_model
from tests.models.tiny import changed, tiny_decoder, weights

# In batches of 5 and 1, the processes get unequal numbers of examples and tokens, or none.
QUESTIONS = [(fen, None, answer * (1 + n)) for n, (fen, _, answer) in enumerate(king_questions()[:6])]
OPTIONS = {"steps": 4, "batch": 5, "micro_batch": 2, "rate": 1e-3, "validate_every": 2, "snapshot_every": 2}


def tuned(folder, phase, *, keep=None, resume=None, **options):
    model, steps = small_model(DecoderSettings(name=str(folder / "decoder"))), []
    copy = keep and (lambda _, snapshot: shutil.copytree(snapshot, folder / keep))
    hooks = Hooks(steps.append, copy, resume and folder / resume)
    fine_tune(
        model, QUESTIONS, phase, TrainSettings(**OPTIONS, **options), 0, validation=QUESTIONS[:3], hooks=hooks
    )
    return weights(model), [(step.loss, step.gradient_norm, step.validation_loss or 0) for step in steps]


def every_way(folder):
    """In one group of processes, since starting it takes longer than all the training."""
    assert torch.distributed.get_world_size() == 2
    fsdp = {"sharding": "fsdp", "activation_checkpointing": True}
    return {
        "ddp curriculum": tuned(folder, "curriculum"),
        "ddp explanations": tuned(folder, "explanations", activation_checkpointing=True),
        "fsdp curriculum": tuned(folder, "curriculum", **fsdp),
        "fsdp explanations": tuned(folder, "explanations", keep="snapshot", **fsdp),
        "resumed": tuned(folder, "explanations", resume="snapshot", **fsdp),
        "bf16": tuned(folder, "explanations", precision="bf16", **fsdp),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    tiny_decoder().save(folder / "decoder")
    return folder


@pytest.fixture(scope="module")
def two(folder):
    return run_in_processes(2, every_way, folder)


@pytest.mark.parametrize("phase", ["curriculum", "explanations"])
@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_two_processes_reach_the_same_weights_as_one(two, folder, sharding, phase):
    torch.testing.assert_close(two[f"{sharding} {phase}"], tuned(folder, phase), atol=2e-5, rtol=1e-4)


def test_a_sharded_runs_snapshot_resumes_exactly_and_also_in_one_process(two, folder):
    whole = two["fsdp explanations"][0]
    assert len(two["resumed"][1]) == 2 and not changed(whole, two["resumed"][0])
    torch.testing.assert_close(tuned(folder, "explanations", resume="snapshot")[0], whole, atol=2e-5, rtol=0)


def test_sharded_bf16_follows_fp32(two):
    torch.testing.assert_close(two["bf16"][1], two["fsdp explanations"][1], atol=0, rtol=0.05)


def test_a_failure_in_any_process_ends_all_and_is_raised():
    with pytest.raises(InputError, match="the cause"):
        run_in_processes(2, fail_in_second_process, die=False)
    with pytest.raises(RunError, match="died"):
        run_in_processes(2, fail_in_second_process, die=True)


def test_under_a_launcher_no_more_processes_start(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert run_in_processes(8, os.getpid) == os.getpid()
    assert not is_main_process()
