import shutil

import pytest
import torch

from lineal.models.decoders import Decoder, model_from_config
from lineal.models.queen.tuning import fine_tune
from lineal.models.training import Hooks
from lineal.recipes.models import DecoderSettings, TrainSettings
from tests.models.queen.small import king_questions, small_model
from tests.models.tiny import changed, tiny_decoder, weights

QUESTIONS = [(fen, f"Not {answer}?", answer) for fen, _, answer in king_questions()]
SHORT = TrainSettings(steps=4, batch=4, rate=1e-2)
TABLES = {"language.model.embed_tokens.weight", "language.lm_head.weight"}


@pytest.fixture(scope="module", params=["tied", "untied"])
def pretrained(request, tmp_path_factory):
    decoder, folder = tiny_decoder(), tmp_path_factory.mktemp("decoder")
    decoder.model.config.tie_word_embeddings = request.param == "tied"
    Decoder(model_from_config(decoder.model.config), decoder.tokenizer).save(folder)
    return DecoderSettings(name=str(folder))


def under(part, names):
    return {name for name in names if name.startswith(part)}


def test_the_curriculum_trains_the_bridge_and_the_chess_rows_alone(pretrained):
    model = small_model(pretrained)
    before = weights(model)
    fine_tune(model, QUESTIONS, "curriculum", SHORT, 0)
    after = weights(model)
    assert changed(before, after) == under("bridge", before) | TABLES
    for table in TABLES:
        assert torch.equal(before[table][:-77], after[table][:-77])


def test_the_model_left_behind_is_the_one_that_was_validated(pretrained):
    model = small_model(pretrained)
    result = fine_tune(model, QUESTIONS, "curriculum", SHORT, 0, validation=QUESTIONS[:1])
    fen, prompt, answer = QUESTIONS[0]
    reply = [*model.decoder.encode([answer])[0], model.decoder.end_id]
    logits = model([fen], torch.tensor([model.prompt_ids(fen, prompt) + reply]))[0, -3:-1]
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(reply))
    assert loss.item() == pytest.approx(result.validation_loss, rel=1e-5)


def test_explanations_train_all_but_the_encoder_and_the_decoder_at_a_tenth(pretrained):
    model = small_model(pretrained)
    before = weights(model)
    fine_tune(model, QUESTIONS, "explanations", TrainSettings(steps=1, rate=1e-2, decay=0), 0)
    moved = {name: (value - before[name]).abs().max().item() for name, value in weights(model).items()}
    # Adam's first step moves a weight by its learning rate.
    assert {moved[name] for name in under("encoder", moved)} == {0}
    assert all(moved[name] == pytest.approx(1e-3, rel=0.01) for name in under("language", moved))
    assert moved["bridge.blocks.0.output.weight"] == pytest.approx(1e-2, rel=0.01)


def test_a_new_decoder_trains_in_the_curriculum_too():
    model = small_model()
    before = weights(model)
    fine_tune(model, QUESTIONS, "curriculum", SHORT, 0)
    assert changed(before, weights(model)) == set(before) - under("encoder", before)


def test_a_resumed_stage_with_recomputed_activations_ends_the_same(pretrained, tmp_path):
    whole, resumed = small_model(pretrained), small_model(pretrained)
    settings = SHORT.model_copy(update={"snapshot_every": 2})
    keep = Hooks(on_snapshot=lambda _, folder: shutil.copytree(folder, tmp_path / "snapshot"))
    fine_tune(whole, QUESTIONS, "curriculum", settings, 0, hooks=keep)
    settings = settings.model_copy(update={"activation_checkpointing": True})
    fine_tune(resumed, QUESTIONS, "curriculum", settings, 0, hooks=Hooks(resume=tmp_path / "snapshot"))
    assert not changed(weights(whole), weights(resumed))
