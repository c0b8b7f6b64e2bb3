"""The geometry of charts: lines with intervals, or bars, beside any reference levels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

NARROW = (280, 170)
WIDE = (570, 190)
_LEFT = 44
_RIGHT = 10
_TOP = 16
_BOTTOM = 24


class Point(NamedTuple):
    x: float
    y: float
    low: float | None = None
    high: float | None = None
    label: str = ""
    link: str = ""
    aside: bool = False
    """Drawn beside the line, like a round that is not on the head's branch."""
    series: int = 0
    """The line that it is on. Points of several lines stand a little apart, so that all intervals show."""


@dataclass(frozen=True)
class Chart:
    """A chart that is ready to draw. All positions are in the picture's own units."""

    width: int
    height: int
    left: int
    right: int
    slot: float
    """The room for one step along the x axis."""
    zero: float
    points: list[Point]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    levels: list[tuple[float, str]]


def _step(span: float, most: int) -> float:
    """The smallest of 1, 2, 5, 10 and so on that cuts `span` into `most` parts or fewer."""
    unit = 10.0 ** math.floor(math.log10(span / most))
    return next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= most * (1 + 1e-9))


def _y_ticks(values: Sequence[float], from_zero: bool) -> list[float]:
    if from_zero or max(values) - min(values) <= 1e-4 * max(1, *map(abs, values)):
        values = [0, *values]
    low = min(values)
    high = max(values)
    step = _step(high - low if high - low > 1e-6 else 1, 4)  # Rounding noise is drawn flat.
    first = math.floor(low / step + 1e-9)
    return [place * step for place in range(first, max(math.ceil(high / step - 1e-9), first + 1) + 1)]


def _finite(value: float | None) -> bool:
    return value is not None and abs(value) < 1e100


def chart(
    points: Sequence[Point],
    levels: Mapping[str, float] | None = None,
    *,
    percent: bool = False,
    size: tuple[int, int] = NARROW,
    from_zero: bool = True,
) -> Chart | None:
    """The x values are whole numbers. None if no point is finite."""
    if not (points := [point for point in points if _finite(point.y)]):
        return None
    width, height = size
    levels = levels or {}
    heights = [value for point in points for value in point[1:4] if isinstance(value, int | float)]
    ticks = _y_ticks([value for value in (*heights, *levels.values()) if _finite(value)], from_zero)
    first = int(min(point.x for point in points))
    last = int(max(point.x for point in points))
    slot = (width - _LEFT - _RIGHT) / (last - first + 1)
    stride = max(1, round(_step(last - first + 1, width // 50)))
    last_series = max(point.series for point in points)
    apart = min(9, slot / 2 / (last_series + 1))

    def place_x(x: float) -> float:
        return round(_LEFT + (x - first + 0.5) * slot, 1)

    def place_y(y: float) -> float:
        return round(_TOP + (ticks[-1] - y) / (ticks[-1] - ticks[0]) * (height - _TOP - _BOTTOM), 1)

    def placed(point: Point) -> Point:
        low, high = (
            place_y(end) if end is not None and _finite(end) else None for end in (point.low, point.high)
        )
        x = round(place_x(point.x) + (point.series - last_series / 2) * apart, 1)
        return point._replace(x=x, y=place_y(point.y), low=low, high=high)

    def tick_label(tick: float) -> str:
        if percent:
            return f"{tick * 100:g}%"
        return f"{tick / 1000:g}k" if ticks[-1] >= 10_000 and tick else f"{tick:g}"

    return Chart(
        width=width,
        height=height,
        left=_LEFT,
        right=width - _RIGHT,
        slot=slot,
        zero=place_y(0),
        points=[placed(point) for point in points],
        x_ticks=[(place_x(x), f"{x:,}") for x in range(-(-first // stride) * stride, last + 1, stride)],
        y_ticks=[(place_y(tick), tick_label(tick)) for tick in ticks],
        levels=[(place_y(value), name) for name, value in levels.items() if _finite(value)],
    )
