"""What every task of a round uses: the task decorator, loading the round, and committing its rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from sqlalchemy import Connection

from lineal.db.locks import Claim, check_owner
from lineal.db.rounds import Round, get_round
from lineal.db.training_runs import mark_shard, marked_shards
from lineal.recipes.base import Recipe
from lineal.workspace.database import database, reading
from lineal.workspace.settings import masking_errors

P = ParamSpec("P")
R = TypeVar("R")
AnyRecipe = TypeVar("AnyRecipe", bound=Recipe)


def round_task(function: Callable[P, R]) -> Task[P, R]:
    """A Prefect task that keeps no cache and no result, since Lineal's tables say what is done."""
    name = function.__name__.replace("_", "-")
    return task(name=name, cache_policy=NO_CACHE, persist_result=False)(masking_errors(function))


def load_round(claim: Claim) -> Round:
    with reading() as connection:
        return get_round(connection, claim.round_id)


def round_and_recipe(claim: Claim, kind: type[AnyRecipe]) -> tuple[Round, AnyRecipe]:
    """The round, and its recipe, which must be of the class `kind`."""
    this = load_round(claim)
    assert isinstance(this.recipe, kind)
    return this, this.recipe


def recipe_of(claim: Claim, kind: type[AnyRecipe]) -> AnyRecipe:
    return round_and_recipe(claim, kind)[1]


@contextmanager
def commit(claim: Claim) -> Iterator[Connection]:
    """A transaction that goes through only while this run owns the round."""
    with database().begin() as connection:
        check_owner(connection, claim.writer)
        yield connection


@contextmanager
def commit_shard(claim: Claim, stage: str, number: int = 0) -> Iterator[Connection]:
    """As `commit`, and marks the shard as done. A second commit of one shard fails on that mark's key."""
    with commit(claim) as connection:
        mark_shard(connection, claim.round_id, stage, number)
        yield connection


def done_shards(claim: Claim, stage: str) -> set[int]:
    with reading() as connection:
        return marked_shards(connection, claim.round_id, stage)


def shard_count(items: int, size: int) -> int:
    return -(-items // size)
