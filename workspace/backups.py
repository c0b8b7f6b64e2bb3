"""Backs a workspace up, restores it, and mends its store from a backup.

A backup is a folder: a dump of the database at one moment, the checkpoint files that it named, and an index.
"""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from sqlalchemy import Connection, Engine

from lineal.db.locks import keep_files
from lineal.db.restoring import export_snapshot, finish_restore, restoring, unfinished_restore
from lineal.db.retention import blob_sizes, held_files
from lineal.db.rounds import experiment_names, get_experiment, record_event
from lineal.db.sessions import revision_of
from lineal.db.ticks import schedule_state
from lineal.methods.errors import InputError, RunError
from lineal.methods.hashing import file_hash
from lineal.workspace.database import connect, database, database_url, has_database, migrate, reading
from lineal.workspace.dumps import check_schema, dump_database, load_dump
from lineal.workspace.mirror import try_mirror
from lineal.workspace.progress import progress
from lineal.workspace.settings import current_workspace
from lineal.workspace.store import Store
from lineal.workspace.verifying import BadFile, bad_files, blob_problem

INDEX = "backup.json"
DUMP = "database.dump"
BLOBS = "blobs"
_PARTIAL = re.compile(r".+\.partial-[0-9a-f]{8}", re.DOTALL)
_WRITTEN = {INDEX, DUMP, BLOBS, "database.partial"}
_SHA256 = re.compile(r"[0-9a-f]{64}")


def _remove_partials(parent: Path) -> None:
    """Deletes the folders of killed backups. A backup that is still running holds a lock on its index."""
    for folder in parent.glob("*.partial-*"):
        with suppress(OSError):
            names = set(os.listdir(folder))
            is_backup = _PARTIAL.fullmatch(folder.name) and BLOBS in names and names <= _WRITTEN
            if is_backup and not folder.is_symlink():
                with (folder / INDEX).open("a") as index:
                    fcntl.flock(index, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yields a temporary folder that is renamed to `target` at the end, so no backup is ever partial."""
    partial = target.parent / f"{target.name}.partial-{uuid4().hex[:8]}"
    try:
        _remove_partials(target.parent)
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{target} exists. Give a new folder for the backup.")
        if os.path.ismount(target):
            raise InputError(f"{target} is a mount point. Give a new folder in it, such as {target}/lineal.")
        partial.mkdir(mode=0o700, parents=True)
        with (partial / INDEX).open("w") as index:
            fcntl.flock(index, fcntl.LOCK_EX)
            (partial / BLOBS).mkdir()
            yield partial
            partial.replace(target)
    except OSError as error:
        raise RunError(f"The backup {target} cannot be written: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_index(folder: Path, schema: str | None, blobs: Iterable[str]) -> None:
    index = {"schema": schema, "database": file_hash(folder / DUMP), "blobs": sorted(blobs)}
    (folder / INDEX).write_text(json.dumps(index, indent=2))


def is_whole(path: Path, sha256: str) -> bool:
    try:
        return path.is_file() and file_hash(path) == sha256
    except OSError:
        return False


@dataclass(frozen=True)
class BackupIndex:
    """What a backup says that it holds."""

    dump: Path
    dump_hash: str
    schema: str | None
    """None for a bare dump, which is what a migration or `pg_dump` leaves."""
    blobs: list[Path]
    """The checkpoint files, each named by its hash."""


def read_backup(source: Path) -> BackupIndex:
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        if source.is_file():
            with source.open("rb") as file:
                if file.read(5) == b"PGDMP":
                    return BackupIndex(source, file_hash(source), None, [])
        index = json.loads((source / INDEX).read_bytes())
        if all(map(_SHA256.fullmatch, [index["database"], *index["blobs"]])):
            blobs = [source / BLOBS / sha256 for sha256 in index["blobs"]]
            return BackupIndex(source / DUMP, index["database"], str(index["schema"]), blobs)
    raise InputError(f"{source} is not a backup. Give a folder from `lineal workspace backup`.")


@dataclass(frozen=True)
class Backup:
    """What a backup holds."""

    path: Path
    experiments: list[str]
    files: int
    bytes: int
    """The size of the checkpoint files."""


@dataclass(frozen=True)
class Restored(Backup):
    """What was restored. With `files_only`, `files` and `bytes` count the files that were replaced."""

    problems: list[BadFile]
    """The files that checkpoints still lack."""


def _copy_out(blobs: Collection[str], folder: Path) -> None:
    store = Store()
    with progress("Files copied", len(blobs)) as advance:
        for sha256 in blobs:
            if store.fs.exists(store.blob(sha256)):
                store.fs.get_file(store.blob(sha256), str(folder / sha256))
            if not is_whole(folder / sha256, sha256):
                raise RunError(
                    f"The store's file {sha256[:12]} is missing or damaged; `lineal workspace verify` says "
                    "whose it is. Mend it or prune it, or back up with --database-only."
                )
            advance(1)


def _need_workspace(purpose: str) -> None:
    if not has_database():
        raise InputError(
            f"There is no workspace in {current_workspace().home} to {purpose}. Check LINEAL_HOME."
        )


def backup(path: Path | str, *, database_only: bool = False) -> Backup:
    """Copies the database and the checkpoints to the new folder `path`.

    Runs may continue meanwhile. Snapshots of unfinished training, schedules and MLflow are left out.
    """
    workspace = current_workspace()
    path = Path(os.path.expanduser(path)).resolve()
    _need_workspace("back up")
    # The folder is renamed before the guard commits, so a failed commit cannot discard a finished backup.
    with database().begin() as guard, new_folder(path) as folder:
        keep_files(guard)
        with reading() as connection:
            moment = export_snapshot(connection)
            dump_database(workspace, database_url(workspace), folder / DUMP, f"--snapshot={moment}")
            names = experiment_names(connection)
            schema = revision_of(connection)
            blobs = {} if database_only else blob_sizes(connection, freed=False)
        _copy_out(blobs, folder / BLOBS)
        write_index(folder, schema, blobs)
    return Backup(path, names, len(blobs), sum(blobs.values()))


def _size(paths: Collection[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _mend(source: Path, contents: BackupIndex) -> Restored:
    """Replaces the store's missing and damaged files. Damage elsewhere in the backup does not matter."""
    _need_workspace("mend")
    store = Store()
    copies = {path.name: path for path in contents.blobs}
    mended = []
    with restoring(database()), database().begin() as guard:
        keep_files(guard)
        rows = held_files(guard)
        found: dict[str, str | None] = dict.fromkeys(row.sha256 for row in rows)
        with progress("Files checked", len(found)) as advance:
            for sha256 in found:
                found[sha256] = blob_problem(store, sha256)
                if found[sha256] and sha256 in copies and is_whole(copies[sha256], sha256):
                    store.put_back(copies[sha256])
                    found[sha256] = blob_problem(store, sha256)
                    mended += [] if found[sha256] else [copies[sha256]]
                advance(1)
    return Restored(source, [], len(mended), _size(mended), bad_files(rows, found))


def _check_whole(contents: BackupIndex) -> None:
    if contents.schema is None:
        return
    check_schema(contents.schema)
    for path, sha256 in {contents.dump: contents.dump_hash, **{b: b.name for b in contents.blobs}}.items():
        if not is_whole(path, sha256):
            raise InputError(f"The backup's file {path} is missing or damaged. Nothing was restored.")


def _check_empty(connection: Connection) -> None:
    if revision_of(connection) is not None and (names := experiment_names(connection)):
        raise InputError(
            f"This workspace has experiments ({', '.join(names[:3])}), which a restore would replace. "
            "Set LINEAL_HOME to a new folder, or LINEAL_DATABASE_URL to an empty database."
        )


def _load(engine: Engine, contents: BackupIndex) -> None:
    """Restores the files before the rows, so that no row ever names a missing file."""
    workspace = current_workspace()
    store = Store()
    with progress("Files restored", len(contents.blobs)) as advance:
        for path in contents.blobs:
            if blob_problem(store, path.name):
                store.put_back(path)
            advance(1)
    with engine.connect() as connection:
        _check_empty(connection)  # A run may have started while the files were copied.
        has_schema = revision_of(connection) is not None
    load_dump(workspace, database_url(workspace), contents.dump, contents.dump_hash, replace=has_schema)


def _fill(engine: Engine, source: Path, contents: BackupIndex) -> Restored:
    store = Store()
    with engine.connect() as connection:
        if not (loaded := unfinished_restore(connection) == contents.dump_hash):
            _check_empty(connection)
    if not loaded:
        _load(engine, contents)
    migrate(current_workspace(), engine, asked=True)
    with engine.connect() as connection:
        names = experiment_names(connection)
        rows = held_files(connection)
    for name in names:
        if not try_mirror(name):
            break
    found = {row.sha256: None if store.fs.exists(store.blob(row.sha256)) else "missing" for row in rows}
    with engine.begin() as connection:
        for experiment in (get_experiment(connection, name) for name in names):
            # A shared Prefect may still have the schedule.
            if schedule_state(connection, experiment.id) and not current_workspace().prefect_url:
                record_event(connection, experiment.id, "unscheduled", "A backup holds no schedules.")
        finish_restore(connection)
    return Restored(source, names, len(contents.blobs), _size(contents.blobs), bad_files(rows, found))


def restore(path: Path | str, *, files_only: bool = False) -> Restored:
    """Fills a workspace that has no experiments, or finishes an interrupted restore of the same backup.

    `files_only` mends the store of a workspace in use instead.
    """
    path = Path(os.path.expanduser(path)).resolve()
    contents = read_backup(path)
    if files_only:
        return _mend(path, contents)
    _check_whole(contents)
    engine = connect(current_workspace())
    try:
        with restoring(engine):
            return _fill(engine, path, contents)
    finally:
        engine.dispose()
