"""Recipes as flat maps of dotted keys: overrides, differences and paths."""

import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from lineal.methods.errors import InputError


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def assign(tree: dict[str, Any], key: str, value: Any) -> None:
    """Sets a dotted key in place. A number picks an item of a list."""
    *sections, last = key.split(".")
    node: Any = tree
    try:
        for section in sections:
            if isinstance(node, dict) and node.get(section) is None:
                node[section] = {}
            node = node[int(section) if isinstance(node, list) else section]
        node[int(last) if isinstance(node, list) else last] = value
    except (TypeError, ValueError, IndexError):
        raise InputError(
            f"The recipe key {key} does not exist: {'.'.join(sections)} has no {last}."
        ) from None


def parse_settings(settings: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` texts. A value is read as TOML, `null` unsets a key, and anything else is a string."""
    parsed = {}
    for setting in settings:
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not equals or not key:
            raise InputError(f"A setting is KEY=VALUE, as in seed=1; {setting!r} is not.")
        try:
            parsed[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            parsed[key] = None if text == "null" else text
    return parsed


def difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The keys whose values differ between two dumped recipes."""
    before, after = (
        {key: value for key, value in flatten(tree).items() if value != {}} for tree in (old, new)
    )
    return {
        key: (before.get(key), after.get(key))
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key)
    }


def describe(changes: Mapping[str, tuple[Any, Any]]) -> str:
    return ", ".join(f"{key}: {old!r} -> {new!r}" for key, (old, new) in changes.items())


def within(key: str, sections: Iterable[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def paths(value: object, key: str = "") -> Iterator[tuple[str, Path]]:
    """Every path in a recipe, with its dotted key."""
    if isinstance(value, Path):
        yield key, value
    elif isinstance(value, BaseModel | list | tuple):
        for name, item in value if isinstance(value, BaseModel) else enumerate(value):
            yield from paths(item, f"{key}.{name}" if key else str(name))
