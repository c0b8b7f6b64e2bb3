"""How commands print. Results go to stdout, and markup or escape codes in the data have no effect."""

import dataclasses
import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lineal.workspace.console import plain

# In a pipe or a file no cell is folded, so that ids and FENs stay whole.
console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 10_000)

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")
set_option = click.option(
    "--set", "settings", multiple=True, metavar="KEY=VALUE", help="Change a recipe key. May be repeated."
)


def say(text: object = "", style: str = "") -> None:
    """Prints without breaking lines, so that commands and FENs can be copied."""
    console.print(Text(plain(text), style=style), soft_wrap=True)


def label(title: str, detail: str = "", body: str = "", style: str = "bold") -> Text:
    """A node of a tree: a title, a detail on the same line, and a dim text below."""
    return Text.assemble(
        (plain(title), style),
        plain(f" {detail}" if detail else ""),
        (plain(f"\n{body}" if body else ""), "dim"),
    )


def _jsonable(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _jsonable(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_jsonable(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, Decimal) and value.as_tuple().exponent == 0:  # Such as a sum of bigints.
        return int(value)
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def print_json(value: object) -> None:
    click.echo(json.dumps(_jsonable(value), indent=2))


def print_result(result: object, words: str, as_json: bool) -> None:
    """Prints `result` for --json, and otherwise `words`."""
    if as_json:
        print_json(result)
    else:
        say(words)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> Table:
    shown = Table(
        box=box.SIMPLE_HEAD,
        title=title and Text(plain(title), style="bold"),
        title_justify="left",
        pad_edge=False,
    )
    for heading in headings:
        shown.add_column(Text(plain(heading)), overflow="fold")
    for row in rows:
        shown.add_row(*(Text("" if cell is None else plain(cell)) for cell in row))
    return shown
