"""Finds experiments, rounds and checkpoints for the browser's search box."""

from typing import Any

from sqlalchemy import Connection, Row, text

from lineal.db.paging import Page, fetch_page, says
from lineal.db.rounds import UNFINISHED

SHORTEST_PREFIX = 6
"""Fewer characters of a hash or of a run's id would match by chance."""
_SHORTEST_PHRASE = 3


def _begins(column: str) -> str:
    return f"length(:phrase) >= {SHORTEST_PREFIX} AND starts_with({column}::text, lower(:phrase))"


def _holds(column: str) -> str:
    return f"length(:phrase) >= {_SHORTEST_PHRASE} AND {says(column)}"


def _rounds(matches: str) -> str:
    """`matches` gives a round's id, what matched there and its text. A round is listed once."""
    return f"""
SELECT DISTINCT ON (r.id) r.id, r.number, r.attempt, e.name AS experiment, m.what, m.text
FROM ({matches}) m(id, what, text) JOIN rounds r USING (id) JOIN experiments e ON e.id = r.experiment_id
WHERE r.id > :after ORDER BY r.id, length(m.text), m.what LIMIT :limit"""


_EXPERIMENTS = f"""
SELECT id, name, method, tags, note, changes FROM experiments e
LEFT JOIN LATERAL (SELECT substring(detail FROM '; (.*)') AS changes FROM events
                   WHERE experiment_id = e.id AND kind = 'forked' LIMIT 1) forked ON true
WHERE id > :after AND ({says("concat_ws(' ', name, array_to_string(tags, ' '), note)")}
                       OR method = lower(:phrase) OR {_holds("changes")})
ORDER BY id LIMIT :limit"""
_ROUNDS_SAYING = _rounds(f"""
SELECT round_id, 'checkpoint', concat_ws(' ', label, alias) FROM checkpoints
    WHERE lower(:phrase) IN (lower(label), lower(alias))
UNION ALL SELECT round_id, label, content_hash FROM checkpoints WHERE {_begins("content_hash")}
UNION ALL SELECT id, 'policy', policy FROM rounds WHERE {_holds("policy")}
UNION ALL SELECT id, 'error', error FROM rounds WHERE {_holds("error")}
UNION ALL SELECT r.id, 'log', l.message FROM rounds r JOIN log_lines l USING (experiment_id)
    WHERE r.state IN {UNFINISHED} AND l.logged_at >= r.started_at AND {_holds("l.message")}
UNION ALL SELECT id, 'training data', dataset_hash FROM rounds WHERE {_begins("dataset_hash")}
UNION ALL SELECT id, 'Prefect run', prefect_flow_run_id::text FROM rounds
    WHERE {_begins("prefect_flow_run_id")}
UNION ALL SELECT round_id, 'Prefect run', prefect_flow_run_id::text FROM events
    WHERE {_begins("prefect_flow_run_id")}
UNION ALL SELECT round_id, 'MLflow run', mlflow_run_id FROM training_runs WHERE {_begins("mlflow_run_id")}
UNION ALL SELECT round_id, role, identity FROM components WHERE {_begins("identity")}
UNION ALL SELECT round_id, role, name FROM components WHERE {_holds("name")}""")
_ROUNDS_NAMED = _rounds("""
SELECT r.id, coalesce(c.label, r.policy, r.state), ''
FROM rounds r LEFT JOIN checkpoints c ON c.id = r.checkpoint_id
WHERE (r.number::text = :name OR r.id IN (SELECT round_id FROM checkpoints
                                          WHERE lower(:name) IN (lower(label), lower(alias))))
  AND (:experiment = ''
       OR r.id IN (SELECT round_id FROM experiment_rounds WHERE experiment = :experiment))""")
_ROUND = """
SELECT r.id AS page, e.name || ', round ' || r.number AS detail, r.id AS round_id
FROM rounds r JOIN experiments e ON e.id = r.experiment_id WHERE r.id = :id"""
_CHECKPOINT = "SELECT round_id AS page, label AS detail, round_id FROM checkpoints WHERE id = :id"


def describe_round(connection: Connection, round_id: int) -> Row[Any] | None:
    return connection.execute(text(_ROUND), {"id": round_id}).first()


def describe_checkpoint(connection: Connection, checkpoint_id: int) -> Row[Any] | None:
    """A checkpoint is shown on its round's page."""
    return connection.execute(text(_CHECKPOINT), {"id": checkpoint_id}).first()


def experiments_saying(connection: Connection, phrase: str, after: int, seconds: float) -> Page:
    """By name, tag, note, method, or what a fork changed."""
    return fetch_page(connection, _EXPERIMENTS, after, phrase=phrase)


def rounds_saying(connection: Connection, phrase: str, after: int) -> Page:
    """By a checkpoint's label, an error, a log line, an input's name, or the start of a hash or run id."""
    return fetch_page(connection, _ROUNDS_SAYING, after, phrase=phrase)


def rounds_named(connection: Connection, experiment: str, name: str, after: int) -> Page:
    """The rounds with this number or checkpoint: an experiment's own and inherited ones, or else all."""
    return fetch_page(connection, _ROUNDS_NAMED, after, experiment=experiment, name=name)
