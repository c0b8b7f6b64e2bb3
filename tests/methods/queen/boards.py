"""Seeded positions for the tests of Queen's texts."""

import random
from functools import cache

import chess

SPECIAL = (
    "r3k2r/8/8/8/8/8/8/R3K2R w KQkq - 0 1",  # Castling.
    "4k3/8/8/3pP3/8/8/8/4K3 w - d6 0 2",  # En passant.
    "1n2k3/P7/8/8/8/8/7p/4K1N1 w - - 0 1",  # Promotions, with and without a capture.
    "6k1/5ppp/8/8/8/8/8/R3K3 w - - 0 1",  # Mate in one.
    "4k3/8/8/8/8/8/4r3/R3K3 w - - 0 1",  # Check.
)


@cache
def _played(count, seed):
    rng, fens = random.Random(seed), []
    while len(fens) < count:
        board = chess.Board()
        while board.ply() < 140 and not board.is_game_over():
            if board.ply() % 13 == 12:
                fens.append(board.fen())
            moves = list(board.legal_moves)
            captures = [move for move in moves if board.is_capture(move)]
            board.push(rng.choice(captures if captures and rng.random() < 0.4 else moves))
    return fens[:count]


def boards(count, seed=0):
    """The special positions for both colours, then `count` from random games. None is finished."""
    special = [chess.Board(fen) for fen in SPECIAL]
    return [*special, *(board.mirror() for board in special), *map(chess.Board, _played(count, seed))]
