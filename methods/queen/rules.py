"""Search distillation: how one position, the root, becomes a training example. Start at `decide`.

1. The model explains the root and names candidate moves. The engine replaces bad or missing ones.
2. The model explains each child, the position after a candidate.
3. If a child's explanation is wrong, that child becomes the root instead. This is called recursing.
4. Otherwise the children's explanations are merged into a new one of the root, which is then filtered.

The paper leaves two things open. Here a tie between children goes to the earlier candidate, and a trigger
that compares two children recurses into the one whose evaluation is further from the engine's.
"""

from dataclasses import replace

import chess

from lineal.methods.needs import Ask, Rule
from lineal.methods.queen.boards import Position, parse_fen
from lineal.methods.queen.decisions import Child, Decision, Merge
from lineal.methods.queen.explanation import CANDIDATES, Explanation, parse_explanation
from lineal.methods.queen.filters import (
    Context,
    check_prose,
    first_difference,
    how_much_worse,
    illegal_part,
    line_verdict,
)
from lineal.methods.queen.merge_schema import merge_schema, read_constrained_merge
from lineal.methods.queen.merger import template_merger
from lineal.methods.queen.needs import Text, best_lines, line_losses, lost, move_score
from lineal.methods.queen.positions import final_score, position_key
from lineal.methods.queen.prompts import merger_messages
from lineal.methods.queen.replies import Rejection, read_merge
from lineal.methods.queen.scores import Line, Search
from lineal.methods.queen.teacher import written_score
from lineal.methods.queen.tokens import read_line, read_move

_Trigger = tuple[int, str]
"""The index of the child to recurse into, and the reason."""


def mine(fen: str, context: Context) -> Rule[list[Decision]]:
    """The decision for a sampled position, followed by one for each position that it recursed into."""
    (text,) = yield [Text(fen)]
    chain = [(yield from decide(fen, 0, text, context))]
    while (place := chain[-1].recurse_into) is not None:
        child = chain[-1].children[place]
        assert child.text is not None
        chain.append((yield from decide(child.fen, len(chain), child.text, context)))
    return chain


def decide(fen: str, depth: int, text: str, context: Context) -> Rule[Decision]:
    """Decides what becomes of a root that the model has explained with `text`, after `depth` recursions."""
    board = Position(parse_fen(fen))
    own = parse_explanation(text)
    (best,) = yield from best_lines([board], context.nodes)
    decision = Decision(fen, depth, text, best.score, best.moves[0])
    decision.children = yield from _candidates(board, own, best, context)
    explained = yield from _explain(board, decision.children, context)
    ranking = sorted(range(len(explained)), key=lambda place: _rank(decision.children[place]))
    trigger = _find_trigger(decision, ranking[0], context)
    if trigger and _recurses(decision, trigger, context):
        return decision
    favourite = ranking[0]
    if context.rules.mistaken_best == "replace":
        ranking.sort(key=lambda place: decision.children[place].loss >= context.rules.mistake)
    merged = yield from _merge(board, decision, ranking, explained, context)
    if isinstance(merged, Decision):
        return merged
    yield from _filter(board, decision, merged, own, context)
    if ranking[0] != favourite and decision.merge and decision.merge.chosen != favourite:
        passed = decision.children[favourite]
        decision.reason += "; " + context.reason("replaced", board.turn, move=passed.san, loss=passed.loss)
    return decision


def _children(board: Position, moves: list[chess.Move], best: Line, context: Context) -> Rule[list[Child]]:
    boards = [board.after(move.uci()) for move in moves]
    lines = yield from best_lines(boards, context.nodes)
    children = []
    for move, child, line in zip(moves, boards, lines, strict=True):
        score = line.score if context.version == 1 else move_score(best, move, line.score).passed_on()
        loss = lost(best, move, line.score)
        uci = child.last_move
        children.append(Child(uci, board.known_san(uci), "model", child.known_fen(), score, loss))
    return children


def _candidates(board: Position, own: Explanation, best: Line, context: Context) -> Rule[list[Child]]:
    """The model's legal candidates, with the engine's move if all are bad, and filled up from the engine."""
    named = (read_move(board, written, board.turn) for written in own.promising[:CANDIDATES])
    children = yield from _children(board, [*dict.fromkeys(filter(None, named))], best, context)
    wanted = CANDIDATES if len(children) == CANDIDATES else min(CANDIDATES, board.legal_moves.count())
    if all(child.loss >= context.rules.inject_at for child in children):
        if len(children) == wanted:  # Otherwise an illegal or missing candidate has left room.
            children.remove(max(reversed(children), key=lambda child: child.loss))
        (injected,) = yield from _children(board, [chess.Move.from_uci(best.moves[0])], best, context)
        children.append(replace(injected, origin="injected"))
    if context.rules.fill and len(children) < wanted:
        (lines,) = yield [Search(board.known_fen(), context.nodes, CANDIDATES)]
        taken = {child.move for child in children}
        moves = [chess.Move.from_uci(line.moves[0]) for line in lines if line.moves[0] not in taken]
        filled = yield from _children(board, moves[: wanted - len(children)], best, context)
        children += [replace(child, origin="filled") for child in filled]
    return children


def _explain(root: Position, children: list[Child], context: Context) -> Rule[list[Explanation]]:
    """Has the model explain each child, and scores the move that it recommends there."""
    boards = [root.after(child.move) for child in children]
    ends = [final_score(board) for board in boards]
    texts = iter((yield [Text(child.fen) for child, end in zip(children, ends, strict=True) if not end]))
    explained = []
    for child, board, end in zip(children, boards, ends, strict=True):
        child.text = None if end else next(texts)
        explanation = Explanation(evaluation=end) if child.text is None else parse_explanation(child.text)
        explained.append(explanation)
        child.evaluation = explanation.evaluation
        if reply := read_move(board, explanation.best_move, board.turn):
            child.reply = reply.uci()
            (child.reply_loss,) = yield from line_losses(board, [reply], context.nodes)
        elif not end:
            child.reply_loss = 1.0
    return explained


def _rank(child: Child) -> tuple[int, int]:
    """A key that puts first the child that is worst for the opponent, and last those with no evaluation."""
    return child.evaluation.order if child.evaluation else (2, 0)


def _evaluation_error(child: Child) -> float:
    return abs(child.evaluation.win_rate - child.score.win_rate) if child.evaluation else 1.0


def _describe_bad_reply(child: Child, context: Context) -> str:
    if child.reply is None:
        return f"the best move after {child.san} is illegal or missing"
    board = parse_fen(child.fen)
    reply = board.san(chess.Move.from_uci(child.reply))
    return context.reason("losing_reply", board.turn, move=child.san, reply=reply, loss=child.reply_loss)


def _find_trigger(decision: Decision, chosen: int, context: Context) -> _Trigger | None:
    rules = context.rules
    children = decision.children
    playing = [place for place, child in enumerate(children) if child.text is not None]
    if "mistake" in rules.recurse_on and playing:
        worst = max(playing, key=lambda place: children[place].reply_loss or 0)
        if (children[worst].reply_loss or 0) >= rules.mistake:
            return worst, _describe_bad_reply(children[worst], context)
    unread = [place for place in playing if children[place].evaluation is None]
    if "malformed_evaluation" in rules.recurse_on and unread:
        return unread[0], f"the evaluation after {children[unread[0]].san} cannot be read"
    soundest = min(range(len(children)), key=lambda place: children[place].loss)
    gap = children[chosen].loss - children[soundest].loss
    suspects = [p for p in (chosen, soundest) if p in playing]
    if "wrong_choice" in rules.recurse_on and gap >= rules.choice_margin and suspects:
        blamed = max(suspects, key=lambda place: _evaluation_error(children[place]))
        moves = {"move": children[chosen].san, "other": children[soundest].san}
        return blamed, context.reason("wrong_choice", parse_fen(decision.fen).turn, gap=gap, **moves)
    if "wrong_value" in rules.recurse_on and chosen in playing and (value := children[chosen].evaluation):
        off = abs(value.backed_up().win_rate - decision.score.win_rate)
        if off >= rules.value_margin:
            return chosen, context.reason("wrong_value", move=children[chosen].san, off=off)
    return None


def _recurses(decision: Decision, trigger: _Trigger, context: Context) -> bool:
    """Records the trigger's outcome and returns True, unless the root is to be merged at the depth limit."""
    place, reason = trigger
    if decision.depth >= context.rules.depth:
        if context.rules.at_limit == "merge":
            return False
        decision.ends("depth_limit", reason)
    elif position_key(parse_fen(decision.children[place].fen)) in context.held_out:
        decision.ends("held_out", reason)
    else:
        decision.ends("recursed", reason).recurse_into = place
    return True


def _with_trimmed_line(board: Position, explanation: Explanation, context: Context) -> Rule[Explanation]:
    line = explanation.line or ((explanation.best_move,) if explanation.best_move else ())
    line = line[: context.rules.line_plies - 1]
    if context.rules.child_lines == "cut":
        losses = yield from line_losses(board, read_line(board, line, board.turn), context.nodes)
        mistakes = (ply for ply, loss in enumerate(losses) if loss >= context.rules.mistake)
        line = line[: next(mistakes, len(losses))]
    return replace(explanation, line=line, best_move=explanation.best_move if line else None)


def _merge(
    board: Position, decision: Decision, ranking: list[int], explained: list[Explanation], context: Context
) -> Rule[Explanation | Decision]:
    children = {}
    for place in ranking:
        child = decision.children[place]
        explanation = explained[place]
        # The template merger reads only the best child's line, so the others need no searches.
        if place == ranking[0] or context.merger is not template_merger:
            explanation = yield from _with_trimmed_line(board.after(child.move), explanation, context)
        children[chess.Move.from_uci(child.move)] = explanation
    best = next(iter(children))
    if children[best].evaluation is None:
        vetoed = any(child.evaluation for child in decision.children)
        return decision.ends("no_evaluation", f"no {'sound ' * vetoed}child has a readable evaluation")
    decision.merge = Merge(ranking[0], None)
    if context.merger is not None:
        return _follow_choice(board, decision, context.merger(board.copy(), children, context.rules))
    messages = merger_messages(board, children, best)
    schema = merge_schema(board, children, best, context.rules) if context.constrained else None
    (reply,) = yield [Ask(tuple((message["role"], message["content"]) for message in messages), schema)]
    decision.merge.call_id = reply.call_id
    if reply.rejection:
        return decision.ends("rejected_reply", reply.rejection)
    read = read_constrained_merge if context.constrained else read_merge
    merged = read(board, children, best, reply.text)
    if isinstance(merged, Rejection):
        return decision.ends("rejected_reply", f"{merged.reason}: {merged.detail}")
    return merged


def _follow_choice(board: chess.Board, decision: Decision, merged: Explanation) -> Explanation | Decision:
    """A user's merger may prefer another child. This records that child, so that the filter judges it."""
    assert decision.merge is not None
    moves = [child.move for child in decision.children]
    if (move := read_move(board, merged.best_move, board.turn)) is not None:
        if move.uci() not in moves:
            return decision.ends("rejected_reply", f"its best move {board.san(move)} is no candidate")
        decision.merge.chosen = moves.index(move.uci())
    return merged


def _filter(
    board: Position, decision: Decision, merged: Explanation, own: Explanation, context: Context
) -> Rule[Decision]:
    rules = context.rules
    merge = decision.merge
    assert merge is not None
    chosen = decision.children[merge.chosen]
    if rules.evaluation == "engine":
        merged = replace(merged, evaluation=written_score(decision.score, context.template))
    merge.text = merged.text()
    if fault := illegal_part(board, merged):
        return decision.ends("illegal_line", fault)
    merge.fork = yield from first_difference(board, merged.line, own.line, context)
    reason = line_verdict(board, merged.line, own.line, merge.fork, context)
    if how_much_worse(merge.fork) > rules.filter_margin:
        again = "no_improvement" in rules.recurse_on and chosen.text is not None
        if again and _recurses(decision, (merge.chosen, reason), context):
            return decision
        return decision.ends("worse_line", reason)
    if rules.mistaken_best != "keep" and chosen.loss >= rules.mistake:
        blunder = context.reason("mistaken_best", board.turn, move=chosen.san, loss=chosen.loss)
        return decision.ends("mistake", blunder)
    off = abs(chosen.evaluation.backed_up().win_rate - decision.score.win_rate) if chosen.evaluation else 1.0
    if rules.evaluation == "engine" and off >= rules.evaluation_margin:
        return decision.ends("evaluation_off", context.reason("evaluation_off", off=off))
    return check_prose(decision, board, merged, context, reason)
