"""The settings that RC-OPD's rules read."""

import re
from typing import Literal, Self

from pydantic import Field, model_validator

from lineal.methods.settings import Settings

RULES_VERSION = 1

_PLACEHOLDER = re.compile(r"\{(problem|solution|answer|reason|goal|path|kept|steps)\}")
_ASKING = "{problem}\n\nWork in short steps, one to a paragraph, and give the final answer in \\boxed{}."
_DIAGNOSING = """A student's work on a problem has a wrong answer, or none. Find its earliest real error.

Problem:
{problem}

Reference solution (the student may take another sound route):
{solution}

Right answer: {answer}

Earlier work, which is settled:
{kept}

The steps to judge:
{steps}

Reply with one JSON object that has these keys:
- "first_step" and "last_step": the numbers of the first and last step of that one error. Use 0 for both if \
no step is wrong.
- "reason": why those steps fail.
- "goal": what the right steps must achieve.
- "repair": text in the student's style that replaces those steps and goes no further. It may hold \\boxed{} \
only if it replaces the last step.
- "path_to_anchor": the reasoning that leads from the problem to the result of the repair."""
_PLACEHOLDERS = {
    "student": ({"problem"}, set()),
    "fault": ({"problem"}, {"reason", "goal"}),
    "prefix": ({"problem", "path"}, set()),
    "reference": ({"problem"}, {"solution", "answer"}),
    "diagnoser": ({"problem", "steps"}, {"solution", "answer", "kept"}),
}
"""For each prompt, the placeholders that it must have and those that it may have."""


def fill(template: str, **values: str) -> str:
    """Other braces stay as they are, and so does a placeholder within a value."""
    return _PLACEHOLDER.sub(lambda found: values[found[1]], template)


class PromptSettings(Settings):
    """Each is one user message. Braces that are not a listed placeholder stay as they are."""

    student: str = _ASKING
    """What the student sees, with `{problem}`."""
    fault: str = "An earlier attempt went wrong. Why: {reason}\nWhat was needed: {goal}\n\n" + _ASKING
    """What the teacher of a faulty span sees, with `{problem}`, `{reason}` and `{goal}`."""
    prefix: str = "This reasoning leads to a sound intermediate result:\n{path}\n\n" + _ASKING
    """What the teacher of a valid prefix sees, with `{problem}` and `{path}`."""
    reference: str = "Here is a right solution to the problem below:\n{solution}\n\n" + _ASKING
    """What OPSD's teacher sees, with `{problem}`, `{solution}` and `{answer}`."""
    diagnoser: str = _DIAGNOSING
    """What a chat diagnoser sees, with `{problem}`, `{solution}`, `{answer}`, `{kept}` and `{steps}`."""

    @model_validator(mode="after")
    def _placeholders_fit(self) -> Self:
        for name, (needed, allowed) in _PLACEHOLDERS.items():
            used = set(_PLACEHOLDER.findall(getattr(self, name)))
            if missing := sorted(needed - used):
                raise ValueError(f"{name} must hold {{{missing[0]}}}")
            if unknown := sorted(used - needed - allowed):
                raise ValueError(f"{name} cannot use {{{unknown[0]}}}")
        return self


class DistillationSettings(Settings):
    name: Literal["rcopd", "opsd", "grpo", "references"] = "rcopd"
    """`opsd` teaches every attempt with the reference solution as the hint. The baselines `grpo` and
    `references`, which is fine-tuning on the reference solutions, have no teacher."""
    repairs: int = Field(3, ge=0, le=100)
    """The most repairs in a chain. A chain that is still wrong after them falls back to OPSD."""
    prefix_weight: float = Field(0.1, ge=0)
    """λ: the weight of a chain's valid prefixes, where its faulty spans have 1."""
    cap: float | None = Field(None, gt=0)
    """τ: the most that one word of the vocabulary adds to a token's divergence. OPSD's code has 0.05. A
    capped term has no gradient, so the word that the teacher most wants raised is pushed down."""
