"""The update that moves a student towards a frozen teacher, on weighted spans of the student's own tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lineal.methods.rcopd.chains import Ids, RepairChain
from lineal.methods.rcopd.spans import Span
from lineal.models.logits import Measure, measured
from lineal.models.policy.batches import Row, Scorer, divide
from lineal.models.policy.update import BaseLearner
from lineal.models.rcopd.loss import capped_divergence, tempered_logprobs
from lineal.models.weights import free_device
from lineal.recipes.policy import UpdateSettings


@dataclass(frozen=True)
class TaughtRow(Row):
    """A segment, which the student reads once. Its `advantages` are its tokens' weights."""

    hinted: tuple[Row, ...] = ()
    """The same tokens behind each teacher's prompt. Their positions, joined, match this row's."""


@dataclass(frozen=True)
class Tuition:
    rows: Sequence[TaughtRow]
    temperature: float
    cap: float | None


@dataclass(frozen=True)
class Distilled:
    """The metrics of an update's last pass. The means are weighted as the loss is, and need a teacher."""

    loss: float
    gradient_norm: float
    tokens: int
    teacher_kl: float | None
    """The mean of the plain KL from teacher to student."""
    capped_mass: float | None
    """The mean of the teacher's probability in terms that were capped."""


def _positions(before: int, span: Span) -> range:
    return range(before + span.start - 1, before + span.end - 1)


def _taught_row(prompt_ids: Ids, kept_ids: Ids, ids: Ids, spans: Iterable[Span]) -> TaughtRow:
    """For one segment, whose tokens are `ids`."""
    spans = sorted(spans, key=lambda span: span.start)
    hinted = tuple(
        Row(
            [*span.teacher_ids, *kept_ids, *ids[: span.end]],
            list(_positions(len(span.teacher_ids) + len(kept_ids), span)),
            logprobs=[],
            advantages=[],
            share=1.0,
        )
        for span in spans
        if span.teacher_ids
    )
    positions = [place for span in spans for place in _positions(len(prompt_ids) + len(kept_ids), span)]
    weights = [span.weight for span in spans for _ in range(span.start, span.end)]
    return TaughtRow([*prompt_ids, *kept_ids, *ids[: spans[-1].end]], positions, [], weights, 1.0, hinted)


def taught_rows(chain: RepairChain, spans: Sequence[Span]) -> list[TaughtRow]:
    return [
        _taught_row(chain.opening.prompt_ids, stretch.segment.kept_ids, stretch.segment.ids, own)
        for place, stretch in enumerate(chain.stretches)
        if (own := [span for span in spans if span.place == place])
    ]


def _hinted(rows: Sequence[Row]) -> list[Row]:
    """What the teacher reads. A process that has run out of work has a dummy row, which stands for itself."""
    return [one for row in rows for one in (row.hinted if isinstance(row, TaughtRow) else [row])]


def _teacher_tokens(rows: Sequence[Row]) -> int:
    """With padding."""
    hinted = _hinted(rows)
    return len(hinted) * max((len(one.tokens) for one in hinted), default=0)


class MeasuringScorer(Scorer):
    def forward(
        self,
        rows: Sequence[Row],
        temperature: float,
        measure: Measure | None = None,
        targets_n: Tensor | None = None,
    ) -> Tensor:
        """With `measure`, returns that of the logits in place of log-probabilities."""
        if measure is None:
            return super().forward(rows, temperature)
        inputs_bt, chosen, labels_n = self.inputs(rows)
        return measured(self.model, inputs_bt, chosen, labels_n if targets_n is None else targets_n, measure)


class Distiller(BaseLearner):
    """`reference` is the teacher. Without one, a token's loss is minus its log-probability."""

    SCORER = MeasuringScorer

    def __init__(self, model: Any, settings: UpdateSettings, reference: Any = None) -> None:
        super().__init__(model, settings)
        self._teacher = None if reference is None else self.replica.place(MeasuringScorer(reference.eval()))

    def update(self, lesson: Tuition) -> Distilled | None:
        if not lesson.rows:
            return None
        for _ in range(self.settings.passes):
            figures = self.accumulate(lesson)
            self._step(figures.loss, figures.gradient_norm)
        self._check_weights(lesson.rows[0], lesson.temperature)
        free_device()
        return figures

    def accumulate(self, lesson: Tuition) -> Distilled:
        """Computes and clips the gradient of the whole batch's loss, without taking a step."""
        processes = self.accelerator.num_processes
        limit = self.settings.micro_batch_tokens
        plans = divide(lesson.rows, limit, processes, lambda rows: _teacher_tokens(rows) <= limit)
        plan = plans[self.accelerator.process_index]
        sums = []
        with self.replica.learning():
            for number, part in enumerate(plan, 1):
                with self.replica.micro_batch(more_follow=number < len(plan)):
                    with self.replica.autocast():
                        figures_n3 = self._figures(part, lesson)
                    weights_n = figures_n3.new_tensor([weight for row in part for weight in row.advantages])
                    weighted = weights_n @ figures_n3
                    # DDP and FSDP average the processes' gradients. This scaling makes that a sum.
                    (weighted[0] * processes).backward()
                sums.append(weighted.detach())
        loss, kl, capped = self.accelerator.gather(torch.stack(sums)).sum(dim=0).tolist()
        weights = [weight for row in lesson.rows for weight in row.advantages]
        means = (None, None) if self._teacher is None else (kl / sum(weights), capped / sum(weights))
        return Distilled(loss, self.state.clip_gradient(self.settings.clip), len(weights), *means)

    def _figures(self, rows: Sequence[Row], lesson: Tuition) -> Tensor:
        """The columns of `capped_divergence`."""
        temperature = lesson.temperature
        if self._teacher is None:
            losses_n = -self.replica.wrapped(rows, temperature)
            return torch.nn.functional.pad(losses_n[:, None], (0, 2))
        hinted = _hinted(rows)
        with torch.no_grad():
            teacher_nv = self._teacher(
                hinted, temperature, lambda logits_nv, _: tempered_logprobs(logits_nv, temperature)
            )
        measure = partial(capped_divergence, temperature=temperature, cap=lesson.cap)
        figures_n3: Tensor = self.replica.wrapped(rows, temperature, measure, teacher_nv)
        return figures_n3
