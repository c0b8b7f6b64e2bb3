"""Checks the store's files against the hashes in the database."""

import hashlib
from dataclasses import dataclass

from sqlalchemy import select

from lineal.db.locks import keep_files
from lineal.db.rounds import get_experiment, rounds_of
from lineal.db.tables import checkpoint_files, checkpoints
from lineal.workspace.database import database
from lineal.workspace.progress import progress
from lineal.workspace.store import Store


@dataclass(frozen=True)
class BadFile:
    checkpoint_id: int
    label: str
    part: str
    path: str
    sha256: str
    problem: str
    """missing, unreadable or damaged."""


@dataclass(frozen=True)
class Verified:
    files: int
    bytes: int
    problems: list[BadFile]


def blob_problem(store: Store, sha256: str) -> str | None:
    digest = hashlib.sha256()
    try:
        with store.fs.open(store.blob(sha256), "rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
    except FileNotFoundError:
        return "missing"
    except OSError:
        return "unreadable"
    return None if digest.hexdigest() == sha256 else "damaged"


def verify(experiment: str | None = None) -> Verified:
    """Reads every file that a checkpoint holds: of all experiments, or of what one made or inherited."""
    files, store = checkpoint_files.c, Store()
    query = select(checkpoint_files, checkpoints.c.label).join(checkpoints).where(files.freed_at.is_(None))
    with database().begin() as connection:
        keep_files(connection)
        if experiment is not None:
            get_experiment(connection, experiment)
            query = query.where(checkpoints.c.round_id.in_([r.id for r in rounds_of(connection, experiment)]))
        rows = connection.execute(query.order_by(files.checkpoint_id, files.part, files.path)).all()
        sizes, found = {row.sha256: row.bytes for row in rows}, {}
        with progress("Files read", len(sizes)) as advance:
            for sha256 in sizes:
                found[sha256] = blob_problem(store, sha256)
                advance(1)
    problems = [
        BadFile(row.checkpoint_id, row.label, row.part, row.path, row.sha256, problem)
        for row in rows
        if (problem := found[row.sha256])
    ]
    return Verified(len(sizes), sum(sizes.values()), problems)
