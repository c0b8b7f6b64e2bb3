"""The command line that every study has."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from lineal.methods.errors import InputError, LinealError
from lineal.workspace.settings import current_workspace


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def parser(description: str | None, recipe: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--name", default=recipe, help="what the experiments' names start with")
    made.add_argument("--recipe", default=recipe)
    made.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change the recipe")
    made.add_argument("--jobs", type=positive, default=2, help="arms at a time")
    made.add_argument("--plot", type=Path, help="by default a PNG file in the workspace's studies folder")
    return made


def as_command(main: Callable[[], None]) -> None:
    try:
        main()
    except LinealError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


def plot_path(args: argparse.Namespace, study: str) -> Path:
    path: Path = args.plot or current_workspace().folder("studies") / f"{args.name}-{study}.png"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
