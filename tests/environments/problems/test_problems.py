"""Files of problems, the check of answers, and the generated family."""

import gzip
import json
import random

import pyarrow
import pytest
from pyarrow import parquet

from lineal.environments.problems.answers import check_boxes
from lineal.environments.problems.dials import diagnose_exactly, dial_demonstrations, dial_problems
from lineal.environments.problems.files import read_dataset, read_problems, read_statements
from lineal.methods.errors import InputError
from lineal.methods.rcopd.diagnoses import NO_ERROR, read_diagnosis
from lineal.methods.rcopd.problems import Problem, last_box
from lineal.methods.rcopd.settings import PromptSettings
from lineal.recipes.rcopd import ColumnSettings, HubDatasetSettings

RECORDS = [
    {"problem": "Half of é?", "solution": "It is\n\n\\boxed{\\frac{e}{2}}"},
    {"problem": "Two and two?", "solution": "Four, so \\boxed{4}."},
]
PROBLEMS = [Problem(*RECORDS[0].values(), "\\frac{e}{2}"), Problem(*RECORDS[1].values(), "4")]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def read(tmp_path, data, solved=True, **columns):
    path = tmp_path / "set.jsonl"
    path.write_bytes(data if isinstance(data, bytes) else "\n".join(map(json.dumps, data)).encode())
    return read_problems(path, ColumnSettings(**columns), solved=solved)


def problems(found):
    return [record.problem for record in found.records]


def as_parquet(records):
    sink = pyarrow.BufferOutputStream()
    parquet.write_table(pyarrow.Table.from_pylist(records), sink)
    return sink.getvalue().to_pybytes()


SAVED = {
    "clean": LINES.encode(),
    "windows": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf-16": LINES.encode("utf-16"),
    "gzip": gzip.compress(LINES.encode()),
    "pandas": LINES.replace('"}\n', '", "answer": NaN}\n').encode(),
    "parquet": as_parquet(RECORDS),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_same_problems(form, tmp_path):
    found = read(tmp_path, SAVED[form])
    assert problems(found) == PROBLEMS and not found.skipped and found.records[0].name == "set.jsonl:1"


def test_a_dataset_gives_them_too(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.parquet").write_bytes(SAVED["parquet"])
    dataset = HubDatasetSettings(name=str(tmp_path / "set"))
    assert problems(read_dataset(dataset, "train", ColumnSettings(), solved=True)) == PROBLEMS
    with pytest.raises(InputError, match=r"cannot be loaded.*split"):
        read_dataset(dataset, "test", ColumnSettings(), solved=True)


def test_gsm8k_records_get_paragraphs_and_a_box(tmp_path):
    record = {"question": "How many?", "answer": "2 * 600 = <<2*600=1200>>1200\nThat is all.\n#### 1,200"}
    solution = "2 * 600 = 1200\n\nThat is all.\n\nThe answer is \\boxed{1200}."
    assert problems(read(tmp_path, [record])) == [Problem("How many?", solution, "1200")]


def test_columns_can_be_named_and_a_held_out_problem_needs_no_solution(tmp_path):
    records = [{"id": "a", "text": "One?", "final": 72.0}, {"id": 7, "text": "Two?", "final": 0}]
    found = read(tmp_path, records, solved=False, problem="text", answer="final")
    assert found.records == [("set.jsonl:a", ("One?", "", "72")), ("set.jsonl:7", ("Two?", "", "0"))]
    with pytest.raises(InputError, match=r"no solution; set problems\.columns\.solution to one of: id, text"):
        read(tmp_path, records, problem="text", answer="final")


def test_a_bad_record_is_skipped_with_its_place(tmp_path):
    found = read(tmp_path, LINES.encode("cp1252") + b'{"problem": "cut\n{"problem": {}}\n')
    assert problems(found) == PROBLEMS[1:]
    assert found.skipped == [
        "set.jsonl:1: its problem has a byte that is not UTF-8 text",
        "set.jsonl:3: it is no JSON object on one line",
        "set.jsonl:4: its problem is no text or number",
    ]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (json.dumps(RECORDS, indent=1).encode(), "on one line"),
        (SAVED["parquet"][:-9], "cut-off"),
    ],
    ids=range(3),
)
def test_a_file_without_problems_is_refused(data, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, data)


def test_statements_alone_are_enough_to_exclude_but_a_damaged_file_is_refused(tmp_path):
    path = tmp_path / "list"
    path.write_text('{"text": "One?"}\n{"question": "Two?"}\n1. e4 e5')
    assert [one.problem.statement for one in read_statements(path, ColumnSettings(problem="text"))] == [
        "One?",
        "Two?",
    ]
    path.write_bytes(bytes(range(256)))
    assert read_statements(path, ColumnSettings()) == []
    for form in ("gzip", "parquet"):
        path.write_bytes(SAVED[form][:-9])
        with pytest.raises(InputError, match=r"cut.off"):
            read_statements(path, ColumnSettings())


def test_answers_are_compared_as_mathematics():
    cases = {
        ("\\boxed{0.5}", "\\frac{1}{2}"): True,
        ("\\boxed{\\$1,200}", "1200"): True,
        ("\\boxed{x + 1}", "1+x"): True,
        ("\\boxed{025}", "25"): True,
        ("\\boxed{\\frac{ @}}", "\\frac{@}"): True,
        ("\\boxed{0.4}", "\\frac{1}{2}"): False,
        ("\\boxed{4} or \\boxed{5}", "4"): False,
        ("It is 4.", "4"): False,
        ("\\boxed{}", "4"): False,
    }
    assert dict(zip(cases, check_boxes(list(cases)), strict=True)) == cases


def test_no_seed_mixes_the_generated_splits(monkeypatch):
    held_out = {
        one
        for seed in range(3)
        for split in ("validation", "test")
        for one in dial_problems(split, 40, 2, seed)
    }
    shown = {problem for problem, _ in dial_demonstrations(300, 2, 0.5, 9, PromptSettings())}
    assert not held_out & (shown | set(dial_problems("train", 300, 2, 7)))
    for problem in held_out:
        start, *moves = problem.statement.partition(": ")[2].split(", then ")
        assert eval(f"(({start}{moves[0]}){moves[1]}) % 10") == int(problem.answer)
    monkeypatch.setattr("lineal.environments.problems.dials._MOST_REPEATS", 100)
    with pytest.raises(InputError, match=r"raise generator\.steps"):
        dial_problems("test", 1000, 2, 0)


def test_the_exact_diagnoser_blames_the_earliest_error_and_hints_are_followed():
    blamed = set()
    for index, (problem, (_, reply)) in enumerate(dial_demonstrations(300, 4, 0.6, 0, PromptSettings())):
        right = problem.solution.split("\n\n")
        steps = reply["content"].split("\n\n")
        wrong = next((place for place in range(5) if steps[place] != right[place]), None)
        done = random.Random(index).randint(0, wrong or 0)
        found = read_diagnosis(diagnose_exactly(problem, "\n\n".join(steps[:done]), steps[done:]), 5 - done)
        assert (
            found == NO_ERROR
            if wrong is None
            else (found.first_step, found.repair) == (wrong - done + 1, right[wrong])
        )
        assert index % 6 != 5 or last_box(reply["content"]) == problem.answer
        blamed.add(wrong)
    assert blamed == {None, 0, 1, 2, 3}
