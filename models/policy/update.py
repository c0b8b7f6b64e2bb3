"""The policy update, with one forward pass for each trajectory.

Every process is given the whole batch and takes its part, so the averages need no communication. Dropout is
off, or the ratio of the trained to the sampling policy would not start at 1.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from lineal.methods.hashing import content_hash
from lineal.methods.policy.algorithms import ObjectiveSettings
from lineal.methods.policy.turns import Experience
from lineal.models.adapters import with_adapters
from lineal.models.decoders import Decoder
from lineal.models.divergence import Diverged, oversized
from lineal.models.policy.batches import Row, Scorer, divide, rows_with_loss, targets_of
from lineal.models.policy.frozen_llama import FrozenLlama, fits_frozen_llama
from lineal.models.policy.objectives import Correction, policy_loss
from lineal.models.policy.trees import divide_into_trees
from lineal.models.policy.versions import Version
from lineal.models.replicas import Replica
from lineal.models.samplers.llama import is_llama
from lineal.models.snapshots import Standing, TrainingState
from lineal.models.weights import free_device, trainable
from lineal.recipes.policy import UpdateSettings

_TRIAL_TOKENS = 16
_DIVERGENCE_TOKENS = 1024
_RATE = "update.rate"
_MOST_NATS = 20.0  # Caps each token in `divergence`, so that a few cannot decide the mean. NaN gets the cap.

Score = Callable[[Sequence[Row], float], Tensor]
"""Gives the log-probability of each token in the rows' loss, at a temperature."""


@dataclass(frozen=True)
class Lesson:
    """A batch, and the objective to apply to it."""

    batch: Sequence[Experience]
    algorithm: ObjectiveSettings
    temperature: float
    """The temperature at which the batch was sampled."""
    importance_cap: float | None = None
    """Set it if the sampler's log-probabilities may differ from the trainer's: see `Correction`."""


@dataclass(frozen=True)
class Updated:
    """An update's metrics. All but `drift` are those of its last pass over the batch."""

    loss: float
    gradient_norm: float
    kl: float
    clipped: float
    """The share of tokens whose ratio was clipped, or which DPPO masked."""
    drift: float
    """The largest absolute log-ratio in the first pass. It is 0 if sampler and trainer agree exactly."""
    tokens: int
    """The number of tokens in the loss. Without a KL term, those with advantage 0 are not counted."""
    capped: float
    """The share of tokens whose importance weight was capped."""


@dataclass(frozen=True)
class _FirstPass:
    logprobs: Tensor
    reference: Tensor | None


class BaseLearner(ABC):
    """A model with its optimizer, in one of the training processes. A subclass has the loss."""

    SCORER: ClassVar[type[Scorer]] = Scorer

    def __init__(self, model: Any, settings: UpdateSettings, reference: Any = None) -> None:
        """`reference` is a frozen model, for a subclass whose loss needs one."""
        self.settings = settings
        self.replica = Replica(self.SCORER(model.eval()), Scorer.units, settings)
        self.accelerator = self.replica.accelerator
        self.model = self.replica.module.model
        self._score: Score = self._with_autocast(self.replica.wrapped)
        parameters = trainable(self.model)
        optimizer = torch.optim.AdamW(
            parameters.values(), settings.rate, weight_decay=settings.decay, fused=True
        )
        shapes = content_hash([(name, value.shape) for name, value in parameters.items()])
        self.state = TrainingState(parameters, optimizer, Standing(shapes))

    @abstractmethod
    def update(self, lesson: Any) -> Any:
        """Returns a dataclass of metrics, or None if no token is in the loss.

        No step is taken then, or momentum would move weights.
        """

    def _with_autocast(self, scorer: Score) -> Score:
        autocast = self.replica.autocast

        def score(rows: Sequence[Row], temperature: float) -> Tensor:
            with autocast():
                return scorer(rows, temperature)

        return score

    def _step(self, loss: float, gradient_norm: float) -> None:
        if not math.isfinite(loss + gradient_norm):
            cause = f"the update's loss is {loss} and its gradient's norm {gradient_norm}"
            raise Diverged(cause, _RATE)
        self.state.step()

    @torch.no_grad()
    def _check_weights(self, row: Row, temperature: float) -> None:
        """Scores a few tokens again, since a step's own loss was computed with the old weights."""
        if fault := oversized(self.state.parameters):
            raise Diverged(f"after the update, {fault}", _RATE)
        tokens = row.tokens[-_TRIAL_TOKENS:]
        trial = replace(row, tokens=tokens, positions=list(range(len(tokens) - 1)))
        if not self._score([trial], temperature).isfinite().all():
            raise Diverged("after the update, the model's output is not finite", _RATE)

    def weights_hash(self) -> str:
        return self.state.weights_hash()

    def restore(self, snapshot: Path) -> None:
        self.state.restore(snapshot)

    def save(self, snapshot: Path, *, whole: bool = True) -> None:
        """Writes a snapshot, or without `whole` only the part that a sampler needs."""
        (self.state.save if whole else self.state.save_weights)(snapshot)


class Learner(BaseLearner):
    """Learns from advantages."""

    def __init__(self, model: Any, settings: UpdateSettings, reference: Any = None) -> None:
        super().__init__(model, settings)
        self._in_trees = self.accelerator.num_processes == 1 and fits_frozen_llama(self.model)
        if self._in_trees:
            recompute = settings.activation_checkpointing
            self._score = FrozenLlama(self.model, settings.precision, recompute=recompute)
        self._reference = None if reference is None else self._frozen(reference.eval())

    def _frozen(self, reference: Any) -> Score:
        if self._in_trees and is_llama(reference):
            return FrozenLlama(reference, self.settings.precision)
        return self._with_autocast(self.replica.place(Scorer(reference)))

    def update(self, lesson: Lesson) -> Updated | None:
        rows = rows_with_loss(lesson.batch, lesson.algorithm)
        if not rows:
            return None
        passes = []
        first_passes: dict[int, _FirstPass] = {}
        for _ in range(self.settings.passes):
            passes.append(self.accumulate(rows, lesson, first_passes))
            self._step(passes[-1].loss, passes[-1].gradient_norm)
        self._check_weights(rows[0], lesson.temperature)
        free_device()
        return replace(passes[-1], drift=passes[0].drift)

    def accumulate(
        self, rows: Sequence[Row], lesson: Lesson, first_passes: dict[int, _FirstPass] | None = None
    ) -> Updated:
        """Computes and clips the gradient of the whole batch's loss, without taking a step.

        `first_passes` keeps what later passes over the same rows need, for each micro-batch.
        """
        first_passes = {} if first_passes is None else first_passes
        figures = []
        plan = self._plan(rows)
        with self.replica.learning():
            for number, part in enumerate(plan, 1):
                with self.replica.micro_batch(more_follow=number < len(plan)):
                    found, first_passes[number] = self._backward(part, lesson, first_passes.get(number))
                figures.append(found * bool(part[0].share))
        table: Tensor = self.accelerator.gather(torch.stack(figures))
        loss, kl, clipped, capped, _ = table.sum(dim=0).tolist()
        tokens = sum(len(row.positions) for row in rows)
        norm = self.state.clip_gradient(self.settings.clip)
        return Updated(loss, norm, kl, clipped / tokens, float(table[:, -1].max()), tokens, capped / tokens)

    def _plan(self, rows: Sequence[Row]) -> list[list[Row]]:
        limit = self.settings.micro_batch_tokens
        if self._in_trees:
            return divide_into_trees(rows, limit)
        plans = divide(rows, limit, self.accelerator.num_processes)
        own: list[list[Row]] = plans[self.accelerator.process_index]
        return own

    def _backward(
        self, rows: Sequence[Row], lesson: Lesson, first: _FirstPass | None
    ) -> tuple[Tensor, _FirstPass]:
        reference = None
        if lesson.algorithm.kl and first is None:
            assert self._reference is not None
            with torch.no_grad():
                reference = self._reference(rows, lesson.temperature)
        logprobs = self._score(rows, lesson.temperature)
        first = first or _FirstPass(logprobs.detach(), reference)
        correction = Correction(first.logprobs, lesson.importance_cap) if lesson.importance_cap else None
        targets = targets_of(rows, logprobs.device)
        loss = policy_loss(logprobs, targets, lesson.algorithm, first.reference, correction)
        # DDP and FSDP average the processes' gradients. This scaling makes that a sum.
        (loss.value * self.accelerator.num_processes).backward()
        figures = [loss.value.detach(), loss.kl, loss.clipped.float(), loss.capped.float(), loss.drift]
        return torch.stack(figures), first


def load_learner(
    version: Version,
    settings: UpdateSettings,
    seed: int,
    reference: Path | None,
    kind: type[BaseLearner] = Learner,
) -> BaseLearner:
    """Builds one process's learner from files. Weights bound for a GPU or for shards are only mapped."""
    mapped = torch.cuda.is_available() or settings.sharding == "fsdp"
    model = with_adapters(Decoder.load(version.base, mapped=mapped).model, version.lora, seed)
    learner = kind(model, settings, Decoder.load(reference, mapped=mapped).model if reference else None)
    if version.snapshot is not None:
        learner.restore(version.snapshot)
    return learner


@torch.no_grad()
def divergence(model: Any, batch: Sequence[Experience], temperature: float) -> float | None:
    """Estimates how far training has moved the model: KL(sampler ‖ model), in nats a token.

    A temperature below 1 magnifies changes in the logits, so the gaps are scaled back by it. Returns None for
    a batch without replies.
    """
    unweighted = [replace(one, advantages=[1.0] * len(one.turns)) for one in batch]
    rows = rows_with_loss(unweighted, ObjectiveSettings())
    score: Score = Scorer(model)
    parts = [[row] for row in rows]
    if model.device.type == "cpu" and is_llama(model):
        score = FrozenLlama(model, "bf16" if model.dtype == torch.bfloat16 else "fp32")
        parts = divide_into_trees(rows, _DIVERGENCE_TOKENS)
    gaps = []
    for part in parts:
        logprobs = score(part, temperature)
        gap = (targets_of(part, logprobs.device).sampled_logprobs - logprobs) * min(temperature, 1)
        gaps.append(gap.nan_to_num(_MOST_NATS).clamp(max=_MOST_NATS))
    return float(torch.cat(gaps).mean()) if gaps else None
