"""Recomputes edges, credit, factors, weights and advantages from stored evidence, with no sandbox."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, Table

from lineal.db.depgpo.listings import group_of, sampled_groups
from lineal.db.depgpo.trace_tables import trajectory_credits
from lineal.db.depgpo.trajectories import (
    StoredTrajectory,
    derived_rows,
    read_derived,
    read_groups,
)
from lineal.db.policy.trajectories import read_hashes, trajectory_hash
from lineal.db.rounds import Round
from lineal.lineage.method import Part, Replayed
from lineal.methods.depgpo.groups import JudgedGroup, judge_group
from lineal.methods.errors import InputError
from lineal.methods.policy.attempts import NoHindsight
from lineal.recipes.depgpo import DepGPORecipe
from lineal.recipes.keys import difference, within

_REPLAYABLE = ("credit", "algorithm", *DepGPORecipe.OPERATIONAL)
"""A change to any other key would change what is sampled, so stored rows cannot show its effect."""


def replay_round(
    connection: Connection, stored: Round, recipe: DepGPORecipe, report: Replayed, only: int | None = None
) -> None:
    """`only` is a trajectory's id. Its advantage still takes its whole group into account."""
    replayer = DepGPOReplayer(connection, stored, recipe)
    if only is None:
        for part in replayer.parts():
            replayer.replay(part.key, report)
    else:
        replayer.replay([_its_group(connection, stored, only)], report, only)


class DepGPOReplayer:
    counted = "Groups"

    def __init__(self, connection: Connection, stored: Round, recipe: DepGPORecipe) -> None:
        self.connection = connection
        self.round = stored
        self.recipe = recipe
        self.changed = difference(stored.recipe.model_dump(mode="json"), recipe.model_dump(mode="json"))
        self.rule = recipe.load_advantage_rule()

    def parts(self) -> list[Part]:
        return [Part(groups, len(groups)) for groups in sampled_groups(self.connection, self.round.id)]

    def replay(self, key: Sequence[Row[Any]], report: Replayed, only: int | None = None) -> None:
        found = read_groups(self.connection, [group.id for group in key])
        for group in key:
            self._replay_group(group, found.get(group.id, []), report, only)

    def _replay_group(
        self, group: Row[Any], members: Sequence[StoredTrajectory], report: Replayed, only: int | None
    ) -> None:
        recipe = self.recipe
        draw = group.draw if group.split == "train" else None
        if self.round.of_import:  # Its groups count as the last draw, since none can be replaced.
            draw = recipe.algorithm.resolved.redraws
        sampled = [one.trajectory for one in members]
        try:
            judged = judge_group(
                sampled, draw, recipe.credit, recipe.algorithm, self.rule, self.round.rules_version
            )
        except NoHindsight:
            _report_unscored(group, recipe, report, varied=bool(self.changed))
            return
        _compare_trajectories(self.connection, members, judged, report, only)
        _compare_tokens(
            self.connection, [one for one in members if only in (None, one.id)], group.sha256, report
        )
        if only is None:
            _compare_group(group, judged, report)
        if not all(within(key, _REPLAYABLE) for key in self.changed):
            report.needs_evidence += len(members) if only is None else 1


def _report_unscored(group: Row[Any], recipe: DepGPORecipe, report: Replayed, *, varied: bool) -> None:
    """Under a variation the group is left open. Under the round's own recipe, stored scores have gone."""
    if varied:
        rule = recipe.algorithm.resolved.advantage
        report.outcomes[f"group left open: {rule} needs hindsight scores, which were not stored"] += 1
        report.needs_evidence += 1
    else:
        report.compare_row("groups", group.id, None, {}, "hindsight scores")


def _its_group(connection: Connection, stored: Round, trajectory_id: int) -> Row[Any]:
    if (group := group_of(connection, trajectory_id)).round_id != stored.id:
        raise InputError(
            f"Trajectory {trajectory_id} is not of round {stored.number} of {stored.experiment}."
        )
    return group


def _compare_tokens(
    connection: Connection, members: Sequence[StoredTrajectory], task_hash: str, report: Replayed
) -> None:
    """Checks each trajectory's hash, which ties the dataset hash to the stored tokens and rewards."""
    stored = read_hashes(connection, [one.id for one in members])
    for one in members:
        again = trajectory_hash(task_hash, one.trajectory)
        report.compare("trajectories", one.id, {"content_hash": stored[one.id]}, {"content_hash": again})


def _compare_group(group: Row[Any], judged: JudgedGroup, report: Replayed) -> None:
    report.compare(
        "groups", group.id, dict(group._mapping), {"flat": judged.flat, "replaced": judged.replaced}
    )
    if judged.replaced != group.replaced:
        report.outcomes["group used -> replaced" if judged.replaced else "group replaced -> used"] += 1
        report.needs_evidence += judged.replaced  # The group that would take its place was never sampled.


def _compare_trajectories(
    connection: Connection,
    members: Sequence[StoredTrajectory],
    judged: JudgedGroup,
    report: Replayed,
    only: int | None,
) -> None:
    pairs = [pair for pair in zip(members, judged.trajectories, strict=True) if only in (None, pair[0].id)]
    recomputed = [derived_rows(*pair) for pair in pairs]
    for table, rows in read_derived(connection, [one.id for one, _ in pairs]).items():
        before = _keyed(table, rows)
        after = _keyed(table, [row for found in recomputed for row in found[table]])
        for key in sorted(before.keys() | after.keys()):
            _compare_row(table, key, before.get(key), after.get(key), report)


def _keyed(table: Table, rows: Sequence[tuple[Any, ...]]) -> dict[tuple[Any, ...], dict[str, Any]]:
    named = (dict(zip(table.c.keys(), row, strict=True)) for row in rows)
    return {tuple(values[column.name] for column in table.primary_key): values for values in named}


def _compare_row(
    table: Table,
    key: tuple[Any, ...],
    before: dict[str, Any] | None,
    after: dict[str, Any] | None,
    report: Replayed,
) -> None:
    """A report names a row by one id, so the rest of its key follows the column: `weight (step 2)`."""
    if before is None or after is None:
        before = {"exists": before is not None}
        after = {"exists": after is not None}
    elif table is trajectory_credits and before != after:
        old, new = (row["fallback"] or "redistributed" for row in (before, after))
        report.outcomes[f"{old} -> {new}"] += 1
    rest = ", ".join(
        f"{column.name} {value}" for column, value in list(zip(table.primary_key, key, strict=True))[1:]
    )
    suffix = f" ({rest})" if rest else ""
    stored, recomputed = ({name + suffix: value for name, value in row.items()} for row in (before, after))
    report.compare(table.name, key[0], stored, recomputed)
