"""Postgres advisory locks: one writer for each experiment, and guards on the schema and the store.

A lock ends if its connection is lost. So a writer also stores a token, which each of its commits checks.
"""

import getpass
import logging
import os
import socket
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from uuid import UUID, uuid4

from sqlalchemy import Connection, Engine, Row, func, select, text, update

from lineal.db.tables import experiments
from lineal.methods.errors import InputError, RunError
from lineal.methods.hashing import content_hash

log = logging.getLogger(__name__)

EXPERIMENT_LOCKS = 0x4C494E31
"""The first key of Lineal's advisory locks. The second is the experiment's id."""
HELD_EXPERIMENTS = f"""SELECT objid::bigint FROM pg_locks l JOIN pg_database d ON d.oid = l.database
    WHERE d.datname = current_database() AND locktype = 'advisory' AND classid = {EXPERIMENT_LOCKS}"""
STORE_PATIENCE_SECONDS = 30.0
_SCHEMA_LOCK = 0x4C494E30
_STORE_LOCK = 0x4C494E33
_SWEEP_LOCKS = 0x4C494E53
_KEEPER_LOCKS = 0x4C494E3B
_GRACE_SECONDS = 2.0  # Postgres needs a moment to notice that a killed holder is gone.


class Busy(RunError):
    """Someone else is writing to the experiment."""


@dataclass(frozen=True)
class Writer:
    experiment_id: int
    token: UUID


@dataclass(frozen=True)
class Claim:
    """A writer's right to store one round's rows. A task receives this and loads everything else."""

    round_id: int
    writer: Writer


def actor() -> str:
    """Who runs this process, as user@host."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A uid without a name, as in many containers.
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"


def _holder(action: str) -> str:
    since = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    return f"{action} by {actor()}, pid {os.getpid()}, since {since}"


def try_lock(connection: Connection, seconds: float, *key: int) -> bool:
    """Tries for up to `seconds` to take a lock. It polls, because a queued request would block others."""
    deadline = time.monotonic() + seconds
    while not connection.scalar(select(func.pg_try_advisory_lock(*key))):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _holding(connection: Connection, experiment_id: int) -> Row[str, str]:
    query = select(experiments.c.name, experiments.c.holder).where(experiments.c.id == experiment_id)
    if found := connection.execute(query).first():
        return found
    raise InputError("The experiment has just been deleted.")


@contextmanager
def locking(engine: Engine, experiment_id: int, *, wait: bool = False) -> Iterator[Connection]:
    """Locks the experiment, or raises `Busy` naming its holder.

    With `wait` it joins the lock's queue instead, and so comes before anyone who tries later.
    """
    with engine.connect() as connection:
        connection.detach()  # The lock must end with this block, not go back into the pool.
        if not try_lock(connection, 0 if wait else _GRACE_SECONDS, EXPERIMENT_LOCKS, experiment_id):
            name, holder = _holding(connection, experiment_id)
            if not wait:
                raise Busy(
                    f"The experiment {name} is held by {holder}. Wait for that to end, or stop it with "
                    f"`lineal stop {name}`."
                )
            log.info("Waiting for %s, which is held by %s", name, holder)
            connection.commit()  # Or the wait would keep a migration from changing the table.
            connection.execute(select(func.pg_advisory_lock(EXPERIMENT_LOCKS, experiment_id)))
        _holding(connection, experiment_id)
        yield connection


@contextmanager
def writing(engine: Engine, experiment_id: int, action: str, *, wait: bool = False) -> Iterator[Writer]:
    """As `locking`, and becomes the experiment's writer. `action` is a phrase like "a rollback"."""
    with locking(engine, experiment_id, wait=wait) as connection:
        writer = Writer(experiment_id, uuid4())
        this = update(experiments).where(experiments.c.id == experiment_id)
        connection.execute(this.values(owner=writer.token, holder=_holder(action)))
        connection.commit()
        yield writer


@contextmanager
def sweeping(engine: Engine, name: str) -> Iterator[str]:
    """Locks a sweep's name. Yields a mark of this database, for a Prefect that several databases share."""
    with engine.connect() as connection:
        connection.detach()
        if not try_lock(connection, _GRACE_SECONDS, _SWEEP_LOCKS, zlib.crc32(name.encode()) >> 1):
            raise Busy(f"The sweep {name} is running in another process. Wait for that to end.")
        mark = "SELECT system_identifier || current_database() FROM pg_control_system()"
        identity = content_hash(connection.scalar(text(mark)))[:8]
        connection.commit()
        yield identity


@contextmanager
def keeping(engine: Engine, experiment_id: int, if_alone: Callable[[], None]) -> Iterator[None]:
    """Keeps the experiment from being deleted, and holds up neither its writer nor other keepers.

    If there is no other keeper, it first calls `if_alone`, during which none can come.
    """
    key = (_KEEPER_LOCKS, experiment_id)
    with engine.connect() as connection:
        connection.detach()
        alone = try_lock(connection, 0, *key)
        connection.execute(select(func.pg_advisory_lock_shared(*key)))
        _holding(connection, experiment_id)
        connection.commit()
        if alone:
            if_alone()
            connection.execute(select(func.pg_advisory_unlock(*key)))
            connection.commit()
        yield


@contextmanager
def without_keepers(engine: Engine, experiment_id: int) -> Iterator[None]:
    """Raises `Busy` if anyone is `keeping` the experiment, and lets none begin inside this block."""
    with engine.connect() as connection:
        connection.detach()
        if not try_lock(connection, _GRACE_SECONDS, _KEEPER_LOCKS, experiment_id):
            raise Busy(
                f"An evaluation or audit of {_holding(connection, experiment_id).name} is running. "
                "Wait for that to end, or cancel it in Prefect."
            )
        connection.commit()
        yield


def check_owner(connection: Connection, writer: Writer) -> None:
    """Raises `Busy` if another writer has taken over. None can take over until this transaction ends."""
    query = select(experiments.c.name, experiments.c.owner, experiments.c.holder)
    found = connection.execute(
        query.where(experiments.c.id == writer.experiment_id).with_for_update(read=True)
    ).first()
    if found is None:
        raise Busy("This run's experiment has been deleted, so it stores nothing more.")
    name, owner, holder = found
    if owner != writer.token:
        raise Busy(f"This run has lost the experiment {name} to {holder}, so it stores nothing more.")


def is_held(connection: Connection, experiment_id: int) -> bool:
    return bool(connection.scalar(text(f"SELECT :id IN ({HELD_EXPERIMENTS})"), {"id": experiment_id}))


def lock_schema(connection: Connection) -> None:
    """Waits until no one else is changing tables, and keeps others out until this transaction ends."""
    connection.execute(select(func.pg_advisory_xact_lock(_SCHEMA_LOCK)))


def keep_files(connection: Connection) -> None:
    """Keeps the checkpoint store from being pruned until this transaction ends."""
    connection.execute(select(func.pg_advisory_xact_lock_shared(_STORE_LOCK)))


@contextmanager
def freeing_files(engine: Engine) -> Iterator[Connection]:
    """Yields a connection that holds the store exclusively, so that files can be deleted safely."""
    with engine.connect() as connection:
        connection.detach()
        if not try_lock(connection, STORE_PATIENCE_SECONDS, _STORE_LOCK):
            raise Busy("The store is being added to, backed up or verified. Try again when that has ended.")
        yield connection
