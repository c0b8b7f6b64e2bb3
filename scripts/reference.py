"""Writes the generated pages of docs/reference from the code and the database."""

import json
import typing
from pathlib import Path

from pydantic import BaseModel
from pydantic_core import to_jsonable_python
from sqlalchemy import text

from lineal.recipes.base import Recipe
from lineal.recipes.depgpo import DepGPORecipe
from lineal.recipes.queen import QueenRecipe
from lineal.recipes.rcopd import RCOPDRecipe
from lineal.workspace.database import reading
from scripts.python_reference import python_page

DOCS = Path(__file__).parent.parent / "docs/reference"

SCHEMA = """# Schema

`scripts/reference` writes this page from the database's own comments. For the type and meaning of each
column, run `lineal sql` and then `\\d+ NAME`, or read its definition under `db/`.
[The cookbook](../how-to/sql.md) has queries to start from.

The views are the stable interface. In a view, `experiment` is the one that made the row, except in
`experiment_rounds`.
"""

RECIPES = """# Recipe keys

`scripts/reference` writes this page from the code. A recipe is a TOML file, whose `method` is `queen`,
`depgpo`, `rcopd` or [your own](../how-to/extending.md#a-method). `extends = "NAME"` starts from a shipped
recipe or another file, and paths are relative to the file that gives them. An unknown key is an error.

`--set KEY=VALUE` changes one key: the value is read as TOML, or else as text, and `null` unsets it. Such
keys stay with the experiment. `lineal run RECIPE --dry-run` prints the resolved recipe.

A changed key is recorded between rounds. It is refused while a round is unfinished, unless it changes no
result, and after round 0 if only round 0 reads it.

An experiment remembers its file. After an edit to that file, or to one of yours that it extends,
`lineal run --name EXP` stops and shows the difference. `lineal run FILE --name EXP` then takes the edit, and
`lineal run --name EXP --keep-recipe` goes on without it. A fork has no file until you give it one.

A file may have 1 MiB, 32 levels of nesting and a chain of 32 `extends`. A whole number must fit in 64 bits.
"""

COLUMNS = """
SELECT c.relkind, c.relname, obj_description(c.oid), array_agg(a.attname::text ORDER BY a.attnum)
FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
WHERE c.relnamespace = 'public'::regnamespace AND c.relkind IN ('r', 'v') AND c.relname <> 'lineal_version'
      AND NOT starts_with(c.relname, 'own_')
GROUP BY c.oid, c.relkind, c.relname ORDER BY c.relname
"""


def row(*cells):
    return "| " + " | ".join(" ".join(str(cell).split()).replace("|", "\\|") for cell in cells) + " |"


def schema_page():
    with reading() as connection:
        relations = connection.execute(text(COLUMNS)).all()
    lines = [SCHEMA.rstrip()]
    for wanted, title in (("v", "View"), ("r", "Table")):
        lines += [f"\n## {title}s\n", row(title, "What it is", "Columns"), "|---|---|---|"]
        lines += [
            row(f"`{name}`", comment, ", ".join(f"`{column}`" for column in columns))
            for kind, name, comment, columns in relations
            if kind == wanted
        ]
    return "\n".join(lines) + "\n"


def section_of(field):
    kinds = (field.annotation, *typing.get_args(field.annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def uses(schema):
    for field in schema.model_fields.values():
        if section := section_of(field):
            yield section
            yield from uses(section)


def key_rows(schema, shared, prefix="", skip=()):
    for name, field in schema.model_fields.items():
        if name in skip:
            continue
        section, key = section_of(field), f"`{prefix}{name}`"
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        if section in shared:
            own = default.model_dump(mode="json", exclude_defaults=True) if default else {}
            link = f"The keys of [{section.__name__}](#{section.__name__.lower()})."
            yield row(
                key,
                ", ".join(f"`{k} = {json.dumps(v)}`" for k, v in own.items()),
                f"{field.description or ''} {link}",
            )
        elif section:
            if field.description:
                yield row(key, "", field.description)
            yield from key_rows(section, shared, f"{prefix}{name}{'.N' * isinstance(default, tuple)}.")
        else:
            shown = (
                "required"
                if field.is_required()
                else ""
                if default is None
                else f"`{json.dumps(to_jsonable_python(default))}`"
            )
            yield row(key, shown, field.description or "")


def recipes_page():
    used = [*uses(QueenRecipe), *uses(DepGPORecipe), *uses(RCOPDRecipe)]
    common = set(uses(Recipe))
    shared = [kind for kind in dict.fromkeys(used) if used.count(kind) > 1 and kind not in common]
    parts = [
        ("## Every method", Recipe, ()),
        ("## Queen", QueenRecipe, Recipe.model_fields),
        ("## DepGPO", DepGPORecipe, Recipe.model_fields),
        ("## RC-OPD", RCOPDRecipe, Recipe.model_fields),
    ]
    parts += [(f"## {kind.__name__}", kind, ()) for kind in shared]
    lines = [RECIPES.rstrip()]
    for title, schema, skip in parts:
        lines += [
            f"\n{title}\n",
            row("Key", "Default", "Meaning"),
            "|---|---|---|",
            *key_rows(schema, shared, skip=skip),
        ]
    return "\n".join(lines) + "\n"


PAGES = {"schema.md": schema_page, "recipes.md": recipes_page, "python.md": python_page}

if __name__ == "__main__":
    for page, write in PAGES.items():
        (DOCS / page).write_text(write())
