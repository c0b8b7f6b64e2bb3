"""Queen's rounds on real Postgres, Prefect, MLflow and Stockfish."""

import random

import chess
import chess.pgn
import pytest

from lineal.flows.session import prefect_session
from lineal.lineage.queen.why import why
from lineal.methods.needs import settle
from lineal.methods.queen.grading import allows_mistake, seems_to_allow_mistake
from lineal.methods.queen.positions import position_key
from lineal.methods.queen.scores import Search
from lineal.recipes.queen import EngineSettings
from lineal.tasks.queen.searches import stored_engine
from lineal.workspace.mirror import mlflow_client
from tests import tiny
from tests.lc0_networks import write_tower
from tests.prefect_runs import artifacts


def random_game(chance, plies):
    board = chess.Board()
    while len(board.move_stack) < plies and not board.is_game_over():
        board.push(chance.choice(list(board.legal_moves)))
    return board


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("chess"), random.Random(0)
    games = [chess.pgn.Game.from_board(random_game(chance, 30)) for _ in range(40)]
    (folder / "games.pgn").write_text("\n\n".join(map(str, games)))
    rows = ["PuzzleId,FEN,Moves,Rating"]
    for number in range(60):
        board = random_game(chance, 22)
        moves = [board.pop().uci() for _ in range(2)][::-1]
        rows.append(f"p{number:04},{board.fen()},{' '.join(moves)},1500")
    (folder / "puzzles.csv").write_text("\n".join(rows))
    return folder


@pytest.fixture(scope="module")
def mixed(lineal, files):
    """Its encoder is a convolutional Lc0 network, whose file is gone after the run."""
    network = write_tower(files / "net.pb.gz", blocks=1)
    given = ("--games", files / "games.pgn", "--puzzles", files / "puzzles.csv")
    settings = tiny.QUEEN | {"encoder.kind": "lc0", "encoder.path": str(network)}
    lineal("run", "queen-smoke", "--name", "from-files", "--rounds", 2, *given, *tiny.flags(settings))
    network.unlink()
    return "from-files"


def test_each_round_makes_the_next_pawn_from_the_one_before(queen, lineal, sql):
    status = lineal("status", queen, "--json").json
    assert status["head"]["label"] == "Pawn-3"
    assert [(item["number"], item["state"]) for item in status["rounds"]] == [
        (0, "done"),
        (1, "done"),
        (2, "done"),
    ]
    assert len({item["dataset_hash"] for item in status["rounds"]}) == 3
    rows = sql(f"SELECT * FROM checkpoint_lineage WHERE experiment = '{queen}' ORDER BY checkpoint_id")
    assert [row["label"] for row in rows] == ["Expert", "Curriculum-2", "Pawn-1", "Pawn-2", "Pawn-3"]
    assert [row["parent_id"] for row in rows[2:]] == [row["checkpoint_id"] for row in rows[1:-1]]
    assert {row["encoder_id"] for row in rows[1:]} == {rows[0]["checkpoint_id"]}
    assert "random mover" in lineal("status", queen).stdout


def test_the_funnel_accounts_for_every_root_and_every_sample_has_one(queen, sql):
    rows = sql(f"""
        SELECT (SELECT sum(roots) FROM round_funnel f WHERE f.round_id = r.round_id) AS funnel,
               (SELECT count(*) FROM roots t WHERE t.round_id = r.round_id) AS roots,
               (SELECT count(*) FROM roots t WHERE t.round_id = r.round_id AND outcome <> 'recursed') AS ends,
               (SELECT count(*) FROM samples s WHERE round_id = r.round_id AND purpose = 'roots') AS samples,
               (SELECT roots FROM round_funnel f WHERE f.round_id = r.round_id AND outcome = 'kept') AS kept,
               (SELECT count(*) FROM example_provenance p WHERE p.round_id = r.round_id) AS examples
        FROM experiment_rounds r WHERE experiment = '{queen}'""")
    assert len(rows) == 3
    for row in rows:
        assert (
            row["funnel"] == row["roots"]
            and row["ends"] == row["samples"]
            and row["kept"] == row["examples"] > 0
        )


def test_held_out_positions_never_become_examples(queen, sql):
    of_queen = f"round_id IN (SELECT round_id FROM experiment_rounds WHERE experiment = '{queen}')"

    def keys(table, condition):
        return {
            position_key(chess.Board(row["fen"])) for row in sql(f"SELECT fen FROM {table} WHERE {condition}")
        }

    held = keys("samples", f"{of_queen} AND purpose = 'held_out'")
    assert len(held) == 12
    assert not held & (keys("roots", of_queen) | keys("samples", f"{of_queen} AND purpose <> 'held_out'"))


def test_decisive_sources_give_only_positions_where_a_mistake_is_possible(queen, lineal, sql):
    decisive = {"sources.decisive": True, "sources.shares.own_games": 0, "engine.nodes": 100}
    lineal("fork", queen, "decisive", "--at", 0, *tiny.flags(decisive))
    lineal("run", "--name", "decisive", "--rounds", 1)

    def verdicts(experiment, rule):
        rows = sql(f"""
            SELECT fen FROM samples JOIN experiment_rounds USING (round_id)
            WHERE experiment = '{experiment}' AND round_number = 1 AND purpose = 'roots'""")
        with stored_engine(EngineSettings()) as engine:
            return settle([rule(row["fen"], 100) for row in rows], {Search: engine.provide})

    assert verdicts("decisive", seems_to_allow_mistake) == [True] * tiny.QUEEN["round.roots"]
    assert not all(verdicts(queen, seems_to_allow_mistake))
    assert sum(verdicts("decisive", allows_mistake)) > 1.5 * sum(verdicts(queen, allows_mistake))


def test_examples_lead_back_to_their_game_ply_or_puzzle(mixed, files, sql):
    rows = sql(f"SELECT * FROM example_provenance WHERE experiment = '{mixed}' AND round_number = 2")
    assert {row["source_kind"] for row in rows} == {"games", "puzzles", "endgames", "own_games"}
    assert {(row["generated_by"], row["trained_into"]) for row in rows} == {("Pawn-2", "Pawn-3")}
    with (files / "games.pgn").open() as file:
        games = list(iter(lambda: chess.pgn.read_game(file), None))
    puzzles = {
        line.split(",")[0]: line.split(",") for line in (files / "puzzles.csv").read_text().splitlines()
    }
    for row in rows:
        if row["source"] == "games.pgn":
            assert (
                list(games[int(row["record_id"]) - 1].mainline())[row["ply"]].parent.board().fen()
                == row["sampled_fen"]
            )
        elif row["source"] == "puzzles.csv":
            board = chess.Board(puzzles[row["record_id"]][1])
            board.push_uci(puzzles[row["record_id"]][2].split()[0])
            assert board.fen() == row["sampled_fen"]


def test_why_follows_an_own_game_to_the_record_where_it_began(mixed, lineal, sql):
    rows = sql(f"""
        SELECT t.id, g.start_fen, g.moves FROM roots t JOIN samples s ON s.id = t.sample_id
        JOIN experiment_rounds r ON r.round_id = t.round_id LEFT JOIN games g ON g.id = s.game_id
        WHERE experiment = '{mixed}' AND round_number > 0 AND t.depth = 0 ORDER BY t.id""")
    found = {row["id"]: why(root_id=row["id"]) for row in rows}
    began = {}
    for row in rows:
        source, start = found[row["id"]].source, found[row["id"]].game_began_at
        assert (start is not None) == (source.kind == "own_games")
        if start:
            board = chess.Board(start.fen)
            for move in row["moves"][: source.ply]:
                board.push_uci(move)
            assert board.fen() == source.fen
            assert start in [other.source for other in found.values()]
            began[start.kind] = row["id"], start
    root_id, start = began.get("games") or began["puzzles"]
    shown = lineal("why", "--root", root_id).stdout.partition("That game began at")[2]
    assert all(part in shown for part in (start.name, start.record_id, start.fen, start.sha256))
    assert lineal("why", "--root", root_id, "--json").json["game_began_at"]["record_id"] == start.record_id


def test_rounds_with_a_convolutional_encoder_replay(mixed, lineal):
    assert lineal("replay", mixed, "--json").json["mismatches"] == 0


def test_ids_link_postgres_prefect_and_mlflow(queen, sql):
    from prefect import get_client

    (row,) = sql(f"SELECT * FROM checkpoint_lineage WHERE experiment = '{queen}' AND label = 'Pawn-2'")
    with prefect_session(), get_client(sync_client=True) as prefect:
        flow_run = prefect.read_flow_run(row["prefect_flow_run_id"])
    assert (flow_run.name, flow_run.state.is_completed()) == (f"{queen} round 1", True)
    report = artifacts(flow_run.id)["markdown"].data
    funnel = sql(f"SELECT outcome, roots FROM round_funnel WHERE round_id = {row['round_id']}")
    assert funnel and all(f"| roots | {one['outcome']} | {one['roots']} |" in report for one in funnel)
    assert "| no_mistake |" in report and f"/#/runs/{row['mlflow_run_id']})" in report
    mlflow = mlflow_client()
    run, version = mlflow.get_run(row["mlflow_run_id"]), mlflow.get_model_version_by_alias(queen, "pawn-2")
    assert run.data.tags["prefect.flow_run_id"] == str(flow_run.id)
    assert run.data.tags["lineal.round_id"] == str(row["round_id"]) and "no_mistake" in run.data.metrics
    assert [point.step for point in mlflow.get_metric_history(run.info.run_id, "loss")] == [1, 2, 3, 4, 5, 6]
    assert (version.run_id, version.tags["lineal.checkpoint_id"]) == (
        run.info.run_id,
        str(row["checkpoint_id"]),
    )


def test_a_rollback_keeps_the_old_round_whole_and_the_next_run_makes_a_new_one(mixed, lineal, sql):
    def head_in_mlflow():
        return int(mlflow_client().get_model_version_by_alias(mixed, "head").tags["lineal.checkpoint_id"])

    _, first, old = lineal("status", mixed, "--json").json["rounds"]
    examples = f"SELECT * FROM example_provenance WHERE round_id = {old['id']} ORDER BY example_id"
    before = sql(examples)
    assert lineal("rollback", mixed, "--to", 1, "--json").json["head"]["label"] == "Pawn-2"
    assert head_in_mlflow() == first["checkpoint_id"]
    assert "pawn-3" not in mlflow_client().get_registered_model(mixed).aliases
    new = lineal("run", "queen-smoke", "--name", mixed, "--rounds", 2, "--json").json["rounds"][2]
    assert (new["number"], new["attempt"]) == (2, 2) and new["dataset_hash"] != old["dataset_hash"]
    assert head_in_mlflow() == new["checkpoint_id"] and all(row["on_head_branch"] for row in before)
    assert sql(examples) == [row | {"on_head_branch": False} for row in before]
    assert sql(f"SELECT 1 FROM example_provenance WHERE round_id = {new['id']} AND source = 'games.pgn'")
    branches = sql(
        f"SELECT round_id, on_head_branch FROM experiment_rounds "
        f"WHERE experiment = '{mixed}' AND round_number = 2 ORDER BY 1"
    )
    assert [tuple(row.values()) for row in branches] == [(old["id"], False), (new["id"], True)]


def test_a_round_that_keeps_too_little_stops_and_resumes_to_the_same_dataset(queen, lineal):
    strict = tiny.flags(tiny.QUEEN | {"rules.at_limit": "discard", "rules.depth": 0})
    lineal("run", "queen-smoke", "--name", "barren", "--rounds", 0, *strict)
    failed = lineal("run", "--name", "barren", "--rounds", 1, "--set", "round.least_yield=1", expect=1)
    assert "depth_limit" in failed.stderr and "head stays" in failed.stderr
    status = lineal("status", "barren", "--json").json
    assert status["head"]["label"] == "Pawn-1" and status["rounds"][1]["state"] == "stopped"
    assert (
        status["rounds"][0]["dataset_hash"]
        == lineal("status", queen, "--json").json["rounds"][0]["dataset_hash"]
    )
    assert (
        "unfinished"
        in lineal("run", "--name", "barren", "--rounds", 1, "--set", "rules.depth=1", expect=2).stderr
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["queen-smok"], "queen-smoke"),
        (["queen-smoke", "--set", "round.rots=5"], "did you mean round.roots"),
        (["queen-smoke", "--set", "round.roots=many"], "round.roots"),
        (["queen-smoke", "--games", "absent.pgn"], "absent.pgn"),
        (["queen-smoke", "--tasks", "."], "--tasks does not apply"),
        (["queen-smoke", "--set", "engine.path=/absent/stockfish"], "/absent/stockfish"),
        (["queen-smoke", "--set", "sources.endgames=[]"], "nothing to draw"),
        (["queen-smoke", "--set", "merger.kind=absent:merger"], "cannot be loaded"),
        (["queen-smoke", "--set", "bridge.heads=5"], "5"),
        (["queen-smoke", "--name", "no spaces"], "cannot name"),
    ],
)
def test_bad_input_is_one_message_before_any_work(lineal, sql, arguments, message):
    before = sql("SELECT count(*) FROM experiments")
    result = lineal("run", *arguments, expect=2)
    assert message in result.stderr and len(result.stderr.strip().splitlines()) == 1
    assert sql("SELECT count(*) FROM experiments") == before


def test_sql_is_read_only(queen, lineal):
    for statement in ("DELETE FROM events", "COMMIT; DELETE FROM events", "SET TRANSACTION READ WRITE"):
        lineal("sql", statement, expect=2)
    assert lineal("sql", "SELECT 1 AS id, 2 AS id, '50%' AS text", "--json").json == [
        {"id": 1, "id_2": 2, "text": "50%"}
    ]


def test_a_misspelt_gate_metric_is_refused_before_the_round(queen, lineal):
    lineal("fork", queen, "misspelt", "--at", 0, "--set", "gate.enabled=true", "--set", "gate.metric=legl")
    assert "It has: " in lineal("run", "--name", "misspelt", "--rounds", 1, expect=2).stderr
