"""Plots of estimates with their intervals. They need no display."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lineal.methods.statistics import Estimate

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")


def panels(*titles: str) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(5.5 * len(titles), 4), layout="constrained")
    axes = list(figure.subplots(1, len(titles), squeeze=False)[0])
    for one, title in zip(axes, titles, strict=True):
        one.set_title(title, loc="left", fontsize=11, parse_math=False)
        one.spines[["top", "right"]].set_visible(False)
    return figure, axes


def intervals(axes: Axes, estimates: Mapping[str, Estimate], colours: Iterable[str] = COLOURS) -> None:
    """One row for each, from the top. Row `n` is at the height `-n`."""
    for row, (one, colour) in enumerate(zip(estimates.values(), colours, strict=False)):
        if one.low is not None and one.high is not None:
            axes.plot([one.low, one.high], [-row, -row], color=colour)
        if one.value is not None:
            axes.plot(one.value, -row, "o", color=colour)
    axes.set_yticks([-row for row in range(len(estimates))], list(estimates), parse_math=False)
    axes.set_ylim(0.5 - len(estimates), 0.5)
    axes.grid(axis="x", alpha=0.3)


def save(figure: Figure, path: Path) -> None:
    """As a PNG file, whose bytes depend on the figure alone."""
    figure.savefig(path, format="png", dpi=110, metadata={"Software": None})
