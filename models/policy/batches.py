"""Packs a batch of trajectories into micro-batches, without the tokens that the loss does not need.

Tensor names end in their dimensions: b for rows, t for tokens, n for tokens in the loss.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lineal.methods.policy.algorithms import ObjectiveSettings, token_shares
from lineal.methods.policy.turns import Experience
from lineal.models.decoders import decoder_layers
from lineal.models.logits import chosen_logprobs
from lineal.models.supervised import padded

_MOST_PADDING = 0.1


@dataclass(frozen=True)
class Row:
    """One trajectory, up to its last token in the loss. `positions` are those that predict such a token."""

    tokens: list[int]
    positions: list[int]
    logprobs: list[float]
    advantages: list[float]
    share: float


Fits = Callable[[Sequence[Row]], bool]

IDLE = Row([0, 0], [0], [0.0], [0.0], share=0.0)
"""A dummy row for a process that has run out of work, since all must make equally many passes."""


@dataclass(frozen=True)
class Targets:
    sampled_logprobs: Tensor
    advantages: Tensor
    shares: Tensor
    """Each token's share of the whole batch's loss, so that the losses of micro-batches simply add up."""


def rows_with_loss(batch: Sequence[Experience], settings: ObjectiveSettings) -> list[Row]:
    """Steps with advantage 0 count in the averages, but are scored only if there is a KL term."""
    rows = []
    shares = token_shares([experience.reply_tokens for experience in batch], settings)
    for experience, share in zip(batch, shares, strict=True):
        row = Row([], [], [], [], share)
        for turn, advantage in zip(experience.turns, experience.advantages, strict=True):
            assert len(turn.logprobs) == len(turn.reply)
            row.tokens.extend(turn.context)
            if advantage or settings.kl:
                row.positions.extend(range(len(row.tokens) - 1, len(row.tokens) - 1 + len(turn.reply)))
                row.logprobs.extend(turn.logprobs)
                row.advantages.extend([advantage] * len(turn.reply))
            row.tokens.extend(turn.reply)
        if row.positions:
            del row.tokens[row.positions[-1] + 2 :]
            rows.append(row)
    return rows


def divide(rows: Sequence[Row], limit: int, processes: int = 1, fits: Fits = bool) -> list[list[list[Row]]]:
    """Gives each process equally many micro-batches, of rows of similar length within `limit` tokens.

    A row joins a micro-batch only if the whole of that still `fits`.
    """
    ordered = sorted(rows, key=lambda row: -len(row.tokens))
    plans = [_pack(ordered[rank::processes], limit, fits) for rank in range(processes)]
    passes = max(len(plan) for plan in plans)
    return [plan + [[IDLE]] * (passes - len(plan)) for plan in plans]


def _pack(longest_first: Sequence[Row], limit: int, fits: Fits) -> list[list[Row]]:
    packs: list[list[Row]] = []
    for row in longest_first:
        if packs:
            size = len(packs[-1][0].tokens) * (len(packs[-1]) + 1)
            used = sum(len(other.tokens) for other in packs[-1]) + len(row.tokens)
            if size <= limit and size - used <= _MOST_PADDING * size and fits([*packs[-1], row]):
                packs[-1].append(row)
                continue
        packs.append([row])
    return packs


def targets_of(rows: Sequence[Row], device: torch.device) -> Targets:
    return Targets(
        sampled_logprobs=torch.tensor([value for row in rows for value in row.logprobs], device=device),
        advantages=torch.tensor([value for row in rows for value in row.advantages], device=device),
        shares=torch.tensor([row.share for row in rows for _ in row.positions], device=device),
    )


class Scorer(nn.Module):
    """Scores rows with a model's own forward pass. DDP and FSDP wrap this, so that they cover the logits."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def units(self) -> list[nn.Module]:
        return list(decoder_layers(self.model))

    def forward(self, rows: Sequence[Row], temperature: float) -> Tensor:
        """The log-probability of each token in the loss, at the temperature at which it was sampled."""
        return chosen_logprobs(self.model, *self.inputs(rows), temperature)

    def inputs(self, rows: Sequence[Row]) -> tuple[Tensor, tuple[Tensor, Tensor], Tensor]:
        """The model's input, the row and column of each position in the loss, and the token that follows."""
        device = next(self.parameters()).device
        tokens_bt = padded([row.tokens for row in rows], device)
        rows_n = torch.tensor([index for index, row in enumerate(rows) for _ in row.positions], device=device)
        columns_n = torch.tensor([position for row in rows for position in row.positions], device=device)
        return tokens_bt[:, :-1], (rows_n, columns_n), tokens_bt[rows_n, columns_n + 1]
