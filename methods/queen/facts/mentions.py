"""Finds the moves, pieces, squares and sides that a sentence mentions, and replaces each by a short code."""

import functools
import re
from dataclasses import dataclass, replace

import chess

from lineal.methods.queen.tokens import (
    MOVE,
    MOVE_PATTERN,
    PIECE_PATTERN,
    SIDE_PATTERN,
    SQUARE_PATTERN,
    Trail,
    long_form,
    place_move,
    read_piece,
    read_square,
    readable,
)

PIECE_KINDS = {chess.piece_name(kind): kind for kind in chess.PIECE_TYPES}
EMPTY_BOARD = chess.Board.empty()
"""For showing words that hold no move."""
KIND_WORDS = "|".join(PIECE_KINDS)
COMPOUND = (
    r"(?![- ](?:pair|shield|cover|structure|chain|safety|side|end\w+|majority|break|storm|move|trade|exchange"
    r"|sacrifice|fork|check|lift|push|advance|race|pawn|file|position|activity|up|down)\b)"
)
"""A pattern to put after a piece's name. It fails where the name is part of a term, as in "the bishop
pair"."""

_NO_ADJECTIVE = "and|or|of|on|at|to|by|with|from|for|in|the|an?|that|which|while|but|can|not|behind|near|are"
_ADJECTIVES = rf"(?:(?!(?:{_NO_ADJECTIVE}) )[a-z-]{{2,20}}(?<!s) ){{0,3}}?"
_MORE_SQUARES = rf"(?:, {SQUARE_PATTERN}){{0,7}},? and {SQUARE_PATTERN}"
_PIECE = (
    rf"(?:(?P<owner>{SIDE_PATTERN})'s |\b(?P<article>(?i:the|its|their|this|both|an?|no)) |(?<=\band ))"
    rf"(?P<adjectives>{_ADJECTIVES})"
)
_MENTION = re.compile(
    rf"(?P<line>{MOVE_PATTERN}(?: ?{MOVE_PATTERN})*)"
    rf"|(?P<side>{SIDE_PATTERN})(?!'s)"
    rf"|(?:{_PIECE})?(?:(?P<before>{SQUARE_PATTERN})[- ])?"
    rf"(?P<kind>(?!{MOVE_PATTERN}){PIECE_PATTERN}|\b(?ai:{KIND_WORDS})(?=s?\b))(?P<plural>s)?{COMPOUND}"
    rf"(?: (?:on|at) (?P<after>{SQUARE_PATTERN}(?(plural)(?:{_MORE_SQUARES})?)))?"
    rf"|(?:\b[Tt]he (?:square )?)?(?P<square>{SQUARE_PATTERN})(?:[- ]square\b)?",
)


@dataclass(frozen=True, slots=True)
class Mention:
    """What a sentence mentions. `sort` is M (a line of moves), P (a piece), Q (a square) or S (a side)."""

    sort: str
    shown: str
    colour: chess.Color | None = None
    kind: chess.PieceType | None = None
    squares: tuple[chess.Square, ...] = ()
    article: str = ""
    adjectives: tuple[str, ...] = ()
    boards: tuple[chess.Board, ...] = ()
    """A line's positions, from the one before its first move. Empty if one of its moves is illegal."""

    def each(self) -> list["Mention"]:
        """Splits a plural, such as "the pawns on c2 and c3", into one mention for each square."""
        return [replace(self, squares=(square,)) for square in self.squares] if self.squares[1:] else [self]

    def on(self, board: chess.Board) -> chess.SquareSet:
        """The squares of `board` that this mention can refer to."""
        return chess.SquareSet(self.mask(board))

    def mask(self, board: chess.Board) -> chess.Bitboard:
        """The same as a bitboard, which is quicker to use."""
        named = 0
        for square in self.squares:
            named |= 1 << square
        if self.sort == "Q":
            return named
        found = board.occupied if self.colour is None else board.occupied_co[self.colour]
        if self.kind is not None:
            kinds = (board.pawns, board.knights, board.bishops, board.rooks, board.queens, board.kings)
            found &= kinds[self.kind - 1]
        return found & named if named else found


def find_mentions(sentence: str, trail: Trail, pov: chess.Color, known: list[Mention]) -> str:
    """Returns the sentence's skeleton, such as "P3 attacks P4", and appends its mentions to `known`.

    The skeleton is in lower case, and each mention is replaced by its sort and its index in `known`.
    """
    parts = []
    end = 0
    sentence = sentence.replace("’", "'")
    for match in _MENTION.finditer(sentence):
        if mention := _mention(match, trail, pov):
            parts += [sentence[end : match.start()].lower(), f"{mention.sort}{len(known)}"]
            known.append(mention)
            end = match.end()
            parts.append(" " * sentence[end : end + 1].isdigit())  # Keeps a digit apart from the index.
    return "".join([*parts, sentence[end:].lower()]).replace("can't", "cannot").replace("n't", " not")


def _mention(match: re.Match[str], trail: Trail, pov: chess.Color) -> Mention | None:
    if match["line"]:
        return _line(MOVE.findall(match["line"]), trail, pov)
    return _named(pov, *match.group(0, "side", "owner", "kind", "article", "adjectives"))


@functools.lru_cache(maxsize=4096)
def _named(
    pov: chess.Color,
    words: str,
    side: str | None,
    owner: str | None,
    name: str | None,
    article: str | None,
    adjectives: str | None,
) -> Mention | None:
    """The piece, square or side that these groups of `_MENTION` name."""
    shown = readable(words[0].lower() + words[1:], EMPTY_BOARD, pov)
    squares = tuple(read_square(token, pov) for token in re.findall(SQUARE_PATTERN, words))
    side = side or owner
    colour = read_piece(side.split()[1], pov).color if side else None
    if not name:
        return Mention("S", shown, colour) if side else Mention("Q", shown, squares=squares)
    article = "the" if side else (article or "").lower()
    if name.startswith("<"):
        piece = read_piece(name, pov)
        colour = piece.color
        kind = piece.piece_type
    elif squares or (article not in ("a", "an", "no") and adjectives is not None):
        kind = PIECE_KINDS[name.lower()]
    else:
        return None  # "A passed pawn" is a term, not a piece on the board.
    return Mention("P", shown, colour, kind, squares, article, tuple((adjectives or "").lower().split()))


def _line(written: list[str], trail: Trail, pov: chess.Color) -> Mention:
    boards: list[chess.Board] = []
    shown: list[str] = []
    for item in written:
        placed = place_move(trail, item, pov, continues=bool(boards))
        if placed is None or trail.latest is None:
            return Mention("M", " ".join([*shown, long_form(item, pov)]))
        shown.append(placed[0].known_san(placed[1].uci()))
        boards += [trail.latest] if boards else [placed[0], trail.latest]
    return Mention("M", " ".join(shown), boards[-2].turn, boards=tuple(boards))
