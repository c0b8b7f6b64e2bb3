"""The rule of a chain: attempt, diagnose the earliest error, repair, and continue.

It asks for evidence as `lineal.methods.needs` describes, so a run and its replay execute the same code.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lineal.methods.needs import Answered, Rule
from lineal.methods.rcopd.diagnoses import NO_ERROR, Diagnosis, read_diagnosis
from lineal.methods.rcopd.problems import Problem, last_box
from lineal.methods.rcopd.settings import DistillationSettings
from lineal.methods.rcopd.steps import Paragraph

Ids = tuple[int, ...]

ENDINGS = {
    "correct": "The first attempt was right.",
    "repaired": "The chain ended right after its repairs.",
    "budget_spent": "It was still wrong after the last repair that it was allowed.",
    "no_error_found": "The diagnoser found no error, as when an attempt was only cut short.",
    "bad_diagnosis": "The diagnoser's reply could not be used.",
    "leaked_answer": "A repair gave a boxed answer before the last step.",
    "error": "The diagnoser could not be reached, so the chain is left out.",
    "wrong": "The attempt was wrong, and is held out or of an algorithm that repairs nothing.",
    "given": "It is the reference solution. Nothing was sampled.",
}
FALLBACKS = ("budget_spent", "no_error_found", "bad_diagnosis", "leaked_answer")
UNREACHABLE = "unreachable"
"""The `rejection` of a call that got no reply. Its text is then the error."""


class Opening(NamedTuple):
    """What a chain starts from."""

    problem: Problem
    prompt_ids: Ids
    reference_ids: Ids
    """The prompt of the teacher that sees the reference solution."""
    context: int
    """The most tokens in a prompt and its reply."""


class Segment(NamedTuple):
    """The first attempt, or the continuation after a repair."""

    kept_ids: Ids
    """The reply's tokens before it."""
    seed: int
    ids: Ids
    logprobs: tuple[float, ...]
    stop: Literal["stop", "length", "context", "given"]
    steps: tuple[Paragraph, ...]
    answer: str | None
    correct: bool


class Repair(NamedTuple):
    """A diagnosis as tokens: the repair itself, and the prompts of its two teachers."""

    ids: Ids
    fault_ids: Ids
    prefix_ids: Ids


class Continue(NamedTuple):
    """Asks the student, who sees no hint, for a `Segment`."""

    place: int
    kept_ids: Ids
    kept: str


class Diagnose(NamedTuple):
    """Asks for the diagnoser's reply, as an `Answered`."""

    place: int
    kept: str
    steps: tuple[str, ...]


class Tokenise(NamedTuple):
    """Asks for a `Repair`, whose `text` follows the text `after`."""

    place: int
    diagnosis: Diagnosis
    text: str
    after: str


@dataclass
class Stretch:
    """A segment, and what became of it."""

    segment: Segment
    reply: Answered | None = None
    diagnosis: Diagnosis | None = None
    flaw: str | None = None
    """Why the reply could not be used."""
    fault: tuple[int, int] | None = None
    """The faulty span, as offsets into the segment with the end left out."""
    repair: Repair | None = None


@dataclass
class RepairChain:
    opening: Opening
    ending: str = ""
    stretches: list[Stretch] = field(default_factory=list)


def _read(stretch: Stretch, reply: Answered) -> str | None:
    """Notes what the reply says. Returns the chain's ending, if the reply ends it."""
    steps = stretch.segment.steps
    stretch.reply = reply
    if reply.rejection == UNREACHABLE:
        return "error"
    found = f"it was {reply.rejection}" if reply.rejection else read_diagnosis(reply.text, len(steps))
    if isinstance(found, str):
        stretch.flaw = found.replace("cut_off", "cut off")
        return "bad_diagnosis"
    if found == NO_ERROR:
        return "no_error_found"
    stretch.diagnosis = found
    start = steps[found.first_step - 2].end if found.first_step > 1 else 0
    stretch.fault = (start, steps[found.last_step - 1].end)
    is_final = found.last_step == len(steps) and stretch.segment.stop == "stop"
    return "leaked_answer" if last_box(found.repair) is not None and not is_final else None


def _gap(kept: str, faulty: str, step_break: str) -> str:
    """The white space before a repair, which is the faulty step's own, or else a break if one is needed.

    None follows a repair. The student writes that, since how a break is tokenised depends on the next word.
    """
    own = faulty[: len(faulty) - len(faulty.lstrip())]
    return step_break if kept and not kept[-1].isspace() and not own else own


def _repairing(chain: RepairChain, budget: int, step_break: str) -> Rule[str]:
    """Goes on from a wrong first attempt, and returns the ending."""
    kept = ""
    for place in range(budget):
        stretch = chain.stretches[place]
        segment = stretch.segment
        if not segment.ids:  # The context was full.
            return "no_error_found"
        steps = tuple(step.text for step in segment.steps)
        [reply] = yield [Diagnose(place, kept, steps)]
        if ending := _read(stretch, reply):
            return ending
        assert stretch.diagnosis and stretch.fault
        start, end = stretch.fault
        kept += "".join(steps[: stretch.diagnosis.first_step - 1])
        text = _gap(kept, steps[stretch.diagnosis.first_step - 1], step_break) + stretch.diagnosis.repair
        [repair] = yield [Tokenise(place, stretch.diagnosis, text, kept)]
        stretch.repair = repair
        kept += text
        longest = max(len(repair.fault_ids) + end, len(repair.prefix_ids) + start)
        if len(segment.kept_ids) + longest > chain.opening.context:
            stretch.flaw = "its hints do not fit in rollouts.context_tokens"
            return "bad_diagnosis"
        [segment] = yield [Continue(place + 1, (*segment.kept_ids, *segment.ids[:start], *repair.ids), kept)]
        chain.stretches.append(Stretch(segment))
        if segment.correct:
            return "repaired"
    return "budget_spent"


def run_chain(
    opening: Opening, settings: DistillationSettings, step_break: str, *, held_out: bool = False
) -> Rule[RepairChain]:
    """Only `rcopd` repairs, and only in training. Any other chain is its first attempt."""
    [first] = yield [Continue(0, (), "")]
    chain = RepairChain(opening, stretches=[Stretch(first)])
    if first.stop == "given":
        chain.ending = "given"
    elif first.correct:
        chain.ending = "correct"
    elif held_out or settings.name != "rcopd":
        chain.ending = "wrong"
    else:
        chain.ending = yield from _repairing(chain, settings.repairs, step_break)
    return chain
