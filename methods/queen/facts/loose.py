"""Finds claims in free prose, such as a language model's, and skips the words that it does not know.

`mentions` finds the pieces, squares and moves in a sentence, and `phrases` finds what is claimed of them. A
filter should not drop true prose, so an ambiguous claim holds if any of its readings is true, and a claim
with no clear reading is skipped. So this reader can refute a sentence, but it cannot confirm one.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import chess

from lineal.methods.queen.boards import Position
from lineal.methods.queen.facts.mentions import Mention, find_mentions
from lineal.methods.queen.facts.phrases import ADJECTIVES, PHRASES, Phrase, Test
from lineal.methods.queen.facts.tactics import Scene
from lineal.methods.queen.tokens import Trail

MAX_SENTENCE = 2000
"""Only this many characters of a sentence are read."""

_REFERENCE = re.compile(r"([MPQS])(\d+)")
_HYPOTHETICAL = re.compile(
    r"\b(?:if|unless|whether|when|until|before|would|could|might|may|should|will|must|eventually|later"
    r"|soon|was|were|instead of|rather than"
    r"|(?:plan|idea|intend|hope|hoping|want|prepar|dream|prevent(?!\w* the))\w*"
    r"|(?:aim|threat|tr[yi]|need|look|seek|order|ready|able|going)\w* (?:is )?to|not (?:true|the case))\b"
)
_AUXILIARIES = re.compile(
    r"(?: (?:is|are|remains?|stays?|becomes?|being|does|do|not|never|no longer|cannot|can|now|also"
    r"|still|already|then|thus|thereby|both|left|well"
    r"|(?!nearly|hardly|barely|scarcely|indirectly|potentially|virtually)[a-z]+ly))* $"
)
_COPULA = re.compile(r"\b(?:is|are|remains?|stays?|becomes?|being)\b")
_CLAUSE_START = re.compile(r"(?:^|[,;:(—] ?|\b(?:and|but|while|because|since|as|so|yet|although|now|here) )$")
_CARRIED = re.compile(r"(?:[,;]|\b(?:and|but|while|by))$")
_ANCHOR = re.compile(r"\b(?:after|following|once) M(\d+),")
_NOBODY = Mention("S", "")


class Claim(NamedTuple):
    kind: str
    """One of `facts.KINDS`."""
    sentence: str
    """The sentence that makes the claim, in tokens."""
    moves: tuple[str, ...]
    """The UCI moves from the root to the position that it was checked on. "0000" is the pass before a
    threat."""
    holds: bool
    reason: str
    """What was claimed, in ordinary notation, and the verdict."""


def claim_on(kind: str, sentence: str, board: chess.Board, holds: bool, said: str) -> Claim:
    moves = board.line() if isinstance(board, Position) else tuple(move.uci() for move in board.move_stack)
    return Claim(kind, sentence, moves, holds, f"{'True' if holds else 'False'}: {said}")


@functools.lru_cache(maxsize=4096)
def _phrases_in(skeleton: str) -> list[tuple[re.Match[str], Phrase]]:
    found = [(match, phrase) for phrase in PHRASES for match in phrase.pattern.finditer(skeleton)]
    return sorted(found, key=lambda pair: pair[0].start())


class LooseReader:
    """Reads a passage's sentences in order, since later ones may refer to the moves of earlier ones."""

    def __init__(self, board: chess.Board, pov: chess.Color) -> None:
        self.trail = Trail(board)
        self.pov = pov
        self.mentions: list[Mention] = []
        self.default_boards = [board]
        self.last_move: list[Mention] = []
        self.sentence = ""
        self.skeleton = ""
        self.phrase_spans: list[tuple[int, int]] = []

    def claims(self, sentence: str) -> Iterator[Claim]:
        self.sentence = sentence
        self.phrase_spans = []
        whole = find_mentions(sentence[:MAX_SENTENCE], self.trail, self.pov, self.mentions)
        for line in self._mentioned(whole, "M"):
            board = line.boards[0] if line.boards else self.trail.start
            yield claim_on("move", sentence, board, bool(line.boards), f"{line.shown} is legal")
        self.skeleton = _HYPOTHETICAL.split(whole, maxsplit=1)[0]
        for reference in _REFERENCE.finditer(self.skeleton):
            if reference[1] == "P":
                yield from self._piece_claims(self.mentions[int(reference[2])], reference.start())
        for match, phrase in _phrases_in(self.skeleton):
            if not self._in_phrase(match.start()):
                yield from self._phrase_claims(match, phrase)
        self._remember(whole)

    def take_in(self, sentence: str) -> None:
        """Notes what later sentences may refer to, and tests no claim."""
        self._remember(find_mentions(sentence[:MAX_SENTENCE], self.trail, self.pov, self.mentions))

    def _remember(self, whole: str) -> None:
        self.last_move = self._mentioned(whole, "M")[-1:]
        if anchors := _ANCHOR.findall(whole):
            self.default_boards = [self.trail.start, *self.mentions[int(anchors[-1])].boards[-1:]]

    @property
    def moved_on(self) -> bool:
        """Whether a sentence such as "After Nf3, ..." has left the passage's own position."""
        return len(self.default_boards) > 1

    def _mentioned(self, text: str, sorts: str = "MPQS") -> list[Mention]:
        return [self.mentions[int(number)] for sort, number in _REFERENCE.findall(text) if sort in sorts]

    def _in_phrase(self, place: int) -> bool:
        return any(start <= place < end for start, end in self.phrase_spans)

    def _boards(self, place: int) -> list[chess.Board]:
        """The positions that the words at `place` may be about."""
        earlier = self.skeleton[:place]
        default_boards = self.default_boards
        if anchors := list(_ANCHOR.finditer(earlier)):
            earlier = earlier[anchors[-1].end() :]
            default_boards = [*self.mentions[int(anchors[-1][1])].boards[-1:]]
        lines = [*self._referred_move(earlier), *self._mentioned(earlier, "M")]
        if not all(line.boards for line in lines):
            return []
        return [*default_boards, *(board for line in lines for board in line.boards[-2:])]

    def _referred_move(self, earlier: str) -> list[Mention]:
        """The previous sentence's last move, if this sentence starts with "this", "it" or "the move"."""
        return self.last_move if re.match(r"this\b|it\b|the move\b", earlier) else []

    def _piece_claims(self, piece: Mention, place: int) -> Iterator[Claim]:
        boards = self._boards(place)
        absent = piece.article == "no"
        # "A knight on d5" is usually hypothetical, unless the sentence says that there is one.
        asserted = re.search(r"\b(?:has|have|there is|there are) $", self.skeleton[:place])
        if not boards or (piece.article in ("a", "an", "no") and not asserted):
            return
        if piece.squares:
            fits = [board for board in boards if all(one.mask(board) for one in piece.each()) != absent]
            yield claim_on("piece", self.sentence, (fits or boards)[0], bool(fits), f"there is {piece.shown}")
        for adjective in [] if absent else piece.adjectives:
            if adjective in ADJECTIVES:
                kind, test = ADJECTIVES[adjective]
                words = " ".join(piece.adjectives)
                yield from self._test_claim(kind, test, [piece], boards, words, False, piece.shown)

    def _phrase_claims(self, match: re.Match[str], phrase: Phrase) -> Iterator[Claim]:
        earlier = self.skeleton[: match.start()]
        auxiliaries = (_AUXILIARIES.search(earlier) or [""])[0]
        lead = earlier.removesuffix(auxiliaries)
        if phrase.is_state and not _COPULA.search(auxiliaries) and not re.search(r"P\d+, $", earlier):
            return
        if re.search(r"\bcan(?:not)?\b", auxiliaries) and phrase.kind != "capture":
            return
        if any(piece.article == "no" for piece in self._mentioned(match[0])):
            return
        if not phrase.has_subject:
            subjects = [_NOBODY]
        elif phrase.is_state and earlier.endswith(", "):
            subjects = self._mentioned(earlier)[-1:]
        else:
            conjugated = bool(auxiliaries.strip() or re.match(r"\w+(s|ing)\b", match[0]))
            subjects = self._subjects(lead, conjugated=conjugated)
        self.phrase_spans.append(match.span())
        negated = len(re.findall(r"\b(?:not|never|no longer|cannot)\b(?! only)", auxiliaries)) % 2 == 1
        if subjects:
            predicate = _REFERENCE.sub(lambda m: self.mentions[int(m[2])].shown, match[0])
            said = (subjects[0].shown + auxiliaries + predicate).strip()
            boards = self._boards(match.start())
            yield from self._test_claim(phrase.kind, phrase.test, subjects, boards, match[0], negated, said)

    def _subjects(self, lead: str, *, conjugated: bool) -> list[Mention]:
        """The possible subjects of the phrase that follows the words `lead`."""
        last = self._mentioned(lead)[-1:]
        if direct := re.search(r"([MPQS])\d+$", lead):
            before = lead[: direct.start()]
            opens = _CLAUSE_START.search(before) or re.search(r"\bthat $", before)
            return last if opens or direct[1] == "M" else []
        if re.search(r"[MPQ]\d+ that$", lead):
            return last
        if re.search(r"(?:[MPQ]\d+,? which|\b(?:and|but|because|as|since|where) it)$", lead):
            return [*last, *self._clause_subject(lead)]
        if lead in ("this", "this move", "the move"):
            return self._referred_move(lead)
        return self._clause_subject(lead) if conjugated and _CARRIED.search(lead) else []

    def _clause_subject(self, lead: str) -> list[Mention]:
        """The last move in `lead`, or the last piece or side that opens a clause of it."""
        for reference in reversed(list(_REFERENCE.finditer(lead))):
            opens = _CLAUSE_START.search(lead[: reference.start()]) and not self._in_phrase(reference.start())
            if opens or reference[1] == "M":
                return [self.mentions[int(reference[2])]]
        return self._referred_move(lead) if not lead.startswith("it") else []

    def _test_claim(
        self,
        kind: str,
        test: Test,
        subjects: Sequence[Mention],
        boards: Sequence[chess.Board],
        words: str,
        negated: bool,
        said: str,
    ) -> Iterator[Claim]:
        objects = [one for mention in self._mentioned(words) for one in mention.each()]
        readings = [
            (board, verdict != negated)
            for subject in subjects
            for board in (subject.boards[-1:] if subject.sort == "M" else boards)
            if (verdict := _verdict(test, subject, board, objects, words)) is not None
        ]
        if readings:
            board, holds = max(readings, key=lambda reading: reading[1])
            yield claim_on(kind, self.sentence, board, holds, said)


def _verdict(
    test: Test, subject: Mention, board: chess.Board, objects: list[Mention], words: str
) -> bool | None:
    """Whether every piece that the subject names passes the test. For a vague name, one match is enough."""
    if subject.sort == "M":
        return test(Scene(board, board.peek().to_square, subject, objects, words))
    if subject.article in ("a", "an", "no") and not subject.squares:
        return None
    if subject.sort == "Q" and not subject.mask(board) & board.occupied:
        return None
    verdicts = []
    for one in subject.each():
        verdict: bool | None = False
        for square in chess.scan_forward(one.mask(board)):
            if (verdict := test(Scene(board, square, subject, objects, words))) is not False:
                break
        verdicts.append(verdict)
    return None if None in verdicts else all(verdicts)
