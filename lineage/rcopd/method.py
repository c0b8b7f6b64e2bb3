"""RC-OPD's side of `lineal.lineage.method`."""

from sqlalchemy import Connection

from lineal.db.policy.tasks import demonstrations_hash
from lineal.db.rcopd.chains import chains_hash
from lineal.db.rcopd.problems import count_evaluated
from lineal.db.rounds import Round
from lineal.lineage.rcopd.contents import excluded_contents, pin_exclusions
from lineal.lineage.rcopd.export import examples_of, samples_of
from lineal.lineage.rcopd.impact import find_leaks, find_uses
from lineal.lineage.rcopd.replay import RCOPDReplayer, replay_round
from lineal.lineage.rcopd.why import stored_chain

__all__ = [
    "count_evaluated",
    "examples_of",
    "excluded_contents",
    "find_leaks",
    "find_uses",
    "pin_exclusions",
    "replay_round",
    "samples_of",
]

round_replayer = RCOPDReplayer
UNIT = "chain"
REPLAYABLE = ("algorithm.name", "algorithm.repairs", "algorithm.prefix_weight")


def round_of(connection: Connection, unit_id: int) -> int:
    return int(stored_chain(connection, unit_id).row.round_id)


def dataset_hash(connection: Connection, stored: Round) -> str:
    return (chains_hash if stored.number else demonstrations_hash)(connection, stored.id)
