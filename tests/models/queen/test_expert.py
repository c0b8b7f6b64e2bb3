import chess
import pytest
import torch

from lineal.methods.errors import InputError
from lineal.methods.queen.scores import Line, Score
from lineal.models.queen.encoder import build_encoder, load_encoder, save_encoder
from lineal.models.queen.expert import move_index, square_codes
from lineal.models.queen.expert_training import target, train_expert
from lineal.recipes.models import EncoderSettings, TrainSettings
from tests.models.queen.small import ENCODER, random_boards


def label(fen, *moves):
    return fen, tuple(Line(Score(cp=cp), (uci,)) for uci, cp in moves)


def test_squares_are_read_from_the_side_to_move():
    for board in [*random_boards(60), chess.Board("4k2r/8/8/8/Pp6/8/8/4K3 b k a3 0 1")]:
        seen = board if board.turn == chess.WHITE else board.mirror()
        expected = [0] * 64
        for square, piece in seen.piece_map().items():
            theirs, castles = piece.color == chess.BLACK, square in chess.SquareSet(seen.castling_rights)
            expected[square] = 13 + theirs if castles else piece.piece_type + 6 * theirs
        if seen.has_legal_en_passant():
            expected[seen.ep_square] = 15
        assert list(square_codes(board.fen())) == expected


def test_a_mirrored_target_is_the_target_of_the_mirrored_position():
    original = label("8/1k6/8/8/8/2p5/8/6K1 b - - 0 1", ("c3c2", 500), ("b7a6", 480), ("b7b8", 0))
    mirrored = label("8/6k1/8/8/8/5p2/8/1K6 b - - 0 1", ("f3f2", 500), ("g7h6", 480), ("g7g8", 0))
    assert target(original, mirrored=True) == target(mirrored)
    best, close, mistake = target(original).moves.values()
    assert best > close > 100 * mistake and best + close + mistake == pytest.approx(1)
    castling = label(chess.STARTING_FEN, ("e2e4", 30))
    assert target(castling, mirrored=True) == target(castling)


def test_the_expert_learns_moves_values_and_their_mirror_images():
    labels = [
        label("8/1k6/8/8/8/2p5/8/6K1 b - - 0 1", ("c3c2", 900), ("b7b8", 0)),
        label("8/8/8/1k6/8/8/1p6/3K4 w - - 0 1", ("d1c2", 0), ("d1e2", -900)),
        ("7k/5KQ1/8/8/8/8/8/8 b - - 0 1", (Line(Score(mate=0), ()),)),
    ]
    expert, fens = build_encoder(ENCODER), [fen for fen, _ in labels]
    result = train_expert(expert, labels, TrainSettings(steps=80, rate=1e-2), 0, validation=labels)
    unfinished = [*fens[:2], "8/8/8/6k1/8/8/6p1/4K3 w - - 0 1"]
    moves = expert.judge([square_codes(fen) for fen in unfinished]).moves.argmax(dim=1)
    best = [("c3c2", chess.BLACK), ("d1c2", chess.WHITE), ("e1f2", chess.WHITE)]
    assert moves.tolist() == [move_index(*move) for move in best]
    assert [moves[0].uci() for moves in expert.likeliest_moves(unfinished)] == [uci for uci, _ in best]
    values = expert.judge([square_codes(fen) for fen in fens]).value.sigmoid()
    assert values.tolist() == pytest.approx([0.96, 0.5, 0], abs=0.1)
    assert result.best_step == 80


def test_the_likeliest_move_is_legal_and_a_promotion_is_to_a_queen():
    expert, boards = build_encoder(ENCODER), [board for board in random_boards(20) if board.legal_moves]
    ranked = expert.likeliest_moves([board.fen() for board in boards])
    assert list(map(set, ranked)) == [set(board.legal_moves) for board in boards]
    assert expert.likeliest_moves(["8/8/8/8/8/1Q6/7p/k1K5 b - - 0 1"])[0][0] == chess.Move.from_uci("h2h1q")


def test_training_and_use_see_the_same_states():
    expert, fens = build_encoder(ENCODER), [board.fen() for board in random_boards(3)]
    with torch.no_grad():
        used = expert(fens)
    torch.testing.assert_close(expert(fens), used)


def test_a_saved_expert_gives_the_same_states_also_through_a_recipe(tmp_path):
    expert, fens = build_encoder(ENCODER, seed=4), [board.fen() for board in random_boards(3)]
    save_encoder(expert, tmp_path)
    assert [state.shape for state in expert(fens)] == [(3, 64, 32)] * expert.depth
    for loaded in (load_encoder(tmp_path), build_encoder(EncoderSettings(path=str(tmp_path)))):
        assert torch.equal(loaded(fens)[-1], expert(fens)[-1])


def test_a_users_encoder_is_built_saved_and_loaded_by_its_name(tmp_path, monkeypatch):
    (tmp_path / "own_encoder.py").write_text(
        "from lineal.models.queen.expert import Expert\nclass Own(Expert): ...\nclass other: ...\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    save_encoder(build_encoder(EncoderSettings(kind="own_encoder:Own")), tmp_path / "saved")
    assert type(load_encoder(tmp_path / "saved")).__name__ == "Own"
    with pytest.raises(InputError, match="must be a subclass"):
        build_encoder(EncoderSettings(kind="own_encoder:other"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("encoder.json", "[" * 100_000),
        ("expert.json", "[" * 100_000),
        ("expert.json", f'{{"layers": 1, "width": {2**60}, "heads": 4}}'),
    ],
    ids=["deep kind", "deep sizes", "huge size"],
)
def test_an_extreme_description_is_bad_input(tmp_path, name, text):
    save_encoder(build_encoder(ENCODER), tmp_path)
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="holds no"):
        load_encoder(tmp_path)
