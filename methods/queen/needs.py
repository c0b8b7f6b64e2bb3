"""The evidence that Queen's rules ask for (see `methods.needs`), and how engine searches score a move."""

from collections.abc import Sequence
from typing import NamedTuple

import chess

from lineal.methods.needs import Rule
from lineal.methods.queen.boards import as_position
from lineal.methods.queen.positions import final_score
from lineal.methods.queen.scores import Line, Lines, Score, Search


class Text(NamedTuple):
    """A request for the model's explanation of a position. The answer is its raw text."""

    fen: str


class ExpertMoves(NamedTuple):
    """A request for the expert's three likeliest moves. The answer has them in UCI, the likeliest first."""

    fen: str


def best_lines(boards: Sequence[chess.Board], nodes: int) -> Rule[list[Line]]:
    """The engine's best line on each board. A finished game needs no search."""
    ends = [final_score(board) for board in boards]
    found: Sequence[Lines] = yield [
        Search(as_position(board).known_fen(), nodes)
        for board, end in zip(boards, ends, strict=True)
        if not end
    ]
    searched = iter(found)
    return [Line(end, ()) if end else next(searched)[0] for end in ends]


def move_score(best: Line, move: chess.Move, result: Score) -> Score:
    """The score of `move` for its player. `best` is the best line before it, and `result` the score after it.

    Two searches disagree a little, so `best` takes precedence: its own move gets its score, and no move gets
    a higher one.
    """
    if best.moves[:1] == (move.uci(),):
        return best.score
    return min(best.score, result.backed_up(), key=lambda score: score.order)


def lost(best: Line, move: chess.Move, result: Score) -> float:
    """The win rate that `move` loses against the engine's best move."""
    return best.score.win_rate - move_score(best, move, result).win_rate


def line_losses(board: chess.Board, moves: Sequence[chess.Move], nodes: int) -> Rule[list[float]]:
    """The win rate that each move of a legal line loses for the side that plays it."""
    boards = [as_position(board)]
    for move in moves:
        boards.append(boards[-1].after(move.uci()))
    lines = yield from best_lines(boards if moves else [], nodes)
    return [lost(lines[ply], move, lines[ply + 1].score) for ply, move in enumerate(moves)]
