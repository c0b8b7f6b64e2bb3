"""`eval` grades the encoder's own moves beside the model's."""

import chess
import pytest

from lineal.flows.queen_evaluation import evaluate
from lineal.methods.errors import RunError
from lineal.methods.needs import settle
from lineal.methods.queen.grading import explanation_of_line, grade
from lineal.methods.queen.scores import Search
from lineal.models.queen.encoder import Encoder, load_encoder
from lineal.models.queen.expert import Expert
from lineal.recipes.queen import EngineSettings
from lineal.tasks.queen import expert_lines
from lineal.tasks.queen.searches import stored_engine
from lineal.tasks.training_runs import checkout


def rows(experiment, plies):
    report = evaluate(experiment, only=["substantiation"], raw=True, overrides={"rules.line_plies": plies})
    return {row.player: row.metrics for row in report.substantiation}


def test_the_experts_row_grades_the_stored_encoders_moves(queen, lineal, sql, monkeypatch):
    where = f"experiment = '{queen}'"
    [stored] = sql(f"SELECT checkpoint_id FROM checkpoint_lineage WHERE {where} AND label = 'Expert'")
    with checkout(stored["checkpoint_id"]) as folder:
        encoder = load_encoder(folder)
    samples = "samples JOIN experiment_rounds USING (round_id)"
    held_out = sql(f"SELECT fen FROM {samples} WHERE {where} AND purpose = 'held_out'")
    fens = [row["fen"] for row in held_out]
    moves = [ranked[0] for ranked in encoder.likeliest_moves(fens)]
    rules = [
        grade(fen, explanation_of_line(chess.Board(fen), [move]), 200)
        for fen, move in zip(fens, moves, strict=True)
    ]
    with stored_engine(EngineSettings()) as engine:
        grades = settle(rules, {Search: engine.provide})
    found = rows(queen, 3)["expert"]
    assert found.keys() == {"legal", "no_mistake", "line_no_mistake"}
    assert (found["legal"].value, found["no_mistake"].count) == (1, len(fens))
    assert found["no_mistake"].value == pytest.approx(sum(one.no_mistake for one in grades) / len(fens))

    monkeypatch.setattr(expert_lines, "load_encoder", None)
    assert rows(queen, 3)["expert"] == found
    assert (
        " expert "
        in lineal("eval", queen, "--only", "substantiation", "--raw", "--set", "rules.line_plies=3").stdout
    )
    metrics = lineal("status", queen, "--json").json["rounds"][2]["metrics"]
    assert metrics["eval/expert/general/no_mistake"]["value"] == found["no_mistake"].value


def test_an_encoder_without_a_policy_has_no_row(queen, monkeypatch):
    monkeypatch.setattr(Expert, "likeliest_moves", Encoder.likeliest_moves)
    found = rows(queen, 5)
    assert "raw" in found and "expert" not in found


def test_without_the_encoders_files_the_rest_is_still_reported(queen, monkeypatch):
    def freed(_):
        raise RunError("The files were freed.")

    monkeypatch.setattr(expert_lines, "checkout", freed)
    found = rows(queen, 5)
    assert "raw" in found and "expert" not in found


def test_a_line_is_played_by_both_sides_and_ends_with_the_game():
    class FirstInOrder(Expert):
        def likeliest_moves(self, fens):
            return [sorted(chess.Board(fen).legal_moves, key=chess.Move.uci) for fen in fens]

    fens = ["8/8/8/8/8/4k3/1p6/K7 w - - 0 1", "8/8/8/8/8/4k3/8/Kr6 w - - 0 1", chess.STARTING_FEN]
    lines = expert_lines.played_lines(FirstInOrder(1, 8, 1), fens, 3)
    assert [" ".join(map(str, line)) for line in lines] == [
        "a1a2 b2b1b",
        "a1a2 b1a1 a2a1",
        "a2a3 a7a5 a1a2",
    ]
