"""How a study shows its figures."""

import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lineal.db.metrics import read_measurements
from lineal.lineage import plots
from lineal.lineage.arms import rounds_made
from lineal.methods.statistics import Estimate, Items, mean_estimate
from lineal.workspace.database import reading


def by_round(experiment: str, metric: str) -> list[Items]:
    """Along the head's branch. It is empty for a round that was not measured so."""
    rounds = rounds_made(experiment)
    with reading() as connection:
        found = [read_measurements(connection, one.id) for one in rounds]
    return [next((items for (name, _), items in one.items() if name == metric), {}) for one in found]


def mean(items: Items) -> Estimate:
    return mean_estimate(list(items.values()))


def pooled(values: Iterable[tuple[str, float]]) -> Items:
    """The mean for each key. Tasks with one instruction are too alike to count as independent."""
    grouped: dict[str, list[float]] = {}
    for key, value in values:
        grouped.setdefault(key, []).append(value)
    return {key: statistics.fmean(group) for key, group in grouped.items()}


def rate(estimate: Estimate | None, form: str = ".1f", unit: str = "%") -> str:
    if estimate is None or estimate.value is None:
        return ""
    shown = f"{100 * estimate.value:{form}}{unit}"
    if estimate.low is None or estimate.high is None:
        return shown
    return f"{shown} ({100 * estimate.low:{form}} to {100 * estimate.high:{form}})"


def points(estimate: Estimate | None) -> str:
    return rate(estimate, "+z.1f", "")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown."""
    lines = [f"| {' | '.join(map(str, row))} |" for row in (headings, *rows)]
    print("\n".join([lines[0], "|" + "---|" * len(headings), *lines[1:], ""]))


def curve(axes: Axes, xs: Sequence[float], estimates: Sequence[Estimate], label: str, colour: str) -> None:
    axes.plot(xs, [one.value for one in estimates], marker="o", markersize=3, color=colour, label=label)
    bounds = [[math.nan if end is None else end for end in (one.low, one.high)] for one in estimates]
    axes.fill_between(xs, *zip(*bounds, strict=True), color=colour, alpha=0.12, linewidth=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def shares(axes: Axes, estimates: dict[str, Estimate], colours: Sequence[str] = plots.COLOURS) -> None:
    plots.intervals(axes, estimates, colours)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def save(figure: Figure, path: Path) -> None:
    plots.save(figure, path)
    print(f"The plot is {path}.")
