"""Lists experiments, and reads the summaries of experiments and rounds for the browser."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, text

from lineal.db.locks import HELD_EXPERIMENTS
from lineal.db.metrics import read_metrics
from lineal.db.paging import Listing, says
from lineal.db.rounds import Round, get_round
from lineal.methods.statistics import Estimate

CURVE_POINTS = 80
LOG_LINES = 8
STATES = ("running", "stopped", "interrupted", "gated", "idle")
"""What an experiment is doing, or how its last round ended if that needs attention."""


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
    head_of: Sequence[str]
    """The experiments whose head it is, newest first."""


_STATE = f"""coalesce((
    SELECT CASE WHEN state = 'running' AND e.id NOT IN ({HELD_EXPERIMENTS}) THEN 'interrupted'
                WHEN state IN ('running', 'stopped') OR (state = 'gated' AND parent_id = e.head_id) THEN state
           END
    FROM rounds WHERE experiment_id = e.id ORDER BY id DESC LIMIT 1), 'idle')"""
_MADE = "(SELECT count(*) FROM rounds WHERE experiment_id = e.id)"
# Only the event names the parent: the round may be one that the parent inherited, or there may be none.
_FORKED = """
SELECT substring(detail FROM '^from ([^;]+)') AS parent, substring(detail FROM '; (.*)') AS changes
FROM events WHERE experiment_id = e.id AND kind = 'forked' ORDER BY id LIMIT 1"""
EXPERIMENTS = Listing(
    rows="experiments e WHERE true",
    conditions={
        "text": says("e.name || ' ' || e.note", "text"),
        "method": "e.method = :method",
        "tag": ":tag = ANY(e.tags)",
        "state": f"{_STATE} = :state",
    },
    sorts={"id": "e.id", "name": "lower(e.name)", "method": "e.method", "state": _STATE, "rounds": _MADE},
    shown=f"""
SELECT e.id, e.name, e.method, e.created_at, e.tags, e.note, {_STATE} AS state, {_MADE} AS rounds,
       r.id AS head_id, r.number, coalesce(c.label, r.policy) AS label, forked.parent
FROM page JOIN experiments e USING (id) LEFT JOIN rounds r ON r.id = e.head_id
LEFT JOIN checkpoints c ON c.id = r.checkpoint_id LEFT JOIN LATERAL ({_FORKED}) forked ON true""",
)
_ORIGIN = f"""
SELECT forked.*, r.id AS round_id, r.number,
       EXISTS (SELECT FROM experiments WHERE name = forked.parent) AS parent_exists
FROM experiments e LEFT JOIN rounds r ON r.id = e.forked_from_id, LATERAL ({_FORKED}) forked
WHERE e.name = :name"""
_FORK_NAMES = f"SELECT name FROM experiments e, LATERAL ({_FORKED}) forked WHERE parent = :name ORDER BY id"
_BRANCH_METRICS = """
SELECT DISTINCT ON (b.experiment, b.round_number, m.name)
       b.experiment, b.round_id, b.round_number, m.name, m.suite, m.value, m.low, m.high
FROM experiment_rounds b JOIN metrics m USING (round_id)
WHERE b.experiment = ANY(:names) AND b.on_head_branch
ORDER BY b.experiment, b.round_number, m.name, m.measured_at DESC"""
_BRANCH_RECIPES = """
SELECT r.recipe FROM experiment_rounds b JOIN rounds r ON r.id = b.round_id
WHERE b.experiment = :name AND b.on_head_branch AND NOT b.inherited GROUP BY 1 ORDER BY min(r.number)"""
_LAST_LINES = f"""
SELECT l.level, l.message, l.logged_at FROM log_lines l JOIN rounds r USING (experiment_id)
WHERE r.id = :id AND l.logged_at >= r.started_at ORDER BY l.id DESC LIMIT {LOG_LINES}"""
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


def tags_in_use(connection: Connection) -> Sequence[str]:
    return connection.scalars(text("SELECT DISTINCT unnest(tags) FROM experiments ORDER BY 1")).all()


def fork_origin(connection: Connection, experiment: str) -> Row[Any] | None:
    """A fork's `parent`, the `changes` to its recipe, and the `round_id` and `number` where it began."""
    return connection.execute(text(_ORIGIN), {"name": experiment}).first()


def fork_names(connection: Connection, experiment: str) -> Sequence[str]:
    return connection.scalars(text(_FORK_NAMES), {"name": experiment}).all()


def branch_metrics(connection: Connection, experiments: Sequence[str]) -> Sequence[Row[Any]]:
    """Every metric along each experiment's head branch. Of several suites, the latest counts."""
    return connection.execute(text(_BRANCH_METRICS), {"names": list(experiments)}).all()


def branch_recipes(connection: Connection, experiment: str) -> Sequence[dict[str, Any]]:
    """The different recipes of an experiment's own rounds on its head's branch, oldest first."""
    return connection.scalars(text(_BRANCH_RECIPES), {"name": experiment}).all()


def last_log_lines(connection: Connection, round_id: int) -> Sequence[Row[Any]]:
    """What the runs of an unfinished round said last, oldest first."""
    return connection.execute(text(_LAST_LINES), {"id": round_id}).all()[::-1]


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
        head_of=[
            row.name for row in rows("SELECT name FROM experiments WHERE head_id = :id ORDER BY id DESC")
        ],
    )


def methods_in_use(connection: Connection) -> Sequence[str]:
    """The methods of all experiments, in the order of their first use."""
    return connection.scalars(text("SELECT method FROM experiments GROUP BY 1 ORDER BY min(id)")).all()
