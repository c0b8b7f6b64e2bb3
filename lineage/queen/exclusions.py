"""Works out which games and positions a recipe's `exclude.sources` and `exclude.records` stand for."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row

from lineal.db.queen.exclusions import (
    ChessFile,
    Contents,
    drawn_from,
    family_files,
    other_sources,
    places_among,
)
from lineal.db.rounds import Round
from lineal.lineage.method import Asked
from lineal.lineage.queen.contents import WHOLE, Library, chess_files
from lineal.recipes.base import Exclusions

_IN_FILE = re.compile(r"(\d+)@([0-9a-f]{8,64})")
"""An entry that gives a record's number, and the start of its file's hash."""
_NUMBER = re.compile(r"[1-9]\d*")


class Lost(NamedTuple):
    """An exclusion whose file has changed, is gone or is too large, so that only part of it is known."""

    key: str
    entry: str
    sha256: str
    drawn: frozenset[str] = frozenset()
    """The keys of a source's positions that rounds have drawn."""


@dataclass
class Followed:
    """The records and positions that a recipe's exclusions stand for."""

    record_hashes: set[str] = field(default_factory=set)
    position_keys: set[str] = field(default_factory=set)
    lone_keys: set[str] = field(default_factory=set)
    """The keys that come from puzzles or lists, and not from games, which share their openings."""
    traces: list[frozenset[str]] = field(default_factory=list)
    """For each game that is known only from the positions sampled from it, the keys of those."""
    lost: list[Lost] = field(default_factory=list)

    def add(self, kind: str, contents: Contents) -> None:
        self.record_hashes |= contents.record_hashes
        self.position_keys |= contents.position_keys
        if kind != "games":
            self.lone_keys |= contents.position_keys

    def add_drawn(self, row: Row[Any]) -> None:
        self.add(row.kind, Contents(frozenset({row.record_hash} - {None}), frozenset(row.position_keys)))


def follow(
    connection: Connection, library: Library, within: Round, wanted: Exclusions, given: Collection[ChessFile]
) -> Followed:
    """Resolves the exclusions into records and positions. The `given` files are excluded as well."""
    followed = Followed()
    _follow_sources(connection, library, followed, {*wanted.sources, *(file.sha256 for file in given)})
    if wanted.records:
        _follow_records(connection, library, followed, within.experiment_id, wanted.records)
    return followed


def _follow_sources(connection: Connection, library: Library, followed: Followed, hashes: set[str]) -> None:
    hashes -= other_sources(connection, hashes)
    drawn = defaultdict(set)
    for row in drawn_from(connection, hashes, ()) if hashes else ():
        followed.add_drawn(row)
        drawn[row.sha256].update(row.position_keys)
    read = {}
    for file in (file for file in library.paths if file.sha256 in hashes):
        if contents := library.contents(file, [WHOLE]).get(WHOLE):
            followed.add(file.kind, contents)
            read[file.sha256] = contents
    for sha256 in sorted(hashes - read.keys()):
        keys = frozenset(drawn[sha256])
        # The file is not lost if another excluded file has every position that was drawn from it.
        if not (keys and any(keys <= contents.position_keys for contents in read.values())):
            followed.lost.append(Lost("sources", sha256, sha256, keys))


def _follow_records(
    connection: Connection, library: Library, followed: Followed, experiment_id: int, entries: Sequence[str]
) -> None:
    family = family_files(connection, experiment_id)
    asked: dict[ChessFile, dict[str, str]] = defaultdict(dict)
    for entry in filter(None, entries):
        in_file = _IN_FILE.fullmatch(entry)
        for file in library.named(in_file[2]) if in_file else family:
            asked[file][in_file[1] if in_file else entry] = entry
    unread: dict[tuple[ChessFile, str], str] = {}
    found = set()
    for file, ids in sorted(asked.items()):
        read = library.contents(file, ids)
        unread |= {(file, name): entry for name, entry in ids.items() if name not in read}
        for name, contents in read.items():
            followed.add(file.kind, contents)
            # A bare number that matches in one file does not find that number's record in a lost file.
            if contents.record_hashes and (not _NUMBER.fullmatch(name) or ids[name] != name):
                found.add(name)
    for row in drawn_from(connection, (), {name for ids in asked.values() for name in ids}):
        file = ChessFile(row.sha256, row.kind)
        is_asked = row.record_id in asked.get(file, ())
        if is_asked or not _NUMBER.fullmatch(row.record_id):
            followed.add_drawn(row)
            found.add(row.record_id)
        if (file, row.record_id) in unread and row.kind == "games" and not row.record_hash:
            followed.traces.append(frozenset(row.position_keys))
    followed.lost += [
        Lost("records", entry, file.sha256) for (file, name), entry in unread.items() if name not in found
    ]
    followed.lost += [
        Lost("records", entry, in_file[2])
        for entry in entries
        if (in_file := _IN_FILE.fullmatch(entry)) and not library.named(in_file[2])
    ]


def numbered_records(wanted: Exclusions) -> list[str]:
    """The entries of the form `NUMBER@HASH`, which name a record by its place in a file."""
    return [entry for entry in wanted.records if _IN_FILE.fullmatch(entry)]


def pin_exclusions(connection: Connection, parent: Sequence[Round], asked: Asked) -> Exclusions:
    """Stores copies of the files while they exist, and ties each record number to the parent's files."""
    given = chess_files(asked.files)
    library = Library(connection, given)
    family = {
        file for owner in {item.experiment_id for item in parent} for file in family_files(connection, owner)
    }
    for file in library.paths:
        if file in given or file in family or file.sha256 in asked.sources:
            library.keep_copy(file)
    numbers = places_among(connection, [item.id for item in parent], asked.records)
    prefixes = sorted({file.sha256[:12] for file in family})
    records = []
    for entry in asked.records:
        records += [f"{entry}@{prefix}" for prefix in prefixes] if entry in numbers else [entry]
    return asked.exclusions().model_copy(update={"records": tuple(records)})


def excluded_contents(connection: Connection, experiment_id: int, wanted: Exclusions) -> set[str]:
    """The hashes of the records, and the keys of the positions, that the exclusions stand for."""
    followed = Followed()
    library = Library(connection, {})
    _follow_sources(connection, library, followed, set(wanted.sources))
    _follow_records(connection, library, followed, experiment_id, wanted.records)
    for row in drawn_from(connection, other_sources(connection, wanted.sources), ()):
        followed.add_drawn(row)
    return followed.record_hashes | followed.position_keys
