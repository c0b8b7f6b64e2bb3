"""Stores and reads what is known about the chess files and records that an exclusion names."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, exists, func, select, text
from sqlalchemy.dialects.postgresql import insert

from lineal.db.bulk import copy_missing
from lineal.db.queen.samples import held_out
from lineal.db.queen.tables import drawn_records, round_exclusions, source_contents, source_copies

_KINDS = "('games', 'puzzles', 'positions')"


class ChessFile(NamedTuple):
    sha256: str
    kind: str


class Contents(NamedTuple):
    record_hashes: frozenset[str]
    position_keys: frozenset[str]


def known_files(connection: Connection) -> dict[ChessFile, list[str]]:
    """Every chess file that the workspace has seen, with the paths at which it was seen."""
    query = f"""
        SELECT sha256, kind, array_remove(array_agg(DISTINCT path), NULL) FROM (
            SELECT sha256, kind, path FROM sources WHERE kind IN {_KINDS}
            UNION SELECT identity, role, name FROM components WHERE role IN {_KINDS}
            UNION SELECT sha256, kind, NULL FROM source_copies
        ) seen GROUP BY sha256, kind ORDER BY sha256, kind"""
    return {ChessFile(sha256, kind): paths for sha256, kind, paths in connection.execute(text(query))}


def family_files(connection: Connection, experiment_id: int) -> set[ChessFile]:
    """The files of an experiment's rounds, and of the rounds that its parents had made when it was forked.

    A fork that shares no round is tied to its parent by its `forked` event alone.
    """
    query = f"""
        WITH RECURSIVE family(id, until) AS (
            SELECT CAST(:id AS bigint), CAST('infinity' AS timestamptz)
            UNION
            SELECT parent.id, v.happened_at FROM family
            JOIN events v ON v.experiment_id = family.id AND v.kind = 'forked'
            JOIN experiments parent ON parent.name = substring(v.detail FROM '^from ([^;]+)')
        )
        SELECT DISTINCT identity, role FROM components WHERE role IN {_KINDS} AND round_id IN (
            SELECT r.id FROM family
            JOIN rounds r ON r.experiment_id = family.id AND r.started_at < family.until
            UNION  -- If a parent is deleted, its rounds may pass to another of its forks.
            SELECT round_id FROM experiment_rounds JOIN experiments e ON e.name = experiment WHERE e.id = :id
        )"""
    return {ChessFile(*row) for row in connection.execute(text(query), {"id": experiment_id})}


def files_beside(connection: Connection, sha256: str, entry: str) -> set[str]:
    """The files that shared a round with this one: its first, or any that did not exclude `entry`."""
    query = """
        WITH given AS (SELECT round_id FROM components WHERE identity = :sha256)
        SELECT c.identity FROM given JOIN components c USING (round_id) JOIN rounds r ON r.id = round_id
        WHERE r.id = (SELECT min(round_id) FROM given)
           OR NOT ((r.recipe #> '{exclude,sources}') || (r.recipe #> '{exclude,records}')) ? :entry"""
    return set(connection.scalars(text(query), {"sha256": sha256, "entry": entry}))


def other_sources(connection: Connection, hashes: Collection[str]) -> set[str]:
    """Those of these hashes that name something other than a chess file: a generator, a player or tasks."""
    query = f"""
        SELECT sha256 FROM sources WHERE kind NOT IN {_KINDS} AND sha256 = ANY(:hashes)
        UNION SELECT content_hash FROM checkpoints WHERE content_hash = ANY(:hashes)
        UNION SELECT identity FROM components WHERE role NOT IN {_KINDS} AND identity = ANY(:hashes)"""
    return set(connection.scalars(text(query), {"hashes": list(hashes)}))


def drawn_from(connection: Connection, hashes: Collection[str], ids: Collection[str]) -> Sequence[Row[Any]]:
    """The records of these sources, or with these ids, that any round has drawn on.

    Each has `sha256`, `kind`, `record_id`, `record_hash` (if it was stored) and the drawn `position_keys`.
    """
    query = """
        SELECT o.sha256, o.kind, s.record_id, d.record_hash,
               array_agg(DISTINCT s.position_key) AS position_keys
        FROM samples s JOIN sources o ON o.id = s.source_id
        LEFT JOIN drawn_records d ON (d.source_id, d.place) = (s.source_id, s.place)
        WHERE s.id IN (
            SELECT id FROM samples WHERE record_id = ANY(:ids)
            UNION ALL
            SELECT id FROM samples WHERE source_id IN (SELECT id FROM sources WHERE sha256 = ANY(:hashes))
        )
        GROUP BY o.id, s.record_id, d.record_hash"""
    return connection.execute(text(query), {"hashes": list(hashes), "ids": list(ids)}).all()


def places_among(connection: Connection, round_ids: Sequence[int], ids: Collection[str]) -> set[str]:
    """Those of these record ids that are only a number in a file, because the record had no name."""
    query = """
        SELECT record_id FROM samples WHERE round_id = ANY(:rounds) AND record_id = ANY(:ids)
        AND record_id = substring(place FROM '[0-9]+')"""
    return set(connection.scalars(text(query), {"rounds": list(round_ids), "ids": list(ids)}))


def lookalikes(connection: Connection, round_id: int, contents: Contents) -> Sequence[Row[Any]]:
    """A round's training samples, by record, where the record has one of these hashes or positions."""
    query = """
        SELECT o.sha256, o.kind, s.record_id, d.record_hash, array_agg(s.id) AS ids,
               array_agg(s.position_key) AS position_keys, array_agg(s.fen) AS fens
        FROM samples s JOIN sources o ON o.id = s.source_id
        LEFT JOIN drawn_records d ON (d.source_id, d.place) = (s.source_id, s.place)
        WHERE s.round_id = :round AND s.purpose <> 'held_out'
        GROUP BY o.id, s.place, s.record_id, d.record_hash
        HAVING d.record_hash IN (SELECT unnest(CAST(:hashes AS text[])))
            OR bool_or(s.position_key IN (SELECT unnest(CAST(:keys AS text[]))))"""
    asked = {"round": round_id, "hashes": list(contents.record_hashes), "keys": list(contents.position_keys)}
    return connection.execute(text(query), asked).all()


def _is_file(table: Any, file: ChessFile) -> Any:
    return (table.c.sha256 == file.sha256) & (table.c.kind == file.kind)


def has_copy(connection: Connection, file: ChessFile) -> bool:
    return bool(connection.scalar(select(exists().where(_is_file(source_copies, file)))))


def read_copy(connection: Connection, file: ChessFile) -> bytes | None:
    content: bytes | None = connection.scalar(
        select(source_copies.c.content).where(_is_file(source_copies, file))
    )
    return content


def write_copy(connection: Connection, file: ChessFile, content: bytes) -> None:
    row = insert(source_copies).values(**file._asdict(), content=content)
    connection.execute(row.on_conflict_do_nothing())


def read_contents(connection: Connection, file: ChessFile, ids: Collection[str]) -> dict[str, Contents]:
    query = select(source_contents).where(
        _is_file(source_contents, file), source_contents.c.record_id == func.any(list(ids))
    )
    return {
        row.record_id: Contents(frozenset(row.record_hashes), frozenset(row.position_keys))
        for row in connection.execute(query)
    }


def write_contents(connection: Connection, found: Iterable[tuple[ChessFile, str, Contents]]) -> None:
    rows = [(*file, record, *map(sorted, contents)) for file, record, contents in found]
    copy_missing(connection, source_contents, source_contents.c.keys(), rows)


def write_drawn_records(connection: Connection, source_id: int, hashes: dict[str, str]) -> None:
    """`hashes` maps each record's place in the file to its content hash."""
    rows = [(source_id, *item) for item in hashes.items()]
    copy_missing(connection, drawn_records, drawn_records.c.keys(), rows)


def write_round_exclusions(connection: Connection, round_id: int, keys: Collection[str]) -> None:
    """Stores the round's excluded positions. The first write stands, so that the round can be replayed."""
    row = insert(round_exclusions).values(round_id=round_id, position_keys=sorted(keys))
    connection.execute(row.on_conflict_do_nothing())


def off_limits(connection: Connection, round_id: int) -> set[str]:
    """The keys of the positions that a round must not train on: those held out, and those excluded."""
    query = select(round_exclusions.c.position_keys).where(round_exclusions.c.round_id == round_id)
    return {*held_out(connection, round_id), *(connection.scalar(query) or ())}
