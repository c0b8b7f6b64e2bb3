"""Reads checkpoints and their manifests, and finds one from what a user typed."""

from typing import Any, Literal, NamedTuple

from sqlalchemy import Connection, Row, select

from lineal.db.locks import keep_files
from lineal.db.rounds import branch, round_on_branch
from lineal.db.tables import checkpoint_files, checkpoints
from lineal.methods.errors import InputError, RunError

Part = Literal["weights", "optimizer"]


class StoredFile(NamedTuple):
    path: str
    sha256: str
    bytes: int


def get_checkpoint(connection: Connection, checkpoint_id: int) -> Row[Any]:
    query = select(checkpoints).where(checkpoints.c.id == checkpoint_id)
    if checkpoint_id < 2**63 and (found := connection.execute(query).first()):
        return found
    raise InputError(f"No checkpoint has the id {checkpoint_id}.")


def resolve_checkpoint(connection: Connection, reference: str) -> Row[Any]:
    """`EXP` is the head. `EXP@LABEL` and `EXP@NUMBER` resolve along its branch, and `EXP@id:N` anywhere."""
    experiment, _, name = reference.partition("@")
    if name.startswith("id:") and name[3:].isdecimal():
        return get_checkpoint(connection, int(name[3:]))
    found = round_on_branch(connection, experiment, int(name) if name.isdecimal() else None)
    assert found.checkpoint_id is not None
    if name.isdecimal() or name in ("", "head"):
        return get_checkpoint(connection, found.checkpoint_id)
    on_branch = checkpoints.c.round_id.in_([item.id for item in branch(connection, found.id)])
    candidates = connection.execute(select(checkpoints).where(on_branch).order_by(checkpoints.c.id)).all()
    for candidate in candidates:
        if name.lower() in (candidate.label.lower(), (candidate.alias or "").lower()):
            return candidate
    labels = ", ".join(candidate.label for candidate in candidates)
    raise InputError(f"{experiment} has no checkpoint {name!r} on its head's branch. It has: {labels}.")


def manifest(connection: Connection, checkpoint_id: int, part: Part = "weights") -> list[StoredFile]:
    """Empty if the checkpoint never had this part; an error if it had, and it was freed."""
    keep_files(connection)  # So that a rollback or fork cannot race with a prune.
    files = checkpoint_files.c
    query = select(checkpoint_files).where(files.checkpoint_id == checkpoint_id, files.part == part)
    rows = connection.execute(query.order_by(files.path)).all()
    if freed := next((row.freed_at for row in rows if row.freed_at), None):
        label = get_checkpoint(connection, checkpoint_id).label
        raise RunError(
            f"The {part} files of {label} (checkpoint {checkpoint_id}) were freed on {freed:%Y-%m-%d}. "
            "Use another checkpoint, or restore a backup that has them."
        )
    return [StoredFile(row.path, row.sha256, row.bytes) for row in rows]
