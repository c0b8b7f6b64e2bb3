import pytest
import torch
from transformers import SmolLM3Config

from lineal.methods.errors import InputError
from lineal.methods.queen.tokens import TOKENS
from lineal.models.decoders import decoder_layers, model_from_config
from lineal.models.decoding import Request, generate
from lineal.models.queen.bridge import build_bridge
from lineal.models.queen.model import QueenModel, board_text
from lineal.models.queen.tuning import fine_tune
from lineal.models.weights import count_parameters
from lineal.recipes.models import BridgeSettings, EncoderSettings, SamplingSettings, TrainSettings
from tests.models.queen.small import ENCODER, king_questions, small_model
from tests.models.tiny import changed, hashes, weights

QUESTIONS = king_questions()
FENS = [fen for fen, _, _ in QUESTIONS]
GREEDY = SamplingSettings(temperature=0, max_tokens=6, batch=3)
KINDS = {"layers": {}, "prefix": {"kind": "prefix"}, "none": {"encoder": EncoderSettings(kind="none")}}


@pytest.fixture(scope="module", params=KINDS)
def trained(request):
    model = small_model(**KINDS[request.param])
    fine_tune(model, QUESTIONS, "explanations", TrainSettings(steps=120, batch=8, rate=5e-3), 0)
    return model


@pytest.mark.parametrize("start", ["gates", "projections"])
def test_a_new_bridge_leaves_the_logits_unchanged_and_can_learn(start):
    model, ids = small_model(start=start), torch.arange(40).view(8, 5)
    assert torch.equal(model(FENS, ids), model.language(ids).logits)
    fine_tune(model, QUESTIONS, "explanations", TrainSettings(steps=3, rate=1e-2), 0)
    assert not torch.equal(model(FENS, ids), model(FENS[::-1], ids))


def test_a_trained_model_answers_from_the_board_for_both_colours(trained):
    replies = trained.explain(FENS, range(8), GREEDY)
    assert [(reply.text, reply.stop) for reply in replies] == [(answer, "stop") for _, _, answer in QUESTIONS]


@pytest.mark.parametrize("lean", [True, False])
def test_cached_and_uncached_decoding_agree(trained, lean, monkeypatch):
    monkeypatch.setattr("lineal.models.decoding.is_llama", lambda _: lean)
    requests = [
        Request([*trained.prompt_ids(fen), *range(n % 3)], n, max_tokens=2 + 5 * n % 7, context=fen)
        for n, fen in enumerate(FENS)
    ]
    hot = SamplingSettings(temperature=2, top_k=0, top_p=1, batch=3)
    for request, reply in zip(
        requests, generate(trained.language, requests, hot, (), conditioner=trained), strict=True
    ):
        logits = trained([request.context], torch.tensor([[*request.prompt, *reply.tokens]]))[0]
        expected = (logits[len(request.prompt) - 1 : -1] / 2).log_softmax(-1)[
            range(len(reply.tokens)), reply.tokens
        ]
        assert reply.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_checkpoint_loads_to_the_same_model_and_saves_to_the_same_bytes(trained, tmp_path):
    trained.save(tmp_path / "first")
    loaded = QueenModel.load(tmp_path / "first", device="cpu")
    assert not changed(weights(trained), weights(loaded))
    assert loaded.explain(FENS, range(8), GREEDY) == trained.explain(FENS, range(8), GREEDY)
    loaded.save(tmp_path / "second")
    assert hashes(tmp_path / "first") == hashes(tmp_path / "second")
    halved = QueenModel.load(tmp_path / "first", "bf16")
    assert halved.explain(FENS, range(8), GREEDY) == trained.explain(FENS, range(8), GREEDY)


def test_a_round_rewrites_only_the_bridge_and_the_decoders_weights(tmp_path):
    model = small_model()
    model.prompt = "Your move, ♞."
    model.save(tmp_path / "parent")
    model = QueenModel.load(tmp_path / "parent", device="cpu")
    fine_tune(model, QUESTIONS, "explanations", TrainSettings(steps=2, precision="bf16"), 0)
    model.save(tmp_path / "child")
    different = {name for name, _ in hashes(tmp_path / "parent").items() ^ hashes(tmp_path / "child").items()}
    assert different == {"bridge.safetensors", "decoder/model.safetensors"}
    assert QueenModel.load(tmp_path / "child").prompt == "Your move, ♞."


@pytest.mark.parametrize(
    "name", ["queen.json", "bridge.safetensors", "encoder/expert.safetensors", "decoder/config.json"]
)
def test_a_damaged_checkpoint_is_named(name, tmp_path):
    small_model().save(tmp_path)
    for damage in (lambda path: path.write_text("{"), lambda path: path.unlink()):
        damage(tmp_path / name)
        with pytest.raises(InputError, match=tmp_path.name):
            QueenModel.load(tmp_path)


def test_the_chess_tokens_are_the_last_77_in_order():
    decoder = small_model().decoder
    assert decoder.encode(["".join(TOKENS)]) == [list(range(len(decoder.tokenizer)))[-77:]]


def test_without_an_encoder_the_prompt_has_the_whole_position():
    assert board_text("4k2r/8/8/8/Pp6/8/8/4K3 b k a3 0 1") == (
        "<PIECE_MK><SQUARE_5><PIECE_MR><SQUARE_8><PIECE_OP><SQUARE_33><PIECE_MP><SQUARE_34>"
        "<PIECE_OK><SQUARE_61> castling <SQUARE_8> en passant <SQUARE_41>"
    )


def test_the_full_size_bridge_has_the_papers_parameters_and_places():
    with torch.device("meta"):
        decoder = model_from_config(SmolLM3Config())  # The defaults are those of SmolLM3-3B.
        sizes = (decoder.config.hidden_size, len(decoder_layers(decoder)))
        bridge = build_bridge(BridgeSettings(heads=16), *sizes, memory_width=1024, depth=16)
    assert count_parameters(bridge) == 469_925_920
    memory = bridge.condition(range(16), cached=False).memory
    assert memory == {2 * state: (state,) for state in range(16)}


@pytest.mark.parametrize(
    ("bridge", "message"), [({"blocks": 3}, "room for 2"), ({"heads": 5}, "must divide")]
)
def test_a_bridge_that_does_not_fit_is_refused(bridge, message):
    with pytest.raises(InputError, match=message):
        small_model(encoder=ENCODER, **bridge)
