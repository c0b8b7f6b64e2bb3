"""What a diagnoser is asked, and how its reply is read."""

import json
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lineal.methods.needs import Ask
from lineal.methods.rcopd.problems import Problem
from lineal.methods.rcopd.settings import fill

Diagnoser = Callable[[Problem, str, Sequence[str]], str]
"""Takes a problem, the kept text and the newest steps. Returns JSON with the fields of `Diagnosis`."""

_MOST_STARTS = 32
"""How many opening braces of a reply are tried as the start of its JSON."""
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
# A model that writes LaTeX in JSON often leaves its backslashes single, and JSON reads \boxed as a backspace.
_ESCAPE = re.compile(
    r"""\\(?:(["\\/]|u[0-9a-fA-F]{4}|[bfrt](?![a-zA-Z])|n(?!(?:eq?|u|eg|ot|otin|abla|mid)\b))|)"""
)


class Diagnosis(NamedTuple):
    first_step: int
    """The first faulty step, counted from 1."""
    last_step: int
    reason: str
    goal: str
    repair: str
    path_to_anchor: str


_TEXTS = Diagnosis._fields[2:]
NO_ERROR = Diagnosis(0, 0, "", "", "", "")


def diagnosis_request(template: str, problem: Problem, kept: str, steps: Sequence[str]) -> Ask:
    prompt = fill(
        template,
        problem=problem.statement,
        solution=problem.solution,
        answer=problem.answer,
        kept=kept.strip() or "(none)",
        steps="\n\n".join(f"Step {number}: {step.strip()}" for number, step in enumerate(steps, 1)),
    )
    step = {"type": "integer", "enum": list(range(len(steps) + 1))}
    properties = {"first_step": step, "last_step": step} | {name: {"type": "string"} for name in _TEXTS}
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    return Ask((("user", prompt),), json.dumps(schema))


def _json_object(reply: str) -> dict[str, object] | None:
    """The first object with a `first_step`, whatever prose or fences surround it."""
    mended = _ESCAPE.sub(lambda found: found[0] if found[1] else "\\\\", reply)
    decoder = json.JSONDecoder(strict=False)
    for start in list(re.finditer(r'\{\s*"', mended))[:_MOST_STARTS]:
        try:
            found: dict[str, object] = decoder.raw_decode(mended, start.start())[0]
        except (ValueError, RecursionError):
            continue
        if "first_step" in found:
            return found
    return None


def _step_number(given: object) -> int | None:
    return int(str(given)) if re.fullmatch(r"[0-9]{1,9}", str(given)) else None


def read_diagnosis(reply: str, steps: int) -> Diagnosis | str:
    """Returns the diagnosis, `NO_ERROR`, or in words why the reply is malformed."""
    found = _json_object(reply)
    if found is None:
        return "it holds no JSON object with first_step"
    first = _step_number(found["first_step"])
    last = _step_number(found.get("last_step"))
    if all(found.get(name) in (0, "0", None) for name in ("first_step", "last_step")):
        return NO_ERROR
    if first is None or last is None or not 1 <= first <= last <= steps:
        return f"its steps are no range within 1 to {steps}"
    texts = []
    for name in _TEXTS:
        text = found.get(name)
        if not isinstance(text, str) or not text.strip():
            return f"it has no {name}"
        texts.append(_UNSTORABLE.sub("\ufffd", text.strip()))
    return Diagnosis(first, last, *texts)
