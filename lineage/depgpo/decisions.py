"""Works a stored group's decisions out again from its evidence, with no model and no sandbox."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row

from lineal.db.depgpo.trajectories import Rows, StoredTrajectory, derived_rows, read_derived
from lineal.methods.depgpo.groups import judge_group
from lineal.recipes.depgpo import DepGPORecipe

Decisions = dict[tuple[str, str], dict[str, Any]]
"""Each derived row's other columns, by its table and its key, such as ("command_nodes", "id=7")."""


class Disagreement(NamedTuple):
    table: str
    key: str
    before: dict[str, Any] | None
    """The columns that differ; None where the row is absent."""
    after: dict[str, Any] | None


def _decisions(rows: Rows) -> Decisions:
    found: Decisions = {}
    for table, listed in rows.items():
        for row in listed:
            values = dict(zip(table.c.keys(), row, strict=True))
            key = ", ".join(f"{column.name}={values.pop(column.name)}" for column in table.primary_key)
            found[table.name, key] = values
    return found


def _of_group(group: Row[Any], flat: bool, replaced: bool) -> Decisions:
    return {("groups", f"id={group.id}"): {"flat": flat, "replaced": replaced}}


def stored_decisions(
    connection: Connection, group: Row[Any], members: Sequence[StoredTrajectory], only: int | None = None
) -> Decisions:
    """Those of a whole group, or `only` of the trajectory with this id."""
    found = _decisions(read_derived(connection, [one.id for one in members if only in (None, one.id)]))
    return found | (_of_group(group, group.flat, group.replaced) if only is None else {})


def derive_decisions(
    recipe: DepGPORecipe, group: Row[Any], members: Sequence[StoredTrajectory], only: int | None = None
) -> Decisions:
    """The same from the evidence. Even one trajectory's advantage needs its whole group."""
    draw, rule = group.draw if group.split == "train" else None, recipe.load_advantage_rule()
    judged = judge_group([one.trajectory for one in members], draw, recipe.credit, recipe.algorithm, rule)
    found = _of_group(group, judged.flat, judged.replaced) if only is None else {}
    for one, verdicts in zip(members, judged.trajectories, strict=True):
        if only in (None, one.id):
            found |= _decisions(derived_rows(one, verdicts))
    return found


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, float) and isinstance(
        second, float
    ):  # Another platform may round a power otherwise.
        return math.isclose(first, second, rel_tol=1e-9, abs_tol=1e-12)
    return bool(first == second)


def disagreements(before: Decisions, after: Decisions) -> Iterator[Disagreement]:
    """One for each row that differs, or that only one side has."""
    for key in {**before, **after}:
        old, new = before.get(key), after.get(key)
        if old is None or new is None:
            yield Disagreement(*key, old, new)
        elif names := [name for name in old if not _same(old[name], new[name])]:
            yield Disagreement(*key, {name: old[name] for name in names}, {name: new[name] for name in names})
