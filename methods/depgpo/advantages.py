"""DepGPO's advantage rule, added to the shared rules of `methods.policy.advantages`."""

from collections.abc import Sequence
from typing import ClassVar

from lineal.methods.policy.advantages import SHARED_RULES
from lineal.methods.policy.algorithms import SHARED_ALGORITHMS, Algorithm, ObjectiveSettings
from lineal.methods.policy.attempts import AdvantageRule, Attempt, StepFacts, standardise

__all__ = [
    "ADVANTAGE_RULES",
    "AdvantageRule",
    "AlgorithmSettings",
    "Attempt",
    "StepFacts",
    "dependency_advantages",
]


class AlgorithmSettings(ObjectiveSettings):
    """The objective. A setting that is left out takes the named algorithm's value."""

    ALGORITHMS: ClassVar[dict[str, Algorithm]] = SHARED_ALGORITHMS | {"depgpo": Algorithm("dependency")}

    name: str = "depgpo"
    """The algorithm: `depgpo`, `grpo`, `dr_grpo`, `dapo`, `dppo`, `gigpo`, `hgpo`, `graphgpo`, `g2po`,
    `gagpo`, `central` or `hcapo`."""


def dependency_advantages(group: Sequence[Attempt], settings: ObjectiveSettings) -> list[list[float]]:
    """A(t) = w(t) · A: each step's weight, times its attempt's standardised reward.

    Under even blame, a negative A is not weighted. What reached the verifier of a failed attempt is often its
    right part, and the fault lies in what is missing or was never checked.
    """
    values = standardise([attempt.reward for attempt in group], settings.epsilon)
    return [
        [value if value < 0 and settings.blame == "even" else step.weight * value for step in one.steps]
        for one, value in zip(group, values, strict=True)
    ]


ADVANTAGE_RULES: dict[str, AdvantageRule] = SHARED_RULES | {"dependency": dependency_advantages}
