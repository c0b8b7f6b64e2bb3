"""Finds the built-in methods. Each declares itself as `METHOD` in `lineal/methods/NAME/__init__.py`.

A declaration names its code as text, so that `lineal --help` imports none of it. A method outside the package
needs no declaration: a recipe names its class as `module:object`.
"""

import functools
import importlib
import pkgutil
from typing import NamedTuple

from lineal import methods


class BuiltIn(NamedTuple):
    place: int
    """Orders the methods wherever they are listed, lowest first."""
    recipe: str
    """The recipe class, as `module:object`. That class names the method's other modules."""
    commands: dict[str, dict[str, tuple[str, str]]]
    """By section of `lineal --help`, then by name: the command's module within `lineal`, and its line."""
    checks: dict[str, str]
    """What `lineal doctor` checks, by name: the `module:object` of a function that describes what it found,
    or raises `InputError`."""
    shown: dict[str, str]
    """The recipe class's `SHOWN`. It is declared here so that `lineal status` need not import that class."""


@functools.cache
def built_in_methods() -> dict[str, BuiltIn]:
    """By the name that a recipe gives in `method`."""
    found: dict[str, BuiltIn] = {}
    for module in pkgutil.iter_modules(methods.__path__):
        if module.ispkg:
            package = importlib.import_module(f"{methods.__name__}.{module.name}")
            if hasattr(package, "METHOD"):
                found[module.name] = package.METHOD
    return dict(sorted(found.items(), key=lambda item: item[1].place))


def suggested_recipe(size: str = "smoke") -> str:
    """The shipped recipe that messages offer to someone who has no experiment yet."""
    return f"{next(iter(built_in_methods()))}-{size}"
