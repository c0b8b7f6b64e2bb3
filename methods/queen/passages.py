"""An explanation's prose, the analysis, as passages: the root's own sentences, then "After MOVES: sentences".

The root is the position being explained, and a passage's sentences are about the position after its moves.
Every token is from the point of view of the root's side to move.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import chess

from lineal.methods.queen.boards import Position, as_position
from lineal.methods.queen.tokens import MOVE, MOVE_PATTERN, long_form, play_line, readable, turn_round

HEADING = re.compile(rf"After(?<!\wAfter)((?: ?{MOVE_PATTERN})+) ?:")


class Passage(NamedTuple):
    moves: tuple[str, ...]
    """The moves from the root, in tokens. They may be illegal. The root's own passage has none."""
    sentences: tuple[str, ...]
    """Each sentence ends with a full stop."""


def parse_passages(analysis: str) -> list[Passage]:
    """Never fails. An unfinished sentence gets its full stop, and a heading without sentences is left out."""
    parts = ["", *HEADING.split(" ".join(analysis.split()))]
    return [
        Passage(tuple(MOVE.findall(heading)), sentences)
        for heading, body in zip(parts[::2], parts[1::2], strict=True)
        if (sentences := _sentences(body))
    ]


def _sentences(body: str) -> tuple[str, ...]:
    pieces = body.strip().removesuffix(".").split(". ")
    return tuple([f"{piece}." for piece in pieces if piece.strip(".")])


def write_passages(passages: Iterable[Passage]) -> str:
    """The root's sentences go first, where they need no heading. A passage without sentences is left out."""
    return " ".join(
        (f"After {' '.join(moves)}: " if moves else "") + " ".join(sentences)
        for moves, sentences in sorted(passages, key=lambda passage: bool(passage.moves))
        if sentences
    )


def nested(move: str, child_analysis: str) -> list[Passage]:
    """A child's analysis as passages of its parent's. `move` leads to the child, in the parent's tokens."""
    passages = parse_passages(turn_round(child_analysis))
    return [Passage((move, *moves), sentences) for moves, sentences in passages]


def passage_board(root: chess.Board, passage: Passage) -> Position | None:
    """The passage's position, with its moves as the move stack. None if one of them is illegal."""
    first = as_position(root).first()
    reached = [first, *play_line(first, passage.moves, root.turn)]
    return reached[-1] if len(reached) > len(passage.moves) else None


def readable_line(board: chess.Board, line: tuple[str, ...]) -> list[str]:
    """Each move in ordinary notation, or in long form from the first illegal move on."""
    pov = board.turn
    position = as_position(board)
    shown = []
    for child in play_line(position, line, pov):
        shown.append(position.known_san(child.last_move))
        position = child
    rest = [long_form(written, pov) for written in line[len(shown) :]]
    return [*shown, f"{rest[0]} (illegal)", *rest[1:]] if rest else shown


def readable_analysis(analysis: str, root: chess.Board) -> str:
    """The analysis in ordinary notation, one passage to a line. Each is read on its own board."""
    root = as_position(root)
    shown = []
    for passage in parse_passages(analysis):
        heading = f"After {' '.join(readable_line(root, passage.moves))}: " if passage.moves else ""
        board = passage_board(root, passage) or chess.Board.empty()
        shown.append(heading + readable(" ".join(passage.sentences), board, root.turn))
    return "\n".join(shown)
