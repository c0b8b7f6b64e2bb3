import io
import json
import os

import chess
import chess.pgn
import pytest

from lineal.lineage.queen import method
from lineal.lineage.queen.export import annotated_game
from lineal.methods.queen.explanation import Explanation, parse_explanation
from lineal.methods.queen.scores import Score
from lineal.methods.queen.tokens import read_line, write_line


def load(path):
    """As `load_dataset` does, without its look at the hub."""
    from datasets import Dataset

    read = Dataset.from_json if path.suffix == ".jsonl" else Dataset.from_parquet
    return read(str(path), cache_dir=str(path.parent / "cache")).to_list()


def both(lineal, name, number, folder):
    for suffix in ("jsonl", "parquet"):
        lineal("export", name, folder / f"{number}.{suffix}", "--round", number)
    lines, columns = (load(folder / f"{number}.{suffix}") for suffix in ("jsonl", "parquet"))
    assert len(lines) == len(columns) and lines[0].keys() == columns[0].keys()
    assert [json.loads(line) for line in (folder / f"{number}.jsonl").read_text().splitlines()] == columns
    return columns


def stored(sql, name, number):
    rows = sql(f"""SELECT x.* FROM examples x JOIN experiment_rounds USING (round_id)
                   WHERE experiment = '{name}' AND round_number = {number}""")
    return {row["id"]: row for row in rows}


def test_datasets_loads_queens_examples(lineal, sql, queen, tmp_path):
    rows = both(lineal, queen, 1, tmp_path)
    assert {row["example_id"]: (row["fen"], row["text"]) for row in rows} == {
        key: (row["fen"], row["text"]) for key, row in stored(sql, queen, 1).items()
    }
    assert {(row["generated_by"], row["trained_into"]) for row in rows} == {("Pawn-1", "Pawn-2")}


def test_datasets_loads_demonstrations_and_trajectories_and_atif_has_the_credit(
    lineal, sql, depgpo, tmp_path
):
    assert all(row["messages"][-1]["role"] == "assistant" for row in both(lineal, depgpo, 0, tmp_path))
    rows = {row["trajectory_id"]: row for row in both(lineal, depgpo, 1, tmp_path)}
    lineal("export", depgpo, tmp_path / "atif", "--format", "atif")
    commands = sql(f"SELECT * FROM command_credit WHERE experiment = '{depgpo}' AND split = 'train'")
    assert commands and len(rows) == len(list((tmp_path / "atif").iterdir()))
    for command in commands:
        row, step = rows[command["trajectory_id"]], command["step"]
        replies = [message["content"] for message in row["messages"] if message["role"] == "assistant"]
        assert command["command"] in replies[step] and len(replies) == len(row["weights"])
        assert (row["weights"][step], row["advantages"][step]) == (command["weight"], command["advantage"])
        atif = json.loads((tmp_path / "atif" / f"{command['trajectory_id']}.json").read_text())
        credits = [(item["text"], item["credit"]) for item in atif["steps"][step + 1]["extra"]["commands"]]
        assert (command["command"], command["credit"]) in credits


@pytest.mark.parametrize("number", [0, 2])
def test_python_chess_reads_the_games_back(lineal, sql, queen, tmp_path, number):
    lineal("export", f"{queen}@{number}", tmp_path / "games.pgn")
    examples = stored(sql, queen, number)
    with (tmp_path / "games.pgn").open(encoding="utf-8") as file:
        while game := chess.pgn.read_game(file):
            example = examples.pop(int(game.headers["ExampleId"]))
            board, explanation = chess.Board(example["fen"]), parse_explanation(example["text"])
            assert not game.errors and game.board() == board
            assert list(game.mainline_moves()) == read_line(board, explanation.line, board.turn)
            assert len(game.variations) == len(explanation.promising)
            score = game.eval().pov(board.turn)
            assert Score(score.score(), score.mate()) == explanation.evaluation
    assert not examples


def test_prose_and_names_cannot_break_a_game():
    board, move = chess.Board(), chess.Move.from_uci("e2e4")
    line = write_line(board, [move], board.turn)
    text = Explanation(
        'It ends } 1. a3 [%eval 9.00]\n\n[Event "x"].', line[0], line, line, Score(cp=25)
    ).text()
    names = dict.fromkeys(["experiment", "generated_by", "source", "place", "checkpoint_hash"], 'a "b"\n\\')
    numbers = dict.fromkeys(["round_number", "example_id", "round_id", "attempt"], 1)
    written = str(annotated_game({"fen": board.fen(), "text": text, **numbers, **names}))
    game = chess.pgn.read_game(io.StringIO(written))
    assert list(game.mainline_moves()) == [move] and game.eval().white().score() == 25
    assert "It ends ) 1. a3" in written


def test_a_checkpoint_loads_without_the_database_or_the_store(lineal, sql, queen, depgpo, tmp_path):
    from transformers import AutoModelForCausalLM

    from lineal.models.queen.model import QueenModel
    from lineal.recipes.loading import revise_recipe

    for name in (queen, depgpo):
        lineal("export", name, tmp_path / name, "--format", "checkpoint")
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))
    assert AutoModelForCausalLM.from_pretrained(tmp_path / depgpo).num_parameters() > 0
    record = json.loads((tmp_path / queen / "lineage.json").read_text())
    assert [item["label"] for item in record["rounds"]] == ["Pawn-1", "Pawn-2", "Pawn-3"]
    [answer] = sql(f"""SELECT a.*, r.recipe FROM answers a JOIN rounds r ON r.id = round_id
                       JOIN metrics m USING (round_id, suite) JOIN experiments e ON e.head_id = r.id
                       WHERE e.name = '{queen}' AND m.name = 'no_mistake'
                       ORDER BY r.id, fen LIMIT 1""")
    greedy = revise_recipe(answer["recipe"], {"sampling.temperature": 0}).sampling
    assert QueenModel.load(tmp_path / queen).explain([answer["fen"]], [0], greedy)[0].text == answer["text"]


def test_nothing_is_replaced_unasked_and_a_folder_never(lineal, queen, tmp_path):
    (target := tmp_path / "mine.jsonl").write_text("mine")
    assert "--force" in lineal("export", queen, target, expect=2).stderr
    assert (
        "never replaced"
        in lineal("export", queen, tmp_path, "--format", "checkpoint", "--force", expect=2).stderr
    )
    assert "cannot be written" in lineal("export", queen, target / "below.jsonl", expect=2).stderr
    assert target.read_text() == "mine"
    count = lineal("export", queen, target, "--force", "--json").json["count"]
    assert len(target.read_text().splitlines()) == count > 0 and os.listdir(tmp_path) == [target.name]


def test_an_export_that_fails_leaves_the_old_file_and_nothing_else(lineal, queen, tmp_path, monkeypatch):
    def full_disk(connection, stored):
        yield "1. e4 *"
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(method, "pgn_games", full_disk)
    (target := tmp_path / "old.pgn").write_text("old")
    assert "No space left" in lineal("export", queen, target, "--force", expect=2).stderr
    monkeypatch.setenv("LINEAL_STORE", str(tmp_path / "no store"))
    assert (
        "missing from the store"
        in lineal("export", queen, tmp_path / "w", "--format", "checkpoint", expect=1).stderr
    )
    assert os.listdir(tmp_path) == [target.name] and target.read_text() == "old"


def test_a_format_that_does_not_apply_is_refused(lineal, queen, depgpo, tmp_path):
    for arguments, message in [
        ([queen, tmp_path / "a.txt"], "--format"),
        ([queen, tmp_path / "a", "--format", "atif"], "cannot be exported as atif"),
        ([depgpo, tmp_path / "a.pgn"], "cannot be exported as pgn"),
        ([f"{depgpo}@0", tmp_path / "a", "--format", "atif"], "nothing to export"),
        ([f"{queen}@1", tmp_path / "a.pgn", "--round", 2], "leave out --round"),
    ]:
        assert message in lineal("export", *arguments, expect=2).stderr
    assert not os.listdir(tmp_path)


def test_a_branch_has_the_rows_of_each_of_its_rounds(lineal, queen, depgpo, tmp_path):
    def rows(reference, *options):
        path = tmp_path / f"{reference}{len(options)}.jsonl"
        lineal("export", reference, path, *options)
        return [json.loads(line) for line in path.read_text().splitlines()]

    assert rows(f"{queen}@1", "--branch") == rows(f"{queen}@0") + rows(f"{queen}@1")
    games = lineal("export", f"{queen}@1", tmp_path / "all.pgn", "--branch", "--json").json
    assert (games["count"], games["rounds"]) == (len(rows(f"{queen}@Pawn-2", "--branch")), [0, 1])

    apart = rows(f"{depgpo}@0") + rows(f"{depgpo}@1")
    together = rows(depgpo, "--branch")
    assert all(part.items() <= row.items() for part, row in zip(apart, together, strict=True))
    assert [together[0][key] for key in ("round_number", "task", "weights", "reward")] == [0, "", [], None]
    lineal("export", depgpo, tmp_path / "all.parquet", "--branch")
    assert load(tmp_path / "all.parquet") == together
    lineal("export", depgpo, tmp_path / "atif", "--format", "atif", "--branch")
    assert [path.name for path in (tmp_path / "atif").iterdir()] == ["round-1"]
    lineal("export", depgpo, tmp_path / "weights", "--format", "checkpoint", "--branch", expect=2)
