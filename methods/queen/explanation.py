"""An explanation's five fields: how they are written for the model, parsed from it, and shown to people."""

import re
from dataclasses import dataclass

import chess

from lineal.methods.queen.boards import as_position
from lineal.methods.queen.passages import readable_analysis, readable_line
from lineal.methods.queen.scores import Score
from lineal.methods.queen.tokens import MOVE, TOKEN, long_form, play_move

FIELDS = ("ANALYSIS", "BEST_MOVE", "CRITICAL_LINE", "PROMISING_MOVES", "EVALUATION")
CANDIDATES = 3

# A pattern is found far sooner if it starts with letters, so each name looks behind itself for its "\b".
_HEADING = re.compile("(" + "|".join(rf"{name}(?<!\w{name})" for name in FIELDS) + r")\**[ \t]*:\**")
_MATE = re.compile(r"(mated?) in ([0-9]{1,3})\b", re.IGNORECASE)
_PAWNS = re.compile(r"[+-]?[0-9]{1,3}(?:\.[0-9]{1,4})?(?![0-9]|\.[0-9])")


@dataclass(frozen=True, slots=True)
class Explanation:
    """Moves are kept as they were written, in tokens, since a model's moves may be illegal."""

    analysis: str = ""
    best_move: str | None = None
    line: tuple[str, ...] = ()
    promising: tuple[str, ...] = ()
    evaluation: Score | None = None

    def text(self) -> str:
        """The form that the model reads and writes."""
        return _lay_out(
            self.analysis,
            self.best_move or "",
            " ".join(self.line),
            " ".join(self.promising),
            str(self.evaluation or ""),
        )

    def readable(self, board: chess.Board) -> str:
        """The text in ordinary notation. An illegal move is shown in long form (`Ng1-f3`) and marked."""
        board = as_position(board)
        return _lay_out(
            readable_analysis(self.analysis, board),
            readable_move(board, self.best_move) if self.best_move else "",
            " ".join(readable_line(board, self.line)),
            ", ".join(readable_move(board, written) for written in self.promising),
            str(self.evaluation or ""),
        )


def _lay_out(*values: str) -> str:
    return "\n".join(f"{name}: {value}".rstrip() for name, value in zip(FIELDS, values, strict=True))


def readable_move(board: chess.Board, written: str) -> str:
    position = as_position(board)
    child = play_move(position, written, board.turn)
    return position.known_san(child.last_move) if child else f"{long_form(written, board.turn)} (illegal)"


_LONGEST_WORDED_SCORE = 600
_SIDE = r"(?:the |<)(?P<side>player|opponent)\b"
_GOOD = r"up|ahead|better|winning|wins|won|favou?red|advantage|edge|initiative|mates?|checkmates?"
_BAD = r"down|behind|worse|losing|loses|lost|deficit|disadvantage|mated|checkmated|faces|facing"
_AMOUNT = re.compile(
    r"(?<![\w.])(?:(?P<sign>[+-]?)(?:m(?P<mate>\d{1,3})\b|(?P<pawns>\d{1,3}(?:\.\d{1,4}|(?= pawn)))(?!\.?\d))"
    r"|(?:check)?mate(?:s|(?P<passive>d))? in (?P<moves>\d{1,3})\b)",
    re.ASCII,
)
_PERSPECTIVE = re.compile(rf"{_SIDE}>?['’]s (?:perspective|point of view)")
_FAVOURS = (
    re.compile(rf"{_SIDE}(?:(?!player|opponent|\bno\b|\bnot\b).)*?\b(?:{_GOOD}|(?P<bad>{_BAD}))\b"),
    re.compile(rf"\b(?:(?:{_GOOD}|(?P<bad>{_BAD})) (?:for|to)|favou?r(?:s|ing| of)) {_SIDE}"),
)
_OWNER = re.compile(rf"(?: pawns?| moves?)?\)? for {_SIDE}")
_CLAUSE_END = re.compile(r"[,;]|\. |\b(?:as|because|but|despite|though|although|with|after)\b")


def _sign_of_side(match: re.Match[str]) -> int:
    return 1 if match["side"] == "player" else -1


def _direction(text: str, amount: re.Match[str]) -> int | None:
    """1 if the amount is in the player's favour, -1 if in the opponent's, None if the words do not say."""
    written = -1 if amount["sign"] == "-" or amount["passive"] else 1
    view = _PERSPECTIVE.search(text)
    if view and amount["sign"]:
        return written * _sign_of_side(view)
    # Later clauses give reasons, which often speak of the other side, so they are ignored.
    end = _CLAUSE_END.search(text, amount.end())
    clause = text[: end.start()] if end else text
    if claims := [claim for pattern in _FAVOURS if (claim := pattern.search(clause))]:
        first = min(claims, key=lambda claim: claim.start())
        return -_sign_of_side(first) if first["bad"] else _sign_of_side(first)
    if named := view or _OWNER.match(text, amount.end()):
        return written * _sign_of_side(named)
    return written if amount["mate"] and amount["sign"] and amount.start() == 0 else None


def _read_worded_score(text: str) -> Score | None:
    """Reads an evaluation that is a sentence, as the models that Queen's authors released write it.

    "The player" is the side to move. The number is often unsigned, and the words say whom it favours. Returns
    None unless the sentence gives both.
    """
    text = " ".join(TOKEN.sub(" ", text[:_LONGEST_WORDED_SCORE]).lower().split())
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


def parse_evaluation(text: str) -> Score | None:
    text = text.strip().replace("−", "-")
    if not _PAWNS.fullmatch(text) and (worded := _read_worded_score(text)):
        return worded
    if mate := _MATE.match(text):
        moves = int(mate[2])
        if mate[1].lower() == "mated":
            return Score(mate=-moves)
        return Score(mate=moves) if moves else None  # As a score, "mate in 0" would mean its opposite.
    if pawns := _PAWNS.match(text):
        return Score(cp=round(float(pawns[0]) * 100))
    return None


def parse_explanation(text: str) -> Explanation:
    """Reads as much as it can, and never fails. If a field is given twice, the first one counts."""
    parts = _HEADING.split(text)
    fields: dict[str, str] = {}
    for name, value in zip(parts[1::2], parts[2::2], strict=True):
        fields.setdefault(name, value.strip())
    best = MOVE.search(fields.get("BEST_MOVE", ""))
    return Explanation(
        analysis=fields.get("ANALYSIS", ""),
        best_move=best[0] if best else None,
        line=tuple(MOVE.findall(fields.get("CRITICAL_LINE", ""))),
        promising=tuple(MOVE.findall(fields.get("PROMISING_MOVES", ""))),
        evaluation=parse_evaluation(fields.get("EVALUATION", "")),
    )
