import importlib
from contextlib import contextmanager

import pytest
from sqlalchemy import text

from lineal.workspace.database import database
from tests.standin import StandIn
from tests.tiny import flags

GAMES = {
    "https://example.org/first": "e4 e5 Nf3 Nc6 Bb5 a6 Ba4 Nf6 O-O Be7 Re1 b5",
    "https://example.org/second": "d4 d5 c4 e6 Nc3 Nf6 Bg5 Be7 e3 O-O Nf3 h6",
}


@pytest.fixture
def edited(monkeypatch):
    """Makes commands see these edits, which are never committed. Each must change a row."""

    def edit(*statements):
        @contextmanager
        def reading():
            with database().connect() as connection:
                for statement in statements:
                    assert connection.execute(text(statement)).rowcount > 0, statement
                yield connection

        for module in ("replay", "impact", "export", "fork"):
            monkeypatch.setattr(importlib.import_module(f"lineal.lineage.{module}"), "reading", reading)

    return edit


@pytest.fixture(scope="session")
def games(tmp_path_factory):
    path = tmp_path_factory.mktemp("games") / "two games.pgn"
    path.write_text("".join(f'[Site "{url}"]\n\n{moves} *\n\n' for url, moves in GAMES.items()))
    return path


def _merged(call):
    """Names the best move, or for some positions says something else."""
    if len(call.prompt) % 4 == 0:
        return "I would rather not."
    move = call.prompt.rpartition("The best move is ")[2].rstrip(".")
    fields = {"BEST_MOVE": move, "CRITICAL_LINE": move, "PROMISING_MOVES": move, "EVALUATION": "+0.00"}
    return "\n".join(
        f"{name}: {value}" for name, value in {"ANALYSIS": "A Quiet Étude (50%).", **fields}.items()
    )


@pytest.fixture(scope="session")
def mixed(lineal, queen, games):
    """A fork of `queen` at round 1, whose round 2 draws on `games` too, and has a chat model merge."""
    with StandIn(_merged) as server:
        settings = {
            "merger.kind": "chat",
            "merger.chat.model": "stand-in",
            "merger.chat.base_url": server.url,
            "sources.games": [str(games)],
            "sources.per_game": 4,
            "sources.shares.own_games": 4,
            "rules.filter_margin": 1,
        }
        lineal("fork", queen, "mixed", "--at", 1, *flags(settings))
        lineal("run", "--name", "mixed", "--rounds", 2)
    return "mixed"
