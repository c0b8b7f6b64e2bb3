"""Round 0's rule: a teacher explains a position, and a text with an illegal move or a mistake is dropped."""

from collections.abc import Sequence
from typing import Protocol

import chess

from lineal.methods.hashing import derive_seed
from lineal.methods.needs import Ask, Rule
from lineal.methods.queen.decisions import Decision
from lineal.methods.queen.explanation import CANDIDATES, Explanation
from lineal.methods.queen.filters import Context, check_prose, illegal_part
from lineal.methods.queen.needs import ExpertMoves, best_lines, line_losses, lost, move_score
from lineal.methods.queen.positions import after
from lineal.methods.queen.prompts import teacher_messages
from lineal.methods.queen.replies import Rejection, read_reply
from lineal.methods.queen.scores import Line, Lines, Search
from lineal.methods.queen.teacher import TemplateSettings
from lineal.methods.queen.tokens import read_line


class Teacher(Protocol):
    def __call__(
        self, board: chess.Board, lines: Lines, settings: TemplateSettings, seed: int, /
    ) -> Explanation:
        """`lines` are three candidates, the one to explain first. It must be pure: replay calls it again."""


def _first_loss(board: chess.Board, move: chess.Move, lines: Lines, nodes: int) -> Rule[float]:
    """The loss of a line's first move. Where `lines` has the move, it is scored as the teacher saw it."""
    for line in lines:
        if line.moves[0] == move.uci():
            return lines[0].score.win_rate - line.score.win_rate
    (result,) = yield from best_lines([after(board, move)], nodes)
    return lost(lines[0], move, result.score)


def _worst_mistake(
    board: chess.Board, moves: list[chess.Move], lines: Lines, context: Context
) -> Rule[str | None]:
    """Describes the worst mistake among `moves`, if there is one. `lines` are the engine's for `board`."""
    if context.version == 1 or not moves:
        losses = yield from line_losses(board, moves, context.nodes)
    else:
        first = yield from _first_loss(board, moves[0], lines, context.nodes)
        later = yield from line_losses(after(board, moves[0]), moves[1:], context.nodes)
        losses = [first, *later]
    if (loss := max(losses, default=0)) < context.rules.mistake:
        return None
    ply = losses.index(loss)
    board = after(board, *moves[:ply])
    best, *_ = (yield from best_lines([board], context.nodes)) if ply else lines
    # A line may go on after the game is drawn by rule. The engine has no move there.
    better = board.san(chess.Move.from_uci(best.moves[0])) if best.moves else "draw"
    played = board.san(moves[ply])
    return context.reason("mistaken_line", board.turn, number=ply + 1, move=played, other=better, loss=loss)


def _experts_lines(board: chess.Board, likeliest: Sequence[str], best: Line, nodes: int) -> Rule[Lines]:
    """The expert's moves, each with the engine's score and continuation. `best` is the engine's own line."""
    moves = list(map(board.parse_uci, likeliest))
    results = yield from best_lines([after(board, move) for move in moves], nodes)
    return tuple(
        Line(move_score(best, move, result.score), (move.uci(), *result.moves))
        for move, result in zip(moves, results, strict=True)
    )


def seed_root(
    fen: str,
    seed: int,
    teacher: Teacher | None,
    context: Context,
    *,
    hints: bool = True,
    expert: bool = False,
) -> Rule[Decision]:
    """`seed` is the round's. Without a `teacher` a chat model is asked, and `hints` shows it the lines.

    The lines are the engine's best three, or with `expert` those of the expert's likeliest three moves.
    """
    board = chess.Board(fen)
    (searched,) = yield [Search(fen, context.nodes, 1 if expert else CANDIDATES)]
    best = searched[0]
    decision = Decision(fen, 0, None, best.score, best.moves[0])
    lines = searched
    if expert:
        (decision.expert_moves,) = yield [ExpertMoves(fen)]
        lines = yield from _experts_lines(board, decision.expert_moves, best, context.nodes)
    taught: Explanation | Rejection
    if teacher is not None:
        taught = teacher(board, lines, context.template, derive_seed(seed, "teacher", fen))
    else:
        messages = teacher_messages(board, lines if hints else None)
        (reply,) = yield [Ask(tuple((message["role"], message["content"]) for message in messages))]
        decision.call_id = reply.call_id
        if reply.rejection:
            return decision.ends("rejected_reply", reply.rejection)
        taught = read_reply(board, reply.text)
    if isinstance(taught, Rejection):
        outcome = "illegal_line" if taught.reason == "illegal_move" else "rejected_reply"
        return decision.ends(outcome, f"{taught.reason}: {taught.detail}")
    decision.text = taught.text()
    if fault := illegal_part(board, taught):
        return decision.ends("illegal_line", fault)
    assert taught.best_move is not None
    first = (taught.best_move,)
    for line in [taught.line] if taught.line[:1] == first else [taught.line, first]:
        moves = read_line(board, line, board.turn)
        if mistake := (yield from _worst_mistake(board, moves, searched, context)):
            return decision.ends("mistake", mistake)
    reason = "the teacher's moves are legal, and none is a mistake"
    return check_prose(decision, board, taught, context, reason)
