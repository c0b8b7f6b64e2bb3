import itertools
import os
import random
import signal
import subprocess
import sys
import time

import chess
import chess.engine
import psutil
import pytest

from lineal.environments.chess.endgames import endgames
from lineal.environments.chess.stockfish import EnginePool, completed_lines, find_stockfish
from lineal.methods.errors import InputError, Outage
from lineal.methods.queen.scores import Line, Score, Search

ITALIAN = "r1bqk1nr/pppp1ppp/2n5/2b1p3/2B1P3/5N2/PPPP1PPP/RNBQK2R w KQkq - 4 4"
START = Search(chess.STARTING_FEN, 200)


@pytest.fixture(scope="module")
def pool():
    with EnginePool(find_stockfish(None), 2) as pool:
        yield pool


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def children():
    return set(psutil.Process().children(recursive=True))


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_wrong_path_is_an_error_and_not_a_fallback(tmp_path, monkeypatch):
    real = find_stockfish(None)
    (tmp_path / "text").write_text("")
    monkeypatch.setenv("LINEAL_STOCKFISH", str(tmp_path / "absent"))
    with pytest.raises(InputError, match=r"LINEAL_STOCKFISH.*does not exist"):
        find_stockfish(None)
    with pytest.raises(InputError, match="not an executable file"):
        find_stockfish(str(tmp_path / "text"))
    assert find_stockfish(str(real)) == real


def test_a_program_that_is_no_engine_is_refused_at_once(tmp_path):
    with pytest.raises(InputError, match="does not work as a UCI engine: it ended"):
        EnginePool(script(tmp_path / "hello", "echo hello"))


def test_identity_follows_the_content_of_the_binary(pool, tmp_path):
    (tmp_path / "link").symlink_to(find_stockfish(None))
    wrapper = script(tmp_path / "wrapper", f'exec "{find_stockfish(None)}"')
    with EnginePool(tmp_path / "link") as moved, EnginePool(wrapper) as other:
        assert moved.identity == pool.identity != other.identity
    assert pool.name.startswith("Stockfish")


def test_results_depend_on_neither_order_nor_workers(pool):
    fens = [ITALIAN, *itertools.islice(endgames(["KPvKP", "KQRPPvKRBNP"], 1), 20)]
    searches = [Search(fen, nodes, lines) for fen in fens for nodes, lines in [(1000, 1), (300, 3)]]
    searches += [Search(ITALIAN, 100_000), searches[0]]
    expected = dict(zip(searches, pool.search(searches), strict=True))
    random.Random(0).shuffle(searches)
    with EnginePool(find_stockfish(None), 1) as single:
        assert single.search(searches) == [expected[search] for search in searches]


def test_lines_are_those_that_a_search_to_a_fixed_depth_gives(pool):
    [lines] = pool.search([Search(ITALIAN, 2000, 3)])
    by_depth = []
    with chess.engine.SimpleEngine.popen_uci(str(find_stockfish(None))) as engine:
        engine.configure({"Hash": 1})
        for depth in range(2, 10):
            infos = engine.analyse(
                chess.Board(ITALIAN), chess.engine.Limit(depth=depth), multipv=3, game=depth
            )
            by_depth.append([(i["score"].relative.score(), i["pv"][0].uci()) for i in infos])
    assert [(line.score.cp, line.moves[0]) for line in lines] in by_depth


def test_one_node_still_scores_every_legal_move(pool):
    board = chess.Board("4k3/8/8/8/8/8/8/QQ2K3 b - - 0 1")
    [lines] = pool.search([Search(board.fen(), 1, 500)])
    assert sorted(line.moves[0] for line in lines) == sorted(move.uci() for move in board.legal_moves)
    assert all(line.score.win_rate < 0.1 for line in lines)
    assert [line.score.order for line in lines] == sorted((line.score.order for line in lines), reverse=True)


def test_scores_are_for_the_side_to_move(pool):
    fens = [
        "7K/8/6k1/8/8/8/8/r7 b - - 0 1",
        "6K1/8/6k1/8/8/8/8/r7 b - - 0 1",
        "7K/8/6k1/8/8/8/8/r7 w - - 0 1",
    ]
    scores = [lines[0].score for lines in pool.search([Search(fen, 1000) for fen in fens])]
    assert scores == [Score(mate=1), Score(mate=1), Score(mate=-1)]


def test_finished_games_and_impossible_positions_reach_no_engine(pool):
    finished = {
        "R5k1/8/6K1/8/8/8/8/8 b - - 0 1": Score(mate=0),
        "7k/5Q2/6K1/8/8/8/8/8 b - - 0 1": Score(cp=0),
        "7k/8/6K1/8/8/8/8/R7 b - - 100 90": Score(cp=0),
    }
    assert pool.search([Search(fen, 100, 3) for fen in finished]) == [
        (Line(s, ()),) for s in finished.values()
    ]
    with pytest.raises(InputError, match="is impossible"):
        pool.search([START, Search("8/8/8/8/8/8/8/R3K3 w - - 0 1", 100)])
    assert pool.search([START])[0][0].moves
    assert pool.search([]) == []
    assert pool.restarts == 0


def test_bounds_and_the_interrupted_iteration_are_not_used():
    def info(depth, rank, score, nodes, move):
        return f"info depth {depth} seldepth 9 multipv {rank} score {score} nodes {nodes} time 1 pv {move}\n"

    done = info(4, 1, "cp 30", 60, "e2e4") + info(4, 2, "cp 20", 60, "d2d4")
    progress = info(5, 1, "cp 90", 80, "a2a3") + info(5, 2, "cp 80", 80, "e2e4")
    stopped = info(5, 1, "cp 95 lowerbound", 100, "a2a3") + info(4, 2, "cp 20", 100, "d2d4")
    expected = (Line(Score(cp=30), ("e2e4",)), Line(Score(cp=20), ("d2d4",)))
    assert completed_lines(done + progress + stopped + "bestmove a2a3", 2, 100) == expected
    assert completed_lines(done, 2, 100) == expected
    assert completed_lines(info(1, 1, "cp 0", 3, "a2a3"), 1, 1) is None


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["crash", "hang"])
def test_a_crashed_or_hung_engine_is_replaced(pool, fault):
    expected, before = pool.search([START]), children()
    with EnginePool(find_stockfish(None), 1, patience=2) as fragile:
        assert children() == before, "a known engine starts only to search"
        fragile.search([START])
        [engine] = [child for child in children() - before if "stockfish" in child.name()]
        engine.send_signal(fault)
        assert fragile.search([START]) == expected
        assert fragile.restarts == 1
    assert children() == before


def test_an_engine_that_keeps_failing_is_an_outage_and_the_pool_recovers(tmp_path):
    program = script(tmp_path / "engine", f'exec "{find_stockfish(None)}"')
    before = children()
    with EnginePool(program, 1, error_budget=2) as fragile:
        fragile.search([START])
        working = program.read_text()
        script(program, "exit 1")
        [engine] = [child for child in children() - before if "stockfish" in child.name()]
        engine.kill()
        with pytest.raises(Outage, match="failed 3 times in one batch, last on rnbqkbnr"):
            fragile.search([START])
        program.write_text(working)
        assert fragile.search([START])[0][0].moves


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=["killed", "interrupted"])
def test_no_process_outlives_python(ending):
    code = (
        "import signal; from lineal.environments.chess.stockfish import *\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "pool = EnginePool(find_stockfish(None)); print(flush=True)\n"
        f"pool.search([Search({ITALIAN!r}, 10**9)])"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as run:
        run.stdout.readline()
        started = psutil.Process(run.pid).children(recursive=True)
        # A stopped engine cannot notice that its input has closed.
        [engine] = [child for child in started if "stockfish" in child.name()]
        engine.suspend()
        time.sleep(0.1)
        os.kill(run.pid, ending)
    deadline = time.monotonic() + 10
    while any(map(alive, started)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not any(map(alive, started))
