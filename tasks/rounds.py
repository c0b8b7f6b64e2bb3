"""What every task of a round starts and ends with: loading the round, and committing as its owner."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from sqlalchemy import Connection, insert, select

from lineal.db.locks import Claim, check_owner
from lineal.db.rounds import Round, get_round
from lineal.db.tables import shards
from lineal.workspace.database import database, reading

P = ParamSpec("P")
R = TypeVar("R")


def round_task(function: Callable[P, R]) -> Task[P, R]:
    """A Prefect task that keeps no cache and no result: our tables say what is done."""
    name = function.__name__.replace("_", "-")
    return task(name=name, cache_policy=NO_CACHE, persist_result=False)(function)


def load_round(claim: Claim) -> Round:
    with reading() as connection:
        return get_round(connection, claim.round_id)


@contextmanager
def commit(claim: Claim) -> Iterator[Connection]:
    """A transaction that goes through only while this run owns the round."""
    with database().begin() as connection:
        check_owner(connection, claim.writer)
        yield connection


@contextmanager
def commit_shard(claim: Claim, stage: str, number: int = 0) -> Iterator[Connection]:
    """The same, with the shard's done mark. A second commit of one shard fails on that mark's key."""
    with commit(claim) as connection:
        connection.execute(insert(shards).values(round_id=claim.round_id, stage=stage, number=number))
        yield connection


def done_shards(claim: Claim, stage: str) -> set[int]:
    with reading() as connection:
        query = select(shards.c.number).where(shards.c.round_id == claim.round_id, shards.c.stage == stage)
        return set(connection.scalars(query))
