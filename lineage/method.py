"""What a method provides so that its history can be replayed. It needs no model, engine or sandbox."""

import importlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

from sqlalchemy import Connection

from lineal.db.rounds import Round
from lineal.recipes.base import Recipe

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
        """Counts one row. Floats may differ in their last digits."""
        self.checked += 1
        found = [
            Difference(table, row_id, column, stored.get(column), value)
            for column, value in recomputed.items()
            if not _same(stored.get(column), value)
        ]
        self.differing += bool(found)
        self.differences += found[: LISTED - len(self.differences)]


def _same(stored: Any, recomputed: Any) -> bool:
    if isinstance(stored, float) and isinstance(recomputed, float):
        return abs(stored - recomputed) <= 1e-9 * max(1.0, abs(recomputed))
    return bool(stored == recomputed)


class MethodLineage(Protocol):
    """The module that a recipe class names in `LINEAGE`."""

    def replay_round(
        self, connection: Connection, stored: Round, recipe: Any, report: Replayed, only: int | None = None
    ) -> None:
        """Recomputes the round's decisions under `recipe`, which is its own or a variation, into `report`.

        `only` is the id of the one merge or trajectory to replay. The round is never held in memory whole.
        """


def lineage_of(recipe: Recipe) -> MethodLineage:
    return cast(MethodLineage, importlib.import_module(recipe.LINEAGE))
