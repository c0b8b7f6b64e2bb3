"""A sweep's table and plot: each setting against the first, paired by seed and by held-out item."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sqlalchemy import Connection

from lineal.db.checkpoints import get_checkpoint
from lineal.db.metrics import read_measurements, read_metrics
from lineal.db.rounds import Round
from lineal.lineage.arms import Arm, rounds_made
from lineal.lineage.gate import collapse_sign
from lineal.methods.errors import InputError
from lineal.methods.statistics import Estimate, Items, minus, over_seeds_and_items, within_bounds
from lineal.recipes.grid import Setting, title
from lineal.workspace.database import reading

SweepVerdict = Literal[
    "baseline",
    "higher",
    "lower",
    "within noise",
    "identical",
    "one start each",
    "too few seeds",
    "incomplete",
    "not paired",
]
_LONGEST_LABEL = 70
_LEAST_ALIKE = 6
"""How many equal differences the sign test needs at the level of 95%."""


@dataclass(frozen=True)
class SettingResult:
    setting: dict[str, Any]
    """Its value of each key of the grid."""
    start: str
    """The experiment that made its round 0."""
    by_seed: list[float | None]
    """The metric under each seed. None where the arm failed or was not measured."""
    mean: Estimate | None
    difference: Estimate | None
    """This setting minus the first, with a 95% interval over seeds and items."""
    verdict: SweepVerdict
    measured_otherwise: bool
    """Whether it answered the same items under other settings than the first, such as a longer limit."""
    collapsed: dict[str, str]
    """The arms whose training collapsed, each with the sign of that. They count like any other."""

    @property
    def marks(self) -> list[str]:
        """What to keep in mind beside the verdict."""
        collapsed = [f"{len(self.collapsed)} collapsed"] if self.collapsed else []
        return ["measured otherwise", *collapsed] if self.measured_otherwise else collapsed


class _Measured(NamedTuple):
    suite: str | None
    """None for a figure of the round's own, which has no items."""
    items: Items


def _measured(connection: Connection, last: Round, metric: str) -> _Measured | None:
    """If several suites have the metric, the largest one is used."""
    found = [
        _Measured(suite, items)
        for (name, suite), items in sorted(read_measurements(connection, last.id).items())
        if name == metric
    ]
    if found:
        return max(found, key=lambda one: len(one.items))
    figure = read_metrics(connection, [last.id])[last.id].get(metric)
    return None if figure is None or figure.value is None else _Measured(None, {metric: figure.value})


def _refuse_unknown(connection: Connection, ends: Sequence[Round], metric: str) -> None:
    known = {name for found in read_metrics(connection, [one.id for one in ends]).values() for name in found}
    if ends and metric not in known:
        raise InputError(
            f"No arm has the metric {metric!r}. The arms are kept, so give the same command with --metric "
            f"and one of these: {', '.join(sorted(known)) or 'none'}."
        )


def _same_items(runs: Sequence[_Measured], *, declared: bool) -> bool:
    """A suite's name also covers how its items are answered, which a grid may well change. Equal names of
    items are enough only if the method has `declared` its held-out keys, so that the grid has none."""
    same_suite = len({one.suite for one in runs}) == 1
    return (declared or same_suite) and all(one.items.keys() == runs[0].items.keys() for one in runs)


def _mean(runs: Sequence[_Measured], *, declared: bool) -> Estimate:
    if not _same_items(runs, declared=declared):
        return Estimate(statistics.fmean(statistics.fmean(one.items.values()) for one in runs))
    found = over_seeds_and_items([one.items for one in runs])
    shares = all(one.suite is not None and 0 <= value <= 1 for one in runs for value in one.items.values())
    return within_bounds(found) if shares else found


def judge_gaps(gaps: Sequence[Items], *, same_start: bool) -> tuple[Estimate, SweepVerdict]:
    """`gaps` has each seed's differences from the baseline, by item."""
    change = over_seeds_and_items(gaps)
    cells = [value for gap in gaps for value in gap.values()]
    alike = math.isclose(min(cells), max(cells))
    if not any(cells):
        return change, "identical"
    if len(gaps) < 2 or (alike and len(cells) < _LEAST_ALIKE):
        return Estimate(change.value, count=change.count) if alike else change, "too few seeds"
    if not alike and (change.low is None or change.high is None or change.low <= 0 <= change.high):
        return change, "within noise"
    if not same_start:
        return change, "one start each"
    return change, "higher" if sum(cells) > 0 else "lower"


def _start_hash(connection: Connection, rounds: Sequence[Round]) -> str | None:
    made = rounds[0].checkpoint_id if rounds else None
    return get_checkpoint(connection, made).content_hash if made else None


def _collapses(connection: Connection, made: Mapping[str, Sequence[Round]]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, rounds in made.items():
        for one in rounds:
            if sign := collapse_sign(connection, one):
                found.setdefault(name, f"round {one.number}: {sign[1]}")
    return found


def tabulate(
    settings: Sequence[Setting], arms: Sequence[Sequence[Arm]], metric: str, failed: Mapping[str, str]
) -> list[SettingResult]:
    """`arms` has each setting's arms, in the order of their seeds. A setting with a failed arm is not
    compared, since the seeds that survived would flatter it."""
    made = {arm.name: rounds_made(arm.name)[: arm.last_round + 1] for own in arms for arm in own}
    ends = {name: rounds[-1] for name, rounds in made.items() if name not in failed}
    with reading() as connection:
        _refuse_unknown(connection, list(ends.values()), metric)
        measured = {name: _measured(connection, last, metric) for name, last in ends.items()}
        collapses = [_collapses(connection, {arm.name: made[arm.name] for arm in own}) for own in arms]
        starts = [_start_hash(connection, made[own[0].name]) for own in arms]
    declared = bool(arms[0][0].resolved.held_out_keys())
    baseline = [found for arm in arms[0] if (found := measured.get(arm.name))]
    rows: list[SettingResult] = []
    for setting, own, start, collapsed in zip(settings, arms, starts, collapses, strict=True):
        by_seed = [measured.get(arm.name) for arm in own]
        runs = [one for one in by_seed if one]
        whole = len(runs) == len(own)
        change = None
        verdict: SweepVerdict
        if not whole:
            verdict = "incomplete"
        elif not rows:
            verdict = "baseline"
        elif len(baseline) == len(runs) and _same_items([*baseline, *runs], declared=declared):
            gaps = [minus(one.items, base.items) for one, base in zip(runs, baseline, strict=True)]
            change, verdict = judge_gaps(gaps, same_start=start == starts[0])
        else:
            verdict = "not paired"
        row = SettingResult(
            setting=setting,
            start=own[0].parent or "",
            by_seed=[statistics.fmean(one.items.values()) if one else None for one in by_seed],
            mean=_mean(runs, declared=declared) if whole else None,
            difference=change,
            verdict=verdict,
            measured_otherwise=change is not None and runs[0].suite != baseline[0].suite,
            collapsed=collapsed,
        )
        rows.append(row)
    return rows


def _label(number: int, row: SettingResult) -> str:
    """It starts with the row's number if it is cut, so that no two are the same."""
    label = title(row.setting)
    if len(label) > _LONGEST_LABEL:
        label = f"{number}: {label[:_LONGEST_LABEL]}…"
    plain = row.verdict in ("higher", "lower", "within noise")
    marks = row.marks if plain else [row.verdict, *row.marks]
    return f"{label} ({', '.join(marks)})" if marks else label


def plot_differences(rows: Sequence[SettingResult], metric: str, path: Path) -> None:
    from lineal.lineage import plots  # Matplotlib is slow to import.

    figure, [axes] = plots.panels("")
    labels = [_label(number, row) for number, row in enumerate(rows, 1)]
    figure.set_size_inches(6 + 0.08 * max(map(len, labels)), 1.3 + 0.35 * len(rows))
    changes = [row.difference or Estimate(None) for row in rows]
    plots.intervals(axes, dict(zip(labels, changes, strict=True)), itertools.repeat(plots.COLOURS[0]))
    for place, row in enumerate(rows):
        for own, base in zip(row.by_seed, rows[0].by_seed, strict=True):
            if row.difference and own is not None and base is not None:
                axes.plot(own - base, -place, "|", color=plots.COLOURS[1], markersize=12)
    axes.axvline(0, color="grey", linewidth=1)
    axes.set_title(f"{metric}: each setting minus the first", loc="left", fontsize=11, parse_math=False)
    axes.set_xlabel("Mean with its 95% interval. Each tick is one seed.")
    plots.save(figure, path)
