import io
from pathlib import Path

import chess.pgn
import pytest

from lineal.flows.queen_evaluation import evaluate
from lineal.models.queen.model import QueenModel
from tests import tiny
from tests.prefect_runs import artifacts, flow_run, last_measurement
from tests.standin import DOWN, StandIn

DATA = Path(__file__).parents[4] / "shared/data/chess"
SHORT = {"ladder.max_plies": 8, "ladder.openings": ["1. e4 e5"]}


@pytest.fixture
def no_weights(monkeypatch):
    """Call it to make any further loading of a model fail."""
    return lambda: monkeypatch.setattr(QueenModel, "load", None)


def values(report):
    return {
        (row["player"], row["positions"], name): figure["value"]
        for row in report["substantiation"]
        for name, figure in row["metrics"].items()
    }


def test_it_is_a_flow_run_with_a_report(queen, sql):
    found = evaluate(f"{queen}@1", only=["substantiation"], raw=True)
    run = flow_run(last_measurement(sql, queen))
    assert (run.name, run.state.is_completed()) == (f"{queen} evaluation of round 1", True)
    value = found.substantiation[0].metrics["no_mistake"].value
    assert f"| no_mistake | {value:.4g} |" in artifacts(run.id)["markdown"].data


def test_held_out_results_are_the_rounds_own_and_shadow_nothing(lineal, queen, no_weights):
    def stored():
        return lineal("status", queen, "--json").json["rounds"][1]["metrics"]

    before = stored()
    no_weights()
    report = lineal("eval", f"{queen}@Pawn-2", "--only", "substantiation", "--raw", "--json").json
    assert report["sets"] == [{"name": "general", "origin": "held out", "graded": 12, "left_out": 0}]
    after = stored()
    for name in ("legal", "no_mistake", "line_no_mistake"):
        assert after[f"eval/raw/general/{name}"] == after[name] == before[name]
        assert values(report)["raw", "general", name] == before[name]["value"]


def test_legal_and_checked_decoding_are_reported_apart_from_raw(lineal, queen):
    asked = ("eval", queen, "--only", "substantiation")
    raw, both = values(lineal(*asked, "--raw", "--json").json), values(lineal(*asked, "--json").json)
    assert {key: value for key, value in both.items() if key[0] not in ("legal_decoding", "checked")} == raw
    assert both["checked", "general", "legal"] == both["checked", "general", "true_sentences"] == 1
    assert both["raw", "general", "true_sentences"] < 1
    assert both["legal_decoding", "general", "legal"] > raw["raw", "general", "legal"]
    assert "legal decoding" in lineal(*asked, "--raw", "--legal").stdout


def test_positions_that_an_ancestor_trained_on_are_left_out(lineal, queen, sql, tmp_path):
    def example(number):
        where = f"experiment = '{queen}' AND round_number = {number}"
        return sql(f"SELECT fen FROM example_provenance WHERE {where} ORDER BY example_id")[0]["fen"]

    def counts(number, fens, expect=0):
        (path := tmp_path / "list.fen").write_text("\n".join(fens))
        asked = ("eval", f"{queen}@{number}", "--only", "substantiation", "--positions", path, "--json")
        result = lineal(*asked, "--raw", expect=expect)
        return (
            result.stderr if expect else [(item["graded"], item["left_out"]) for item in result.json["sets"]]
        )

    twin = chess.Board(example(0)).mirror().fen()
    assert counts(0, [twin, example(2), chess.STARTING_FEN]) == [(2, 1)]
    assert counts(2, [twin, example(2), chess.STARTING_FEN]) == [(1, 2)]
    assert "trained on every one" in counts(2, [twin], expect=2)


@pytest.mark.skipif(not DATA.exists(), reason="needs real puzzles and games")
def test_stockfish_scores_near_the_top_and_a_random_mover_far_below(lineal, queen):
    files = (
        "--puzzles",
        DATA / "puzzles/lichess_1992_official.csv",
        "--games",
        DATA / "pgn/lichess_2021-10_999.pgn",
    )
    settings = tiny.flags({"held_out.nodes": 10_000, "rules.line_plies": 3, "sampling.max_tokens": 1})
    asked = ("eval", queen, "--only", "substantiation", "--raw", "--references", "--count", 10)
    found = values(lineal(*asked, *files, *settings, "--json").json)
    for name in ("no_mistake", "line_no_mistake"):
        for positions, most in (("puzzles", 0.3), ("general", 0.7)):
            assert found["stockfish", positions, name] >= 0.9
            assert found["random_mover", positions, name] <= most


def test_the_rating_comes_from_stored_games(lineal, queen, sql, tmp_path, no_weights):
    pgn = tmp_path / "games.pgn"
    asked = ("eval", queen, "--only", "strength", "--legal", *tiny.flags(SHORT))
    report = lineal(*asked, "--pgn", pgn, "--json").json
    raw, legal = report["strength"]
    assert (raw["player"], legal["player"]) == ("raw", "legal_decoding")
    assert raw["rating"]["low"] < raw["rating"]["rating"] < raw["rating"]["high"]
    assert sum(raw["fallbacks"].values()) > sum(legal["fallbacks"].values())
    assert raw["at_ply_limit"] == sum(match["draws"] for match in raw["matches"]) > 0
    text = io.StringIO(pgn.read_text())
    games = list(iter(lambda: chess.pgn.read_game(text), None))
    assert len(games) == 16 and not any(game.errors for game in games)
    notes = [note for game in games[:8] for node in game.mainline() for note in node.comments]
    assert len(notes) == sum(raw["fallbacks"].values())

    no_weights()
    assert "would replace it" in lineal(*asked, "--pgn", pgn, expect=2).stderr
    assert lineal(*asked, "--json").json == report
    anchors = {
        f"ladder.opponents.{n}.rating": match["anchor"] + 100 for n, match in enumerate(raw["matches"])
    }
    assert "set `scale`" in lineal(*asked, *tiny.flags(anchors), expect=2).stderr
    moved = lineal(*asked, *tiny.flags(anchors | {"ladder.scale": "club scale"}), "--json").json["strength"][
        0
    ]
    assert moved["rating"]["rating"] == pytest.approx(raw["rating"]["rating"] + 100, abs=0.1)
    assert moved["rating"]["scale"] == "club scale"


def test_a_player_that_loses_every_game_gets_a_bound(lineal, queen, sql):
    # With one token it can only move at random.
    ladder = {"ladder.openings": ["1. e4 e5"], "sampling.max_tokens": 1}
    ladder |= {
        "ladder.opponents": [{"name": "one", "nodes": 2000, "rating": 2000}],
        "ladder.scale": "test scale",
    }
    (found,) = evaluate(f"{queen}@0", only=["strength"], overrides=ladder).strength
    assert (found.matches[0].losses, found.fallbacks["random"]) == (2, found.moves)
    assert str(found.rating).startswith("below")
    stored = lineal("status", queen, "--json").json["rounds"][0]["metrics"]["eval/raw/rating"]
    assert stored == {"value": None, "low": None, "high": found.rating.high, "count": 2}


def test_the_judge_is_paid_once_for_each_explanation(lineal, queen, sql):
    def script(call):
        return {0: None, 1: "Splendid!"}.get(call.number, "STRUCTURE: 4\nCONCEPTS: 2\nFLUENCY: 5")

    with StandIn(lambda call: script(call) if call.number < 5 else DOWN) as server:
        judge = server.settings(concurrency=1, retries=0).model_dump(exclude_defaults=True)
        asked = (
            "eval",
            queen,
            "--only",
            "coherence",
            "--judged",
            9,
            *tiny.flags({f"judge.{k}": v for k, v in judge.items()}),
        )
        assert "503" in lineal(*asked, expect=1).stderr
        server.script = script
        report = lineal(*asked, "--json").json
        assert "model-labelled by stand-in" in lineal(*asked).stdout
    assert (len(server.calls), len(server.probes)) == (9 + 1, 2)
    (found,) = report["coherence"]
    assert {name: (score["value"], score["count"]) for name, score in found["scores"].items()} == {
        "structure": (4, 7),
        "concepts": (2, 7),
        "fluency": (5, 7),
    }
    assert found["rejected"] == {"empty": 1, "unreadable": 1}
    linked = sql(
        "SELECT a.fen, c.messages::text AS prompt FROM answers a JOIN chat_calls c ON c.id = a.judge_call_id "
        f"WHERE a.round_id = {report['round_id']}"
    )
    assert len(linked) == 9 and all(row["fen"] in row["prompt"] for row in linked)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["queen@Curriculum-2"], "No finished round ends with"),
        (["queen", "--only", "coherence"], "needs a judge"),
        (["queen", "--puzzles", "missing.csv"], "missing.csv"),
        (["queen", "--set", "sampling.temperature=1"], "no effect on an evaluation"),
        (["queen", "--pgn", "no/folder/games.pgn"], "a folder that exists"),
        (["queen", "--only", "substantiation", "--pgn", "games.pgn"], "--only strength"),
        (
            ["queen", "--set", "ladder.scale=x", "--set", 'ladder.opponents.0.command=["no-engine"]'],
            "was not found",
        ),
    ],
)
def test_bad_input_is_refused_before_any_work(lineal, queen, no_weights, arguments, message):
    no_weights()
    assert message in lineal("eval", *arguments, expect=2).stderr


@pytest.mark.parametrize("option", ["--count", "--judged"])
def test_a_huge_count_is_refused(lineal, option):
    assert "not in the range" in lineal("eval", "queen", option, 2**63, expect=2).stderr
