"""Log-probabilities and other measures of chosen tokens, without ever holding more than a gigabyte of logits.

Tensor names end in their dimensions: b for rows, t for tokens, n for chosen tokens, d for the model's width,
and v for vocabulary.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lineal.methods.errors import InputError
from lineal.models.weights import has_values

MOST_LOGITS = 2**28
_PROBES = (2.0**-20, 8.0, 2.0**60)

AroundHead = Callable[[], AbstractContextManager[Any]]
"""Gives a context that must surround every call of the output head, such as one with hooks."""
Measure = Callable[[Tensor, Tensor], Tensor]
"""Maps some tokens' logits and their targets, such as labels, to a result for each token."""


def _picked(logits_nv: Tensor, labels_n: Tensor, temperature: float) -> Tensor:
    logits_nv = logits_nv.float()
    if temperature != 1:
        logits_nv = logits_nv / temperature
    return -nn.functional.cross_entropy(logits_nv, labels_n, reduction="none")


def _in_pieces(
    head: Callable[[Tensor], Tensor], vocabulary: int, hidden_nd: Tensor, targets_n: Tensor, measure: Measure
) -> Tensor:
    """If there are several pieces, the backward pass computes the logits of each again."""

    def piece(states: Tensor, targets: Tensor) -> Tensor:
        return measure(head(states), targets)

    size = max(1, MOST_LOGITS // vocabulary)
    if len(targets_n) <= size:
        return piece(hidden_nd, targets_n)
    pieces = zip(hidden_nd.split(size), targets_n.split(size), strict=True)
    return torch.cat([checkpoint(piece, *one, use_reentrant=False) for one in pieces])


def chosen_logprobs(
    model: Any,
    inputs_bt: Tensor,
    chosen: tuple[Tensor, Tensor],
    labels_n: Tensor,
    temperature: float = 1.0,
    around_head: AroundHead = nullcontext,
) -> Tensor:
    """The log-probability of each label, after the input at its row and column in `chosen`."""
    return measured(
        model, inputs_bt, chosen, labels_n, partial(_picked, temperature=temperature), around_head
    )


def measured(
    model: Any,
    inputs_bt: Tensor,
    chosen: tuple[Tensor, Tensor],
    targets_n: Tensor,
    measure: Measure,
    around_head: AroundHead = nullcontext,
) -> Tensor:
    """Applies `measure` to the logits at the rows and columns in `chosen`.

    The model's own forward pass runs, so that its capping or scaling of logits holds.
    """
    head = model.get_output_embeddings()
    vocabulary = head.weight.shape[0]
    if len(targets_n) * vocabulary <= MOST_LOGITS:
        only = head.register_forward_pre_hook(lambda _, got: (got[0][chosen][None], *got[1:]), prepend=True)
        with only, around_head():
            return measure(model(input_ids=inputs_bt, use_cache=False).logits[0], targets_n)

    # The head's input is kept. Probes replace its output, to show what the model then does to logits.
    hidden = []

    def keep(_: nn.Module, got: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden.append(got[0][chosen])
        return (got[0][:1, :1], *got[1:])

    probes = torch.tensor(_PROBES, device=inputs_bt.device)[None, :, None].repeat(1, 1, vocabulary)
    with head.register_forward_pre_hook(keep, prepend=True), head.register_forward_hook(lambda *_: probes):
        answers = model(input_ids=inputs_bt, use_cache=False).logits[0].float()
    scale, cap = _scale_and_cap(answers, vocabulary, model.config.model_type)

    def logits_of(states: Tensor) -> Tensor:
        with around_head():
            logits_nv: Tensor = head(states[None])[0]
        if scale != 1:
            logits_nv = logits_nv * scale
        return logits_nv if cap is None else (logits_nv / cap).tanh() * cap

    return _in_pieces(logits_of, vocabulary, hidden.pop(), targets_n, measure)


def _scale_and_cap(answers: Tensor, vocabulary: int, model_type: str) -> tuple[float, float | None]:
    """Architectures scale their logits, cap them with a tanh, or both. Any other change is refused."""
    if not has_values(answers):
        return 1.0, None
    small, middle, large = answers[:, 0].tolist()
    scale = small / _PROBES[0]
    cap = large if large < scale * _PROBES[2] / 2 else None
    expected = cap * math.tanh(scale * _PROBES[1] / cap) if cap else scale * _PROBES[1]
    alike = answers.shape[1] == vocabulary and bool((answers == answers[:, :1]).all())
    if not (alike and math.isclose(middle, expected, rel_tol=1e-4)):
        raise InputError(
            f"A {model_type} model changes its logits in a way that Lineal cannot repeat piece by piece. "
            f"Train on at most {MOST_LOGITS // vocabulary} tokens in a micro-batch, or use another decoder."
        )
    return scale, cap
