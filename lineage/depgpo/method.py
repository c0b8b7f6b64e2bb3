"""DepGPO's side of `lineal.lineage.method`."""

from sqlalchemy import Connection

from lineal.db.depgpo.epochs import epoch_hash
from lineal.db.depgpo.impact import count_evaluated
from lineal.db.depgpo.imports import import_hash
from lineal.db.depgpo.listings import group_of
from lineal.db.policy.evaluations import evaluation_hash
from lineal.db.policy.tasks import demonstrations_hash
from lineal.db.rounds import Round
from lineal.lineage.depgpo.demonstrations import passed_attempts
from lineal.lineage.depgpo.export import examples_of, samples_of, write_atif
from lineal.lineage.depgpo.impact import find_leaks, find_uses
from lineal.lineage.depgpo.replay import DepGPOReplayer, replay_round
from lineal.lineage.method import ExportFormat
from lineal.lineage.policy.exclusions import excluded_contents, pin_exclusions

__all__ = [
    "count_evaluated",
    "examples_of",
    "excluded_contents",
    "find_leaks",
    "find_uses",
    "passed_attempts",
    "pin_exclusions",
    "replay_round",
    "samples_of",
    "write_atif",
]

round_replayer = DepGPOReplayer
UNIT = "trajectory"
REPLAYABLE = ("credit", "algorithm")
SEARCHES_PHRASES = False
FORMATS = {
    "atif": ExportFormat(
        "write_atif", "trajectories", "A folder of trajectories with their credit.", folder=True
    )
}


def round_of(connection: Connection, unit_id: int) -> int:
    return int(group_of(connection, unit_id).round_id)


def dataset_hash(connection: Connection, stored: Round) -> str:
    if stored.of_evaluation:
        return evaluation_hash(connection, stored.id)
    if stored.of_import:
        return import_hash(connection, stored.id)
    return (epoch_hash if stored.number or stored.recorded_by else demonstrations_hash)(connection, stored.id)
