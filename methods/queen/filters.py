"""The checks that an explanation must pass to become a training example, and the `Context` of all rules."""

from collections.abc import Container
from dataclasses import dataclass

import chess

from lineal.methods.needs import Rule
from lineal.methods.queen.boards import Position, as_position
from lineal.methods.queen.decisions import Decision, Fork
from lineal.methods.queen.explanation import Explanation, parse_explanation
from lineal.methods.queen.facts import check_claims
from lineal.methods.queen.merger import Merger, template_merger
from lineal.methods.queen.needs import best_lines, move_score
from lineal.methods.queen.positions import after, position_key
from lineal.methods.queen.repair import repaired
from lineal.methods.queen.settings import RuleSettings
from lineal.methods.queen.teacher import TemplateSettings
from lineal.methods.queen.tokens import play_line, play_move, read_line, read_move

RULES_VERSION = 3
"""A round is replayed under the version that it began with. Version 1 takes each move's score from a separate
search, even where that contradicts the engine's best move. Version 2 uses `needs.move_score`. Version 3 adds
the fact check's strict reader."""


# The wording of the stored reasons. A replay compares it too, so each version of the rules keeps its own.
_REASONS_1 = {
    "losing_reply": "the best move after {move} loses {loss:.2f}",
    "wrong_choice": "the chosen {move} is {gap:.2f} below {other}",
    "wrong_value": "the value backed up from {move} is {off:.2f} off",
    "worse_line": "move {number} of the merged line is {gap:.3f} worse than the model's own",
    "mistaken_best": "its best move {move} loses {loss:.2f}",
    "evaluation_off": "the children's evaluation is {off:.3f} from the engine's",
    "mistaken_line": "move {number} of its line loses {loss:.2f}",
    "same_line": "the merged line agrees with the model's own",
    "prefix": "the merged line agrees with the model's own",
    "no_own_line": "the merged line agrees with the model's own",
    "no_merged_line": "the merged line agrees with the model's own",
}
_REASONS_2 = {
    "losing_reply": "the model's best move after {move}, {reply}, loses {loss:.2f} of win rate for {side}",
    "wrong_choice": "the chosen {move} is {gap:.2f} of win rate below {other} for {side}",
    "wrong_value": "the value backed up from {move} is {off:.2f} of win rate from the engine's",
    "worse_line": (
        "move {number} of the merged line, {move}, is {gap:.3f} of win rate worse for {side} "
        "than the model's own {other}"
    ),
    "mistaken_best": "its best move {move} loses {loss:.2f} of win rate for {side}",
    "replaced": "the children's choice {move} was passed over: it loses {loss:.2f} of win rate for {side}",
    "evaluation_off": "the children's evaluation is {off:.3f} of win rate from the engine's",
    "mistaken_line": (
        "move {number} of its line, {move}, loses {loss:.2f} of win rate for {side} "
        "against the engine's {other} in that position"
    ),
    "same_line": "the merged line agrees with the model's own",
    "prefix": "the merged line agrees with the model's own as far as both go",
    "no_own_line": "the model gave no line of its own, and the merged line is legal",
    "no_merged_line": "the merge has no line to compare, and its moves are legal",
}
_REASONS = {1: _REASONS_2 | _REASONS_1, 2: _REASONS_2, 3: _REASONS_2}


@dataclass(frozen=True)
class Context:
    """Everything that the rules depend on, apart from evidence. `nodes` is the size of an engine search."""

    rules: RuleSettings
    nodes: int
    template: TemplateSettings = TemplateSettings()  # noqa: RUF009 (it is frozen)
    merger: Merger | None = template_merger
    """None if a chat model merges."""
    held_out: Container[str] = frozenset()
    """The `position_key` of each position that is held out for evaluation."""
    excluded_phrases: tuple[str, ...] = ()
    version: int = RULES_VERSION
    free_prose: bool = False
    """Whether the model may have learnt prose other than the templates', which the fact check cannot read."""
    constrained: bool = False
    """Whether a chat merger is sent a schema for its reply."""

    def reason(self, name: str, side: chess.Color | None = None, **values: object) -> str:
        return _REASONS[self.version][name].format(side="White" if side else "Black", **values)


def _win_rates(board: Position, moves: list[chess.Move], context: Context) -> Rule[list[float]]:
    """The win rate of each move, for the side that plays it."""
    results = yield from best_lines([board.after(move.uci()) for move in moves], context.nodes)
    if context.version == 1:
        return [line.score.backed_up().win_rate for line in results]
    (best,) = yield from best_lines([board], context.nodes)
    return [move_score(best, move, line.score).win_rate for move, line in zip(moves, results, strict=True)]


def first_difference(
    board: Position, merged: tuple[str, ...], original: tuple[str, ...], context: Context
) -> Rule[Fork | None]:
    """Where two lines part, or None if one is a prefix of the other. `merged` must be legal."""
    pov = board.turn
    for ply, (child, theirs) in enumerate(zip(play_line(board, merged, pov), original, strict=False)):
        if merged[ply] != theirs:
            move = child.peek()
            if (other := read_move(board, theirs, pov)) is None:
                return Fork(ply, move.uci(), None)
            rates = yield from _win_rates(board, [move, other], context)
            return Fork(ply, move.uci(), other.uci(), *rates)
        board = child
    return None


def how_much_worse(fork: Fork | None) -> float:
    if fork is None or fork.merged_win_rate is None or fork.original_win_rate is None:
        return 0.0
    return fork.original_win_rate - fork.merged_win_rate


def line_verdict(
    board: chess.Board,
    merged: tuple[str, ...],
    original: tuple[str, ...],
    fork: Fork | None,
    context: Context,
) -> str:
    """How the two lines compare, in words."""
    if not merged or not original:
        return context.reason("no_own_line" if merged else "no_merged_line")
    if fork is None:
        return context.reason("same_line" if merged == original else "prefix")
    number = fork.ply + 1
    if fork.original_move is None:
        return f"move {number} of the merged line is legal, unlike the model's own"
    if (gap := how_much_worse(fork)) <= context.rules.filter_margin:
        within = " by more than the margin" if gap > 0 and context.version > 1 else ""
        return f"move {number} of the merged line is no worse than the model's own{within}"
    board = after(board, *read_line(board, merged[: fork.ply], board.turn))
    ours, theirs = (board.san(chess.Move.from_uci(uci)) for uci in (fork.merged_move, fork.original_move))
    return context.reason("worse_line", board.turn, number=number, move=ours, other=theirs, gap=gap)


def illegal_part(board: chess.Board, explanation: Explanation) -> str | None:
    """Says which of the move fields holds an illegal move, or returns None if none does."""
    board = as_position(board)
    if play_move(board, explanation.best_move, board.turn) is None:
        return "its best move is illegal or missing"
    if (legal := len(play_line(board, explanation.line, board.turn))) < len(explanation.line):
        return f"move {legal + 1} of its line is illegal"
    if any(play_move(board, move, board.turn) is None for move in explanation.promising):
        return "one of its candidates is illegal"
    return None


def check_prose(
    decision: Decision, board: chess.Board, explanation: Explanation, context: Context, reason: str
) -> Decision:
    """Checks for false claims and excluded phrases. An explanation that passes is kept, for `reason`."""
    board = as_position(board)
    facts = context.rules.facts
    if facts == "repair":
        explanation, failed = repaired(board, explanation, context.template, free_prose=context.free_prose)
        if failed:
            (decision.merge or decision).text = explanation.text()
            reason += f"; {len(failed)} of its sentences failed the fact check and gave way to the teacher's"
            reason += f" ({failed[0].fault})"
    text = explanation.text()
    if facts != "off":
        decision.claims = check_claims(board, text, strict=context.version > 2)
    false = [claim for claim in decision.claims if not claim.holds]
    if false and facts != "record":
        return decision.ends("false_claim", false[0].reason)
    readable = parse_explanation(text).readable(board)
    forms = f"{text}\n{readable}".casefold()
    if phrase := next((phrase for phrase in context.excluded_phrases if phrase.casefold() in forms), None):
        return decision.ends("excluded", f"it contains {phrase!r}")
    decision.readable = readable
    decision.position_key = position_key(board)
    return decision.ends("kept", reason)
