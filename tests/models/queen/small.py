"""A small Queen model, and questions that only the board answers."""

import random

import chess

from lineal.methods.queen.tokens import square_token
from lineal.models.queen.encoder import build_encoder
from lineal.models.queen.model import QueenModel
from lineal.recipes.models import BridgeSettings, EncoderSettings
from tests.models.tiny import SMALL, TEXTS

ENCODER = EncoderSettings(layers=1, width=32, heads=2)


def small_model(decoder=SMALL, encoder=ENCODER, **bridge):
    settings = BridgeSettings(**{"every": 1, "heads": 2, "start": "projections", **bridge})
    return QueenModel.build(decoder, build_encoder(encoder), settings, 0, texts=TEXTS)


def random_boards(count, seed=0, plies=60):
    rng = random.Random(seed)
    for _ in range(count):
        board = chess.Board()
        for _ in range(rng.randrange(plies)):
            if moves := list(board.legal_moves):
                board.push(rng.choice(moves))
        yield board


def king_questions():
    """Four boards, for both colours, with one prompt and four answers."""
    examples = []
    for square in (chess.A1, chess.C2, chess.F3, chess.H1):
        board = chess.Board("4k3/4p3/8/8/8/8/8/8 w - - 0 1")
        board.set_piece_at(square, chess.Piece.from_symbol("K"))
        examples += [
            (item.fen(), None, square_token(square, chess.WHITE)) for item in (board, board.mirror())
        ]
    return examples
