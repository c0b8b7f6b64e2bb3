"""Quick boards for the rules, which walk the same few moves from a root again and again.

python-chess spends most of its time on reading and writing FENs, on copying boards and on the rare kinds of
move. This module does the common cases on its bitboards, and leaves all others to it.
"""

import functools
import re
from typing import Any

import chess

_move = functools.lru_cache(maxsize=4096)(chess.Move.from_uci)

# A board's 64 squares are written here as hexadecimal digits: the kind of piece, plus 8 if it is White's.
_SYMBOLS = str.maketrans("0123456" + "9abcde", "1pnbrqk" + "PNBRQK")
_RUNS = [("1" * length, str(length)) for length in range(8, 1, -1)]
_EXPANDED = str.maketrans({length: run for run, length in _RUNS})
_BITS = [
    bytes.maketrans(b"1pnbrqkPNBRQK", bytes(b"01"[symbol in kind] for symbol in "1pnbrqkPNBRQK"))
    for kind in ("pP", "nN", "bB", "rR", "qQ", "kK", "PNBRQK", "pnbrqk")
]
_USUAL_FEN = re.compile(
    r"(?![^ ]*[1-8]{2})([1-8pnbrqkPNBRQK/]{15,71}) ([wb]) (\S+) (-|[a-h][36]) ([0-9]{1,4}) ([1-9][0-9]{0,3})"
)
_CORNERS = {"K": chess.BB_H1, "Q": chess.BB_A1, "k": chess.BB_H8, "q": chess.BB_A8}
_RIGHTS = {
    "".join(flags) or "-": sum(_CORNERS[flag] for flag in flags)
    for flags in ([flag for bit, flag in enumerate(_CORNERS) if number >> bit & 1] for number in range(16))
}
_FLAGS = {rights: flags for flags, rights in _RIGHTS.items()}


def parse_fen(fen: str) -> chess.Board:
    """The same as `chess.Board(fen)`, with the same errors."""
    if not (fields := _USUAL_FEN.fullmatch(fen)) or fields[3] not in _RIGHTS:
        return chess.Board(fen)
    ranks = fields[1].translate(_EXPANDED).encode().split(b"/")
    if list(map(len, ranks)) != [8] * 8:
        return chess.Board(fen)
    squares = b"".join(reversed(ranks))[::-1]
    board = chess.Board(None)
    *kinds, white, black = [int(squares.translate(bits), 2) for bits in _BITS]
    board.pawns, board.knights, board.bishops, board.rooks, board.queens, board.kings = kinds
    board.occupied_co = [black, white]
    board.occupied = black | white
    board.turn = fields[2] == "w"
    board.castling_rights = _RIGHTS[fields[3]]
    board.ep_square = None if fields[4] == "-" else chess.parse_square(fields[4])
    board.halfmove_clock = int(fields[5])
    board.fullmove_number = int(fields[6])
    if board.castling_rights and board.castling_rights != board.clean_castling_rights():
        return chess.Board(fen)
    return board


def _placement(board: chess.Board) -> str:
    # Reading binary digits as hexadecimal ones gives each square four bits of its own.
    ones = int(f"{board.pawns | board.bishops | board.queens:b}", 16)
    twos = int(f"{board.knights | board.bishops | board.kings:b}", 16)
    fours = int(f"{board.rooks | board.queens | board.kings:b}", 16)
    eights = int(f"{board.occupied_co[chess.WHITE]:b}", 16)
    digits = (ones | twos << 1 | fours << 2 | eights << 3).to_bytes(32, "big").hex("/", 4)
    placement = "/".join(digits.translate(_SYMBOLS)[::-1].split("/")[::-1])
    for run, length in _RUNS:
        placement = placement.replace(run, length)
    return placement


def _copy_position(source: chess.Board, target: chess.Board) -> None:
    target.pawns = source.pawns
    target.knights = source.knights
    target.bishops = source.bishops
    target.rooks = source.rooks
    target.queens = source.queens
    target.kings = source.kings
    target.occupied = source.occupied
    target.occupied_co = [source.occupied_co[chess.BLACK], source.occupied_co[chess.WHITE]]
    target.turn = source.turn
    target.castling_rights = source.castling_rights
    target.ep_square = source.ep_square
    target.halfmove_clock = source.halfmove_clock
    target.fullmove_number = source.fullmove_number


class Position(chess.Board):
    """A board that is never changed, and so can remember its FEN and the positions that follow from it.

    Do not push moves on it: `play` and `after` give other positions, and `copy` gives an ordinary board.
    Moves are in UCI notation. Its move stack holds those that led to it from the first position.
    """

    chess960 = False
    promoted = chess.BB_EMPTY
    _fen: str | None = None
    _san: str | None = None
    _check: bool | None = None
    _rights: chess.Bitboard
    """The castling rights that can be used, which a FEN's need not be."""
    _next: dict[str, "Position | None"]
    _path: tuple[Any, ...]
    """The previous position's path and the last move. A list would take quadratic memory in a long line."""
    last_move: str
    plies: int
    """The length of its move stack."""
    mover: tuple[chess.Color, chess.PieceType | None, chess.PieceType | None]
    """The colour and the kind of the piece that made the last move, and the kind that it captured."""

    def __init__(self, board: chess.Board) -> None:
        """The board's position, without the moves that led to it."""
        _copy_position(board, self)
        self._rights = board._rights if isinstance(board, Position) else board.clean_castling_rights()
        self._stack = []
        self._next = {}
        self._path = ()
        self.plies = 0

    def copy(self, *, stack: bool | int = True) -> chess.Board:  # type: ignore[override]
        """An ordinary board. It lists the moves that led here, but cannot take them back."""
        board = chess.Board(None)
        _copy_position(self, board)
        if stack:
            board.move_stack = self.move_stack[0 if stack is True else -stack :]
        return board

    def first(self) -> "Position":
        """This position, as one that no move has led to."""
        return Position(self) if self._path else self

    def line(self) -> tuple[str, ...]:
        """The moves that led here."""
        moves = []
        path = self._path
        while path:
            path, move = path
            moves.append(move)
        return tuple(moves[::-1])

    @functools.cached_property
    def move_stack(self) -> list[chess.Move]:  # type: ignore[override]
        return [chess.Move.from_uci(move) for move in self.line()]

    def peek(self) -> chess.Move:
        return _move(self.last_move)

    def known_fen(self) -> str:
        """The same as `fen`."""
        if self._fen is None:
            passant = "-"
            if self.ep_square is not None and self._may_take_en_passant(self.ep_square):
                passant = chess.SQUARE_NAMES[self.ep_square]
            self._fen = (
                f"{_placement(self)} {'w' if self.turn else 'b'} {_FLAGS[self._rights]} {passant} "
                f"{self.halfmove_clock} {self.fullmove_number}"
            )
        return self._fen

    def _may_take_en_passant(self, square: chess.Square) -> bool:
        takers = chess.BB_PAWN_ATTACKS[not self.turn][square] & self.pawns & self.occupied_co[self.turn]
        return bool(takers) and self.has_legal_en_passant()

    def play(self, move: str) -> "Position | None":
        """The position after a move, or None if it is illegal. Castling is the king's two-square move."""
        if move not in self._next:
            self._next[move] = self._played(move)
        return self._next[move]

    def after(self, move: str) -> "Position":
        """Like `push`, this does not ask whether the move is legal, and takes the null move "0000"."""
        return self.play(move) or self._pushed(move)

    def known_check(self) -> bool:
        """The same as `is_check`."""
        if self._check is None:
            self._check = self.is_check()
        return self._check

    def known_san(self, move: str) -> str:
        """The same as `san`."""
        if (child := self.play(move)) is None:
            return self.copy(stack=False).san(_move(move))
        if child._san is None:
            child._san = child._usual_san(move) or self.copy(stack=False).san(_move(move))
        return child._san

    def _usual_san(self, move: str) -> str | None:
        """The last move in SAN, unless it castles or promotes, or another piece may have made it."""
        colour, kind, taken = self.mover
        assert kind is not None
        target = _move(move).to_square
        if len(move) > 4 or (kind == chess.KING and abs(target - _move(move).from_square) == 2):
            return None
        if kind == chess.PAWN:
            san = f"{move[0]}x{move[2:]}" if taken else move[2:]
        elif self.attacks_mask(target) & self.pieces_mask(kind, colour):
            return None
        else:
            san = f"{' PNBRQK'[kind]}{'x' if taken else ''}{move[2:]}"
        return san + ("#" if self.is_checkmate() else "+") if self.known_check() else san

    def _pushed(self, uci: str) -> "Position":
        move = _move(uci)
        board = self.copy(stack=False)
        board.push(move)
        child = Position(board)
        child._path = (self._path, uci)
        child.last_move = uci
        child.plies = self.plies + 1
        taken = chess.PAWN if self.is_en_passant(move) else self.piece_type_at(move.to_square)
        child.mover = (self.turn, self.piece_type_at(move.from_square), taken)
        return child

    def _played(self, uci: str) -> "Position | None":
        move = _move(uci)
        start = move.from_square
        end = move.to_square
        origin = 1 << start
        target = 1 << end
        turn = self.turn
        own = self.occupied_co[turn]
        if not own & origin or own & target:
            return None
        king = self.kings & own
        pawn = self.pawns & origin
        rare = pawn and ((origin | target) & chess.BB_BACKRANKS or end == self.ep_square)
        castles = king & origin and abs(end - start) == 2
        if rare or castles or move.promotion or target & self.kings or king.bit_count() != 1:
            return self._pushed(uci) if self.is_legal(move) else None
        if not target & (self._pawn_targets(start) if pawn else self.attacks_mask(start)):
            return None

        child = Position(self)
        taken = child._remove_piece_at(end) if self.occupied & target else None
        kind = child._slide(origin, target)
        king = child.kings & child.occupied_co[turn]
        if child.attackers_mask(not turn, king.bit_length() - 1):
            return None
        rights = self._rights & ~(origin | target)
        if kind == chess.KING:
            rights &= chess.BB_RANK_8 if turn else chess.BB_RANK_1
        child.castling_rights = child._rights = rights
        child.ep_square = (start + end) // 2 if pawn and abs(end - start) == 16 else None
        child.halfmove_clock = 0 if pawn or taken else self.halfmove_clock + 1
        child.fullmove_number += not turn
        child.turn = not turn
        child.mover = (turn, kind, taken)
        child._path = (self._path, uci)
        child.last_move = uci
        child.plies = self.plies + 1
        return child

    def _pawn_targets(self, square: chess.Square) -> chess.Bitboard:
        free = ~self.occupied
        if self.turn:
            steps = 1 << square << 8 & free
            steps |= (steps & chess.BB_RANK_3) << 8 & free
        else:
            steps = 1 << square >> 8 & free
            steps |= (steps & chess.BB_RANK_6) >> 8 & free
        return steps | chess.BB_PAWN_ATTACKS[self.turn][square] & self.occupied

    def _slide(self, origin: chess.Bitboard, target: chess.Bitboard) -> chess.PieceType:
        """Moves a piece of the side to move to an empty square, while this position is being made."""
        both = origin | target
        self.occupied ^= both
        self.occupied_co[self.turn] ^= both
        if self.pawns & origin:
            self.pawns ^= both
            return chess.PAWN
        if self.knights & origin:
            self.knights ^= both
            return chess.KNIGHT
        if self.bishops & origin:
            self.bishops ^= both
            return chess.BISHOP
        if self.rooks & origin:
            self.rooks ^= both
            return chess.ROOK
        if self.queens & origin:
            self.queens ^= both
            return chess.QUEEN
        self.kings ^= both
        return chess.KING


def as_position(board: chess.Board) -> Position:
    """A position stays as it is. An ordinary board loses its move stack."""
    return board if isinstance(board, Position) else Position(board)
