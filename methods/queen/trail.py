"""On which board a move in prose is played. Showing, reading and checking prose all share this one rule."""

from collections.abc import Iterator

import chess

_RECENT = 24  # Positions that a move is tried on, so that the work stays linear in a text's length.
_DEEPEST = 200  # Plies. Only a model that is stuck in a loop writes longer lines.


class Trail:
    """The positions that the moves of one passage have reached. Each keeps its moves in its move stack."""

    def __init__(self, board: chess.Board) -> None:
        self.start = board
        self.latest: chess.Board | None = board
        self._reached: list[chess.Board] = []

    def boards(self, *, continues: bool) -> Iterator[chess.Board]:
        """Where to try the next move, most likely first.

        A move that directly follows another `continues` its line. Any other belongs to the passage's own
        position, or to one reached so far, or it is a threat: played after the other side has passed.
        """
        if continues:
            yield from [self.latest] if self.latest else []
            return
        recent = self._reached[: -_RECENT - 1 : -1]
        yield self.start
        yield from recent
        for board in [*recent, self.start]:
            if not board.is_check():
                yield _extended(board, chess.Move.null())

    def play(self, board: chess.Board, move: chess.Move) -> None:
        self.latest = _extended(board, move) if len(board.move_stack) < _DEEPEST else None
        self._reached += [self.latest] if self.latest else []

    def lose(self) -> None:
        """Notes a move that fits no board, which leaves the rest of its line without one too."""
        self.latest = None


def _extended(board: chess.Board, move: chess.Move) -> chess.Board:
    board = board.copy()
    board.push(move)
    return board
