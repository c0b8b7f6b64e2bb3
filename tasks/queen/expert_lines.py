"""The moves and lines that a checkpoint's encoder plays by its own policy, without any search."""

from collections.abc import Sequence

import chess
import torch

from lineal.db.checkpoints import get_checkpoint
from lineal.db.queen.datasets import read_answers, write_answers
from lineal.methods.queen.explanation import CANDIDATES
from lineal.methods.queen.grading import explanation_of_line
from lineal.methods.queen.positions import final_score
from lineal.models.queen.encoder import Encoder, load_encoder
from lineal.models.weights import default_device
from lineal.recipes.queen import QueenRecipe
from lineal.tasks.training_runs import checkout
from lineal.workspace.database import database, reading
from lineal.workspace.progress import progress

_BATCH = 64
"""Fixed, since a batch's size changes rounding, and with it the order of nearly equal moves."""


def _loaded(encoder_id: int, recipe: QueenRecipe) -> Encoder:
    torch.set_num_threads(recipe.threads)
    with checkout(encoder_id) as folder:
        return load_encoder(folder).to(default_device())


@torch.no_grad()
def candidates(encoder_id: int, fens: Sequence[str], recipe: QueenRecipe) -> list[tuple[str, ...]]:
    """The three likeliest moves in each position, in UCI notation."""
    encoder = _loaded(encoder_id, recipe)
    found = []
    for begin in range(0, len(fens), _BATCH):
        ranked = encoder.likeliest_moves(fens[begin : begin + _BATCH])
        assert ranked is not None, "the recipe's check demands a policy"
        found += [tuple(move.uci() for move in moves[:CANDIDATES]) for moves in ranked]
    return found


@torch.no_grad()
def played_lines(encoder: Encoder, fens: Sequence[str], plies: int) -> list[list[chess.Move]] | None:
    """The likeliest legal move of each side in turn. None if the encoder has no policy."""
    boards = [chess.Board(fen) for fen in fens]
    playing = boards
    for _ in range(plies):
        ranked = encoder.likeliest_moves([board.fen() for board in playing])
        if ranked is None:
            return None
        for board, moves in zip(playing, ranked, strict=True):
            board.push(moves[0])
        if not (playing := [board for board in playing if final_score(board) is None]):
            break
    return [board.move_stack for board in boards]


def expert_texts(
    round_id: int, checkpoint_id: int, suite: str, fens: Sequence[str], recipe: QueenRecipe
) -> dict[str, str] | None:
    """Each line as an explanation without prose, stored as it comes. None if no encoder has a policy."""
    with reading() as connection:
        texts = read_answers(connection, round_id, suite)
        encoder_id = get_checkpoint(connection, checkpoint_id).encoder_id
    if encoder_id is None:
        return None
    if missing := [fen for fen in fens if fen not in texts]:
        encoder = _loaded(encoder_id, recipe)
        if played_lines(encoder, missing[:1], 1) is None:
            return None
        with progress("Lines of the expert", len(fens), len(fens) - len(missing)) as advance:
            for begin in range(0, len(missing), recipe.sampling.batch):
                part = missing[begin : begin + recipe.sampling.batch]
                lines = played_lines(encoder, part, recipe.rules.line_plies)
                assert lines is not None
                written = dict(
                    zip(part, map(explanation_of_line, map(chess.Board, part), lines), strict=True)
                )
                with database().begin() as connection:
                    write_answers(connection, round_id, suite, written)
                texts |= written
                advance(len(part))
    return {fen: texts[fen] for fen in fens}
