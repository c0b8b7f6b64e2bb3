"""What the browser and `why` read about chains."""

from typing import Any

from sqlalchemy import Connection, Row, text

from lineal.db.paging import Page, fetch_page, scan_page


def provenance_of(connection: Connection, chain_id: int) -> Row[Any] | None:
    """The chain's row of `chain_provenance`, with the labels of its checkpoints and its source's path."""
    query = """
        SELECT v.*, (SELECT label FROM checkpoints WHERE id = v.sampled_from) AS student,
               (SELECT label FROM checkpoints WHERE id = v.teacher_id) AS teacher,
               (SELECT label FROM checkpoints WHERE id = v.trained_into) AS trained,
               (SELECT path FROM sources WHERE (kind, sha256) = ('problems', v.source_sha256)) AS path
        FROM chain_provenance v WHERE chain_id = :id"""
    return connection.execute(text(query), {"id": chain_id}).first()


def request_of(connection: Connection, call_id: int) -> str:
    """The last message of a chat call."""
    query = text("SELECT messages -> -1 ->> 1 FROM chat_calls WHERE id = :id")
    return str(connection.execute(query, {"id": call_id}).scalar_one())


def describe_chain(connection: Connection, chain_id: int) -> Row[Any] | None:
    query = "SELECT id AS page, replace(ending, '_', ' ') AS detail, round_id FROM chains WHERE id = :id"
    return connection.execute(text(query), {"id": chain_id}).first()


def count_endings(connection: Connection, round_id: int) -> dict[tuple[str, str], int]:
    """By split and ending."""
    query = """SELECT split, ending, count(*) FROM chains WHERE round_id = :round
               GROUP BY 1, 2 ORDER BY 1, 3 DESC, 2"""
    return {
        (split, ending): count
        for split, ending, count in connection.execute(text(query), {"round": round_id})
    }


def correct_by_update(connection: Connection, round_id: int) -> dict[int, float]:
    query = """SELECT batch, avg((ending = 'correct')::int)::float FROM chains
               WHERE round_id = :round AND split = 'train' AND ending <> 'given' GROUP BY 1 ORDER BY 1"""
    return dict(connection.execute(text(query), {"round": round_id}).all())


def chains_of(connection: Connection, round_id: int, split: str, ending: str | None, after: int) -> Page:
    query = """
        SELECT c.id, c.batch, c.ending, left(p.statement, 200) AS statement,
               (SELECT count(*) - 1 FROM segments s WHERE s.chain_id = c.id) AS repairs
        FROM chains c JOIN problems p ON p.id = c.problem_id
        WHERE c.round_id = :round AND c.split = :split AND c.ending = coalesce(:ending, c.ending)
          AND c.id > :after
        ORDER BY c.id LIMIT :limit"""
    return fetch_page(connection, query, after, round=round_id, split=split, ending=ending)


def chains_saying(connection: Connection, phrase: str, after: int, seconds: float) -> Page:
    """The chains whose problem holds the phrase."""
    query = """
        SELECT c.id, c.ending, c.round_id, p.statement, e.name AS experiment, r.number AS round_number
        FROM chains c JOIN problems p ON p.id = c.problem_id JOIN rounds r ON r.id = c.round_id
        JOIN experiments e ON e.id = r.experiment_id
        WHERE c.id > :after AND c.id <= :until AND strpos(lower(p.statement), lower(:phrase)) > 0
        ORDER BY c.id LIMIT :limit"""
    return scan_page(connection, "chains", query, after, seconds, phrase=phrase)
