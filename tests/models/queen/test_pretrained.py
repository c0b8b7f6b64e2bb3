"""The same path with a real pretrained decoder, which is downloaded once (270 MB)."""

import re

import pytest
import torch

from lineal.methods.errors import InputError
from lineal.models.decoders import decoder_identity, pin_decoder
from lineal.models.queen.tuning import fine_tune
from lineal.recipes.models import DecoderSettings, SamplingSettings, TrainSettings
from tests.models.queen.small import king_questions, small_model

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_smollm2_keeps_its_voice_behind_a_new_bridge_and_then_learns():
    try:
        settings = pin_decoder(DecoderSettings(name=NAME))
    except InputError as error:
        pytest.skip(str(error))
    assert re.fullmatch(f"{NAME}@[0-9a-f]{{40}}", decoder_identity(settings))
    model, examples = small_model(settings, heads=9, every=2), king_questions()[1:3]
    fens, greedy = [fen for fen, _, _ in examples], SamplingSettings(temperature=0, max_tokens=4)
    prompt = torch.tensor([model.prompt_ids(fens[0])])
    plain = model.language.generate(prompt, do_sample=False, max_new_tokens=4)[0, prompt.shape[1] :]
    assert {reply.text for reply in model.explain(fens, [0, 1], greedy)} == {
        model.decoder.text(plain.tolist())
    }
    first = fine_tune(model, examples, "curriculum", TrainSettings(steps=2, rate=1e-3), 0)
    second = fine_tune(model, examples, "explanations", TrainSettings(steps=2, rate=1e-3), 0)
    assert second.loss < first.loss
    assert model.explain(fens, [0, 1], greedy)[0].text != model.decoder.text(plain.tolist())
