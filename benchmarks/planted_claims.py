"""True and false chess claims in several wordings, for measuring the fact check.

Truth is worked out here from coordinates, without python-chess's attack tables or Lineal's own tests.
A false claim names real pieces and legal moves, unless that is its kind, so only its relation gives it away.
"""

import random
from collections.abc import Iterator
from itertools import combinations, permutations
from typing import NamedTuple

import chess

from lineal.methods.queen.tokens import piece_token, side_name, square_token, write_move

WORDINGS = {
    "piece": ("{a} is well placed", "{side} has {a}", "much depends on {a}"),
    "capture": ("{move} captures {b}", "{move} takes {b}", "{side} plays {move}, capturing {b}"),
    "check": ("{move} gives check", "{move} comes with check", "{move} is strong because it gives check"),
    "attack": ("{a} attacks {b}", "{b} is attacked by {a}", "{a} is active and directly attacks {b}"),
    "defence": ("{a} defends {b}", "{b} is protected by {a}", "note that {a} guards {b}"),
    "pin": ("{a} pins {b} to {c}", "{b} is pinned to {c} by {a}", "{a} is annoying, pinning {b} against {c}"),
    "fork": ("{move} forks {b} and {c}", "{side} has {move}, forking {b} and {c}"),
    "passed_pawn": ("{a} is passed", "{a} is a passed pawn", "{a}, which is a passed pawn, matters"),
}
DENIALS = {
    "capture": "{move} does not capture {b}",
    "check": "{move} doesn't give check",
    "attack": "{b} is not attacked by {a}",
    "defence": "{a} no longer defends {b}",
    "pin": "{b} is not pinned to {c} by {a}",
    "fork": "{move} does not fork {b} and {c}",
    "passed_pawn": "{a} is not a passed pawn",
}
_RANKING = {"p": 1, "n": 3, "b": 3, "r": 5, "q": 9, "k": 10}
Pieces = dict[chess.Square, chess.Piece]


class Relation(NamedTuple):
    true: bool
    near: bool
    """Nearly true, such as an attack that another piece blocks. These make the hard false claims."""
    pieces: tuple[tuple[chess.Square, chess.Piece], ...]
    move: chess.Move | None = None


def _path(start: chess.Square, end: chess.Square) -> list[chess.Square] | None:
    files, ranks = end % 8 - start % 8, end // 8 - start // 8
    if files and ranks and abs(files) != abs(ranks):
        return None
    return list(range(start, end, (end - start) // max(abs(files), abs(ranks))))[1:]


def _aims(piece: chess.Piece, start: chess.Square, end: chess.Square) -> bool:
    """Whether it would attack `end` on an empty board."""
    files, ranks = abs(end % 8 - start % 8), end // 8 - start // 8
    straight, diagonal = not files or not ranks, files == abs(ranks)
    return {
        "p": files == 1 and ranks == (1 if piece.color else -1),
        "n": files * abs(ranks) == 2,
        "b": diagonal,
        "r": straight,
        "q": straight or diagonal,
        "k": max(files, abs(ranks)) == 1,
    }[piece.symbol().lower()]


def _hits(pieces: Pieces, start: chess.Square, end: chess.Square) -> bool:
    return _aims(pieces[start], start, end) and not any(s in pieces for s in _path(start, end) or ())


def _named(pieces: Pieces, *squares: chess.Square) -> tuple[tuple[chess.Square, chess.Piece], ...]:
    return tuple((square, pieces[square]) for square in squares)


def _standing(pieces: Pieces, rng: random.Random) -> Iterator[tuple[str, Relation]]:
    for a, piece in pieces.items():
        for square in (a, rng.randrange(64), a ^ 1):
            yield "piece", Relation(pieces.get(square) == piece, square == a ^ 1, ((square, piece),))
        if piece.piece_type == chess.PAWN:
            ahead = [
                s for s in pieces if abs(s % 8 - a % 8) < 2 and (s // 8 - a // 8) * (2 * piece.color - 1) > 0
            ]
            stoppers = sum(pieces[s] == chess.Piece(chess.PAWN, not piece.color) for s in ahead)
            yield "passed_pawn", Relation(not stoppers, stoppers == 1, _named(pieces, a))
    for a, b in permutations(pieces, 2):
        friends, aims, hits = pieces[a].color == pieces[b].color, _aims(pieces[a], a, b), _hits(pieces, a, b)
        if not friends or pieces[b].piece_type != chess.KING:
            yield "defence" if friends else "attack", Relation(hits, aims, _named(pieces, a, b))
        if not friends and pieces[a].symbol() in "BRQbrq" and aims:
            for c in pieces:
                dearer = _RANKING[pieces[c].symbol().lower()] > _RANKING[pieces[b].symbol().lower()]
                if pieces[c].color == pieces[b].color and dearer:
                    between = [s for s in _path(a, c) or () if s in pieces]
                    yield "pin", Relation(between == [b], b in between, _named(pieces, a, b, c))


def _moving(board: chess.Board, pieces: Pieces) -> Iterator[tuple[str, Relation]]:
    enemies = [square for square, piece in pieces.items() if piece.color != board.turn]
    [king] = [square for square in enemies if pieces[square].piece_type == chess.KING]
    for move in board.legal_moves:
        if board.is_castling(move) or board.is_en_passant(move):
            continue
        end, now = move.to_square, dict(pieces)
        moved = now.pop(move.from_square)
        now[end] = chess.Piece(move.promotion or moved.piece_type, board.turn)
        checks = any(_hits(now, square, king) for square in now if now[square].color == board.turn)
        yield "check", Relation(checks, _aims(now[end], end, king), (), move)
        for b in enemies:
            yield "capture", Relation(b == end, end in pieces, _named(pieces, b, b), move)
        for b, c in combinations([s for s in enemies if s != end and _aims(now[end], end, s)], 2):
            yield (
                "fork",
                Relation(_hits(now, end, b) and _hits(now, end, c), True, _named(now, end, b, c), move),
            )


def planted(board: chess.Board, pov: chess.Color, rng: random.Random) -> Iterator[tuple[str, str, bool]]:
    """Kind, sentence and truth: for each kind, a claim about a true relation and about a false one."""
    pieces = board.piece_map()
    found: dict[tuple[str, bool], list[Relation]] = {}
    for kind, relation in (*_standing(pieces, rng), *_moving(board, pieces)):
        found.setdefault((kind, relation.true), []).append(relation)
    for (kind, true), relations in found.items():
        relation = rng.choice([relation for relation in relations if relation.near] or relations)
        denied = kind in DENIALS and rng.random() < 0.25
        names = [f"the {piece_token(piece, pov)} on {square_token(s, pov)}" for s, piece in relation.pieces]
        sentence = (DENIALS[kind] if denied else rng.choice(WORDINGS[kind])).format(
            **dict(zip("abc", names, strict=False)),
            move=relation.move and write_move(board, relation.move, pov),
            side=side_name(board.turn if relation.move else relation.pieces[0][1].color, pov),
        )
        yield kind, f"{sentence[0].upper()}{sentence[1:]}.", true != denied
