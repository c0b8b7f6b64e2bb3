"""What a method provides so that its history can be used. None of it needs a model, engine or sandbox."""

import importlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from sqlalchemy import Connection

from lineal.db.rounds import Round
from lineal.methods.errors import InputError
from lineal.recipes.base import Exclusions, Recipe

LISTED = 1000
"""The most differences that a report lists. It counts them all."""


@dataclass(frozen=True)
class Difference:
    table: str
    row_id: int
    column: str
    stored: Any
    recomputed: Any


@dataclass
class Replayed:
    checked: int = 0
    """Stored decisions (rows) that were recomputed."""
    differing: int = 0
    """Rows where the result is not what is stored."""
    needs_evidence: int = 0
    """Cases that cannot be decided from what is stored."""
    differences: list[Difference] = field(default_factory=list)
    outcomes: Counter[str] = field(default_factory=Counter)
    """Changes of outcome in words, such as "kept -> recursed", with their counts."""

    def compare(self, table: str, row_id: int, stored: dict[str, Any], recomputed: dict[str, Any]) -> None:
        """Counts one row, and lists the columns that differ. Floats may differ in their last digits."""
        self.checked += 1
        if recomputed.items() <= stored.items():
            return
        found = [
            Difference(table, row_id, column, stored.get(column), value)
            for column, value in recomputed.items()
            if not _same(stored.get(column), value)
        ]
        self.differing += bool(found)
        self.differences += found[: LISTED - len(self.differences)]

    def compare_row(
        self,
        table: str,
        row_id: int,
        stored: dict[str, Any] | None,
        recomputed: dict[str, Any] | None,
        part: str = "",
    ) -> None:
        """Like `compare`, where either row may be missing. `part` tells apart rows that share an id."""
        if stored is None and recomputed is None:
            return
        if stored is None or recomputed is None:
            stored = {"exists": stored is not None}
            recomputed = {"exists": recomputed is not None}
        if part and not recomputed.items() <= stored.items():
            stored = {f"{name} ({part})": value for name, value in stored.items()}
            recomputed = {f"{name} ({part})": value for name, value in recomputed.items()}
        self.compare(table, row_id, stored, recomputed)

    def add(self, later: "Replayed") -> None:
        """Takes in the report on the next part of the same round."""
        self.checked += later.checked
        self.differing += later.differing
        self.needs_evidence += later.needs_evidence
        self.differences += later.differences[: LISTED - len(self.differences)]
        self.outcomes.update(later.outcomes)


def _same(stored: Any, recomputed: Any) -> bool:
    if isinstance(stored, float) and isinstance(recomputed, float):
        return abs(stored - recomputed) <= 1e-9 * max(1.0, abs(recomputed))
    return bool(stored == recomputed)


class Part(NamedTuple):
    """A piece of a round that can be replayed without the others, in about a second or less."""

    key: Any
    """What the method needs to find it. It is small, and is pickled."""
    size: int = 1


class RoundReplayer(Protocol):
    """Replays one round under one recipe, a part at a time. Each process of a replay makes its own."""

    counted: str
    """What the sizes of its parts count, such as "Positions"."""

    def parts(self) -> Sequence[Part]:
        """All of the round, in the order in which differences are to be listed."""

    def replay(self, key: Any, report: Replayed) -> None:
        """Recomputes one part's decisions into `report`."""


class Asked(Exclusions):
    """The sources, records and phrases that a user gave to `impact` or `fork`."""

    files: tuple[Path, ...] = ()
    """The given sources that exist here as files or folders. They may be copies that no round has read."""

    def exclusions(self) -> Exclusions:
        return Exclusions(sources=self.sources, records=self.records, phrases=self.phrases)


def given_files(wanted: Exclusions) -> tuple[Path, ...]:
    return wanted.files if isinstance(wanted, Asked) else ()


@dataclass(frozen=True)
class Use:
    """The rows of training data that one round made from the sources, records or phrases in question."""

    round_id: int
    table: str
    what: str
    """Such as "examples" or "curriculum positions"."""
    count: int
    ids: list[int]
    """The ids of the first 1,000 rows."""
    checkpoint_ids: list[int]
    """The checkpoints that were trained on these rows directly."""


@dataclass(frozen=True)
class Leak:
    """A row of training data that holds something on which its round, or a later one, was evaluated."""

    item: str
    table: str
    row_id: int
    round_id: int


class Examples(NamedTuple):
    columns: dict[str, Any]
    """Column types: str, int, float, bool, `[T]` for a list, or a dict for a record. No value is None."""
    rows: Iterable[dict[str, Any]]


class ExportFormat(NamedTuple):
    """A format of `lineal export`. Any method whose `LINEAGE` module has the `function` can write it."""

    function: str
    """The name of a function that takes a connection and a round. For a file, it yields the texts to write.
    For a folder, it also takes the empty folder, fills it, and returns the number of items."""
    counted: str
    """What those texts or items are, such as "games"."""
    summary: str = ""
    """Its line in `lineal export --help`."""
    folder: bool = False
    ending: str = "\n"
    """What is written after each text."""


class MethodLineage(Protocol):
    """The module that a recipe class names in `LINEAGE`. This is all that it must provide."""

    def replay_round(
        self, connection: Connection, stored: Round, recipe: Any, report: Replayed, only: int | None = None
    ) -> None:
        """Recomputes the round's decisions under `recipe`, which is its own or a variation, into `report`.

        `only` is the id of the one `UNIT` to replay. Read in pages, since a round may not fit in memory.
        """


class Extras(Protocol):
    """The optional parts of a `LINEAGE` module. A command that needs a missing part names it."""

    REPLAYABLE: tuple[str, ...]
    """The keys and sections that stored decisions depend on. Without it, `replay --set` takes any."""
    UNIT: str
    """The kind of row that can be replayed alone, such as "merge". The ids in `only` are of this kind."""
    FORMATS: Mapping[str, ExportFormat]
    """Export formats besides jsonl, parquet and checkpoint, by name. A file format's name is its suffix."""
    SEARCHES_PHRASES: bool
    """False if `find_uses` ignores phrases, so that `impact` refuses one. By default True."""

    def round_of(self, connection: Connection, unit_id: int) -> int:
        """The id of the round that has this unit."""

    def round_replayer(self, connection: Connection, stored: Round, recipe: Any) -> RoundReplayer:
        """With this, a whole round is replayed in parts, on several cores, and not by `replay_round`."""

    def dataset_hash(self, connection: Connection, stored: Round) -> str:
        """Hashes the round's stored training data. A replay compares this with the recorded hash."""

    def find_uses(self, connection: Connection, within: Round, wanted: Exclusions) -> Iterable[Use]:
        """The round's training data that a recipe which excludes `wanted` would leave out."""

    def pin_exclusions(self, connection: Connection, parent: Sequence[Round], asked: Asked) -> Exclusions:
        """Stores enough to recognise `asked` even after its files change. Returns the fork's `exclude`."""

    def excluded_contents(self, connection: Connection, experiment_id: int, wanted: Exclusions) -> set[str]:
        """Identifies all that an experiment's exclusions stand for, and may store what keeps that known.

        The deletion of another experiment is refused if this set would lose a member by it.
        """

    def count_evaluated(self, connection: Connection, along: Sequence[Round]) -> int:
        """Counts the distinct positions or tasks that a branch is evaluated on."""

    def find_leaks(self, connection: Connection, along: Sequence[Round]) -> Iterable[Leak]:
        """Finds training rows that hold an evaluated item. `along` is a branch, from round 0 on."""

    def examples_of(self, connection: Connection, stored: Round) -> Examples:
        """What the round trained on, for the formats jsonl and parquet."""

    def samples_of(self, connection: Connection, stored: Round) -> Iterable[dict[str, Any]]:
        """The same for people to read, as rows of texts and numbers. MLflow shows the first few."""

    def passed_attempts(self, connection: Connection, stored: Round) -> Iterable[tuple[int, str, Any]]:
        """Each passing trajectory's id, its task's hash and its ATIF, for `warm_start.experiments`."""


def lineage_of(recipe: Recipe) -> MethodLineage:
    return cast(MethodLineage, extras_of(recipe, "be replayed", "replay_round"))


def extras_of(recipe: Recipe, purpose: str, *names: str) -> Extras:
    """The method's module, if it has `names`. `purpose` ends the error "Rounds ... cannot"."""
    cannot = f"Rounds of the method {recipe.method} cannot {purpose}"
    if not hasattr(recipe, "LINEAGE"):
        raise InputError(f"{cannot}: its recipe class names no LINEAGE module.")
    try:
        module = importlib.import_module(recipe.LINEAGE)
    except ImportError as error:
        raise InputError(f"{cannot}: {recipe.LINEAGE} cannot be loaded ({error}).") from None
    if missing := [name for name in names if not hasattr(module, name)]:
        raise InputError(f"{cannot}: {recipe.LINEAGE} has no {missing[0]}.")
    return cast(Extras, module)
