"""A Queen round of any size, for the benchmarks of the store. It needs no model and no engine.

A pool of positions is mined by the real rules, over made-up evidence: scores and lines are random, and the
template teacher stands in for the model. A larger round goes through the pool again with another halfmove
clock, which changes no decision, but gives the engine's results new keys. After `CLOCKS` passes the positions
repeat. The rules cache how the last 4,096 moves, names and phrases are read. A pool of `POOL` positions has
many times more, so that no root is remembered from the pass before.
"""

import os
import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import chess
from sqlalchemy import Connection, func, insert

from lineal.db.experiments import create_experiment, open_round
from lineal.db.queen.decisions import write_decisions
from lineal.db.queen.samples import Drawn, read_samples, write_samples
from lineal.db.queen.searches import canonical, register_engine, write_searches
from lineal.db.rounds import Round, get_experiment, move_head, set_round
from lineal.db.sources import register_source
from lineal.db.tables import checkpoints, training_runs
from lineal.methods.hashing import content_hash
from lineal.methods.needs import settle
from lineal.methods.queen.decisions import Decision
from lineal.methods.queen.needs import Text
from lineal.methods.queen.positions import final_score, position_key
from lineal.methods.queen.rules import mine
from lineal.methods.queen.scores import Line, Lines, Score, Search
from lineal.methods.queen.teacher import TemplateSettings, teach
from lineal.recipes.queen import QueenRecipe
from lineal.workspace.database import database
from lineal.workspace.services import down

EXPERIMENT = "generated"
RECIPE = QueenRecipe(method="queen")
CLOCKS = 80
POOL = 5000
_POOL_CLOCK = 50  # A lower clock was reset by a capture or a pawn's move, and so is the same in every pass.
_ENGINE = ("engine", content_hash("random scores"), "random scores")
_SWITCHES = ("LINEAL_DATABASE_URL", "PREFECT_API_URL", "MLFLOW_TRACKING_URI", "LINEAL_STORE")


class Mined(NamedTuple):
    key: str
    chain: list[Decision]
    searches: dict[Search, Lines]


@contextmanager
def private_workspace(home: Path | None = None) -> Iterator[None]:
    """A workspace that shares no service. Without a `home` it is removed afterwards."""
    with tempfile.TemporaryDirectory(prefix="lineal-benchmark-") as folder:
        for name in _SWITCHES:
            os.environ.pop(name, None)
        os.environ["LINEAL_HOME"] = str(home or Path(folder, "workspace"))
        try:
            yield
        finally:
            down()


def _positions() -> Iterator[str]:
    rng = random.Random(0)
    while True:
        board = chess.Board()
        for ply in range(60):
            board.push(rng.choice(list(board.legal_moves)))
            if final_score(board):
                break
            if ply >= 10 and ply % 5 == 0:
                yield f"{board.epd()} {_POOL_CLOCK} {board.fullmove_number}"


def _made_up_lines(fen: str, wanted: int) -> Lines:
    board, lines = chess.Board(fen), []
    rng = random.Random(board.epd())
    legal, cp = list(board.legal_moves), round(rng.gauss(0, 35))
    rng.shuffle(legal)
    for rank, first in enumerate(legal[:wanted]):
        line = board.copy()
        line.push(first)
        while len(line.move_stack) < 8 and (replies := list(islice(line.legal_moves, 4))):
            line.push(rng.choice(replies))
        lines.append(Line(Score(cp=cp - 10 * rank), tuple(move.uci() for move in line.move_stack)))
    return tuple(lines)


def _mine(fen: str) -> Mined:
    searches: dict[Search, Lines] = {}

    def search(need: Search) -> Lines:
        if (key := canonical(need)) not in searches:
            searches[key] = _made_up_lines(need.fen, need.lines)
        return searches[key]

    def explain(need: Text) -> str:
        lines = _made_up_lines(need.fen, 3)
        return teach(chess.Board(need.fen), lines, TemplateSettings(sentences=12, line_plies=8), 0).text()

    providers = {
        Search: lambda needs: [search(need) for _, need in needs],
        Text: lambda needs: [explain(need) for _, need in needs],
    }
    (chain,) = settle([mine(fen, RECIPE.context())], providers)
    assert chain is not None
    return Mined(position_key(chess.Board(fen)), chain, searches)


def mined_pool(positions: int) -> list[Mined]:
    """They are shuffled, since neighbours from one game would have many sentences in common."""
    fens = list(islice(_positions(), positions))
    random.Random(0).shuffle(fens)
    return [_mine(fen) for fen in fens]


def _with_clock(mined: Mined, clock: int) -> Mined:
    def moved(fen: str) -> str:
        fields = fen.split(" ")
        if (old := int(fields[4])) >= _POOL_CLOCK:
            fields[4] = str(old - _POOL_CLOCK + clock)
        return " ".join(fields)

    chain = [
        replace(root, fen=moved(root.fen), children=[replace(c, fen=moved(c.fen)) for c in root.children])
        for root in mined.chain
    ]
    searches = {search._replace(fen=moved(search.fen)): lines for search, lines in mined.searches.items()}
    return Mined(mined.key, chain, searches)


def shards_of(pool: list[Mined], roots: int) -> Iterator[list[Mined]]:
    """Shards with exactly `roots` roots in all, counting those made by recursion."""
    shard: list[Mined] = []
    for number in count():
        mined = pool[number % len(pool)]
        if len(mined.chain) <= roots:
            roots -= len(mined.chain)
            shard.append(_with_clock(mined, number // len(pool) % CLOCKS))
        if len(shard) == RECIPE.round.shard or not roots:
            yield shard
            shard = []
        if not roots:
            return


@dataclass
class GeneratedRound:
    """Round 1 of a new experiment. Its checkpoints are names without files."""

    round: Round
    engine_id: int
    source_id: int
    stored: int = 0

    @classmethod
    def open(cls) -> "GeneratedRound":
        with database().begin() as connection:
            if create_experiment(connection, EXPERIMENT, RECIPE, {}) is None:
                raise SystemExit("This workspace has a generated round already. Give a new folder.")
            _close(connection, _open(connection))
            source = register_source(connection, "custom", content_hash("random games"), "random games")
            return cls(_open(connection), register_engine(connection, *_ENGINE[1:]), source)

    def store(self, shard: list[Mined]) -> None:
        """The writers and the transactions of a live shard."""
        numbers, self.stored = range(self.stored, self.stored + len(shard)), self.stored + len(shard)
        drawn = (Drawn(mined.chain[0].fen, mined.key, self.source_id) for mined in shard)
        with database().begin() as connection:
            write_samples(connection, self.round.id, "roots", drawn)
        with database().begin() as connection:
            results = {search: lines for mined in shard for search, lines in mined.searches.items()}
            write_searches(connection, self.engine_id, results)
        with database().begin() as connection:
            rows = read_samples(connection, self.round.id, "roots", numbers)
            chains = [(row.id, mined.chain) for row, mined in zip(rows, shard, strict=True)]
            write_decisions(connection, self.round.id, chains)

    def close(self, dataset_hash: str) -> None:
        with database().begin() as connection:
            set_round(connection, self.round.id, dataset_hash=dataset_hash)
            _close(connection, self.round)


def _open(connection: Connection) -> Round:
    return open_round(connection, get_experiment(connection, EXPERIMENT), RECIPE, [_ENGINE])[0]


def _close(connection: Connection, this: Round) -> None:
    run = insert(training_runs).values(round_id=this.id, name="round", start_id=this.start_id)
    made = insert(checkpoints).values(
        round_id=this.id,
        training_run_id=connection.scalar(run.returning(training_runs.c.id)),
        parent_id=this.start_id,
        label=f"Pawn-{this.number + 1}",
        content_hash=content_hash(this.number),
    )
    checkpoint = connection.scalar(made.returning(checkpoints.c.id))
    set_round(connection, this.id, state="done", checkpoint_id=checkpoint, finished_at=func.clock_timestamp())
    move_head(connection, this.experiment_id, this.parent_id, this.id, "advanced")
