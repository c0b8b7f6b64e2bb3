import random

import chess

from lineal.methods.queen.passages import (
    Passage,
    nested,
    parse_passages,
    passage_board,
    readable_analysis,
    write_passages,
)
from lineal.methods.queen.positions import after
from lineal.methods.queen.tokens import turn_round, write_line, write_move
from tests.methods.queen.boards import boards, garbage


def line(board, *sans):
    position = board.copy()
    return write_line(board, [position.push_san(san) for san in sans], board.turn)


def test_passages_survive_being_written_and_parsed():
    rng = random.Random(0)
    for board in boards(20):
        moves = [write_move(board, move, board.turn) for move in board.legal_moves]
        passages = [
            Passage(
                tuple(rng.choices(moves, k=length)), (f"{rng.choice(moves)} gains 0.5.", "After all: no.")
            )
            for length in (0, 1, 3, 1)
        ]
        assert parse_passages(write_passages(passages)) == passages


def test_the_root_comes_first_and_empty_passages_are_left_out():
    [e4] = line(chess.Board(), "e4")
    passages = [Passage((e4,), ("B.",)), Passage((e4, e4), ()), Passage((), ("A.",))]
    assert write_passages(passages) == f"A. After {e4}: B."


def test_a_cut_off_sentence_is_closed_so_that_it_cannot_run_into_the_next():
    [e4] = line(chess.Board(), "e4")
    assert parse_passages(f"One.\nTwo After {e4}: . After {e4} :Three") == [
        Passage((), ("One.", "Two.")),
        Passage((e4,), ("Three.",)),
    ]


def test_garbage_parses_to_passages_that_are_stable():
    for text in garbage(500):
        passages = parse_passages(text)
        assert all(sentence.endswith(".") for passage in passages for sentence in passage.sentences)
        assert parse_passages(write_passages(passages)) == passages


def test_nesting_twice_shows_each_move_on_its_own_board():
    root = chess.Board()
    child = after(root, root.parse_san("e4"))
    grandchild = after(child, child.parse_san("d5"))
    deepest = f"{line(grandchild, 'exd5')[0]} wins the <PIECE_OP> for the <PIECE_MK> side."
    middle = write_passages(
        [Passage((), ("The <PIECE_MK> side moves.",)), *nested(*line(child, "d5"), deepest)]
    )
    analysis = write_passages(nested(*line(root, "e4"), middle))
    assert readable_analysis(analysis, root) == (
        "After e4: Black moves.\nAfter e4 d5: exd5 wins the black pawn for White."
    )
    assert passage_board(root, parse_passages(analysis)[1]) == grandchild


def test_an_illegal_heading_is_marked_and_has_no_board():
    root = chess.Board()
    e4, _, nf3 = line(root, "e4", "e5", "Nf3")
    analysis = f"After {turn_round(e4)}: {nf3} follows."
    assert readable_analysis(analysis, root) == "After e7-e5 (illegal): Ng1-f3 follows."
    assert passage_board(root, parse_passages(analysis)[0]) is None
