"""Grades an explanation of a held-out position, and has the reference players to compare a model with."""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import chess

from lineal.methods.hashing import derive_seed
from lineal.methods.needs import Rule
from lineal.methods.queen.explanation import Explanation, parse_explanation
from lineal.methods.queen.facts import check_claims, check_sentences
from lineal.methods.queen.needs import best_lines, line_losses, lost
from lineal.methods.queen.positions import after, final_score
from lineal.methods.queen.scores import MISTAKE, Search
from lineal.methods.queen.tokens import read_line, read_move, write_line


class Grade(NamedTuple):
    """Each field is a metric. A mistake is always the paper's loss of 0.10, whatever a recipe trains with."""

    legal: bool
    no_mistake: bool
    line_no_mistake: bool
    """The line is legal, starts with the best move, and has no mistake by the side that moves first."""
    evaluation_error: float
    """The distance from the engine's evaluation, in win rate; 1 if there is no readable evaluation."""
    true_claims: float | None
    """The share of the prose's claims that hold; None if it makes none that can be checked."""
    true_sentences: float | None
    """The share of its sentences that the fact check reads whole and finds true; None if it has none."""
    two_sentences: bool
    """It has at least two different sentences of that kind."""


def grade(fen: str, text: str, nodes: int) -> Rule[Grade]:
    board = chess.Board(fen)
    explanation = parse_explanation(text)
    move = read_move(board, explanation.best_move, board.turn)
    line = read_line(board, explanation.line, board.turn)
    (best,) = yield from best_lines([board], nodes)
    first = yield from line_losses(board, [move] if move else [], nodes)
    whole = bool(line) and len(line) == len(explanation.line) and line[0] == move
    losses = yield from line_losses(board, line if whole else [], nodes)
    claims = check_claims(board, text)
    sentences = check_sentences(board, text) if explanation.analysis else []
    confirmed = [sentence.gist for sentence in sentences if sentence.confirmed]
    stated = explanation.evaluation
    return Grade(
        legal=move is not None,
        no_mistake=move is not None and first[0] < MISTAKE,
        line_no_mistake=whole and max(losses[::2]) < MISTAKE,
        evaluation_error=abs(stated.win_rate - best.score.win_rate) if stated else 1.0,
        true_claims=sum(claim.holds for claim in claims) / len(claims) if claims else None,
        true_sentences=len(confirmed) / len(sentences) if sentences else None,
        two_sentences=len(set(confirmed)) >= 2,
    )


def random_mover(fen: str, nodes: int) -> Rule[float]:
    """The exact chance that a random legal move is no mistake."""
    board = chess.Board(fen)
    moves = list(board.legal_moves)
    best, *results = yield from best_lines([board, *(after(board, move) for move in moves)], nodes)
    losses = [lost(best, move, line.score) for move, line in zip(moves, results, strict=True)]
    return sum(loss < MISTAKE for loss in losses) / len(moves)


def allows_mistake(fen: str, nodes: int) -> Rule[bool]:
    """Whether some legal move is a mistake, by the searches that would grade it."""
    return (yield from random_mover(fen, nodes)) < 1


def seems_to_allow_mistake(fen: str, nodes: int) -> Rule[bool]:
    """The same by one search of all moves, which is quicker, and can disagree with the grader."""
    (lines,) = yield [Search(fen, nodes, chess.Board(fen).legal_moves.count())]
    return bool(lines[0].score.win_rate - lines[-1].score.win_rate >= MISTAKE)


ENGINE_ADVANTAGE = 10
"""Stockfish plays with this many times the grader's nodes. With the grader's own search it could never
fail."""


def explanation_of_line(board: chess.Board, moves: Sequence[chess.Move]) -> str:
    line = write_line(board, moves, board.turn)
    return Explanation(best_move=line[0], line=line, promising=line[:1]).text()


def _stockfish_line(fen: str, nodes: int, plies: int) -> Rule[str]:
    board = chess.Board(fen)
    (best,) = yield from best_lines([board], nodes * ENGINE_ADVANTAGE)
    return explanation_of_line(board, [chess.Move.from_uci(move) for move in best.moves[:plies]])


def _random_line(fen: str, nodes: int, plies: int) -> Rule[str]:
    yield []  # It needs no evidence, but a rule is a generator.
    board = chess.Board(fen)
    chance = random.Random(derive_seed("random mover", fen))
    while len(board.move_stack) < plies and final_score(board) is None:
        board.push(chance.choice(sorted(board.legal_moves, key=chess.Move.uci)))
    return explanation_of_line(board.root(), board.move_stack)


REFERENCES: dict[str, Callable[[str, int, int], Rule[str]]] = {
    "stockfish": _stockfish_line,
    "random_mover": _random_line,
}
"""The reference players. Each takes a FEN, the grader's nodes and the most plies in a line. It writes an
explanation without prose, so that it is graded exactly as a model is."""
