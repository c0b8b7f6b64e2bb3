"""From step credits to factors, and from factors to the weights that aim a trajectory's advantage."""

import math
from collections.abc import Collection, Sequence

from lineal.methods.errors import InputError

EQUAL = 1e-12
"""Credits this close count as equal. Otherwise normalising would turn a rounding error into a full signal."""


def step_factors(
    credits: Sequence[float], traced: Collection[int], floor: float = 0.0, spared: Collection[int] = ()
) -> tuple[float, ...] | None:
    """Each step's factor, f(t), or None if the `traced` steps all have the same credit. Other steps get 1.

    The lowest credit is subtracted from all, unless that would leave one of the `spared` steps with 0.
    """
    least = min((credits[step] for step in traced), default=0.0)
    spread = math.fsum(credits[step] - least for step in traced)
    if spread <= EQUAL:
        return None
    if any(credits[step] - least <= EQUAL for step in spared):
        least = 0.0
        spread = math.fsum(credits[step] for step in traced)
    factors = [1.0] * len(credits)
    for step in traced:
        factors[step] = floor + (1 - floor) * len(traced) * (credits[step] - least) / spread
    return tuple(factors)


def step_weights(factors: Sequence[float], tokens: Sequence[int]) -> tuple[float, ...]:
    """Scales factors into weights, w(t), whose mean over tokens is 1. `tokens` has each step's count."""
    if len(factors) != len(tokens) or any(count < 0 for count in tokens):
        raise InputError(
            f"Give one token count, 0 or more, for each of the {len(factors)} steps: got {tokens}."
        )
    mass = math.fsum(factor * count for factor, count in zip(factors, tokens, strict=True))
    if mass == 0:  # No step with credit has any tokens.
        return (1.0,) * len(factors)
    scale = sum(tokens) / mass
    return tuple(factor * scale for factor in factors)
