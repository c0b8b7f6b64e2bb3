"""Reads the files that a user gives to `impact` or `fork`, which may be copies that no round has read."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from sqlalchemy import Connection

from lineal.db.rcopd.problems import excluded_keys, store_source
from lineal.db.rounds import Round
from lineal.environments.problems.files import ProblemRecord, read_statements
from lineal.lineage.method import Asked
from lineal.methods.errors import InputError
from lineal.methods.hashing import content_of
from lineal.recipes.base import Exclusions
from lineal.recipes.rcopd import RCOPDRecipe

_SUFFIXES = {".jsonl", ".ndjson", ".json", ".parquet"}


def given_problems(within: Round, given: Path) -> Iterator[tuple[Path, list[ProblemRecord]]]:
    """The file, or each one in the folder, with the problems that it states."""
    recipe = within.recipe
    assert isinstance(recipe, RCOPDRecipe)
    inside = (path for path in sorted(given.rglob("*")) if path.is_file() and _SUFFIXES & set(path.suffixes))
    for path in inside if given.is_dir() else [given]:
        if records := read_statements(path, recipe.problems.columns):
            yield path, records


def pin_exclusions(connection: Connection, parent: Sequence[Round], asked: Asked) -> Exclusions:
    hashes = list(asked.sources)
    for given in asked.files:
        if not (found := list(given_problems(parent[-1], given))):
            raise InputError(
                f"{given} states no problem, so it would exclude nothing. Give JSONL or Parquet with the "
                "column problem or question."
            )
        for path, records in found:
            hashes.append(content_of(path))
            store_source(connection, hashes[-1], path, records)
    return asked.exclusions().model_copy(update={"sources": tuple(dict.fromkeys(hashes))})


def excluded_contents(connection: Connection, experiment_id: int, wanted: Exclusions) -> set[str]:
    """A phrase is looked for anew in every round, so it rests on no stored row."""
    return excluded_keys(connection, Exclusions(sources=wanted.sources, records=wanted.records))
