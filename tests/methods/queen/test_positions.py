import chess
import pytest

from lineal.methods.errors import InputError
from lineal.methods.queen.positions import final_score, position_key, read_fen
from lineal.methods.queen.scores import Score
from tests.methods.queen.boards import boards


@pytest.mark.parametrize(
    ("fen", "message"),
    [
        ("", "Not a FEN"),
        ("e4 e5", "Not a FEN"),
        (chess.STARTING_BOARD_FEN, "whose move"),
        ("8/8/8/8/8/8/8/4K3 w - -", "impossible: .*king"),
        ("4k3/4R3/8/8/8/8/8/4K3 w - -", "opposite check"),
    ],
)
def test_a_bad_fen_is_refused_with_its_fault(fen, message):
    with pytest.raises(InputError, match=message):
        read_fen(fen)


def test_an_en_passant_square_is_kept_only_where_the_capture_is_legal():
    assert read_fen(" 4k3/8/8/3pP3/8/8/8/4K3  w - d6 ").ep_square == chess.D6
    assert read_fen("4k3/8/8/3p4/8/8/8/4K3 w - d6").ep_square is None


def test_twins_share_a_key_and_other_positions_do_not():
    positions = boards(30)[10:]
    for board in positions:
        assert position_key(board.mirror()) == position_key(board)
        if not board.castling_rights:
            assert position_key(board.transform(chess.flip_horizontal)) == position_key(board)
    assert len(set(map(position_key, positions))) == len(positions)
    ending = "8/8/4k3/8/4K3/4P3/8/8 {} - - 0 1"
    assert position_key(chess.Board(ending.format("w"))) != position_key(chess.Board(ending.format("b")))


@pytest.mark.parametrize(
    ("fen", "score"),
    [
        ("R5k1/5ppp/8/8/8/8/8/4K3 b - - 100 90", Score(mate=0)),
        ("7k/5Q2/8/8/8/8/8/4K3 b - - 0 1", Score(cp=0)),
        ("7k/8/8/8/8/8/8/3NK3 w - - 0 1", Score(cp=0)),
        ("7k/8/8/8/8/8/8/3RK3 w - - 100 90", Score(cp=0)),
        ("7k/8/8/8/8/8/8/3RK3 w - - 99 90", None),
    ],
)
def test_only_a_finished_game_has_a_final_score(fen, score):
    assert final_score(chess.Board(fen)) == score
