"""A backup is a folder: the database at one moment, and the checkpoint files that it then named."""

import json
import logging
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from sqlalchemy import Connection, func, select, update

from lineal.db.locks import keep_files
from lineal.db.retention import blob_sizes
from lineal.db.tables import checkpoints, experiments, training_runs
from lineal.methods.errors import InputError, RunError
from lineal.methods.hashing import file_hash
from lineal.migrations import known_revisions
from lineal.workspace.database import (
    connect,
    database,
    database_url,
    has_database,
    migrate,
    reading,
    revision_of,
)
from lineal.workspace.dumps import dump_database, run_client
from lineal.workspace.mirror import try_mirror
from lineal.workspace.progress import progress
from lineal.workspace.settings import current_workspace
from lineal.workspace.store import Store
from lineal.workspace.verifying import blob_problem

log = logging.getLogger(__name__)

_INDEX, _DUMP, _BLOBS = "backup.json", "database.dump", "blobs"


@dataclass(frozen=True)
class Backup:
    path: Path
    experiments: list[str]
    files: int
    bytes: int
    """Of the checkpoint files."""


def _names(connection: Connection) -> list[str]:
    return list(connection.scalars(select(experiments.c.name).order_by(experiments.c.id)))


@contextmanager
def _new_folder(target: Path) -> Iterator[Path]:
    """Written aside, so that a folder of this name is a whole backup."""
    partial = target.with_name(f"{target.name}.partial-{uuid4().hex[:8]}")
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{target} exists. Give a new folder for the backup.")
        if os.path.ismount(target):
            raise InputError(f"{target} is a mount point. Give a new folder in it, such as {target}/lineal.")
        partial.mkdir(mode=0o700, parents=True)
        (partial / _BLOBS).mkdir()
        yield partial
        partial.replace(target)
    except OSError as error:
        raise RunError(f"The backup {target} cannot be written: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _copy_out(blobs: Collection[str], folder: Path) -> None:
    store = Store()
    with progress("Files copied", len(blobs)) as advance:
        for sha256 in blobs:
            if store.fs.exists(store.blob(sha256)):
                store.fs.get_file(store.blob(sha256), str(folder / sha256))
            if not (folder / sha256).exists() or file_hash(folder / sha256) != sha256:
                raise RunError(
                    f"The store's file {sha256[:12]} is missing or damaged; `lineal workspace verify` says "
                    "whose it is. Mend it or prune it, or back up with --database-only."
                )
            advance(1)


def backup(target: Path | str, *, database_only: bool = False) -> Backup:
    """Runs may go on meanwhile. Snapshots of unfinished training, schedules and MLflow are left out."""
    workspace, target = current_workspace(), Path(os.path.expanduser(target)).resolve()
    if not has_database():
        raise InputError(f"There is no workspace in {workspace.home} to back up. Check LINEAL_HOME.")
    with _new_folder(target) as folder, database().begin() as guard:
        keep_files(guard)
        with reading() as connection:
            moment = connection.scalar(select(func.pg_export_snapshot()))
            dump_database(workspace, database_url(workspace), folder / _DUMP, f"--snapshot={moment}")
            names, schema = _names(connection), revision_of(connection)
            blobs = {} if database_only else blob_sizes(connection, freed=False)
        _copy_out(blobs, folder / _BLOBS)
        index = {"schema": schema, "database": file_hash(folder / _DUMP), "blobs": sorted(blobs)}
        (folder / _INDEX).write_text(json.dumps(index, indent=2))
    return Backup(target, names, len(blobs), sum(blobs.values()))


def _checked(source: Path) -> tuple[Path, list[Path]]:
    """A backup's dump and files, once all are known to be whole. A bare dump is what a migration leaves."""
    try:
        if source.is_file():
            with source.open("rb") as file:
                if file.read(5) == b"PGDMP":
                    return source, []
        index = json.loads((source / _INDEX).read_text())
        blobs = [source / _BLOBS / Path(sha256).name for sha256 in index["blobs"]]
        schema, hashes = index["schema"], {source / _DUMP: index["database"], **{b: b.name for b in blobs}}
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{source} is not a backup. Give a folder from `lineal workspace backup`.") from None
    if schema not in known_revisions():
        raise InputError(f"The backup has schema {schema}, which is newer than this Lineal. Upgrade Lineal.")
    for path, sha256 in hashes.items():
        if not path.is_file() or file_hash(path) != sha256:
            raise InputError(f"The backup's file {path} is missing or damaged. Nothing was restored.")
    return source / _DUMP, blobs


def _copy_in(blobs: Collection[Path]) -> None:
    store, key = Store(), uuid4()
    try:
        with progress("Files restored", len(blobs)) as advance:
            for path in blobs:
                if not store.is_local and blob_problem(store, path.name) == "damaged":
                    store.remove(store.blob(path.name))  # `add_file` trusts a remote file that exists.
                store.add_file(path, path.name, key)
                advance(1)
    finally:
        store.clear_run(key)


def restore(source: Path | str, *, files_only: bool = False) -> Backup:
    """Fills a workspace that has no experiments. `files_only` mends the store of one in use instead."""
    workspace, source = current_workspace(), Path(os.path.expanduser(source)).resolve()
    dump, blobs = _checked(source)
    if files_only:
        with reading() as connection:
            held = blob_sizes(connection, freed=False)
        _copy_in(blobs := [path for path in blobs if path.name in held])
        return Backup(source, [], len(blobs), sum(path.stat().st_size for path in blobs))
    engine = connect(workspace)
    with engine.connect() as connection:
        if (has_schema := revision_of(connection) is not None) and (names := _names(connection)):
            raise InputError(
                f"This workspace has experiments ({', '.join(names[:3])}), which a restore would replace. "
                "Set LINEAL_HOME to a new folder, or LINEAL_DATABASE_URL to an empty database."
            )
    _copy_in(blobs)
    options = [
        "--single-transaction",
        "--no-owner",
        "--no-privileges",
        *["--clean", "--if-exists"] * has_schema,
    ]
    run_client(workspace, "pg_restore", database_url(workspace), *options, str(dump))
    migrate(workspace, engine, asked=True)
    with engine.begin() as connection:
        connection.execute(update(training_runs).values(mirrored_at=None, mlflow_run_id=None))
        connection.execute(update(checkpoints).values(mlflow_version=None))
        names = _names(connection)
    engine.dispose()
    for name in names:
        if not try_mirror(name):
            break
    return Backup(source, names, len(blobs), sum(path.stat().st_size for path in blobs))
