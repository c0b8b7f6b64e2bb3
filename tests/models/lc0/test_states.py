"""What a bridge reads of a convolutional network."""

import shutil

import chess
import pytest
import torch

from lineal.models.lc0.encoder import Lc0Encoder
from lineal.models.lc0.planes import input_planes
from lineal.models.queen.model import QueenModel
from lineal.models.queen.tuning import fine_tune
from lineal.models.training import Hooks
from lineal.recipes.models import EncoderSettings, SamplingSettings, TrainSettings
from tests.lc0_networks import write_tower
from tests.models.devices import strict_device
from tests.models.queen.small import king_questions, random_boards, small_model

FENS = [
    "r3k2r/pP3ppp/8/8/3pP3/8/5PPP/R3K2R b KQkq e3 0 20",
    "r3k2r/pP3ppp/8/8/3pP3/8/5PPP/R3K2R w KQkq - 0 20",
    "8/8/8/8/8/1Q6/7p/k1K5 b - - 0 1",  # Four promotions, and no other move.
    "7k/5KQ1/8/8/8/8/8/8 b - - 0 1",  # Mate.
    *(board.fen() for board in random_boards(6)),
]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return EncoderSettings(kind="lc0", path=write_tower(tmp_path_factory.mktemp("lc0") / "net.pb.gz"))


@pytest.mark.parametrize(("channels", "width"), [(12, 71), (48, 76)])
def test_every_state_names_its_square_and_piece_before_the_towers_features(channels, width, tmp_path):
    encoder = Lc0Encoder.from_file(write_tower(tmp_path / "net.pb.gz", channels=channels))
    states = encoder(FENS)
    assert (encoder.depth, encoder.width) == (4, width)
    assert [state.shape for state in states] == [(len(FENS), 64, width)] * 4
    labels = torch.zeros(len(FENS), 64, 28)
    for label, board in zip(labels, map(chess.Board, FENS), strict=True):
        seen = board if board.turn == chess.WHITE else board.mirror()
        for square in chess.SQUARES:
            label[square, [chess.square_file(square), 8 + chess.square_rank(square)]] = 1
            if piece := seen.piece_at(square):
                label[square, 15 + piece.piece_type + 6 * (piece.color == chess.BLACK)] = 1
    assert all(torch.equal(state[..., :28], labels) for state in states)
    tower = encoder.network(input_planes([chess.Board(fen) for fen in FENS]))
    for state, features in zip(states[:-1], tower, strict=True):
        scaled = 16 * features / features.norm(dim=(1, 2), keepdim=True)
        torch.testing.assert_close(state[..., 28 : 28 + channels], scaled)


def heads_by_definition(board, output):
    chances = torch.tensor(list(output.policy.values())).softmax(dim=0).tolist()
    pairs = {}
    for move, chance in zip(output.policy, chances, strict=True):
        mirror = 0 if board.turn == chess.WHITE else 56
        target = move.to_square ^ mirror
        if board.is_castling(move):
            target = chess.H1 if target == chess.G1 else chess.A1
        pair = (move.from_square ^ mirror, target)
        pairs[pair] = pairs.get(pair, 0) + chance
    expected = torch.zeros(64, 2, 20)
    for place, pair in enumerate(sorted(pairs, key=pairs.get, reverse=True)):
        for end, (here, there) in enumerate((pair, pair[::-1])):
            expected[here, end, [0, 4 + there % 8, 12 + there // 8]] += pairs[pair]
            if place < 3:
                expected[here, end, 1 + place] = 1
    outcome = torch.tensor([output.win, output.draw, output.loss])
    return torch.cat([expected.flatten(1).sqrt(), outcome.expand(64, 3)], dim=1)


@pytest.mark.parametrize(
    ("policy", "value"), [("convolution", "wdl"), ("classical", "scalar"), ("attention", "wdl")]
)
def test_the_last_state_holds_the_policy_over_legal_moves_and_the_value(policy, value, tmp_path):
    encoder = Lc0Encoder.from_file(write_tower(tmp_path / "net.pb.gz", policy=policy, value=value))
    for fen, state, output in zip(FENS, encoder(FENS)[-1], encoder.evaluate(FENS), strict=True):
        torch.testing.assert_close(state[:, 28:], heads_by_definition(chess.Board(fen), output))
        if output.policy:
            assert encoder.likeliest_moves([fen]) == [
                sorted(output.policy, key=lambda move: -output.policy[move])
            ]


def test_a_bridge_learns_to_name_a_square_of_a_network_whose_features_say_nothing(settings):
    model = small_model(encoder=settings)
    for weight in model.encoder.parameters():
        weight.zero_()
    questions = king_questions()
    fine_tune(model, questions, "explanations", TrainSettings(steps=60, batch=8, rate=1e-2), 0)
    fens = [fen for fen, _, _ in questions]
    replies = model.explain(fens, [0] * len(fens), SamplingSettings(temperature=0, max_tokens=2))
    assert [reply.text for reply in replies] == [answer for _, _, answer in questions]


def test_a_checkpoint_saves_loads_and_resumes_bit_for_bit(settings, tmp_path):
    def trained(name, hooks):
        model = QueenModel.load(tmp_path / "start", "fp32", "cpu")
        training = TrainSettings(steps=3, batch=4, rate=1e-2, snapshot_every=2)
        fine_tune(model, king_questions(), "explanations", training, 0, hooks=hooks)
        model.save(tmp_path / name)
        return {path.name: path.read_bytes() for path in (tmp_path / name).rglob("*") if path.is_file()}

    new = small_model(encoder=settings)
    new.save(tmp_path / "start")
    whole = trained("whole", Hooks(lambda _: None, lambda _, folder: shutil.copytree(folder, tmp_path / "2")))
    assert trained("resumed", Hooks(lambda _: None, None, tmp_path / "2")) == whole
    assert whole["bridge.safetensors"] != (tmp_path / "start/bridge.safetensors").read_bytes()
    assert whole["lc0.safetensors"] == (tmp_path / "start/encoder/lc0.safetensors").read_bytes()
    loaded = QueenModel.load(tmp_path / "resumed", "fp32", "cpu")
    assert all(map(torch.equal, loaded.encoder(FENS), new.encoder(FENS)))


def test_no_tensor_is_left_on_the_cpu(settings, tmp_path):
    small_model(encoder=settings).save(tmp_path)
    with strict_device():
        QueenModel.load(tmp_path, "bf16").explain(FENS[:2], [0, 1], SamplingSettings(max_tokens=2))
