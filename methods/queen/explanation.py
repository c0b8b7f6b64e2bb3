"""An explanation's five fields: written for the model, parsed from it, and shown to people."""

import re
from dataclasses import dataclass

import chess

from lineal.methods.queen.passages import readable_analysis, readable_line
from lineal.methods.queen.scores import Score
from lineal.methods.queen.tokens import MOVE, long_form, read_move
from lineal.methods.queen.worded_scores import read_worded_score

FIELDS = ("ANALYSIS", "BEST_MOVE", "CRITICAL_LINE", "PROMISING_MOVES", "EVALUATION")
CANDIDATES = 3

_HEADING = re.compile(rf"\b({'|'.join(FIELDS)})\**[ \t]*:\**")
_MATE = re.compile(r"(mated?) in ([0-9]{1,3})\b", re.IGNORECASE)
_PAWNS = re.compile(r"[+-]?[0-9]{1,3}(?:\.[0-9]{1,4})?(?![0-9]|\.[0-9])")


@dataclass(frozen=True, slots=True)
class Explanation:
    """Moves are kept as written, in tokens, since a model's need not be legal."""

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
        """The same in ordinary notation. An illegal move is shown in long form and marked."""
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
    move = read_move(board, written, board.turn)
    return board.san(move) if move else f"{long_form(written, board.turn)} (illegal)"


def parse_evaluation(text: str) -> Score | None:
    text = text.strip().replace("−", "-")
    if worded := read_worded_score(text):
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
    """Reads what can be read, and never fails. A field that is given twice counts the first time."""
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
