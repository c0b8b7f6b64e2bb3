"""Intervals over seeds and items, and how a study shows them."""

import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy.special import stdtrit

from lineal.methods.statistics import Estimate, mean_estimate
from studies.arms import Items

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")


def mean(items: Items) -> Estimate:
    return mean_estimate(list(items.values()))


def over_seeds_and_items(runs: Sequence[Items]) -> Estimate:
    """A 95% interval for new seeds on new items: both variances, with Satterthwaite's degrees of freedom.

    Their interaction is in both, so the interval errs on the wide side.
    """
    items = sorted(set.intersection(*map(set, runs)))
    by_seed = [statistics.fmean(run[item] for item in items) for run in runs]
    by_item = [statistics.fmean(run[item] for run in runs) for item in items]
    parts = [
        (statistics.variance(one) / len(one), len(one) - 1) for one in (by_seed, by_item) if len(one) > 1
    ]
    value, variance = statistics.fmean(by_seed), sum(part for part, _ in parts)
    if not variance:
        return Estimate(value, count=len(items))
    freedom = variance**2 / sum(part**2 / free for part, free in parts)
    half = float(stdtrit(freedom, 0.975)) * math.sqrt(variance)
    return Estimate(value, value - half, value + half, len(items))


def within_bounds(share: Estimate) -> Estimate:
    if share.low is None or share.high is None:
        return share
    return Estimate(share.value, max(0.0, share.low), min(1.0, share.high), share.count)


def pooled(values: Iterable[tuple[str, float]]) -> Items:
    """The mean for each key. Tasks with one instruction are too alike to count as independent."""
    grouped: dict[str, list[float]] = {}
    for key, value in values:
        grouped.setdefault(key, []).append(value)
    return {key: statistics.fmean(group) for key, group in grouped.items()}


def minus(first: Items, second: Items) -> Items:
    return {item: first[item] - second[item] for item in first.keys() & second.keys()}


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


def panels(*titles: str) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(5.5 * len(titles), 4), layout="constrained")
    axes = list(figure.subplots(1, len(titles), squeeze=False)[0])
    for one, title in zip(axes, titles, strict=True):
        one.set_title(title, loc="left", fontsize=11)
        one.spines[["top", "right"]].set_visible(False)
    return figure, axes


def curve(axes: Axes, xs: Sequence[float], estimates: Sequence[Estimate], label: str, colour: str) -> None:
    axes.plot(xs, [one.value for one in estimates], marker="o", markersize=3, color=colour, label=label)
    bounds = [[math.nan if end is None else end for end in (one.low, one.high)] for one in estimates]
    axes.fill_between(xs, *zip(*bounds, strict=True), color=colour, alpha=0.12, linewidth=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def intervals(axes: Axes, estimates: dict[str, Estimate], colours: Sequence[str] = COLOURS) -> None:
    """One row for each, from the top."""
    for row, (one, colour) in enumerate(zip(estimates.values(), colours, strict=False)):
        axes.plot([one.low or one.value, one.high or one.value], [-row, -row], color=colour)
        axes.plot(one.value, -row, "o", color=colour)
    axes.set_yticks([-row for row in range(len(estimates))], list(estimates))
    axes.set_ylim(0.5 - len(estimates), 0.5)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(axis="x", alpha=0.3)


def save(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=110, metadata={"Software": None})
    print(f"The plot is {path}.")
