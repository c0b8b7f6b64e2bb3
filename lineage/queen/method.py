"""Queen's side of `lineal.lineage.method`."""

from lineal.lineage.queen.export import examples_of, pgn_games
from lineal.lineage.queen.impact import count_evaluated, find_leaks, find_uses
from lineal.lineage.queen.replay import REPLAYABLE, UNIT, replay_round, round_of

__all__ = [
    "REPLAYABLE",
    "UNIT",
    "count_evaluated",
    "examples_of",
    "find_leaks",
    "find_uses",
    "pgn_games",
    "replay_round",
    "round_of",
]
