"""Reads a user's FEN, plays moves, scores finished games, and gives mirror images one key."""

import chess

from lineal.methods.errors import InputError
from lineal.methods.queen.boards import Position, as_position, parse_fen
from lineal.methods.queen.scores import Score

_MIRRORED_FILES = str.maketrans("abcdefgh", "hgfedcba")


def read_fen(fen: str) -> chess.Board:
    """The board of a four- or six-field FEN that a user gave. Raises InputError if it is impossible."""
    try:
        board = parse_fen(" ".join(fen.split()))
    except ValueError as error:
        raise InputError(f"Not a FEN: {error}. The starting position is '{chess.STARTING_FEN}'.") from None
    if len(fen.split()) < 2:
        raise InputError(f"The FEN {fen!r} does not say whose move it is. Quote it, with all its fields.")
    if not board.has_legal_en_passant():
        board.ep_square = None
    if status := board.status():
        faults = ", ".join(str(fault.name).lower().replace("_", " ") for fault in status)
        raise InputError(f"The position {fen!r} is impossible: {faults}.")
    return board


def position_key(board: chess.Board) -> str:
    """One EPD for a position, its colour-swapped twin and, without castling rights, their mirror images.

    The model sees a board from the side to move, and the encoder also trains on mirror images. So a held-out
    position stays unseen only if all of these forms are held out with it.
    """
    placement, _, rights, passant = as_position(board).known_fen().split()[:4]
    ranks = placement.split("/")
    if board.turn == chess.BLACK:
        ranks = placement.swapcase().split("/")[::-1]
        rights = "".join(sorted(rights.swapcase()))
        passant = passant.replace("3", "6")
    key = f"{'/'.join(ranks)} w {rights} {passant}"
    if board.castling_rights:
        return key
    return min(key, f"{'/'.join(ranks[::-1])[::-1]} w - {passant.translate(_MIRRORED_FILES)}")


def _has_legal_move(board: chess.Board) -> bool:
    """Nearly always some pawn can step forward, and shares no rank or diagonal with its king."""
    own = board.occupied_co[board.turn]
    if (king := board.kings & own).bit_count() == 1:
        square = king.bit_length() - 1
        lines = chess.BB_DIAG_ATTACKS[square][0] | chess.BB_RANK_ATTACKS[square][0]
        free = board.pawns & own & ~lines
        steps = (free << 8 if board.turn else free >> 8) & chess.BB_ALL & ~board.occupied
        if steps and not (board.known_check() if isinstance(board, Position) else board.is_check()):
            return True
    return any(board.generate_legal_moves())


def final_score(board: chess.Board) -> Score | None:
    """The score of a finished game, which needs neither model nor engine; None while it goes on."""
    if not _has_legal_move(board):
        return Score(mate=0) if board.is_check() else Score(cp=0)
    if (not board.pawns and board.is_insufficient_material()) or board.halfmove_clock >= 100:
        return Score(cp=0)
    return None


def game_ending(board: chess.Board) -> str | None:
    """Why the game is over, in words; None while it goes on."""
    if final_score(board) is None:
        return None
    outcome = board.outcome()
    return outcome.termination.name.lower().replace("_", " ") if outcome else "fifty moves"


def after(board: chess.Board, *moves: chess.Move) -> chess.Board:
    """A copy of the board with the moves played. Its move stack holds only these moves."""
    child = board.copy(stack=False)
    for move in moves:
        child.push(move)
    return child
