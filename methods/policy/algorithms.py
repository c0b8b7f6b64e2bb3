"""An algorithm is a named choice of advantage rule, loss, aggregation, clip range and resampling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from pydantic import Field, field_validator

from lineal.methods.settings import Settings

Aggregation = Literal["trajectory", "token", "constant"]
Objective = Literal["clipped", "dppo"]
Normalisation = Literal["mean_norm", "mean_std_norm"]


@dataclass(frozen=True)
class Algorithm:
    """The choices that an algorithm's name stands for. `ObjectiveSettings` describes each."""

    advantage: str = "group"
    aggregation: Aggregation = "trajectory"
    clip_low: float = 0.2
    clip_high: float = 0.2
    redraws: int = 0
    objective: Objective = "clipped"


SHARED_ALGORITHMS = {
    "grpo": Algorithm(),
    "dr_grpo": Algorithm(advantage="centred", aggregation="constant"),
    "dapo": Algorithm(aggregation="token", clip_high=0.28, redraws=3),
    "dppo": Algorithm(advantage="centred", aggregation="token", objective="dppo"),
    "gigpo": Algorithm(advantage="gigpo"),
    "hgpo": Algorithm(advantage="hgpo"),
    "graphgpo": Algorithm(advantage="graphgpo"),
    "g2po": Algorithm(advantage="g2po"),
    "gagpo": Algorithm(advantage="gagpo"),
    "central": Algorithm(advantage="central"),
    "hcapo": Algorithm(advantage="hcapo"),
}
"""What `algorithm.name` can be. A new algorithm is one line here, and `advantage` names its rule in
`advantages.SHARED_RULES`. Our `dapo` leaves out the paper's penalty for overlong replies."""

RULE_KEYS = (
    "algorithm.epsilon",
    "algorithm.blame",
    "algorithm.discount",
    "algorithm.step_share",
    "algorithm.normalisation",
    "algorithm.history",
    "algorithm.history_power",
    "algorithm.distance_discount",
    "algorithm.gae_lambda",
    "algorithm.hindsight_temperature",
    "algorithm.hindsight_clip",
)
"""The recipe keys that the built-in advantage rules read."""


class ObjectiveSettings(Settings):
    """The objective. A setting that is left out takes the named algorithm's value."""

    ALGORITHMS: ClassVar[dict[str, Algorithm]] = SHARED_ALGORITHMS

    name: str = "grpo"
    """The algorithm, which supplies the settings below that are left out."""
    advantage: str | None = None
    """The advantage rule: a built-in such as `group`, `centred` or `gigpo`, or a `module:object`."""
    objective: Objective | None = None
    """The loss: `clipped` limits a token's probability ratio, and `dppo` the change in its probability."""
    aggregation: Aggregation | None = None
    """Token losses are averaged per `trajectory`, over every `token` of the batch, or by a `constant`."""
    clip_low: float | None = Field(None, gt=0, lt=1)
    """How far the probability ratio may fall below 1 before it is clipped."""
    clip_high: float | None = Field(None, gt=0)
    """How far the probability ratio may rise above 1 before it is clipped."""
    probability_limit: float = Field(0.1, gt=0, le=1)
    """Under `dppo`, how far a token's probability may move from the sampler's and keep its gradient (δ)."""
    redraws: int | None = Field(None, ge=0, le=100)
    """How many times, at most, a batch's groups with equal rewards are replaced by groups of other tasks."""
    kl: float = Field(0.0, ge=0)
    """The coefficient of the k3 estimate of the KL divergence from the warm-started policy."""
    constant_length: int = Field(1024, ge=1)
    """What the `constant` aggregation divides a trajectory's summed token losses by."""
    epsilon: float = Field(1e-6, gt=0)
    """Added to a standard deviation before dividing by it."""
    blame: Literal["even", "weighted"] = "even"
    """How `dependency` spreads a negative advantage over the steps: `even`ly, or `weighted` as it does a
    positive one, which is the paper's rule."""
    discount: float = Field(0.95, gt=0, le=1)
    """The factor by which a step's return discounts the reward, for each step that follows it (γ)."""
    step_share: float = Field(1.0, ge=0)
    """What a rule multiplies its step term by, before it adds the term of the whole trajectory (ω)."""
    normalisation: Normalisation | None = None
    """`mean_norm` subtracts a mean, and `mean_std_norm` also divides by the deviation. By default `gigpo` and
    `g2po` take the first, and `hgpo`, `graphgpo` and `central` the second. Other rules have no choice."""
    history: int = Field(2, ge=0, le=100)
    """How many observations before a step's own `hgpo` matches, at most (H)."""
    history_power: float = Field(1.0, ge=0, le=10)
    """`hgpo` weights a match of k observations by k + 1 to this power (α)."""
    distance_discount: float = Field(0.1, gt=0, le=1)
    """The factor by which `graphgpo` discounts a state for each edge between it and the goal."""
    gae_lambda: float = Field(0.8, ge=0, le=1)
    """The share of the next step's discounted estimate that `gagpo` adds to a step's own (λ)."""
    hindsight_temperature: float = Field(5.0, gt=0)
    """What `hcapo` divides a step's hindsight score by, before it takes the exponential (τ)."""
    hindsight_clip: float = Field(0.2, ge=0, le=1)
    """How far from 1 the ratio may lie by which `hcapo` multiplies a step's return (c)."""
    anchored_gigpo: bool = False
    """Makes the name `gigpo` stand for the rule `anchored`. It is set in experiments that were stored with
    that name when it had that meaning."""

    @field_validator("name")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in cls.ALGORITHMS:
            raise ValueError(f"choose one of {', '.join(cls.ALGORITHMS)}")
        return name

    @property
    def resolved(self) -> Algorithm:
        chosen = self.model_dump(include=set(Algorithm.__dataclass_fields__), exclude_none=True)
        if self.name == "gigpo" and self.anchored_gigpo:
            chosen.setdefault("advantage", "anchored")
        return replace(self.ALGORITHMS[self.name], **chosen)


def token_shares(tokens: Sequence[int], settings: ObjectiveSettings) -> list[float]:
    """The multiplier of one token's loss, for each trajectory of a batch. `tokens` counts their loss tokens.

    The shares are computed for the whole batch, before it is divided among micro-batches and devices.
    """
    match settings.resolved.aggregation:
        case "trajectory":
            return [1 / (len(tokens) * max(count, 1)) for count in tokens]
        case "token":
            return [1 / max(sum(tokens), 1)] * len(tokens)
        case "constant":
            return [1 / (len(tokens) * settings.constant_length) for _ in tokens]
