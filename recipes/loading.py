"""Reads a recipe from its TOML file, or from what an experiment stored, and says what is wrong with it."""

import codecs
import copy
import difflib
import os
import tomllib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from lineal.methods.errors import InputError
from lineal.recipes.base import Recipe
from lineal.recipes.components import load_component
from lineal.recipes.keys import assign, flatten, paths

METHODS = {"queen": "lineal.recipes.queen:QueenRecipe", "depgpo": "lineal.recipes.depgpo:DepGPORecipe"}
MOST_BYTES = 1 << 20
_SHIPPED = Path(__file__).parent


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def load_recipe(name: str | Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """`name` is a shipped recipe or a file. `overrides` maps dotted keys to values."""
    tree, what = _read(_locate(str(name), Path()), ()), f"The recipe {name}"
    recipe = revise_recipe(tree, overrides, what)
    if recipe.method != tree["method"]:
        raise InputError(f"{what} is for {tree['method']}, and no setting changes that. Give another recipe.")
    return recipe


def revise_recipe(
    tree: Mapping[str, Any], overrides: Mapping[str, Any] | None = None, what: str = "The recipe"
) -> Recipe:
    """The recipe of a dumped one, with overrides, and with its paths made absolute."""
    tree = copy.deepcopy(dict(tree))
    schema = _schema(tree, what)
    for key, value in flatten(overrides or {}).items():
        assign(tree, key, value)
    recipe = _validate(schema, tree, what)
    relative = {key: path for key, path in paths(recipe) if not path.is_absolute()}
    if not relative:
        return recipe
    tree = recipe.model_dump(mode="json")
    for key, path in relative.items():
        assign(tree, key, str(_expanded(path).resolve()))
    return _validate(schema, tree, what)


def _expanded(path: Path) -> Path:
    """Unlike `Path.expanduser`, leaves a `~name` that is no user's, to be reported as a missing file."""
    return Path(os.path.expanduser(path))


def _locate(name: str, folder: Path) -> Path:
    if name in shipped_recipes():
        return _SHIPPED / f"{name}.toml"
    if os.path.isfile(path := folder / _expanded(Path(name))):
        return path.resolve()
    raise InputError(
        f"There is no recipe {name!r}. Give a TOML file, or one of: {', '.join(shipped_recipes())}."
    )


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"The recipe {path} cannot be read: {error.strerror}.") from None
    if len(data) > MOST_BYTES:
        raise InputError(f"{path} is larger than a recipe may be ({MOST_BYTES} bytes). Is it the right file?")
    try:
        text = data.decode(
            "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
        )
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read(path: Path, readers: tuple[Path, ...]) -> dict[str, Any]:
    if path in readers:
        raise InputError(f"The recipe {path} extends itself.")
    try:
        own = tomllib.loads(_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"The recipe {path} is not valid TOML: {error}.") from None
    base = own.pop("extends", None)
    tree = _read(_locate(str(base), path.parent), (*readers, path)) if base else {}
    for key, value in flatten(own).items():
        if value != {} or key not in flatten(tree) | tree:
            assign(tree, key, value)
    return _anchored(tree, path)


def _anchored(tree: dict[str, Any], path: Path) -> dict[str, Any]:
    """Makes the paths in a file relative to that file."""
    try:
        recipe = _schema(tree, f"The recipe {path}").model_validate(tree)
    except ValidationError:
        return tree  # Overrides may yet complete it, and what they do not mend is reported then.
    for key, value in paths(recipe):
        if not value.is_absolute():
            assign(tree, key, str((path.parent / _expanded(value)).resolve()))
    return tree


def _schema(tree: Mapping[str, Any], what: str) -> type[Recipe]:
    method = tree.get("method")
    if not isinstance(method, str):
        raise InputError(f'{what} names no method. Add method = "queen" or "depgpo", or extends = "RECIPE".')
    schema = load_component(METHODS.get(method, method), "method", METHODS)
    if not (isinstance(schema, type) and issubclass(schema, Recipe)):
        raise InputError(f"The method {method} is not a subclass of lineal.recipes.base.Recipe.")
    return schema


def _validate(schema: type[Recipe], tree: dict[str, Any], what: str) -> Recipe:
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise InputError(f"{what}: " + "; ".join(_fault(schema, fault) for fault in error.errors())) from None


def recipe_keys(schema: type[BaseModel], prefix: str = "") -> dict[str, Any]:
    """Every dotted key of a schema, sections included, with its pydantic field."""
    keys = {}
    for name, field in schema.model_fields.items():
        keys[prefix + name] = field
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys.update(recipe_keys(kind, f"{prefix}{name}."))
    return keys


def _fault(schema: type[Recipe], fault: ErrorDetails) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        known = list(recipe_keys(schema))
        elsewhere = [other for other in known if other.endswith(f".{fault['loc'][-1]}")]
        close = difflib.get_close_matches(key, known, 1, 0.75) or elsewhere[:1]
        return f"unknown key {key}" + (f" (did you mean {close[0]}?)" if close else "")
    if fault["type"] == "missing":
        return f"{key} is missing"
    message = fault["msg"].removeprefix("Value error, ")
    # Under a chat model's settings, a wrong value may be a pasted key.
    hidden = isinstance(fault["input"], dict) or {"chat", "judge"} & set(fault["loc"])
    given = "" if hidden else f" (not {fault['input']!r})"
    return f"{key}: {message}{given}" if key else message
