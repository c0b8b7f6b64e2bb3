"""Exports a round's examples with their provenance, as rows and as annotated games."""

from collections.abc import Iterator
from typing import Any

import chess
import chess.engine
import chess.pgn
from sqlalchemy import Connection

from lineal.db.checkpoints import round_marks
from lineal.db.queen.provenance import PROVENANCE_COLUMNS, examples_with_provenance
from lineal.db.rounds import Round
from lineal.lineage.method import Examples
from lineal.methods.queen.explanation import parse_explanation
from lineal.methods.queen.passages import readable_analysis
from lineal.methods.queen.tokens import read_line, read_move


def examples_of(connection: Connection, stored: Round) -> Examples:
    """The round's examples in the order of sampling, with "" for a missing value."""
    found = examples_with_provenance(connection, stored.id)
    return Examples(
        PROVENANCE_COLUMNS, ({key: "" if v is None else v for key, v in row.items()} for row in found)
    )


def samples_of(connection: Connection, stored: Round) -> Iterator[dict[str, Any]]:
    shown = ("example_id", "fen", "readable", "generated_by", "source", "place")
    return ({name: row[name] for name in shown} for row in examples_of(connection, stored).rows)


def _one_line(words: object) -> str:
    return " ".join("".join(letter if letter.isprintable() else " " for letter in str(words)).split())


def annotated_game(example: dict[str, Any]) -> chess.pgn.Game:
    """The critical line is the main line, and the other candidates are variations."""
    board = chess.Board(example["fen"])
    explanation = parse_explanation(example["text"])
    game = chess.pgn.Game()
    game.setup(board)
    headers = {
        "Event": example["experiment"],
        "Round": example["round_number"],
        "Annotator": example["generated_by"],
        "ExampleId": example["example_id"],
        "RoundId": example["round_id"],
        "Attempt": example["attempt"],
        "CheckpointHash": example["checkpoint_hash"],
        "Source": f"{example['source']} {example['place']}",
    }
    game.headers.update({name: _one_line(value) for name, value in headers.items()})
    first = game.add_line([], comment=_comment(readable_analysis(explanation.analysis, board)))
    first.add_line(read_line(board, explanation.line, board.turn))
    for written in (explanation.best_move, *explanation.promising):
        if (move := read_move(board, written, board.turn)) and not game.has_variation(move):
            game.add_variation(move)
    if score := explanation.evaluation:
        value = chess.engine.Cp(score.cp or 0) if score.mate is None else chess.engine.Mate(score.mate)
        game.set_eval(chess.engine.PovScore(value, board.turn))
    return game


def _comment(prose: str) -> str:
    """Makes prose safe for a PGN comment, where a brace would end it and `[%` would begin a command."""
    return _one_line(prose).translate(str.maketrans("{}", "()")).replace("[%", "[ %")


def pgn_games(connection: Connection, stored: Round) -> Iterator[str]:
    marks = round_marks(connection, stored)
    return (str(annotated_game(example | marks)) for example in examples_of(connection, stored).rows)
