"""Reads a sentence whole, or not at all. Its language is the template teacher's, which `wordings` lists.

A sentence is read by itself, and in one way only: its move is played by the side to move, and each piece is
looked for on the one board that its clause is about.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import chess

from lineal.methods.queen.boards import Position
from lineal.methods.queen.facts.loose import MAX_SENTENCE, Claim, claim_on
from lineal.methods.queen.facts.mentions import EMPTY_BOARD, Mention
from lineal.methods.queen.facts.phrases import ADJECTIVES
from lineal.methods.queen.facts.tactics import Scene
from lineal.methods.queen.facts.wordings import OF_A_MOVE, OF_THE_POSITION, Wording
from lineal.methods.queen.tokens import (
    MOVE_PATTERN,
    PIECE_PATTERN,
    SIDE_PATTERN,
    SQUARE_PATTERN,
    play_move,
    read_piece,
    read_square,
    readable,
)

_THE_PIECE = rf"the (?:undefended |passed )?{PIECE_PATTERN}"
_NAME = re.compile(
    rf"(?P<S>{SIDE_PATTERN})"
    rf"|(?P<D>the {PIECE_PATTERN}s on {SQUARE_PATTERN} and {SQUARE_PATTERN})"
    rf"|(?P<P>{_THE_PIECE} on {SQUARE_PATTERN})"
    rf"|(?P<K>{_THE_PIECE}(?!<))"
    rf"|(?P<A>\ba {PIECE_PATTERN})"
    rf"|(?P<Q>{SQUARE_PATTERN})"
)
_ABOUT_A_MOVE = re.compile(
    rf"(?:alternatively, |the alternative |(also possible is ))?({MOVE_PATTERN})(?(1), which) (.+)"
)
_NEXT_CLAUSE = re.compile(r",? and (?!the |<)")
_SUBJECT = re.compile("^@. (?:is |are )?")


class _NotRead(Exception):
    """The sentence is not in the teacher's language, or uses a term where its meaning is in doubt."""


class _Clause(NamedTuple):
    """What words say, whatever the board."""

    wording: Wording
    names: list[Mention]
    skeleton: str
    """The words with a slot, such as @P, for each name."""
    shown: str


def read_whole(board: Position, pov: chess.Color, sentence: str) -> tuple[Claim, ...] | None:
    """All that the sentence claims of `board`, or None unless every word of it has one clear meaning."""
    if len(sentence) > MAX_SENTENCE or "@" in sentence:
        return None
    words = sentence[0].lower() + sentence[1:].removesuffix(".")
    reader = _StrictReader(board, pov, sentence)
    try:
        about = _ABOUT_A_MOVE.fullmatch(words)
        return tuple(reader.of_move(about[2], about[3]) if about else reader.of_position(words))
    except _NotRead:
        return None


class _StrictReader:
    def __init__(self, board: Position, pov: chess.Color, sentence: str) -> None:
        self.board = board
        self.pov = pov
        self.sentence = sentence

    def of_position(self, words: str) -> Iterator[Claim]:
        wording, names, skeleton, shown = self._parse(words, of_move=False)
        for name in names:
            yield from self._piece_claims(name, self.board)
        has_subject = wording.pattern.pattern.startswith("@")
        subject = names[0] if has_subject else Mention("S", "", self.board.turn)
        objects = names[1:] if has_subject else names
        squares = subject.squares or chess.scan_forward(subject.mask(self.board) & self.board.kings)
        predicate = _SUBJECT.sub("", skeleton)
        scenes = [Scene(self.board, square, subject, objects, predicate) for square in squares]
        possible = _all_there(names, self.board) and _all_different(names)
        yield self._relation(wording, scenes, possible, shown)

    def of_move(self, written: str, words: str) -> Iterator[Claim]:
        if (played := play_move(self.board, written, self.pov)) is None:
            raise _NotRead
        target = played.peek().to_square
        san = self.board.known_san(played.last_move)
        subject = Mention("M", san, self.board.turn, boards=(self.board, played))
        yield claim_on("move", self.sentence, self.board, True, f"{san} is legal")
        for clause in _NEXT_CLAUSE.split(words):
            wording, names, skeleton, shown = self._parse(clause, of_move=True)
            board = self.board if wording.names_before else played
            objects = [_placed(name, target, played) for name in names]
            for name in objects:
                yield from self._piece_claims(name, board)
            # A move does nothing to its own piece or square, as in "e4 defends the pawn on e4".
            itself = () if wording.names_before else (target,)
            possible = _all_there(objects, board) and _all_different(names, *itself)
            scene = Scene(played, target, subject, objects, skeleton)
            yield self._relation(wording, [scene], possible, f"{san} {shown}")

    def _parse(self, words: str, *, of_move: bool) -> _Clause:
        if (clause := _clause(words, self.pov, of_move)) is None:
            raise _NotRead
        return clause

    def _piece_claims(self, name: Mention, board: chess.Board) -> Iterator[Claim]:
        if name.sort != "P" or not name.squares:
            return
        there = _all_there([name], board)
        yield claim_on("piece", self.sentence, board, there, f"there is {name.shown}")
        for adjective in name.adjectives if there else ():
            kind, test = ADJECTIVES[adjective]
            if (holds := test(Scene(board, name.squares[0], name, [], adjective))) is None:
                raise _NotRead
            yield claim_on(kind, self.sentence, board, holds, name.shown)

    def _relation(self, wording: Wording, scenes: list[Scene], possible: bool, said: str) -> Claim:
        verdicts = [test(scene) for scene in scenes for test in wording.tests] if possible else [False]
        holds = False not in verdicts
        if holds and not (all(verdicts) and all(map(wording.usual, scenes))):
            raise _NotRead
        return claim_on(wording.kind, self.sentence, scenes[0].board, holds, said)


@functools.lru_cache(maxsize=4096)
def _clause(words: str, pov: chess.Color, of_move: bool) -> _Clause | None:
    found = []

    def slot(name: re.Match[str]) -> str:
        found.append(name)
        return f"@{name.lastgroup}"

    skeleton = _NAME.sub(slot, words)
    for wording in OF_A_MOVE if of_move else OF_THE_POSITION:
        if wording.pattern.fullmatch(skeleton):
            names = [_mention(name[0], name.lastgroup, pov) for name in found]
            return _Clause(wording, names, skeleton, readable(words, EMPTY_BOARD, pov))
    return None


@functools.lru_cache(maxsize=4096)
def _mention(name: str, slot: str | None, pov: chess.Color) -> Mention:
    shown = readable(name, EMPTY_BOARD, pov)
    squares = tuple(read_square(token, pov) for token in re.findall(SQUARE_PATTERN, name))
    if slot == "Q":
        return Mention("Q", shown, squares=squares)
    (token,) = re.findall(PIECE_PATTERN, name)
    piece = read_piece(token, pov)
    if slot == "S":
        return Mention("S", shown, piece.color)
    article, *adjectives = name.partition("<")[0].split()
    return Mention("P", shown, piece.color, piece.piece_type, squares, article, tuple(adjectives))


def _placed(name: Mention, target: chess.Square, played: chess.Board) -> Mention:
    """Gives its square to a piece that is named without one, as in "develops the knight"."""
    if name.squares or name.article != "the":
        return name
    if not name.mask(played) >> target & 1:
        raise _NotRead  # It is not the piece that moves, so it may be any of its kind.
    return replace(name, squares=(target,))


def _all_there(names: list[Mention], board: chess.Board) -> bool:
    for name in names:
        found = name.mask(board)
        if not found or found.bit_count() < len(set(name.squares)):
            return False
    return True


def _all_different(names: list[Mention], *others: chess.Square) -> bool:
    squares = [*others]
    for name in names:
        squares += name.squares
    return len(set(squares)) == len(squares)
