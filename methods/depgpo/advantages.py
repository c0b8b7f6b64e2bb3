"""From a group's rewards to one advantage per step, for GRPO, Dr. GRPO, DAPO, GiGPO and DepGPO.

An algorithm is a choice of advantage rule, aggregation, clip range and sampling. From DAPO we leave out the
penalty for overlong replies. GiGPO's step reward is the final reward, discounted back from the last step.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import Field

from lineal.methods.settings import Settings

Aggregation = Literal["trajectory", "token", "constant"]


@dataclass(frozen=True)
class Algorithm:
    """The choices that an algorithm's name stands for."""

    advantage: str = "group"
    aggregation: Aggregation = "trajectory"
    clip_low: float = 0.2
    clip_high: float = 0.2
    redraws: int = 0


ALGORITHMS = {
    "grpo": Algorithm(),
    "dr_grpo": Algorithm(advantage="centred", aggregation="constant"),
    "dapo": Algorithm(aggregation="token", clip_high=0.28, redraws=3),
    "gigpo": Algorithm(advantage="anchored"),
    "depgpo": Algorithm(advantage="dependency"),
}


class AlgorithmSettings(Settings):
    """The objective. A setting that is left out takes the named algorithm's value."""

    name: Literal["grpo", "dr_grpo", "dapo", "gigpo", "depgpo"] = "depgpo"
    """The algorithm."""
    advantage: str | None = None
    """The advantage rule: `group`, `centred`, `anchored`, `dependency`, or a `module:object`."""
    aggregation: Aggregation | None = None
    """Token losses are averaged per `trajectory`, over every `token` of the batch, or by a `constant`."""
    clip_low: float | None = Field(None, gt=0, lt=1)
    """How far the probability ratio may fall below 1 before it is clipped."""
    clip_high: float | None = Field(None, gt=0)
    """How far the probability ratio may rise above 1 before it is clipped."""
    redraws: int | None = Field(None, ge=0, le=100)
    """How many times, at most, a batch's groups with equal rewards are replaced by groups of other tasks."""
    kl: float = Field(0.0, ge=0)
    """The coefficient of the k3 estimate of the KL divergence from the warm-started policy."""
    constant_length: int = Field(1024, ge=1)
    """What the `constant` aggregation divides a trajectory's summed token losses by."""
    epsilon: float = Field(1e-6, gt=0)
    """Added to a standard deviation before dividing by it."""
    discount: float = Field(0.95, gt=0, le=1)
    """GiGPO's γ."""
    step_share: float = Field(1.0, ge=0)
    """GiGPO's ω: what its step advantage is multiplied by."""

    @property
    def resolved(self) -> Algorithm:
        chosen = self.model_dump(include=set(Algorithm.__dataclass_fields__), exclude_none=True)
        return replace(ALGORITHMS[self.name], **chosen)


@dataclass(frozen=True)
class StepFacts:
    seen: str
    """What the policy was shown last before this reply: the task, or the previous step's observation."""
    tokens: int
    """The reply's tokens, which are the ones in the loss."""
    weight: float
    """DepGPO's w(t). It is 1 on every step of a trajectory that fell back."""


@dataclass(frozen=True)
class Attempt:
    """A verified trajectory, as an advantage rule sees it."""

    reward: float
    steps: tuple[StepFacts, ...]


AdvantageRule = Callable[[Sequence[Attempt], AlgorithmSettings], list[list[float]]]
"""Maps one task's attempts to an advantage for each step of each. A replay calls it again: keep it pure."""


def is_flat(rewards: Sequence[float]) -> bool:
    """Whether a group's rewards give no attempt an advantage over another."""
    return len(set(rewards)) <= 1


def centre(values: Sequence[float]) -> list[float]:
    if is_flat(values):  # The mean of equal floats can be off by a rounding error.
        return [0.0] * len(values)
    mean = statistics.fmean(values)
    return [value - mean for value in values]


def standardise(values: Sequence[float], epsilon: float) -> list[float]:
    spread = 0.0 if is_flat(values) else statistics.stdev(values)
    return [value / (spread + epsilon) for value in centre(values)]


def _on_every_step(group: Sequence[Attempt], values: Sequence[float]) -> list[list[float]]:
    return [[value] * len(attempt.steps) for attempt, value in zip(group, values, strict=True)]


def group_advantages(group: Sequence[Attempt], settings: AlgorithmSettings) -> list[list[float]]:
    """GRPO and DAPO."""
    return _on_every_step(group, standardise([attempt.reward for attempt in group], settings.epsilon))


def centred_advantages(group: Sequence[Attempt], settings: AlgorithmSettings) -> list[list[float]]:
    """Dr. GRPO."""
    return _on_every_step(group, centre([attempt.reward for attempt in group]))


def anchored_advantages(group: Sequence[Attempt], settings: AlgorithmSettings) -> list[list[float]]:
    """GiGPO: steps that saw the same observation are also compared with each other."""
    advantages = group_advantages(group, settings)
    returns: defaultdict[str, dict[tuple[int, int], float]] = defaultdict(dict)
    for row, attempt in enumerate(group):
        for column, step in enumerate(attempt.steps):
            steps_left = len(attempt.steps) - 1 - column
            returns[step.seen][row, column] = attempt.reward * settings.discount**steps_left
    for alike in returns.values():
        relative = standardise(list(alike.values()), settings.epsilon)
        for (row, column), value in zip(alike, relative, strict=True):
            advantages[row][column] += settings.step_share * value
    return advantages


def dependency_advantages(group: Sequence[Attempt], settings: AlgorithmSettings) -> list[list[float]]:
    """DepGPO: A(t) = w(t) · A."""
    values = standardise([attempt.reward for attempt in group], settings.epsilon)
    return [[step.weight * value for step in one.steps] for one, value in zip(group, values, strict=True)]


ADVANTAGE_RULES: Mapping[str, AdvantageRule] = {
    "group": group_advantages,
    "centred": centred_advantages,
    "anchored": anchored_advantages,
    "dependency": dependency_advantages,
}


def token_shares(tokens: Sequence[int], settings: AlgorithmSettings) -> list[float]:
    """For each trajectory of a batch, given its tokens in the loss, what one token's loss is multiplied by.

    The shares come from the whole batch, before it is divided among micro-batches and devices.
    """
    match settings.resolved.aggregation:
        case "trajectory":
            return [1 / (len(tokens) * max(count, 1)) for count in tokens]
        case "token":
            return [1 / max(sum(tokens), 1)] * len(tokens)
        case "constant":
            return [1 / (len(tokens) * settings.constant_length) for _ in tokens]
