"""Writes the reference page of `import lineal` from its signatures and docstrings."""

import ast
import dataclasses
import inspect
import re
import typing

import lineal

INTRODUCTION = """# Python API

`scripts/reference` writes this page from the code. [The tutorial](../tutorial.md) shows the functions in use.

`import lineal` gives a function for each command that works on experiments or on the workspace, which is
`$LINEAL_HOME` or `./.lineal`. Each loads its libraries on first use. The commands `trace`, `tasks`,
`positions`, `uci`, `ui`, `env` and `completion` have none. These arguments mean the same everywhere:

| Argument | Meaning |
|---|---|
| `experiment` | The name of an experiment that exists |
| `name` | The name of the experiment that the call may create |
| `reference` | A checkpoint: `EXP` for the head, `EXP@LABEL` or `EXP@N` on its branch, or `EXP@id:ID` |
| `round_number`, `round_id` | A round, by its number on the head's branch or by its id on any branch |
| `overrides` | Dotted [recipe keys](recipes.md) and their values, as `--set` gives them |

A function returns its result where the command would print it. A check that finds faults, such as `replay` or
`verify`, lists them in its result and raises nothing.

Progress and notes go to stderr, as on the command line. If your program has set up logging, the notes go to
its handlers instead, through the logger `lineal` at the level `INFO`. Prefect's log goes only to its server,
unless your program imports Prefect first. Your signal handlers are restored when a call returns.
"""

SECTIONS = {
    "Train": (
        "init run plan status experiments fork rollback compare sweep schedule schedules pause_schedule "
        "resume_schedule unschedule check_tasks"
    ),
    "Look after experiments": "logs stop note tag rename delete",
    "Ask where it came from": (
        "import_trajectories record why credit chain replay impact check_leaks audit audit_solutions "
        "query reader_url"
    ),
    "Use a checkpoint": "explain find_checkpoint evaluate evaluate_policy export",
    "Workspace": "up down doctor backup restore verify prune mirror migrate deploy",
}
WIDTH = 100


def definition(thing):
    return ast.parse(inspect.getsource(thing)).body[0]


def one_line(text):
    return " ".join((text or "").split()).replace("|", "\\|")


def signature(name, function):
    """As it is written in the source, wrapped between parameters."""
    node = definition(function)
    words = re.split(r"(?<=,) (?=\*|\w+:)", re.sub(r"(?<=\S)=", " = ", ast.unparse(node.args)))
    words[-1] += f") -> {ast.unparse(node.returns)}"
    lines = [f"lineal.{name}({words[0]}"]
    for word in words[1:]:
        if len(lines[-1]) + len(word) >= WIDTH:
            lines.append("   ")
        lines[-1] += f" {word}"
    return "\n".join(lines)


def classes_in(annotation):
    if isinstance(annotation, type) and annotation.__module__.startswith("lineal."):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from classes_in(argument)


def result_classes(function):
    """The class that it returns, and the records in its fields that are of that module or of a method."""
    found = list(classes_in(inspect.signature(function).return_annotation))
    for kind in found:
        if kind.__module__ != found[0].__module__:
            continue
        for annotation in inspect.get_annotations(kind).values():
            for inner in classes_in(annotation):
                near = inner.__module__ == kind.__module__ or inner.__module__.startswith("lineal.methods.")
                if near and inner not in found:
                    found.append(inner)
    return found


def members(kind):
    """Each public field, property and method, with its docstring. A field's is the string below it."""
    for base in kind.__bases__:
        if dataclasses.is_dataclass(base):
            yield from members(base)
    body = definition(kind).body
    for node, below in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.AnnAssign):
            said = below.value.value if isinstance(below, ast.Expr) else ""
            yield f"{node.target.id}: {ast.unparse(node.annotation)}".replace("'", ""), said
        elif isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            is_property = any("property" in ast.unparse(one) for one in node.decorator_list)
            arguments = ", ".join(one.arg for one in (*node.args.args[1:], *node.args.kwonlyargs))
            yield node.name if is_property else f"{node.name}({arguments})", ast.get_docstring(node)


def class_row(kind):
    listed = list(members(kind))
    bare = ", ".join(f"`{one_line(name)}`" for name, said in listed if not said)
    explained = [f"`{one_line(name)}`. {one_line(said)}" for name, said in listed if said]
    return f"| `{kind.__name__}` | {'<br>'.join(filter(None, [bare, *explained]))} |"


def python_page():
    errors = [name for name in lineal.__all__ if isinstance(getattr(lineal, name), type)]
    functions = " ".join(SECTIONS.values()).split()
    assert sorted([*functions, *errors]) == sorted(lineal.__all__), "give each function a place in SECTIONS"
    lines = [INTRODUCTION.rstrip()]
    shown = set()
    for title, names in SECTIONS.items():
        lines.append(f"\n## {title}")
        for name in names.split():
            function = inspect.unwrap(getattr(lineal, name))
            lines.append(f"\n### {name}\n\n```text\n{signature(name, function)}\n```")
            lines.append(f"\n{inspect.getdoc(function)}")
            if kinds := [kind for kind in result_classes(function) if kind not in shown]:
                lines += ["\n| Result | Members |\n|---|---|", *map(class_row, kinds)]
                shown.update(kinds)
    lines.append("\n## Errors\n\n| Class | Subclass of | Meaning |\n|---|---|---|")
    for kind in sorted((getattr(lineal, name) for name in errors), key=lambda kind: len(kind.__mro__)):
        lines.append(f"| `lineal.{kind.__name__}` | `{kind.__base__.__name__}` | {one_line(kind.__doc__)} |")
    return "\n".join(lines) + "\n"
