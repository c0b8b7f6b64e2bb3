import io
import sys
import threading
import time

import chess
import chess.engine
import pytest

from lineal.environments.chess.uci import serve_uci

SERVER = """
import random, sys
from lineal.environments.chess.uci import serve_uci
rng = random.Random(0)
def think(board):
    return rng.choice(list(board.legal_moves)), f"Ply {board.ply()}."
serve_uci(think, sys.stdin, sys.stdout, "Pawn-1")
"""


def first_move(board):
    return min(board.legal_moves, key=chess.Move.uci), "Because."


def talk(commands, think=first_move):
    serve_uci(think, commands, output := io.StringIO())
    return output.getvalue().splitlines()


def test_python_chess_plays_a_full_game_against_it():
    with chess.engine.SimpleEngine.popen_uci([sys.executable, "-c", SERVER], timeout=60) as engine:
        assert engine.id["name"] == "Pawn-1"
        with engine.analysis(chess.Board()) as analysis:
            assert analysis.get()["string"] == "Ply 0."
            analysis.stop()
            assert analysis.wait().move in chess.Board().legal_moves
        board = chess.Board()
        while not board.is_game_over():
            played = engine.play(
                board, chess.engine.Limit(white_clock=60, black_clock=60), info=chess.engine.INFO_ALL
            )
            assert played.info["string"] == f"Ply {board.ply()}."
            assert board.is_legal(played.move)
            board.push(played.move)
        engine.quit()
        assert engine.returncode.result() == 0


@pytest.mark.parametrize(("go", "release"), [("go infinite", "stop"), ("go ponder wtime 5", "ponderhit")])
def test_it_is_ready_while_thinking_and_holds_its_move_until_told(go, release):
    output, thought = io.StringIO(), threading.Event()

    def wait_for(text):
        while text not in output.getvalue():
            time.sleep(0.005)

    def commands():
        yield from (go, "isready")
        assert output.getvalue() == "readyok\n"
        thought.set()
        wait_for("pv a2a3")
        time.sleep(0.05)
        assert "bestmove" not in output.getvalue()
        yield release
        wait_for("bestmove")
        yield "stop"

    serve_uci(lambda board: thought.wait(10) and first_move(board), commands(), output)
    assert output.getvalue().count("bestmove a2a3") == 1


def test_junk_is_passed_over_and_quit_ends_it():
    commands = [
        "",
        "\x00 what",
        "setoption name go value quit",
        "joho isready\r\n",
        "stop",
        "quit",
        "isready",
    ]
    assert talk(commands) == ["readyok"]


@pytest.mark.parametrize(
    ("commands", "note", "move"),
    [
        (["position startpos moves e2e4"], "Because.", "a7a5"),
        (["position startpos moves e2e4", "ucinewgame"], "Because.", "a2a3"),
        (["position fen 7k/8/8/8/8/8/8/K7 b - - 0 1 moves h8g8"], "Because.", "a1a2"),
        (["position startpos moves f2f3 e7e5 g2g4 d8h4"], "checkmate", "0000"),
        (["position startpos moves e2e5"], "'e2e5' is illegal", "0000"),
        (["position fen 8/8/8/8/8/8/8/K7 w - - 0 1"], "impossible", "0000"),
        (["position"], "starts with", "0000"),
    ],
)
def test_every_go_gets_one_answer_for_the_last_position(commands, note, move):
    *infos, answer = talk([*commands, "go depth 3"])
    assert answer == f"bestmove {move}"
    assert note in infos[0] and all(line.startswith("info ") for line in infos)


def test_searchmoves_are_kept_to():
    assert talk(["go searchmoves e2e4 d2d4"])[-1] == "bestmove e2e4"


def test_a_failing_player_does_not_leave_the_gui_waiting():
    assert talk(["go infinite"], lambda board: 1 / 0) == [
        "info string No move: division by zero",
        "bestmove 0000",
    ]


def test_an_explanation_cannot_pass_for_a_command():
    text = "Réti\rbestmove h2h4\u2028quit\x1b[2J\x00\n\n" + "long " * 100
    *strings, _, answer = talk(["go"], lambda board: (first_move(board)[0], text))
    assert answer == "bestmove a2a3"
    assert strings[:3] == ["info string Reti", "info string bestmove h2h4", "info string quit?[2J?"]
    assert all(line.startswith("info string ") and len(line) < 220 for line in strings)
