"""Finds experiments, rounds and checkpoints, and reads their summaries for the browser."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, text

from lineal.db.metrics import read_metrics
from lineal.db.paging import Page, fetch_page
from lineal.db.rounds import Round, get_round
from lineal.methods.statistics import Estimate

CURVE_POINTS = 80


@dataclass(frozen=True)
class RoundOverview:
    round: Round
    parent: Round | None
    successors: list[Round]
    runs: Sequence[Row[Any]]
    """Its training runs, each with its checkpoint if it is finished."""
    losses: dict[int, list[tuple[int, float]]]
    """By training run: evenly spaced (step, loss) pairs."""
    metrics: dict[str, Estimate]
    components: Sequence[Row[Any]]


_EXPERIMENTS = """
SELECT e.id, e.name, e.method, e.created_at, r.id AS head_id, r.number, coalesce(c.label, r.policy) AS label,
       nullif(origin.name, e.name) AS forked_from, e.tags,
       (SELECT count(*) FROM rounds WHERE experiment_id = e.id) AS rounds
FROM experiments e LEFT JOIN rounds r ON r.id = e.head_id LEFT JOIN checkpoints c ON c.id = r.checkpoint_id
LEFT JOIN rounds fork ON fork.id = e.forked_from_id
LEFT JOIN experiments origin ON origin.id = fork.experiment_id
WHERE e.id > :after ORDER BY e.id LIMIT :limit"""
_RUNS = """
SELECT t.id, t.round_id, t.name, t.mlflow_run_id, c.id AS checkpoint_id, c.label, c.parent_id, c.encoder_id,
       c.content_hash, c.mlflow_version
FROM training_runs t LEFT JOIN checkpoints c ON c.training_run_id = t.id
WHERE t.round_id = ANY(:rounds) ORDER BY t.id"""
_FORKS = """
SELECT name, forked_from_id FROM experiments WHERE forked_from_id = ANY(:rounds) AND name <> :name
ORDER BY id"""
_LOSSES = """
WITH last AS (SELECT max(step) AS step FROM training_metrics WHERE (training_run_id, name) = (:run, 'loss'))
SELECT DISTINCT m.step, m.value FROM last, generate_series(0, CAST(:points AS int)) AS place,
     LATERAL (SELECT step, value FROM training_metrics
              WHERE (training_run_id, name) = (:run, 'loss') AND step >= last.step * place / :points
              ORDER BY step LIMIT 1) m
ORDER BY m.step"""


def list_experiments(connection: Connection, after: int = 0) -> Page:
    return fetch_page(connection, _EXPERIMENTS, after)


def training_runs_of(connection: Connection, round_ids: Sequence[int]) -> Sequence[Row[Any]]:
    return connection.execute(text(_RUNS), {"rounds": list(round_ids)}).all()


def forks_of(connection: Connection, experiment: str, round_ids: Sequence[int]) -> Sequence[Row[Any]]:
    """The other experiments that were forked at one of these rounds."""
    return connection.execute(text(_FORKS), {"rounds": list(round_ids), "name": experiment}).all()


def round_overview(connection: Connection, round_id: int) -> RoundOverview:
    def rows(query: str, **values: object) -> Sequence[Row[Any]]:
        return connection.execute(text(query), {"id": round_id, **values}).all()

    found = get_round(connection, round_id)
    runs = training_runs_of(connection, [round_id])
    successors = rows("SELECT id FROM rounds WHERE parent_id = :id ORDER BY id")
    return RoundOverview(
        round=found,
        parent=get_round(connection, found.parent_id) if found.parent_id else None,
        successors=[get_round(connection, row.id) for row in successors],
        runs=runs,
        losses={
            run.id: [(row.step, row.value) for row in rows(_LOSSES, run=run.id, points=CURVE_POINTS)]
            for run in runs
        },
        metrics=read_metrics(connection, [round_id])[round_id],
        components=rows("SELECT role, name, identity FROM components WHERE round_id = :id ORDER BY 1, 2"),
    )


_ROUND = """
SELECT r.id AS page, e.name || ', round ' || r.number AS detail, r.id AS round_id
FROM rounds r JOIN experiments e ON e.id = r.experiment_id WHERE r.id = :id"""
_CHECKPOINT = "SELECT round_id AS page, label AS detail, round_id FROM checkpoints WHERE id = :id"
_NAMED = """
SELECT 'experiment' AS kind, id, name AS page, name AS detail, NULL AS round_id
      FROM experiments WHERE name = :name
UNION SELECT 'round', round_id, round_id::text, 'a Prefect flow run', round_id
      FROM events WHERE prefect_flow_run_id::text = :name AND round_id IS NOT NULL
UNION SELECT 'round', id, id::text, 'a Prefect flow run', id
      FROM rounds WHERE prefect_flow_run_id::text = :name
UNION SELECT 'round', round_id, round_id::text, 'the MLflow run of ' || name, round_id
      FROM training_runs WHERE mlflow_run_id = :name"""


def describe_round(connection: Connection, round_id: int) -> Row[Any] | None:
    return connection.execute(text(_ROUND), {"id": round_id}).first()


def describe_checkpoint(connection: Connection, checkpoint_id: int) -> Row[Any] | None:
    """A checkpoint is shown on its round's page."""
    return connection.execute(text(_CHECKPOINT), {"id": checkpoint_id}).first()


def find_named(connection: Connection, name: str) -> Sequence[Row[Any]]:
    """The experiment with this name, and the round of the Prefect or MLflow run with this id."""
    return connection.execute(text(_NAMED), {"name": name}).all()


def methods_in_use(connection: Connection) -> Sequence[str]:
    """The methods of all experiments, in the order of their first use."""
    return connection.scalars(text("SELECT method FROM experiments GROUP BY 1 ORDER BY min(id)")).all()
