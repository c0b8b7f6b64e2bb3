import chess
import pytest

from lineal.methods.queen.notation import BadMove, tokenised
from lineal.methods.queen.passages import readable_analysis
from lineal.methods.queen.tokens import MOVE, TOKEN

SPANISH = "r1bqkbnr/pppp1ppp/2n5/4p3/4P3/5N2/PPPP1PPP/RNBQKB1R w KQkq - 2 3"


@pytest.mark.parametrize(
    ("ordinary", "shown", "moves"),
    [
        ("3. Bb5 a6 4.Bxc6! dxc6 5. O-O is solid.", "Bb5 a6 Bxc6 dxc6 O-O is solid.", 5),
        ("Bb5 is met by 3...a6 or ...Nf6.", "Bb5 is met by a6 or Nf6.", 3),
        ("d4 strikes at e5, and c3 prepares d4.", "d4 strikes at e5, and c3 prepares d4.", 3),
        ("The squares d4, d3 and c3 matter.", "The squares d4, d3 and c3 matter.", 0),
        ("d4 is a key square on the a1-h8 diagonal.", "d4 is a key square on the a1-h8 diagonal.", 0),
        ("With d2-d4 or Nb1-c3 all is well.", "With d4 or Nc3 all is well.", 2),
        ("Bc4 threatens Ng5.", "Bc4 threatens Ng5.", 2),
        ("It is no mate in 2. Bc4 is calm.", "It is no mate in 2. Bc4 is calm.", 1),
        ("The knight on f3 hits Black's pawn.", "The white knight on f3 hits the black pawn.", 0),
        ("The rook on f3 is White's.", "The rook on f3 is White's.", 0),
        (
            "White's strong knights spoil black's pawn structure.",
            "The strong white knights spoil Black's pawn structure.",
            0,
        ),
        ("Black guards rank 7.", "Black guards the rank of a7.", 0),
        ("White is fine\nBlack is too", "White is fine. Black is too.", 0),
        ("After 3. Bb5: a6 asks.\nAfter a6: Ba4 stays.", "After Bb5: a6 asks.\nAfter Bb5 a6: Ba4 stays.", 5),
        ("Calm.\n\nAfter Bb5:\n\nNf6 hits.\n\nSo Bb5 it is.", "Calm. So Bb5 it is.\nAfter Bb5: Nf6 hits.", 3),
    ],
)
def test_ordinary_prose_becomes_tokens(ordinary, shown, moves):
    board = chess.Board(SPANISH)
    analysis = tokenised(ordinary, board)
    assert readable_analysis(analysis, board) == shown
    assert len(MOVE.findall(analysis)) == moves
    words = TOKEN.sub(" ", analysis).lower()
    assert not any(name in words for name in (*chess.SQUARE_NAMES, "white", "black"))


def test_dots_say_whose_move_it_is():
    board = chess.Board("r3k3/8/8/8/8/8/8/R3K3 w - - 0 1")
    assert tokenised("1. Ra4", board).startswith("<PIECE_MR>")
    assert tokenised("...Ra4", board).startswith("<PIECE_OR>")


@pytest.mark.parametrize(
    "ordinary",
    [
        "Qh5 wins.",
        "Bxb5 pins.",
        "Bb5 Bc4 follows.",
        "White plays e6.",
        "3. e6 wins.",
        "After Nf6: fine.",
        "Bb5 e6.",
        "Ng1 Nb8 Nf3 Nc6 " * 51,
    ],
    ids=lambda ordinary: ordinary[:20],
)
def test_an_illegal_move_in_prose_is_refused(ordinary):
    with pytest.raises(BadMove) as raised:
        tokenised(ordinary, chess.Board(SPANISH))
    assert not raised.value.legal
