"""The fact check tests an analysis against the board. The paper has none, and its model invents motifs.

It has two readers. `strict` reads every word of a sentence in the template teacher's language, so it can
confirm the sentence. `loose` looks for claims in any other sentence, and can only refute it. `tactics` and
`strategy` test the claims of both.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import chess

from lineal.methods.queen.boards import Position, as_position
from lineal.methods.queen.explanation import parse_explanation
from lineal.methods.queen.facts.loose import Claim, LooseReader, claim_on
from lineal.methods.queen.facts.phrases import PHRASES
from lineal.methods.queen.facts.strict import read_whole
from lineal.methods.queen.passages import (
    Passage,
    parse_passages,
    passage_board,
    readable_line,
    write_passages,
)
from lineal.methods.queen.tokens import TOKEN

__all__ = [
    "KINDS",
    "UNREAD",
    "VERSION",
    "Claim",
    "Sentence",
    "check_claims",
    "check_sentences",
    "write_sentences",
]

VERSION = 1
"""The loose reader's version. The strict reader came with version 3 of the rules, and follows theirs."""
KINDS = tuple(dict.fromkeys(("move", "piece", *(phrase.kind for phrase in PHRASES))))
UNREAD = "Not checked: it has no clear reading"
"""The fault of a sentence that is neither confirmed nor refuted."""


class Sentence(NamedTuple):
    """A sentence of an analysis, and what the fact check makes of it."""

    moves: tuple[str, ...]
    """The heading of its passage, in tokens."""
    text: str
    claims: tuple[Claim, ...]
    """Its claims. Under an illegal heading that is the only one."""
    whole: bool
    """Whether every word was read."""

    @property
    def refuted(self) -> bool:
        return not all(claim.holds for claim in self.claims)

    @property
    def confirmed(self) -> bool:
        """A sentence that was not read whole is never confirmed, whatever its claims."""
        return self.whole and not self.refuted

    @property
    def fault(self) -> str:
        """Why it is not confirmed."""
        return next((claim.reason for claim in self.claims if not claim.holds), UNREAD)

    @property
    def gist(self) -> object:
        """It is equal for two wordings of one fact, such as "A attacks B" and "B is attacked by A"."""
        kinds = frozenset(claim.kind for claim in self.claims)
        return (self.moves, kinds, frozenset(TOKEN.findall(self.text))) if self.whole else self[:2]


def check_claims(board: chess.Board, text: str, *, strict: bool = True) -> list[Claim]:
    """Finds and tests the claims of an analysis or a whole explanation, in tokens. It accepts any text.

    Without `strict`, only the loose reader is used, as under versions 1 and 2 of the rules.
    """
    board = as_position(board)
    claims = []
    for passage in _passages(text):
        position = passage_board(board, passage)
        if passage.moves:
            claims.append(_heading_claim(board, passage, position))
        if position is not None:
            for sentence in _read(position, board.turn, passage, strict=strict):
                claims += sentence.claims
    return claims


def check_sentences(board: chess.Board, text: str) -> list[Sentence]:
    """Checks each sentence of an analysis or a whole explanation, in tokens. It accepts any text."""
    board = as_position(board)
    sentences: list[Sentence] = []
    for passage in _passages(text):
        if (position := passage_board(board, passage)) is None:
            illegal = (_heading_claim(board, passage, None),)
            sentences += [Sentence(passage.moves, one, illegal, whole=False) for one in passage.sentences]
        else:
            sentences += _read(position, board.turn, passage, strict=True)
    return sentences


def write_sentences(sentences: Iterable[Sentence]) -> str:
    """The analysis that holds these sentences, with one passage for each heading."""
    texts: dict[tuple[str, ...], list[str]] = {}
    for sentence in sentences:
        texts.setdefault(sentence.moves, []).append(sentence.text)
    return write_passages(Passage(moves, tuple(found)) for moves, found in texts.items())


def _passages(text: str) -> list[Passage]:
    return parse_passages(parse_explanation(text).analysis if "ANALYSIS" in text else text)


def _heading_claim(root: chess.Board, passage: Passage, position: chess.Board | None) -> Claim:
    heading = f"After {' '.join(passage.moves)}:"
    shown = " ".join(readable_line(root, passage.moves))
    return claim_on("move", heading, position or root, position is not None, f"{shown} is legal")


def _read(position: Position, pov: chess.Color, passage: Passage, *, strict: bool) -> Iterator[Sentence]:
    reader = None
    unread: list[str] = []
    for text in passage.sentences:
        moved_on = reader is not None and reader.moved_on
        if strict and not moved_on and (whole := read_whole(position, pov, text)):
            unread.append(text)
            yield Sentence(passage.moves, text, whole, whole=True)
            continue
        # The loose reader must know the earlier sentences, since this one may refer to them. None that was
        # read whole can have moved it on: no wording has "after", "following" or "once".
        reader = reader or LooseReader(position, pov)
        for earlier in unread:
            reader.take_in(earlier)
        unread.clear()
        yield Sentence(passage.moves, text, tuple(reader.claims(text)), whole=False)
