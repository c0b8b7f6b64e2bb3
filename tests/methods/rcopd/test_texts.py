"""Boxes, steps, prompts and a diagnoser's replies."""

import json
import random

import pytest
from pydantic import ValidationError

from lineal.methods.rcopd.diagnoses import Diagnosis, diagnosis_request, read_diagnosis
from lineal.methods.rcopd.problems import Problem, choose_held_out, last_box
from lineal.methods.rcopd.settings import PromptSettings
from lineal.methods.rcopd.steps import split_steps
from tests.methods.rcopd.scripted import blame


@pytest.mark.parametrize(
    ("text", "box"),
    [
        ("It is 4.", None),
        (r"\boxed{3}, no: \boxed {\frac{1}{2}} it is", r"\frac{1}{2}"),
        (r"\boxed{\{1, 2\}}", r"\{1, 2\}"),
        (r"\boxed{3} and \boxed{\frac{1}{", "3"),
        (r"} { \boxed{ 7 }", "7"),
        ("\\boxed{" * 50_000, None),
    ],
    ids=range(6),
)
def test_the_last_closed_box_is_the_answer(text, box):
    assert last_box(text) == box


def test_steps_are_paragraphs_cut_at_token_boundaries():
    words = ["\n\n", "One", ".\n\n", "Two", "\n", "still", "\n", "\nThree", "!", "\n\n", ""]
    steps = split_steps(range(len(words)), lambda ids: "".join(words[one] for one in ids), "\n\n")
    assert steps == (("\n\nOne.\n\n", 3), ("Two\nstill\n", 7), ("\nThree!\n\n", 11))


def test_steps_cover_every_token_and_keep_the_space_that_sentencepiece_drops():
    words = [" a", "b", "\n", "\n\n", " ", ".\n", "\nc"]

    def decode(ids):
        return "".join(words[one] for one in ids).removeprefix(" ")

    for seed in range(300):
        rng = random.Random(seed)
        ids = rng.choices(range(len(words)), k=rng.randint(1, 20))
        steps = split_steps(ids, decode, rng.choice(["\n", "\n\n"]))
        ends = [step.end for step in steps]
        assert ends == sorted(set(ends)) and ends[-1] == len(ids)
        assert "".join(step.text for step in steps) == decode(ids)
        assert len(steps) == 1 or all(step.text.strip() for step in steps)


@pytest.mark.parametrize(
    "wrapping", ["{}", "```json\n{}\n```", 'Take {{"a": 1}} or \\frac{{1}}{{2}}: {} Done.']
)
def test_a_diagnosis_is_found_in_prose(wrapping):
    assert read_diagnosis(wrapping.format(blame("1", 2)), 2) == Diagnosis(1, 2, "why", "what", "r", "how")


def test_latex_survives_whether_or_not_its_backslashes_are_doubled():
    repair = "\\(2 \\times \\frac{1}{2} \\neq 3 \\ne \\tau\\)\nso \\boxed{1}"
    doubled = blame(1, repair=repair)
    assert (
        read_diagnosis(doubled, 1).repair == read_diagnosis(doubled.replace("\\\\", "\\"), 1).repair == repair
    )


def test_a_damaged_reply_is_never_an_exception():
    whole = blame(1, 2, repair="a \\boxed{1}\u0000\ud800")
    for seed in range(500):
        rng = random.Random(seed)
        cut = rng.randrange(len(whole))
        reply = (
            whole[:cut] + rng.choice(["", "{", '"', "\\", "9" * 5000, "[" * 5000]) + whole[cut + seed % 3 :]
        )
        found = read_diagnosis(reply, 2)
        if not isinstance(found, str):
            assert 0 <= found.first_step <= found.last_step <= 2 and "\0" not in found.repair
            found.repair.encode()


def test_a_request_numbers_the_steps_and_leaves_braces_in_the_problem_alone():
    ask = diagnosis_request(
        PromptSettings().diagnoser, Problem("Find {answer}.", "s", "42"), "", ["a\n\n", "b"]
    )
    [(_, prompt)] = ask.messages
    assert "Find {answer}." in prompt and "Step 1: a\n\nStep 2: b" in prompt and "\\boxed{}" in prompt
    assert json.loads(ask.schema)["properties"]["last_step"]["enum"] == [0, 1, 2]


def test_the_students_prompt_cannot_hold_a_hint():
    with pytest.raises(ValidationError, match=r"student cannot use \{solution\}"):
        PromptSettings(student="{problem} {solution}")
    with pytest.raises(ValidationError, match=r"fault must hold \{problem\}"):
        PromptSettings(fault="{reason}")


def test_held_out_problems_stay_the_same_and_were_never_trained_on():
    keys = [f"{number:02}" for number in range(50)]
    assert choose_held_out(keys, 200, (), ()) == set(keys[:10])
    assert choose_held_out(keys, 3, {"40", "41"}, {"00"}) == {"40", "41", "01"}
