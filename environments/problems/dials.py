"""A generated family of multi-step problems, with an exact diagnoser and demonstrations for a new model.

A problem turns a dial of ten digits several times, so each step keeps the last digit of its result. The
demonstrations slip in one fixed way for each operation, and only where the dial wraps around.
"""

import json
import operator
import random
import re
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import NamedTuple

from lineal.methods.errors import InputError
from lineal.methods.hashing import derive_seed
from lineal.methods.policy.agents import Message
from lineal.methods.policy.groups import Split
from lineal.methods.rcopd.diagnoses import NO_ERROR, Diagnosis
from lineal.methods.rcopd.problems import Problem
from lineal.methods.rcopd.settings import PromptSettings, fill

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_OPERANDS = range(2, 6)
_SPLIT_OF_TENTH: dict[int, Split] = {0: "validation", 1: "test"}
_MOST_REPEATS = 10_000
_HINTS = (None, None, "fault", "fault", "prefix", "reference")
"""The kinds of demonstration, which are used in turn."""


class Move(NamedTuple):
    sign: str
    operand: int

    def right(self, value: int) -> int:
        return int(_OPERATIONS[self.sign](value, self.operand)) % 10

    def slip(self, value: int) -> int:
        """Adds the carry back in, subtracts the other way round, or keeps a product's first digit."""
        whole = int(_OPERATIONS[self.sign](value, self.operand))
        if 0 <= whole < 10:
            return whole
        return {"+": whole - 9, "-": -whole, "*": whole // 10}[self.sign]


def _steps(start: int, moves: Sequence[Move], slips: Sequence[bool] = ()) -> list[str]:
    steps = []
    value = start
    for place, move in enumerate(moves):
        result = move.slip(value) if place < len(slips) and slips[place] else move.right(value)
        steps.append(f"{value}{move.sign}{move.operand}={result}")
        value = result
    return [*steps, f"\\boxed{{{value}}}"]


def _parse(statement: str) -> tuple[int, list[Move]]:
    start, *rest = re.findall(r"[-+*]?\d", statement)
    return int(start), [Move(sign, int(operand)) for sign, operand in rest]


def _draw(rng: random.Random, length: int) -> Problem:
    start = rng.randrange(10)
    moves = [Move(rng.choice(list(_OPERATIONS)), rng.choice(_OPERANDS)) for _ in range(length)]
    turns = ", then ".join(f"{move.sign}{move.operand}" for move in moves)
    steps = _steps(start, moves)
    return Problem(f"Keep the last digit: {start}, then {turns}", "\n\n".join(steps), steps[-1][-2])


def _stream(split: Split, length: int, seed: int) -> Iterator[Problem]:
    """A problem's statement alone decides its split, so no seed or size can mix the splits."""
    rng = random.Random(seed)
    drawn = (_draw(rng, length) for _ in count())
    return (one for one in drawn if _SPLIT_OF_TENTH.get(int(one.key[:8], 16) % 10, "train") == split)


def dial_problems(split: Split, number: int, length: int, seed: int) -> list[Problem]:
    """`number` distinct problems of `length` steps."""
    found: dict[Problem, None] = {}
    repeats = 0
    stream = _stream(split, length, derive_seed(seed, split))
    while len(found) < number:
        problem = next(stream)
        repeats = repeats + 1 if problem in found else 0
        found[problem] = None
        if repeats > _MOST_REPEATS:
            raise InputError(
                f"There are only about {len(found):,} {split} problems of {length} steps. "
                f"Lower generator.{split}, or raise generator.steps."
            )
    return list(found)


def _diagnosis(right: Sequence[str], place: int, number: int) -> Diagnosis:
    """Of the step that should have been `right[place]`, and is the segment's step `number`."""
    path = "\n\n".join(right[: place + 1])
    return Diagnosis(number, number, f"Step {place + 1} is wrong.", right[place], right[place], path)


def diagnose_exactly(problem: Problem, kept: str, steps: Sequence[str]) -> str:
    """This family's `Diagnoser`: blames the first step that is not the solution's, and writes that one."""
    right = problem.solution.split("\n\n")
    done = len(kept.split())
    found = NO_ERROR
    for number, step in enumerate(steps, 1):
        place = min(done + number, len(right)) - 1
        if step.strip() != right[place] or done + number > len(right):
            found = _diagnosis(right, place, number)
            break
    return json.dumps(found._asdict())


def dial_demonstrations(
    number: int, length: int, mistakes: float, seed: int, prompts: PromptSettings
) -> Iterator[tuple[Problem, list[Message]]]:
    """Conversations on problems of the training split. A reply never slips at a step that its hint covers."""
    rng = random.Random(derive_seed(seed, "slips"))
    problems = _stream("train", length, derive_seed(seed, "demonstrations"))
    for index, problem in enumerate(islice(problems, number)):
        hint = _HINTS[index % len(_HINTS)]
        place = rng.randrange(length)
        diagnosis = _diagnosis(problem.solution.split("\n\n"), place, place + 1)
        covered = {None: 0, "reference": length}.get(hint, place + 1)
        slips = [step >= covered and rng.random() < mistakes for step in range(length)]
        prompt = fill(
            getattr(prompts, hint or "student"),
            problem=problem.statement,
            solution=problem.solution,
            answer=problem.answer,
            reason=diagnosis.reason,
            goal=diagnosis.goal,
            path=diagnosis.path_to_anchor,
        )
        reply = "\n\n".join(_steps(*_parse(problem.statement), slips))
        yield problem, [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
