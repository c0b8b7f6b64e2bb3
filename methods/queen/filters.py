"""The checks that stand between an explanation and the training set."""

from collections.abc import Container
from dataclasses import dataclass

import chess

from lineal.methods.queen.decisions import Decision, Fork
from lineal.methods.queen.explanation import Explanation, parse_explanation
from lineal.methods.queen.facts import check_claims
from lineal.methods.queen.merger import Merger, template_merger
from lineal.methods.queen.needs import Rule, best_lines
from lineal.methods.queen.positions import after, position_key
from lineal.methods.queen.settings import RuleSettings
from lineal.methods.queen.teacher import TemplateSettings
from lineal.methods.queen.tokens import read_line, read_move


@dataclass(frozen=True)
class Context:
    """All that the rules depend on, apart from evidence."""

    rules: RuleSettings
    nodes: int
    template: TemplateSettings = TemplateSettings()  # noqa: RUF009 (it is frozen)
    merger: Merger | None = template_merger
    """None for a chat model."""
    held_out: Container[str] = frozenset()
    """Position keys."""
    excluded_phrases: tuple[str, ...] = ()


def first_difference(
    board: chess.Board, merged: tuple[str, ...], original: tuple[str, ...], nodes: int
) -> Rule[Fork | None]:
    """None for equal lines, and where one is a prefix of the other. `merged` must be legal."""
    pov = board.turn
    for ply, (move, theirs) in enumerate(zip(read_line(board, merged, pov), original, strict=False)):
        if merged[ply] != theirs:
            if (other := read_move(board, theirs, pov)) is None:
                return Fork(ply, move.uci(), None)
            lines = yield from best_lines([after(board, move), after(board, other)], nodes)
            return Fork(ply, move.uci(), other.uci(), *(line.score.backed_up().win_rate for line in lines))
        board = after(board, move)
    return None


def how_much_worse(fork: Fork | None) -> float:
    if fork is None or fork.merged_win_rate is None or fork.original_win_rate is None:
        return 0.0
    return fork.original_win_rate - fork.merged_win_rate


def illegal_part(board: chess.Board, explanation: Explanation) -> str | None:
    """What is illegal in the structured fields, in words."""
    if read_move(board, explanation.best_move, board.turn) is None:
        return "its best move is illegal or missing"
    if (legal := len(read_line(board, explanation.line, board.turn))) < len(explanation.line):
        return f"move {legal + 1} of its line is illegal"
    if any(read_move(board, move, board.turn) is None for move in explanation.promising):
        return "one of its candidates is illegal"
    return None


def check_prose(
    decision: Decision, board: chess.Board, explanation: Explanation, context: Context, reason: str
) -> Decision:
    """The last checks. An explanation that passes them is kept, for `reason`."""
    if context.rules.facts != "off":
        decision.claims = check_claims(board, explanation.text())
    if context.rules.facts == "filter" and (false := [claim for claim in decision.claims if not claim.holds]):
        return decision.ends("false_claim", false[0].reason)
    readable = parse_explanation(explanation.text()).readable(board)
    if context.excluded_phrases:
        forms = f"{explanation.text()}\n{readable}".casefold()
        if phrase := next(
            (phrase for phrase in context.excluded_phrases if phrase.casefold() in forms), None
        ):
            return decision.ends("excluded", f"it contains {phrase!r}")
    decision.readable, decision.position_key = readable, position_key(board)
    return decision.ends("kept", reason)
