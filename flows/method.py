"""What a method provides to make rounds. Lineal supplies experiments, heads, resuming and schedules."""

import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, cast

from lineal.db.locks import Claim
from lineal.recipes.base import Recipe

Funnel = Mapping[str, Mapping[str, int]]
"""What became of a round's data: for each kind of thing, such as "roots", the count of each outcome."""


class Component(NamedTuple):
    """An input or program that a round depends on."""

    role: str
    """Such as engine, games or tasks. Several components may share one."""
    identity: str
    """A content hash or revision. A change is refused within a round, and recorded between rounds."""
    name: str


class RoundResult(NamedTuple):
    checkpoint_id: int
    dataset_hash: str


class Method(Protocol):
    """The module that a recipe class names in `FLOWS`.

    The round functions run inside a Prefect flow. They are called again after any interruption, and must then
    skip what is stored. The module may also have `funnel(connection, round_id)`, which gives a `Funnel` for
    the round's report in Prefect.
    """

    def components(self, recipe: Any, number: int) -> list[Component]:
        """Checks and pins all that round `number` needs, without a server. Bad input raises InputError."""

    def estimate(self, recipe: Any) -> dict[str, Any]:
        """Figures for a dry run, such as memory, searches and tokens."""

    def first_round(self, claim: Claim) -> RoundResult:
        """Round 0: everything up to the first usable model, and its evaluation."""

    def next_round(self, claim: Claim) -> RoundResult:
        """Turns the parent round's checkpoint into the next, and evaluates it."""


def method_of(recipe: Recipe) -> Method:
    return cast(Method, importlib.import_module(recipe.FLOWS))
