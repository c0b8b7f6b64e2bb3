"""A sweep's grid: its text, the settings that it spans, and the grids that would answer nothing."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from lineal.methods.errors import InputError
from lineal.methods.hashing import content_hash
from lineal.recipes.base import Recipe
from lineal.recipes.keys import check_values, difference, flatten, parse_settings, within

Grid = Mapping[str, Sequence[Any]]
"""Dotted recipe keys, each with the values to try."""
Setting = dict[str, Any]
"""One value for each key of a grid."""

MOST_ARMS = 500
_LONGEST_SLUG = 40
_MARKS = re.compile(r"""(?<!\w)(?:"(?:\\.|[^"\\])*+"|'[^']*+')|[\[\]{},]""")
"""Brackets and commas. A quoted string is matched whole, so that those inside it do not count."""


def _split(values: str) -> Iterator[str]:
    depth = 0
    start = 0
    for mark in _MARKS.finditer(values):
        depth += (mark[0] in ("[", "{")) - (mark[0] in ("]", "}"))
        if mark[0] == "," and not depth:
            yield values[start : mark.start()].strip()
            start = mark.end()
    yield values[start:].strip()


def _parse_value(key: str, text: str) -> Any:
    if not text:
        raise InputError(f'The grid of {key} has an empty value. Remove a comma, or write "" for no text.')
    value = parse_settings([f"{key}={text}"])[key]
    if value == text and text.startswith(("[", "{", '"', "'")):
        raise InputError(
            f"The grid of {key} has the value {text}, which is no whole list, table or quoted text. "
            f"""Write lists as in '{key}=["a","b"],["a"]'."""
        )
    return value


def parse_grid(texts: Iterable[str]) -> dict[str, list[Any]]:
    """Parses `KEY=A,B` texts. Values are read as `--set` reads them, and may be lists or quoted texts."""
    grid: dict[str, list[Any]] = {}
    for text in texts:
        key, equals, values = (part.strip() for part in text.partition("="))
        if not equals or not key:
            raise InputError(f"A grid is KEY=A,B, as in threads=1,2; {text!r} is not.")
        if key in grid:
            raise InputError(f"{key} is in two grids. Give all its values in one.")
        grid[key] = [_parse_value(key, value) for value in _split(values)]
    return grid


def shown(value: Any) -> str:
    """A value as `--set` takes it."""
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False, default=str)


def title(setting: Setting) -> str:
    return ", ".join(f"{key}={shown(value)}" for key, value in setting.items())


def slug(setting: Setting) -> str:
    """A setting's part of an experiment's name. It does not depend on the order or size of the grid."""
    values = [shown(setting[key]) for key in sorted(setting)]
    joined = "-".join(
        value if re.fullmatch(r"[\w.]{1,20}|-?[\d.]+(e-\d+)?", value, re.ASCII) else content_hash(value)[:8]
        for value in values
    )
    return joined if len(joined) <= _LONGEST_SLUG else content_hash(values)[:12]


def expand(grid: Grid, overrides: Mapping[str, Any], seeds: int) -> list[Setting]:
    """Every combination of the grid's values. The first has each key's first value."""
    if not grid:
        raise InputError("A sweep needs a grid, as in --grid KEY=A,B.")
    for key, values in grid.items():
        if key == "seed":
            raise InputError("Seeds are not compared, so seed cannot be in the grid. Use --seeds.")
        if not isinstance(values, list | tuple | range) or len(values) < 2:
            raise InputError(
                f"The grid of {key} needs two values or more, as in {key}=A,B. For one value, use --set."
            )
        for other in (*grid.keys() - {key}, *flatten(overrides)):
            if within(other, [key]) or (other in grid and within(key, [other])):
                raise InputError(f"{key} is in the grid, so {other} cannot be set as well.")
    if seeds < 1:
        raise InputError(f"A sweep needs at least one seed, and not {seeds}.")
    if (arms := seeds * math.prod(map(len, grid.values()))) > MOST_ARMS:
        sizes = " × ".join(f"{len(values)} values of {key}" for key, values in grid.items())
        raise InputError(f"{sizes} × {seeds} seeds make {arms:,} arms. A sweep may have {MOST_ARMS}.")
    settings = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    for setting in settings:
        check_values(setting, "The grid")
    return settings


def check_comparable(settings: Sequence[Setting], recipes: Sequence[Recipe]) -> None:
    """Refuses settings that are the same, that change no result, or that change what they are measured on."""
    dumps = [recipe.model_dump(mode="json") for recipe in recipes]
    seen: dict[str, Setting] = {}
    for setting, dumped in zip(settings, dumps, strict=True):
        if (earlier := seen.setdefault(content_hash(dumped), setting)) is not setting:
            raise InputError(f"The grid repeats a value: {title(earlier)} is the same as {title(setting)}.")
    held_out = {key for recipe in recipes for key in recipe.held_out_keys()}
    for key in sorted({key for dumped in dumps for key in difference(dumps[0], dumped)}):
        if within(key, ["gate"]):
            raise InputError(f"{key} cannot be in the grid: a sweep measures every arm, so it has no gate.")
        if key != "rounds" and within(key, recipes[0].OPERATIONAL):
            raise InputError(f"{key} changes no result, so there is nothing to compare. Use --set for it.")
        if within(key, held_out):
            raise InputError(
                f"{key} decides which items are held out or how they are graded, so the arms could not be "
                "compared item by item. Use --set for it, in one sweep for each value."
            )
    if not all(recipe.rounds for recipe in recipes):
        raise InputError("The seeds of a sweep part after round 0, so it needs rounds = 1 or more.")


def first_round_part(setting: Setting, recipe: Recipe) -> Setting:
    """The keys that may change round 0. Settings that agree on them can share it."""
    return {key: value for key, value in setting.items() if not within(key, ("rounds", *recipe.LATER))}
