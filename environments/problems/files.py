"""Reads problems from JSONL, Parquet or a Hugging Face dataset. A bad record is skipped with its reason."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from lineal.environments.text_files import MAX_LINE_CHARS, DamagedArchive, read_lines
from lineal.methods.errors import InputError
from lineal.methods.rcopd.problems import Problem, last_box
from lineal.recipes.rcopd import ColumnSettings, HubDatasetSettings

MOST_PROBLEMS = 1_000_000
MOST_OPENING_FAULTS = 1000
"""A file is refused once this many records have given no problem, so a large wrong file is not read."""
_GSM8K_ENDING = re.compile(r"(.*)^#### *([^\n]+)", re.DOTALL | re.MULTILINE)
_GSM8K_SUM = re.compile(r"<<[^<>]*>>")
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_BAD_CHARACTER = re.compile("[\x00\ufffd\ud800-\udfff]")


class ProblemRecord(NamedTuple):
    name: str
    """Its source's name, a colon, and the record's `id`, or else its line or row from 1."""
    problem: Problem


@dataclass
class ProblemSet:
    records: list[ProblemRecord] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """The name of each bad record, and what is wrong with it."""


def _is_missing(value: object) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def _text(record: Mapping[str, Any], chosen: str | None, *usual: str) -> str:
    names = [chosen] if chosen else usual
    value = next((record[name] for name in names if not _is_missing(record.get(name))), "")
    if isinstance(value, list) and len(value) == 1:
        [value] = value
    if isinstance(value, float | Decimal):  # A table with one fraction holds 72 as 72.0.
        value = format(Decimal(str(value)).normalize(), "f")
    if not isinstance(value, str | int):
        raise ValueError(f"its {names[0]} is no text or number")
    text = str(value).replace("\r\n", "\n").strip()
    if _BAD_CHARACTER.search(text):
        raise ValueError(f"its {names[0]} has a byte that is not UTF-8 text")
    if len(text) > MAX_LINE_CHARS:
        raise ValueError(f"its {names[0]} has over {MAX_LINE_CHARS:,} characters")
    return text


def _from_gsm8k(text: str) -> tuple[str, str] | None:
    """The solution as paragraphs that end in a box, and the answer. None if `text` has no `####` ending."""
    if not (parts := _GSM8K_ENDING.fullmatch(text)):
        return None
    answer = parts[2].strip()
    if _THOUSANDS.fullmatch(answer):
        answer = answer.replace(",", "")
    if last_box(parts[1]) is not None:  # Such as a solution in Markdown, whose last line is a heading.
        return parts[1].strip(), last_box(text) or answer
    if (boxed := last_box(answer)) is not None:
        return text, boxed
    steps = [line.strip() for line in _GSM8K_SUM.sub("", parts[1]).splitlines() if line.strip()]
    return "\n\n".join([*steps, f"The answer is \\boxed{{{answer}}}."]), answer


def _problem(record: object, columns: ColumnSettings, *, solved: bool) -> Problem:
    if not isinstance(record, Mapping):
        raise ValueError("it is no JSON object on one line")
    statement = _text(record, columns.problem, "problem", "question")
    solution = _text(record, columns.solution, "solution")
    answer = _text(record, columns.answer, "answer")
    if worked := _from_gsm8k(answer):
        solution = solution or worked[0]
        answer = worked[1]
    elif last_box(solution) is None and (worked := _from_gsm8k(solution)):
        solution = worked[0]
        answer = answer or worked[1]
    answer = last_box(answer) or answer or last_box(solution) or ""
    needed = {"problem": statement, "answer": answer, "solution": solution or not solved}
    for part, found in needed.items():
        if not found:
            has = ", ".join(map(str, list(record)[:12]))
            raise ValueError(f"it has no {part}; set problems.columns.{part} to one of: {has[:200]}")
    return Problem(statement, solution, answer)


def _name(source: str, number: int, record: object) -> str:
    own_id = record.get("id") if isinstance(record, Mapping) else None
    place = own_id if isinstance(own_id, str | int) else number
    return _BAD_CHARACTER.sub("?", f"{source}:{place}")[:300]


def _gather(
    source: str, numbered: Iterable[tuple[int, object]], columns: ColumnSettings, *, solved: bool
) -> ProblemSet:
    found = ProblemSet()
    for number, record in numbered:
        name = _name(source, number, record)
        try:
            found.records.append(ProblemRecord(name, _problem(record, columns, solved=solved)))
        except ValueError as error:
            found.skipped.append(f"{name}: {error}")
        if len(found.records) > MOST_PROBLEMS:
            raise InputError(f"{source} has over {MOST_PROBLEMS:,} problems. Give a part of it.")
        if not found.records and len(found.skipped) >= MOST_OPENING_FAULTS:
            break
    if not found.records:
        cause = f"The first record is {found.skipped[0]}" if found.skipped else "It is empty"
        raise InputError(
            f"{source} holds no usable problem. {cause}. Problems are read from JSONL or Parquet."
        )
    return found


def _json_lines(path: Path) -> Iterator[tuple[int, object]]:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError):
                yield number, None


def _parquet_rows(path: Path) -> Iterator[tuple[int, object]]:
    import pyarrow
    from pyarrow import parquet

    try:
        with path.open("rb") as file:
            batches = parquet.ParquetFile(file).iter_batches(1024)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} is a damaged or cut-off Parquet file ({error}). Copy it again.") from None


def _reader(path: Path) -> Callable[[Path], Iterator[tuple[int, object]]]:
    """A file's content decides its format."""
    try:
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
    except OSError as error:
        raise InputError(f"Cannot read {path}: {str(error.strerror).lower()}. Check the path.") from None
    return _parquet_rows if is_parquet else _json_lines


def read_problems(path: Path, columns: ColumnSettings, *, solved: bool) -> ProblemSet:
    """If `solved`, a record needs a reference solution."""
    return _gather(path.name, _reader(path)(path), columns, solved=solved)


def read_statements(path: Path, columns: ColumnSettings) -> list[ProblemRecord]:
    """The problems of a file, with only their statements. A file of another kind, such as games, has none."""
    reader = _reader(path)
    found: list[ProblemRecord] = []
    try:
        for number, record in reader(path):
            if not found and number > MOST_OPENING_FAULTS:
                break
            with suppress(ValueError):
                fields = record if isinstance(record, Mapping) else {}
                if statement := _text(fields, None, columns.problem or "problem", "problem", "question"):
                    found.append(ProblemRecord(_name(path.name, number, record), Problem(statement, "", "")))
    except InputError as error:
        if found or reader is _parquet_rows or isinstance(error, DamagedArchive):
            raise
    return found


def dataset_name(dataset: HubDatasetSettings, split: str) -> str:
    return "/".join(filter(None, (dataset.name, dataset.config, split)))


def read_dataset(
    dataset: HubDatasetSettings, split: str, columns: ColumnSettings, *, solved: bool
) -> ProblemSet:
    if not find_spec("datasets"):
        raise InputError(
            "problems.dataset needs the datasets extra. Install it with `scripts/setup datasets`."
        )
    from datasets import load_dataset

    name = dataset_name(dataset, split)
    try:
        rows = load_dataset(dataset.name, dataset.config, split=split, revision=dataset.revision)
    except Exception as error:  # The library's errors have no common base.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        raise InputError(f"The dataset {name} cannot be loaded: {cause}. Check problems.dataset.") from None
    return _gather(name, enumerate(rows, 1), columns, solved=solved)
