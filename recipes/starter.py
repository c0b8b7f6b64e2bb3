"""Writes a recipe file to start from, with its keys explained."""

import json
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lineal.methods.errors import InputError
from lineal.methods.registry import suggested_recipe
from lineal.recipes.files import expanded, locate, read_chain, shipped_recipes
from lineal.recipes.keys import flatten, within
from lineal.recipes.loading import load_recipe, recipe_keys

_COMMON = ("rounds", "seed", "threads", "runner.workers", "gate.enabled")
_HEAD = """\
# A recipe of the method {method}. It has every value of {base}, until you change one:
# take the "# " off its line, and edit it. Paths are relative to this file.
#
#   lineal run {file} --dry-run    checks it, and lists all keys with their values
#   lineal run {file}              runs it, as an experiment that is named after the file

extends = "{base}"
"""


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{json.dumps(key)} = {_toml(item)}" for key, item in value.items() if item is not None)
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)


def _paragraphs(base: str, file: str) -> Iterator[str]:
    recipe = load_recipe(base)
    values = flatten(recipe.model_dump(mode="json"))
    fields = recipe_keys(type(recipe))
    yield _HEAD.format(method=recipe.method, base=base, file=file)
    first = [*recipe.FLAGS.values(), *_COMMON]
    chosen = {key for keys in read_chain(locate(base, Path())).values() for key in keys} - {"method", *first}
    sections = {
        "Your data, and how to run": first,
        f"What {base} sets": [key for key in values if within(key, chosen)],
    }
    for title, keys in sections.items():
        yield f"### {title}\n"
        for key in (key for key in keys if values[key] is not None):
            named = max((name for name in fields if within(key, [name])), key=len)
            meaning = " ".join((fields[named].description or "").split())
            if within(key, recipe.FIXED):
                meaning += " It is fixed once round 0 is done."
            explained = textwrap.wrap(meaning, 110, initial_indent="## ", subsequent_indent="## ")
            yield "\n".join([*explained, f"# {key} = {_toml(values[key])}", ""])


def init(path: str | Path = "recipe.toml", *, extends: str | None = None) -> Path:
    """Writes a new recipe file that extends a shipped recipe, and explains the keys most worth changing."""
    base = suggested_recipe("quick") if extends is None else extends
    if base not in shipped_recipes():
        raise InputError(f"There is no shipped recipe {base!r}. Give one of: {', '.join(shipped_recipes())}.")
    target = expanded(Path(path))
    text = "\n".join(_paragraphs(base, target.name if target.name.isprintable() else "FILE"))
    try:
        with target.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{target} exists. Give the name of a new file.") from None
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror}.") from None
    return target
