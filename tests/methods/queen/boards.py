"""Seeded positions and garbage for the tests of Queen's texts."""

import random
from functools import cache
from itertools import islice

import chess

from lineal.environments.chess.endgames import endgames
from lineal.environments.chess.stockfish import EnginePool, find_stockfish
from lineal.methods.queen.explanation import FIELDS
from lineal.methods.queen.scores import Search
from lineal.methods.queen.tokens import TOKENS, write_move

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


@cache
def searched():
    """Positions from random games and pawn endings, each with Stockfish's three best lines."""
    fens = [*(board.fen() for board in boards(60)), *islice(endgames(["KPvK", "KPPvKP"], 0), 40)]
    with EnginePool(find_stockfish()) as pool:
        results = pool.search([Search(fen, 400, 3) for fen in fens])
    return list(zip(map(chess.Board, fens), results, strict=True))


def garbage(count, words=(), seed=0):
    """What a half-trained model might write: tokens, moves, headings and stray characters in any order."""
    rng, start = random.Random(seed), chess.Board()
    moves = [write_move(start, move, pov) for move in start.legal_moves for pov in chess.COLORS]
    stray = [
        "After ",
        "the ",
        " side",
        " on ",
        "mate in ",
        "<SQUARE_65>",
        "<PIECE_",
        "9" * 5000,
        *"\0\ud800٣\n*+-−01",
    ]
    pools = [TOKENS, moves, [f"{name}:" for name in FIELDS], stray, [" ", ". ", ":", "."], *[words] * 3]
    pools = [pool for pool in pools if pool]
    return ["".join(rng.choice(rng.choice(pools)) for _ in range(rng.randrange(40))) for _ in range(count)]
