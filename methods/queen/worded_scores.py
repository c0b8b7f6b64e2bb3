"""Evaluations as the authors' released models word them: a sentence about "the player" and "the opponent".

The player is the side to move. The number is often unsigned, and the words say whom it favours.
"""

import re

from lineal.methods.queen.scores import Score
from lineal.methods.queen.tokens import TOKEN

_LONGEST = 600
_SIDE = r"(?:the |<)(?P<side>player|opponent)\b"
_GOOD = r"up|ahead|better|winning|wins|won|favou?red|advantage|edge|initiative|mates?|checkmates?"
_BAD = r"down|behind|worse|losing|loses|lost|deficit|disadvantage|mated|checkmated|faces|facing"
_AMOUNT = re.compile(
    r"(?<![\w.])(?:(?P<sign>[+-]?)(?:m(?P<mate>\d{1,3})\b|(?P<pawns>\d{1,3}(?:\.\d{1,4}|(?= pawn)))(?!\.?\d))"
    r"|(?:check)?mate(?:s|(?P<passive>d))? in (?P<moves>\d{1,3})\b)",
    re.ASCII,
)
_VIEW = re.compile(rf"{_SIDE}>?['’]s (?:perspective|point of view)")
_CLAIMS = (
    re.compile(rf"{_SIDE}(?:(?!player|opponent|\bno\b|\bnot\b).)*?\b(?:{_GOOD}|(?P<bad>{_BAD}))\b"),
    re.compile(rf"\b(?:(?:{_GOOD}|(?P<bad>{_BAD})) (?:for|to)|favou?r(?:s|ing| of)) {_SIDE}"),
)
_OWNER = re.compile(rf"(?: pawns?| moves?)?\)? for {_SIDE}")
_CLAUSE_END = re.compile(r"[,;]|\. |\b(?:as|because|but|despite|though|although|with|after)\b")


def _side(match: re.Match[str]) -> int:
    return 1 if match["side"] == "player" else -1


def _direction(text: str, amount: re.Match[str]) -> int | None:
    """1 if the amount is in the player's favour, -1 if in the opponent's, None if the words do not say."""
    written = -1 if amount["sign"] == "-" or amount["passive"] else 1
    view = _VIEW.search(text)
    if view and amount["sign"]:
        return written * _side(view)
    # What follows the amount's own clause gives reasons, which often speak of the other side.
    end = _CLAUSE_END.search(text, amount.end())
    clause = text[: end.start()] if end else text
    if claims := [claim for pattern in _CLAIMS if (claim := pattern.search(clause))]:
        first = min(claims, key=lambda claim: claim.start())
        return -_side(first) if first["bad"] else _side(first)
    if named := view or _OWNER.match(text, amount.end()):
        return written * _side(named)
    return written if amount["mate"] and amount["sign"] and amount.start() == 0 else None


def read_worded_score(text: str) -> Score | None:
    """None unless the sentence gives an amount and says whom it favours."""
    text = " ".join(TOKEN.sub(" ", text[:_LONGEST]).lower().split())
    amount = _AMOUNT.search(text)
    if amount is None:
        return None
    direction = _direction(text, amount)
    if amount["pawns"]:
        cp = round(float(amount["pawns"]) * 100)
        return Score(cp=cp * (direction or 0)) if direction or cp == 0 else None
    moves = int(amount["mate"] or amount["moves"])
    if direction is None or (direction > 0 and moves == 0):
        return None
    return Score(mate=direction * moves)
