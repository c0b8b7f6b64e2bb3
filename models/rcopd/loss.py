"""The distillation loss: the forward KL from teacher to student, with each term capped if asked.

Tensor names end in their dimensions: n for tokens in the loss, and v for vocabulary.
"""

import torch
from torch import Tensor


def tempered_logprobs(logits_nv: Tensor, temperature: float) -> Tensor:
    return (logits_nv.float() / temperature).log_softmax(dim=-1)


def capped_divergence(logits_nv: Tensor, teacher_nv: Tensor, temperature: float, cap: float | None) -> Tensor:
    """Three columns for each token: its loss, the plain KL, and the teacher's mass in capped terms.

    `logits_nv` are the student's, and `teacher_nv` the teacher's log-probabilities at the same temperature.
    """
    mass_nv = teacher_nv.exp()
    gap_nv = teacher_nv - tempered_logprobs(logits_nv, temperature)
    terms_nv = mass_nv * gap_nv.masked_fill(mass_nv == 0, 0)
    plain_n = terms_nv.sum(dim=-1)
    if cap is None:
        return torch.stack([plain_n, plain_n.detach(), torch.zeros_like(plain_n)], dim=-1)
    capped_n = (mass_nv * (terms_nv > cap)).sum(dim=-1)
    return torch.stack([terms_nv.clamp(max=cap).sum(dim=-1), plain_n.detach(), capped_n], dim=-1)
