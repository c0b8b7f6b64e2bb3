"""Reads the files that a user gives to `impact` or `fork`, which may be copies that no round has read."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from sqlalchemy import Connection

from lineal.db.rcopd.problems import excluded_keys, store_source
from lineal.db.rounds import Round
from lineal.environments.problems.files import ProblemRecord, read_problems
from lineal.lineage.method import Asked, given_files
from lineal.methods.errors import InputError
from lineal.methods.hashing import content_of
from lineal.recipes.base import Exclusions
from lineal.recipes.rcopd import RCOPDRecipe


def given_problems(within: Round, wanted: Exclusions) -> Iterator[tuple[Path, list[ProblemRecord]]]:
    """Reads with the round's columns. A file of another kind, such as games, holds no problem."""
    recipe = within.recipe
    assert isinstance(recipe, RCOPDRecipe)
    for path in given_files(wanted):
        with suppress(InputError):
            yield path, read_problems(path, recipe.problems.columns, solved=False).records


def pin_exclusions(connection: Connection, parent: Sequence[Round], asked: Asked) -> Exclusions:
    for path, records in given_problems(parent[-1], asked):
        store_source(connection, content_of(path), path, records)
    return asked.exclusions()


def excluded_contents(connection: Connection, experiment_id: int, wanted: Exclusions) -> set[str]:
    """A phrase is looked for anew in every round, so it rests on no stored row."""
    return excluded_keys(connection, Exclusions(sources=wanted.sources, records=wanted.records))
