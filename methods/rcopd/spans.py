"""Which tokens of a batch of chains are taught, by which teacher, and with what weight."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from lineal.methods.policy.algorithms import ObjectiveSettings
from lineal.methods.policy.attempts import standardise
from lineal.methods.rcopd.chains import FALLBACKS, Ids, RepairChain
from lineal.methods.rcopd.settings import DistillationSettings

Role = Literal["fault", "prefix", "reference", "reward", "imitation"]

ROLES: dict[Role, str] = {
    "fault": "taught by a teacher that sees the reason and the goal",
    "prefix": "taught by a teacher that sees the way to the anchor",
    "reference": "taught by a teacher that sees the reference solution",
    "reward": "made more or less likely by the attempt's advantage",
    "imitation": "learnt as written",
}
_LEARNER_PASSES = 3
"""A backward pass costs about two forward passes."""


class Span(NamedTuple):
    place: int
    """The segment's place in its chain."""
    role: Role
    start: int
    end: int
    weight: float
    """Of each of its tokens, in the batch's loss."""
    teacher_ids: Ids | None
    """The teacher's prompt. Without one, a token's loss is minus its log-probability."""


def _repaired(chain: RepairChain, prefix_weight: float) -> Iterator[Span]:
    """The faulty tokens share the weight 1, and those of the prefixes `prefix_weight`."""
    faults = [(one.fault, one.repair) for one in chain.stretches if one.fault and one.repair]
    faulty = sum(end - start for (start, end), _ in faults)
    valid = sum(start for (start, _), _ in faults)
    for place, ((start, end), repair) in enumerate(faults):
        if start and prefix_weight:
            yield Span(place, "prefix", 0, start, prefix_weight / valid, repair.prefix_ids)
        yield Span(place, "fault", start, end, 1 / faulty, repair.fault_ids)


def _whole_attempt(chain: RepairChain, role: Role, weight: float = 1.0) -> list[Span]:
    """As much of the first attempt as fits behind the prompt. Its tokens share `weight`."""
    opening = chain.opening
    teacher_ids = opening.reference_ids if role == "reference" else None
    room = opening.context - len(teacher_ids or opening.prompt_ids)
    end = min(len(chain.stretches[0].segment.ids), room)
    return [Span(0, role, 0, end, weight / end, teacher_ids)] if end > 0 and weight else []


def _own_spans(chain: RepairChain, settings: DistillationSettings) -> list[Span]:
    if chain.ending == "given":
        return _whole_attempt(chain, "imitation")
    if chain.ending == "repaired":
        return list(_repaired(chain, settings.prefix_weight))
    if chain.ending in FALLBACKS or settings.name == "opsd":
        return _whole_attempt(chain, "reference")
    return []


def lacks_room(chain: RepairChain, settings: DistillationSettings) -> bool:
    """Whether the context keeps the chain's first attempt, or its end, from being written or taught."""
    opening = chain.opening
    hinted = chain.ending in FALLBACKS or settings.name == "opsd"
    prompt_ids = opening.reference_ids if hinted else opening.prompt_ids
    return len(prompt_ids) + max(1, len(chain.stretches[0].segment.ids)) > opening.context


def _rewarded(group: Sequence[RepairChain]) -> list[list[Span]]:
    rewards = [float(chain.ending == "correct") for chain in group]
    advantages = standardise(rewards, ObjectiveSettings().epsilon)
    return [_whole_attempt(chain, "reward", own) for chain, own in zip(group, advantages, strict=True)]


def weigh(groups: Sequence[Sequence[RepairChain]], settings: DistillationSettings) -> list[list[Span]]:
    """Each chain's spans, given a batch's chains by problem. The loss is a mean over the chains with one.

    GRPO's is a mean over all attempts, as in the core's `grpo`.
    """
    if settings.name == "grpo":
        found = [spans for group in groups for spans in _rewarded(group)]
        count = len(found)
    else:
        found = [_own_spans(chain, settings) for group in groups for chain in group]
        count = sum(map(bool, found))
    return [[span._replace(weight=span.weight / count) for span in spans] for spans in found]


def token_passes(chain: RepairChain, spans: Sequence[Span], update_passes: int) -> int:
    """What a chain cost, as tokens through one forward pass of a model of the student's size.

    A diagnoser's work is not counted, and a prompt counts for each segment even if a cache saved it.
    """
    prompt = len(chain.opening.prompt_ids)
    segments = [one.segment for one in chain.stretches]
    sampled = sum(prompt + len(one.kept_ids) + len(one.ids) for one in segments if one.stop != "given")
    reach = [len(segments[span.place].kept_ids) + span.end for span in spans]
    teacher = sum(
        len(one.teacher_ids) + end for one, end in zip(spans, reach, strict=True) if one.teacher_ids
    )
    furthest = {span.place: prompt + end for span, end in zip(spans, reach, strict=True)}
    return sampled + update_passes * (teacher + _LEARNER_PASSES * sum(furthest.values()))
