"""Queen's side of `lineal.lineage.method`."""

from sqlalchemy import Connection

from lineal.db.queen import datasets
from lineal.db.queen.impact import count_evaluated
from lineal.db.rounds import Round
from lineal.lineage.method import ExportFormat
from lineal.lineage.queen.exclusions import excluded_contents, pin_exclusions
from lineal.lineage.queen.export import examples_of, pgn_games, samples_of
from lineal.lineage.queen.impact import find_leaks, find_uses
from lineal.lineage.queen.replay import REPLAYABLE, UNIT, QueenReplayer, replay_round, round_of
from lineal.methods.hashing import content_hash

__all__ = [
    "REPLAYABLE",
    "UNIT",
    "count_evaluated",
    "examples_of",
    "excluded_contents",
    "find_leaks",
    "find_uses",
    "pgn_games",
    "pin_exclusions",
    "replay_round",
    "round_of",
    "samples_of",
]

round_replayer = QueenReplayer
FORMATS = {"pgn": ExportFormat("pgn_games", "games", "Queen's examples as annotated games.", ending="\n\n")}


def dataset_hash(connection: Connection, stored: Round) -> str:
    imported = stored.number == 0 and stored.stored_recipe.get("start")
    return content_hash() if imported else datasets.dataset_hash(connection, stored.id)
