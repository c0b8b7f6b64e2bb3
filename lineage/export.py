"""Writes a round's training data, or a checkpoint, in formats that need no Lineal database."""

import importlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row

from lineal.db.checkpoints import manifest, resolve_checkpoint, round_marks
from lineal.db.rounds import Round, branch, get_experiment, get_round, refuse_imported, round_on_branch
from lineal.lineage.method import Examples, ExportFormat, extras_of
from lineal.methods.errors import InputError
from lineal.methods.hashing import file_hash
from lineal.methods.registry import built_in_methods
from lineal.recipes.loading import recipe_class
from lineal.workspace.database import reading
from lineal.workspace.merging import merging_writer
from lineal.workspace.store import Store

_COMMON = {
    "jsonl": ExportFormat("examples_of", "examples", "Examples with their provenance, one on each line."),
    "parquet": ExportFormat("examples_of", "examples", "The same examples as a table."),
    "checkpoint": ExportFormat("", "files", "A folder that loads without the database.", folder=True),
}
_ROW_GROUP = 2000


@dataclass(frozen=True)
class Exported:
    path: Path
    format: str
    count: int
    counted: str
    """What `count` is the number of, such as "examples" or "files"."""
    round_id: int
    round_number: int
    label: str
    rounds: list[int]
    """The numbers of the rounds that it covers. The other fields describe the last of them."""


def _refuse_taken(target: Path, *, folder: bool, force: bool) -> None:
    if not os.path.lexists(target):
        return
    if folder and (not target.is_dir() or any(target.iterdir())):
        raise InputError(
            f"{target} exists, and is no empty folder. Choose a new one: a folder is never replaced."
        )
    if not folder and not target.is_file():
        raise InputError(f"{target} is no ordinary file. Give the name of the file to write.")
    if not folder and not force:
        raise InputError(f"{target} exists. Choose another name, or replace it with --force.")


@contextmanager
def _draft_of(target: Path, *, folder: bool, force: bool) -> Iterator[Path]:
    """Gives a path to write to, which becomes `target` only if the block raises nothing."""
    try:
        _refuse_taken(target, folder=folder, force=force)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".lineal-export-", dir=target.parent) as scratch:
            draft = Path(scratch, "draft")
            if folder:
                draft.mkdir()
            yield draft
            _refuse_taken(target, folder=folder, force=force)  # It may have appeared meanwhile.
            draft.replace(target)
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror or error}.") from None


def _write_texts(texts: Iterable[str], path: Path, ending: str) -> int:
    count = 0
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for text in texts:
            file.write(text + ending)
            count += 1
    return count


def _write_parquet(examples: Examples, path: Path) -> int:
    import pyarrow as arrow
    from pyarrow import parquet

    def arrow_type(shape: Any) -> Any:
        if isinstance(shape, list):
            return arrow.list_(arrow_type(shape[0]))
        if isinstance(shape, dict):
            return arrow.struct({name: arrow_type(item) for name, item in shape.items()})
        return {str: arrow.string(), int: arrow.int64(), float: arrow.float64(), bool: arrow.bool_()}[shape]

    schema = arrow.schema(arrow_type(examples.columns))
    rows = iter(examples.rows)
    count = 0
    with path.open("wb") as file, parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        while some := list(islice(rows, _ROW_GROUP)):
            writer.write_table(arrow.Table.from_pylist(some, schema))
            count += len(some)
    return count


def _write_checkpoint(connection: Connection, checkpoint: Row[Any], folder: Path) -> int:
    """Writes the files, each checked against its hash, and a record of where they came from.

    An adapter is merged into its base, so that any program can load the folder.
    """
    files = manifest(connection, checkpoint.id)
    along = branch(connection, checkpoint.round_id)
    hashes = {file.path: file.sha256 for file in files}
    if write_merged := merging_writer(connection, checkpoint.id):
        write_merged(folder)
        hashes = {path.name: file_hash(path) for path in sorted(folder.iterdir())}
    else:
        Store().write_out(files, folder)
    described = ("experiment", "id", "number", "attempt", "label", "dataset_hash")
    record = {
        "method": along[-1].recipe.method,
        "label": checkpoint.label,
        "checkpoint_id": checkpoint.id,
        "content_hash": checkpoint.content_hash,
        "files": hashes,
        "rounds": [{name: getattr(item, name) for name in described} for item in along],
    }
    if "lineage.json" not in record["files"]:
        (folder / "lineage.json").write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    return len(hashes)


def _joined(first: Any, second: Any) -> Any:
    """The type that has the fields of both."""
    if isinstance(first, dict):
        return first | {name: _joined(first.get(name, shape), shape) for name, shape in second.items()}
    return [_joined(first[0], second[0])] if isinstance(first, list) else first


def _filled(value: Any, shape: Any) -> Any:
    """Gives a record every field of its type. A text or list that it lacks is empty, and a number None."""
    if value is None:
        return "" if shape is str else [] if isinstance(shape, list) else None
    if isinstance(shape, dict):
        return {name: _filled(value.get(name), item) for name, item in shape.items()}
    return [_filled(item, shape[0]) for item in value] if isinstance(shape, list) else value


def _examples(
    connection: Connection, along: Sequence[Round], examples_of: Callable[..., Examples]
) -> Examples:
    parts = []
    columns: dict[str, Any] = {}
    for stored in along:
        own = examples_of(connection, stored)
        marks = round_marks(connection, stored)
        if len(along) > 1:
            marks["round_number"] = stored.number
        columns = _joined(columns, own.columns | {name: type(value) for name, value in marks.items()})
        parts.append((own.rows, marks))
    rows = (row | marks for some, marks in parts for row in some)
    return Examples(columns, (_filled(row, columns) for row in rows) if len(along) > 1 else rows)


def _write_rounds(
    connection: Connection, along: Sequence[Round], kind: str, how: ExportFormat, path: Path, *, nested: bool
) -> int:
    """With `nested`, a folder gets a folder for each round that has something to export."""
    function = getattr(extras_of(along[-1].recipe, f"be exported as {kind}", how.function), how.function)
    if how.folder and not nested:
        return int(function(connection, along[-1], path))
    if how.folder:
        count = 0
        for stored in along:
            (folder := path / f"round-{stored.number}").mkdir()
            count += function(connection, stored, folder)
            if not any(folder.iterdir()):
                folder.rmdir()
        return count
    if kind not in _COMMON:
        return _write_texts(
            (text for stored in along for text in function(connection, stored)), path, how.ending
        )
    examples = _examples(connection, along, function)
    if kind == "parquet":
        return _write_parquet(examples, path)
    return _write_texts(map(json.dumps, examples.rows), path, how.ending)


def built_in_formats() -> dict[str, ExportFormat]:
    formats = dict(_COMMON)
    for method in built_in_methods():
        formats |= getattr(importlib.import_module(recipe_class(method).LINEAGE), "FORMATS", {})
    return formats


def _choose_format(stored: Round, path: Path, given: str | None) -> tuple[str, ExportFormat]:
    """Without a `given` name, the path's suffix chooses among the formats that are files."""
    kind = path.suffix.lower().removeprefix(".") if given is None else given
    formats = _COMMON
    if kind not in _COMMON:
        formats = built_in_formats() | getattr(extras_of(stored.recipe, "be exported"), "FORMATS", {})
    if kind not in formats or (given is None and formats[kind].folder):
        raise InputError(f"Say what to write to {path} with --format: {', '.join(formats)}.")
    return kind, formats[kind]


def _resolve(connection: Connection, reference: str) -> tuple[Round, Row[Any] | None]:
    """The round and the checkpoint that a reference names. An import has only rounds, by their numbers."""
    experiment, _, name = reference.partition("@")
    if get_experiment(connection, experiment).imported and re.fullmatch(r"head|\d{0,18}", name):
        return round_on_branch(connection, experiment, int(name) if name.isdecimal() else None), None
    checkpoint = resolve_checkpoint(connection, reference)
    return get_round(connection, checkpoint.round_id), checkpoint


def export(
    reference: str,
    path: str | Path,
    *,
    format: str | None = None,
    round_number: int | None = None,
    whole_branch: bool = False,
    force: bool = False,
) -> Exported:
    """Writes the checkpoint `EXP[@LABEL]`, or what its round trained on, whole or not at all.

    `round_number` chooses the round instead of a label. A file's `format` follows from its suffix. With
    `whole_branch`, the data of the round's ancestors is written too, from round 0 on.
    """
    if round_number is not None and "@" in reference:
        raise InputError(f"{reference} names a round already, so leave out --round.")
    target = Path(os.path.realpath(os.path.expanduser(path)))
    with reading() as connection:
        stored, checkpoint = _resolve(
            connection, reference if round_number is None else f"{reference}@{round_number}"
        )
        kind, how = _choose_format(stored, Path(path), format)
        along = branch(connection, stored.id) if whole_branch else [stored]
        if kind == "checkpoint" and whole_branch:
            raise InputError("--branch writes training data. Export checkpoints one at a time.")
        if kind == "checkpoint":
            refuse_imported(get_experiment(connection, stored.experiment), "export")
        elif checkpoint and stored.checkpoint_id != checkpoint.id:
            raise InputError(
                f"{checkpoint.label} is a step within round {stored.number}, and did not train on that "
                "round's examples. Export it with --format checkpoint, or name the round."
            )
        with _draft_of(target, folder=how.folder, force=force) as draft:
            if kind == "checkpoint" and checkpoint:
                count = _write_checkpoint(connection, checkpoint, draft)
            elif not (count := _write_rounds(connection, along, kind, how, draft, nested=whole_branch)):
                what = "The branch up to round" if whole_branch else "Round"
                raise InputError(
                    f"{what} {stored.number} of {stored.experiment} has nothing to export as {kind}. "
                    "Choose another round or format."
                )
    label = checkpoint.label if checkpoint else stored.label or ""
    return Exported(
        target, kind, count, how.counted, stored.id, stored.number, label, [item.number for item in along]
    )
