"""What the browser and `why` read about chains."""

from typing import Any

from sqlalchemy import Connection, Row, text

from lineal.db.paging import Listing, Page, says, scan_page
from lineal.db.rcopd.tables import FELL_BACK

_PROBLEM = """JOIN problems p ON p.id = c.problem_id
JOIN round_problems rp ON (rp.round_id, rp.split, rp.problem_id) = (c.round_id, c.split, c.problem_id)"""
_REPAIRS = "(SELECT count(*) - 1 FROM segments s WHERE s.chain_id = c.id)"
_TAUGHT = "(SELECT coalesce(sum(end_token - first_token), 0) FROM spans s WHERE s.chain_id = c.id)"
CHAINS = Listing(
    rows=f"chains c {_PROBLEM} WHERE c.round_id = :round",
    conditions={
        "problem": f"""
            CASE WHEN EXISTS (SELECT FROM round_problems WHERE round_id = :round AND name = :problem)
            THEN rp.name = :problem ELSE {says("rp.name || ' ' || p.statement", "problem")} END""",
        "split": "c.split = :split",
        "ending": "c.ending = :ending",
        "fallback": f"({FELL_BACK}) = (:fallback = 'yes')",
        "repairs": f"{_REPAIRS} = :repairs",
        "update": "c.split = 'train' AND c.batch = :update",
    },
    sorts={
        "id": "c.id",
        "problem": "rp.name",
        "update": "CASE c.split WHEN 'train' THEN c.batch ELSE 0 END",
        "repairs": _REPAIRS,
        "taught": _TAUGHT,
        "ending": "c.ending",
    },
    shown=f"""
SELECT c.id, c.split, c.batch, c.ending, rp.name AS problem, left(p.statement, 200) AS statement,
       {_REPAIRS} AS repairs, {_TAUGHT} AS taught
FROM page JOIN chains c USING (id) {_PROBLEM}""",
)
"""A round's chains. Its parameter is `round`."""
_BY_PHRASE = f"""
SELECT c.id, c.ending, c.round_id, found.text, rp.name AS problem, e.name AS experiment,
       r.number AS round_number
FROM chains c {_PROBLEM} JOIN rounds r ON r.id = c.round_id JOIN experiments e ON e.id = r.experiment_id,
LATERAL (SELECT text FROM (
             SELECT unnest(ARRAY[p.statement, rp.name, p.solution, p.answer, replace(c.ending, '_', ' ')])
             UNION ALL SELECT name FROM sources WHERE id = rp.source_id
             UNION ALL SELECT array_to_string(steps, '') FROM segments WHERE chain_id = c.id
             UNION ALL SELECT concat_ws(E'\\n', reason, goal, repair, path_to_anchor, flaw, reply)
                       FROM diagnoses WHERE chain_id = c.id
         ) texts(text) WHERE {says("text")} LIMIT 1) found
WHERE c.id > :after AND c.id <= :until ORDER BY c.id LIMIT :limit"""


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


def chains_saying(connection: Connection, phrase: str, after: int, seconds: float) -> Page:
    """The chains whose problem, source, ending, segments or diagnoses hold the phrase."""
    return scan_page(connection, "chains", _BY_PHRASE, after, seconds, cost=8, phrase=phrase)
