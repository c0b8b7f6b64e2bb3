import random

import chess
import pytest

from lineal.methods.queen.explanation import Explanation, parse_explanation
from lineal.methods.queen.legal import LONGEST_LINE, continuations, without_unfinished_move
from lineal.methods.queen.scores import Score
from lineal.methods.queen.tokens import TOKEN, read_line, read_move, write_line, write_move

FENS = [
    chess.STARTING_FEN,
    "r3k2r/pP4P1/8/3pP3/8/8/1p4p1/R3K2R w KQkq d6 0 1",  # Castling, promotions and en passant.
    "r3k2r/pP4P1/8/8/3pP3/8/1p4p1/R3K2R b KQkq e3 0 1",
    "7k/8/5K2/8/8/8/8/6R1 b - - 0 1",  # One legal move.
    "7k/5KQ1/8/8/8/8/8/8 b - - 0 1",  # None.
]


@pytest.mark.parametrize("fen", FENS)
def test_whatever_the_grammar_allows_is_legal_also_when_cut_off(fen):
    board, rng = chess.Board(fen), random.Random(fen)
    for _ in range(20):
        text = "ANALYSIS: Anything <SQUARE_1>.\nBEST_MOVE:"
        while (options := continuations(fen, text)) is not None:
            option = rng.choice(sorted(options))
            text += option if TOKEN.fullmatch(option) else option[: rng.randint(1, len(option))]
            found = parse_explanation(without_unfinished_move(fen, text))
            assert all(
                read_move(board, move, board.turn) for move in (found.best_move, *found.promising) if move
            )
            assert len(read_line(board, found.line, board.turn)) == len(found.line)
        assert text.endswith("\nEVALUATION:")
        assert len(set(found.promising)) == len(found.promising) == min(3, board.legal_moves.count())
        assert bool(found.best_move) == bool(found.line) == bool(board.legal_moves)


@pytest.mark.parametrize("fen", FENS[:4])
def test_every_legal_explanation_is_allowed(fen):
    board = chess.Board(fen)
    legal = list(board.legal_moves)
    for move in legal:
        child = board.copy()
        child.push(move)
        line = write_line(board, [move, *list(child.legal_moves)[-1:]], board.turn)
        others = [write_move(board, other, board.turn) for other in legal if other != move]
        text = Explanation("Prose.", line[0], line, (line[0], *others[:2]), Score(cp=5)).text()
        place = 0
        while place < len(text):
            options = continuations(fen, text[:place]) or [text[place]]
            (taken,) = [option for option in options if text.startswith(option, place)]
            place += len(taken)


def test_a_line_that_never_ends_is_closed():
    text = "CRITICAL_LINE:"
    while (options := continuations(chess.STARTING_FEN, text)) != {"\nPROMISING_MOVES:"}:
        text += max(options)
    assert len(parse_explanation(text).line) == LONGEST_LINE


def test_prose_and_the_evaluation_are_free():
    for text in ("", "ANALYSIS: <PIECE_MP>", "BEST_MOVE", "EVALUATION: <PIECE_MP>"):
        assert continuations(chess.STARTING_FEN, text) is None
        assert without_unfinished_move(chess.STARTING_FEN, text) == text
