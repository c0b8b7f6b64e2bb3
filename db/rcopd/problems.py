"""Stores problems and their sources, and finds the ones that are excluded, trained on or held out."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row, func, select, text

from lineal.db.bulk import copy_missing, copy_rows
from lineal.db.rcopd.tables import problems, round_problems, source_problems
from lineal.db.rounds import Round
from lineal.db.sources import register_source
from lineal.methods.rcopd.problems import NAMING_DIGITS, Problem, generated_name
from lineal.recipes.base import Exclusions

_TAUGHT = "EXISTS (SELECT FROM spans s WHERE s.chain_id = c.id)"
_SHOWN = f"d.state = 'kept' AND d.place = '{generated_name('')}' || left(p.key, {NAMING_DIGITS})"
"""The demonstration `d` was trained on, and shows the problem `p`."""
_EVALUATED = """
SELECT p.key, min(rp.name) AS name, max(r.number) AS until
FROM round_problems rp JOIN problems p ON p.id = rp.problem_id JOIN rounds r ON r.id = rp.round_id
WHERE rp.round_id = ANY(:rounds) AND rp.split <> 'train' AND rp.state = 'usable' GROUP BY p.key"""


def store_source(
    connection: Connection, sha256: str, origin: Path | str, records: Sequence[tuple[str, Problem]]
) -> tuple[int, list[int]]:
    """Returns the source's id, and that of each named problem."""
    source_id = register_source(connection, "problems", sha256, origin)
    hashes = [problem.sha256 for _, problem in records]
    rows = ((own, problem.key, *problem) for own, (_, problem) in zip(hashes, records, strict=True))
    copy_missing(connection, problems, ("sha256", "key", *Problem._fields), rows)
    known = select(problems.c.sha256, problems.c.id).where(problems.c.sha256 == func.any(hashes))
    by_hash = dict(connection.execute(known).all())
    ids = [by_hash[own] for own in hashes]
    held = ((source_id, name, own) for own, (name, _) in zip(ids, records, strict=True))
    copy_missing(connection, source_problems, source_problems.c.keys(), held)
    return source_id, ids


def write_round_problems(connection: Connection, rows: Iterable[tuple[int, str, int, int, str, str]]) -> None:
    copy_rows(connection, round_problems, round_problems.c.keys(), rows)


def usable_problem_ids(connection: Connection, round_id: int, split: str) -> list[int]:
    """In the order of their hashes, which is the same in every workspace."""
    given = (
        select(problems.c.id).join(round_problems).filter_by(round_id=round_id, split=split, state="usable")
    )
    return list(connection.scalars(given.order_by(problems.c.sha256.collate("C"))))


def problems_by_id(connection: Connection, ids: Iterable[int]) -> dict[int, Problem]:
    columns = [problems.c[name] for name in ("id", *Problem._fields)]
    rows = connection.execute(select(*columns).where(problems.c.id == func.any(list(ids))))
    return {own: Problem(*parts) for own, *parts in rows}


def excluded_keys(connection: Connection, wanted: Exclusions) -> set[str]:
    """The keys of the stored problems that `wanted` covers by source, name or phrase."""
    query = """
        SELECT p.key FROM sources o JOIN source_problems sp ON sp.source_id = o.id
        JOIN problems p ON p.id = sp.problem_id WHERE o.sha256 = ANY(:sources)
        UNION
        SELECT p.key FROM source_problems sp JOIN problems p ON p.id = sp.problem_id
        WHERE sp.name = ANY(:records)"""
    keys = set(
        connection.scalars(text(query), {"sources": list(wanted.sources), "records": list(wanted.records)})
    )
    if wanted.phrases:  # Postgres's own case folding depends on the database's locale.
        phrases = [phrase.casefold() for phrase in wanted.phrases]
        texts = select(problems.c.key, problems.c.statement, problems.c.solution)
        for key, *parts in connection.execute(texts):
            if any(phrase in part.casefold() for part in parts for phrase in phrases):
                keys.add(key)
    return keys


def split_keys(connection: Connection, round_ids: Sequence[int], split: str) -> set[str]:
    """The keys of the problems that these rounds could use in a split."""
    query = select(problems.c.key).join(round_problems).filter_by(split=split, state="usable").distinct()
    return set(connection.scalars(query.where(round_problems.c.round_id == func.any(list(round_ids)))))


def taught_chains(connection: Connection, round_ids: Sequence[int]) -> Sequence[Row[int, str]]:
    """The id and the problem's key of each chain that these rounds trained on."""
    query = f"""SELECT c.id, p.key FROM chains c JOIN problems p ON p.id = c.problem_id
                WHERE c.round_id = ANY(:rounds) AND {_TAUGHT} ORDER BY c.id"""
    return connection.execute(text(query), {"rounds": list(round_ids)}).all()


def seen_keys(connection: Connection, round_ids: Sequence[int]) -> set[str]:
    """The keys of the problems that these rounds attempted in training, right or wrong, or were shown."""
    query = f"""
        SELECT p.key FROM chains c JOIN problems p ON p.id = c.problem_id
        WHERE c.round_id = ANY(:rounds) AND c.split = 'train'
        UNION
        SELECT p.key FROM demonstrations d JOIN problems p ON {_SHOWN} WHERE d.round_id = ANY(:rounds)"""
    return set(connection.scalars(text(query), {"rounds": list(round_ids)}))


def taught_demonstrations(connection: Connection, round_id: int) -> Iterator[Row[Any]]:
    """The `id`, `place` and `messages` of each demonstration that was kept, with its source's `sha256`."""
    query = """SELECT d.id, d.place, d.messages, o.sha256
               FROM demonstrations d JOIN sources o ON o.id = d.source_id
               WHERE d.round_id = :round AND d.state = 'kept' ORDER BY d.id"""
    return iter(connection.execute(text(query), {"round": round_id}))


def count_evaluated(connection: Connection, along: Sequence[Round]) -> int:
    query = text(f"SELECT count(*) FROM ({_EVALUATED}) e")
    return int(connection.execute(query, {"rounds": [item.id for item in along]}).scalar_one())


def leaked_problems(connection: Connection, along: Sequence[Round]) -> Iterator[Row[*tuple[Any, ...]]]:
    """Yields a problem's name, and the table, id and round of each taught row that shows a held-out one."""
    query = f"""
        WITH evaluated AS MATERIALIZED ({_EVALUATED})
        SELECT p.name, 'demonstrations', d.id, d.round_id FROM demonstrations d JOIN evaluated p ON {_SHOWN}
        WHERE d.round_id = ANY(:rounds)
        UNION ALL
        SELECT e.name, 'chains', c.id, c.round_id FROM chains c JOIN problems p ON p.id = c.problem_id
        JOIN evaluated e ON e.key = p.key JOIN rounds r ON r.id = c.round_id
        WHERE c.round_id = ANY(:rounds) AND r.number <= e.until AND {_TAUGHT}
        ORDER BY 4, 3"""
    return iter(connection.execute(text(query), {"rounds": [item.id for item in along]}))
