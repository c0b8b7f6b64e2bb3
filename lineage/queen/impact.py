"""Finds sources, records, phrases and evaluation positions in Queen's training data."""

from collections.abc import Iterator, Sequence

from sqlalchemy import Connection, text

from lineal.db.rounds import Round
from lineal.lineage.method import LISTED, Leak, Use
from lineal.recipes.base import Exclusions

_SAMPLED = """(s.source_id IN (SELECT id FROM sources WHERE sha256 = ANY(:sources))
               OR s.record_id = ANY(:records))"""
_PLAYED_ON = f"""SELECT g.id FROM games g JOIN samples s ON (s.round_id, s.fen) = (g.round_id, g.start_fen)
WHERE g.round_id = :round AND g.purpose = 'sampling' AND s.purpose = 'roots' AND {_SAMPLED}"""
_EXAMPLES = f"""
SELECT x.id FROM examples x JOIN roots t ON t.id = x.root_id JOIN samples s ON s.id = t.sample_id
WHERE x.round_id = :round
AND ({_SAMPLED} OR s.game_id IN ({_PLAYED_ON}) OR x.readable ~* ANY(:phrases) OR x.text ~* ANY(:phrases))"""
_POSITIONS = f"SELECT s.id FROM samples s WHERE s.round_id = :round AND s.purpose = :purpose AND {_SAMPLED}"
_TRAINED = text("""SELECT c.id, t.name FROM checkpoints c JOIN training_runs t ON t.id = c.training_run_id
                   WHERE c.round_id = :round ORDER BY c.id""")


def _pattern(phrase: str) -> str:
    """Matches the phrase as it is written, in any letter case, whatever the database's locale."""

    def one(letter: str) -> str:
        if letter.isascii():
            return letter if letter.isalnum() else f"\\u{ord(letter):04x}"
        return f"[{''.join({case for case in (letter, letter.lower(), letter.upper()) if len(case) == 1})}]"

    return "".join(map(one, phrase))


def find_uses(connection: Connection, within: Round, wanted: Exclusions) -> Iterator[Use]:
    """Examples that a sampled position led to, by recursion or as the start of a game, count as its own."""
    asked = {
        "round": within.id,
        "sources": list(wanted.sources),
        "records": list(wanted.records),
        "phrases": [_pattern(phrase) for phrase in wanted.phrases],
    }
    trained = connection.execute(_TRAINED, asked).all()
    for table, what, purpose, runs in (
        ("samples", "expert positions", "expert", ("expert",)),
        ("samples", "curriculum positions", "curriculum", ("curriculum",)),
        ("examples", "examples", "roots", ("seeding", "round")),
    ):
        rows = _EXAMPLES if table == "examples" else _POSITIONS
        query = text(f"SELECT count(*), (array_agg(id ORDER BY id))[1 : {LISTED}] FROM ({rows}) found")
        count, ids = connection.execute(query, asked | {"purpose": purpose}).one()
        if count:
            yield Use(
                within.id, table, what, count, ids, [key for key, name in trained if name.startswith(runs)]
            )


# The held-out set serves every round. Any other position counts up to the last round evaluated on it.
_EVALUATED = """
SELECT position_key, min(fen) AS fen, max(until) AS until FROM (
    SELECT position_key, fen, cardinality(CAST(:rounds AS bigint[])) AS until FROM samples
    WHERE round_id = ANY(:rounds) AND purpose = 'held_out'
    UNION ALL
    SELECT a.position_key, a.fen, r.number FROM answers a JOIN rounds r ON r.id = a.round_id
    WHERE a.round_id = ANY(:rounds)
) positions GROUP BY position_key"""
_LEAKS = f"""
SELECT e.fen, t.kind, t.id, t.round_id FROM ({_EVALUATED}) e JOIN (
    SELECT 'examples' AS kind, id, round_id, position_key FROM examples WHERE round_id = ANY(:rounds)
    UNION ALL
    SELECT 'samples', id, round_id, position_key FROM samples
    WHERE round_id = ANY(:rounds) AND purpose IN ('expert', 'curriculum')
) t USING (position_key) JOIN rounds r ON r.id = t.round_id
WHERE r.number <= e.until ORDER BY r.number, t.kind, t.id"""


def count_evaluated(connection: Connection, along: Sequence[Round]) -> int:
    query = text(f"SELECT count(*) FROM ({_EVALUATED}) e")
    return int(connection.execute(query, {"rounds": [item.id for item in along]}).scalar_one())


def find_leaks(connection: Connection, along: Sequence[Round]) -> Iterator[Leak]:
    """A position's mirror image and its colour-swapped twin count as the position."""
    return (Leak(*row) for row in connection.execute(text(_LEAKS), {"rounds": [item.id for item in along]}))
