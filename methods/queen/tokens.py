"""The 77 chess tokens in which the model reads and writes squares, pieces and moves.

Tokens are relative to a point of view, `pov`, which is the side to move in the position being explained: for
Black the board is flipped, and a piece is M (mine) or O (the opponent's). A move is written without spaces,
as piece, from, captured piece if any, to, promotion piece if any. Castling is the king's two-square move. A
side is named by its king, as "the <PIECE_MK> side". `readable` converts tokens to ordinary notation.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence

import chess

from lineal.methods.queen.boards import Position, as_position

SQUARE_TOKENS = tuple(f"<SQUARE_{number}>" for number in range(1, 65))
PIECE_TOKENS = tuple(f"<PIECE_{side}{letter}>" for side in "MO" for letter in "PNBRQK")
EMPTY = "<EMPTY>"
TOKENS = (*SQUARE_TOKENS, *PIECE_TOKENS, EMPTY)

SQUARE_PATTERN = r"<SQUARE_(?:6[0-4]|[1-5][0-9]|[1-9])>"
PIECE_PATTERN = r"<PIECE_[MO][PNBRQK]>"
# Only a pawn that reaches a last rank takes a promotion piece, so moves need no space between them.
_LAST_RANKS = r"<SQUARE_(?:[1-8]|5[7-9]|6[0-4])>"
MOVE_PATTERN = (
    rf"(?:<PIECE_[MO]P>{SQUARE_PATTERN}(?:{PIECE_PATTERN})?{_LAST_RANKS}<PIECE_[MO][NBRQ]>"
    rf"|{PIECE_PATTERN}{SQUARE_PATTERN}(?:{PIECE_PATTERN})?{SQUARE_PATTERN})"
)
TOKEN = re.compile(f"{SQUARE_PATTERN}|{PIECE_PATTERN}|{EMPTY}")
MOVE = re.compile(MOVE_PATTERN)
SIDE_PATTERN = r"\b[Tt]he <PIECE_[MO]K> side\b"
_SHOWN = re.compile(f"(?=[<Tt])({MOVE_PATTERN}|{TOKEN.pattern}|{SIDE_PATTERN})")
_AT_TOKENS = re.compile(f"({TOKEN.pattern})")

_SQUARE_INDEX = {token: index for index, token in enumerate(SQUARE_TOKENS)}
_PIECE_INDEX = {token: index for index, token in enumerate(PIECE_TOKENS)}
_TURNED = {
    **{token: SQUARE_TOKENS[index ^ 56] for token, index in _SQUARE_INDEX.items()},
    **{token: PIECE_TOKENS[(index + 6) % 12] for token, index in _PIECE_INDEX.items()},
    EMPTY: EMPTY,
}
_ROLE = re.compile(r"(?<=\b[Tt]he )(?:player|opponent)\b|(?<=<)(?:PLAYER|OPPONENT)(?=>)")
_OTHER_ROLE = {"player": "opponent", "opponent": "player", "PLAYER": "OPPONENT", "OPPONENT": "PLAYER"}


def square_token(square: chess.Square, pov: chess.Color) -> str:
    return SQUARE_TOKENS[square if pov == chess.WHITE else square ^ 56]


def piece_token(piece: chess.Piece | None, pov: chess.Color) -> str:
    if piece is None:
        return EMPTY
    return PIECE_TOKENS[piece.piece_type - 1 + (0 if piece.color == pov else 6)]


def side_name(colour: chess.Color, pov: chess.Color) -> str:
    return f"the {piece_token(chess.Piece(chess.KING, colour), pov)} side"


def read_square(token: str, pov: chess.Color) -> chess.Square:
    return _SQUARE_INDEX[token] if pov == chess.WHITE else _SQUARE_INDEX[token] ^ 56


def read_piece(token: str, pov: chess.Color) -> chess.Piece:
    index = _PIECE_INDEX[token]
    return chess.Piece(index % 6 + 1, pov if index < 6 else not pov)


def write_move(board: chess.Board, move: chess.Move, pov: chess.Color) -> str:
    """A legal move on `board`, in tokens."""
    captured = board.piece_at(move.to_square)
    if board.is_en_passant(move):
        captured = chess.Piece(chess.PAWN, not board.turn)
    return (
        piece_token(board.piece_at(move.from_square), pov)
        + square_token(move.from_square, pov)
        + (piece_token(captured, pov) if captured else "")
        + square_token(move.to_square, pov)
        + (piece_token(chess.Piece(move.promotion, board.turn), pov) if move.promotion else "")
    )


def write_line(board: chess.Board, moves: Iterable[chess.Move], pov: chess.Color) -> tuple[str, ...]:
    """A sequence of legal moves from `board`, each in tokens."""
    board = board.copy(stack=False)
    written = []
    for move in moves:
        written.append(write_move(board, move, pov))
        board.push(move)
    return tuple(written)


def _named_move(written: str, pov: chess.Color) -> chess.Move:
    tokens = TOKEN.findall(written)
    origin, target = (read_square(token, pov) for token in tokens if token in _SQUARE_INDEX)
    promotion = read_piece(tokens[-1], pov).piece_type if tokens[-1] in _PIECE_INDEX else None
    return chess.Move(origin, target, promotion)


@functools.lru_cache(maxsize=4096)
def _meaning(written: str, pov: chess.Color) -> tuple[str, object] | None:
    """A written move in UCI notation, with the `Position.mover` that it names. None if no board allows it."""
    if not MOVE.fullmatch(written):
        return None
    move = _named_move(written, pov)
    tokens = TOKEN.findall(written)
    piece = read_piece(tokens[0], pov)
    taken = read_piece(tokens[2], pov) if tokens[2] in _PIECE_INDEX else None
    if move.from_square == move.to_square or (taken and taken.color == piece.color):
        return None
    if move.promotion and read_piece(tokens[-1], pov).color != piece.color:
        return None
    return move.uci(), (piece.color, piece.piece_type, taken and taken.piece_type)


def play_move(position: Position, written: str | None, pov: chess.Color) -> Position | None:
    """The position after a written move, or None unless it is legal and names the right pieces."""
    if written is None or (meaning := _meaning(written, pov)) is None:
        return None
    child = position.play(meaning[0])
    return child if child is not None and child.mover == meaning[1] else None


def play_line(position: Position, written: Sequence[str], pov: chess.Color) -> list[Position]:
    """The position after each move of a written line, up to its first illegal one."""
    reached = []
    for item in written:
        if (child := play_move(position, item, pov)) is None:
            break
        reached.append(child)
        position = child
    return reached


def read_move(board: chess.Board, written: str | None, pov: chess.Color) -> chess.Move | None:
    """The move that `written` names, if `play_move` can play it."""
    child = play_move(as_position(board), written, pov)
    return None if child is None else child.peek()


def read_line(board: chess.Board, written: Sequence[str], pov: chess.Color) -> list[chess.Move]:
    """The moves of a written line, up to its first illegal one."""
    return [child.peek() for child in play_line(as_position(board), written, pov)]


def turn_round(text: str) -> str:
    """The same text from the other side's point of view. Turning twice restores it.

    Only tokens change, so prose must name sides, files and ranks through tokens, never as "my" or "rank 2".
    The exception is "the player" and "the opponent", which the authors' released models call the two sides.
    """
    if "player" in text or "opponent" in text or "PLAYER" in text or "OPPONENT" in text:
        text = _ROLE.sub(lambda match: _OTHER_ROLE[match[0]], text)
    parts = _AT_TOKENS.split(text)
    parts[1::2] = map(_TURNED.__getitem__, parts[1::2])
    return "".join(parts)


def long_form(written: str, pov: chess.Color) -> str:
    """A move in tokens as `Ng1-f3`. Unlike ordinary notation, this needs no board on which it is legal."""
    move = _named_move(written, pov)
    tokens = TOKEN.findall(written)
    return (
        read_piece(tokens[0], pov).symbol().upper().replace("P", "")
        + chess.square_name(move.from_square)
        + ("x" if tokens[2] in _PIECE_INDEX else "-")
        + chess.square_name(move.to_square)
        + (f"={chess.piece_symbol(move.promotion).upper()}" if move.promotion else "")
    )


_RECENT_POSITIONS = 24  # A move is tried on only so many, to keep the work linear in a text's length.
_MAX_PLIES = 200  # Only a model that is stuck in a loop writes longer lines.


class Trail:
    """Finds the board on which each move in a passage of prose is played, from the positions reached so far.

    Showing, parsing and fact-checking prose all use it, so they agree. Each board keeps its move stack.
    """

    def __init__(self, board: chess.Board, *, opens_line: bool = False) -> None:
        """With `opens_line`, the moves that led to `board` do not count towards the longest line."""
        self.start = as_position(board)
        self.latest: Position | None = self.start
        self._reached: list[Position] = []
        self._last_ply = _MAX_PLIES + (self.start.plies if opens_line else 0)

    def boards(self, *, continues: bool) -> Iterator[Position]:
        """The boards to try the next move on, the most likely first.

        A move that directly follows another `continues` its line. Any other is played in the passage's own
        position, or in one reached so far, or it is a threat: played as if the other side had passed.
        """
        if continues:
            yield from [self.latest] if self.latest else []
            return
        yield self.start
        recent = self._reached[: -_RECENT_POSITIONS - 1 : -1]
        yield from recent
        for board in [*recent, self.start]:
            if not board.is_check():
                yield board.after("0000")

    def play(self, board: chess.Board, move: chess.Move) -> None:
        """`board` is one of `boards`."""
        position = as_position(board)
        self.latest = position.after(move.uci()) if position.plies < self._last_ply else None
        self._reached += [self.latest] if self.latest else []


def _words(pov: chess.Color) -> dict[str, str]:
    words = {token: chess.square_name(read_square(token, pov)) for token in SQUARE_TOKENS}
    for token in PIECE_TOKENS:
        piece = read_piece(token, pov)
        words[token] = f"{chess.COLOR_NAMES[piece.color]} {chess.piece_name(piece.piece_type)}"
    for colour in chess.COLORS:
        name = side_name(colour, pov)
        words[name] = words[f"T{name[1:]}"] = chess.COLOR_NAMES[colour].capitalize()
    return words | {EMPTY: "nothing"}


_WORDS = {pov: _words(pov) for pov in chess.COLORS}


def readable(text: str, board: chess.Board, pov: chess.Color | None = None) -> str:
    """Prose about `board` in ordinary notation. `pov` is the side to move unless it is given.

    `Trail` finds the board on which each move is played. A move that fits none is shown in long form.
    """
    side = board.turn if pov is None else pov
    words = _WORDS[side]
    trail = None
    last_move = -1
    earlier = ""
    parts = _SHOWN.split(text)
    for place in range(1, len(parts), 2):
        token = parts[place]
        gap = parts[place - 1]
        if (word := words.get(token)) is None:
            continues = trail is not None and last_move == place - 2 and not gap.strip()
            trail = trail or Trail(board, opens_line=True)
            placed = place_move(trail, token, side, continues=continues)
            word = placed[0].known_san(placed[1].uci()) if placed else long_form(token, side)
            last_move = place
        parts[place] = f" {word}" if (gap or earlier).endswith(">") else word
        earlier = token
    return "".join(parts)


def place_move(
    trail: Trail, written: str, pov: chess.Color, *, continues: bool
) -> tuple[Position, chess.Move] | None:
    """Plays a move on the trail's first board where it is legal. Returns that board and the move."""
    for board in trail.boards(continues=continues):
        if move := read_move(board, written, pov):
            trail.play(board, move)
            return board, move
    trail.latest = None  # The rest of this line has no board either.
    return None
