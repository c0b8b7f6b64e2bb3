"""Means with confidence intervals, for held-out metrics and for paired comparisons of them."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Items = dict[str, float]
"""A metric's value on each held-out item, such as a position or a task."""


@dataclass(frozen=True, slots=True)
class Estimate:
    value: float | None
    """None where only a bound is known."""
    low: float | None = None
    high: float | None = None
    count: int | None = None


def mean_estimate(values: Sequence[float], confidence: float = 0.95) -> Estimate:
    """The mean, with Wilson's interval if all values are 0 or 1, else Student's (clipped for shares)."""
    count = len(values)
    mean = statistics.fmean(values)
    # Equal shares get Wilson's interval too, since Student's would be a single point.
    if all(value in (0, 1) for value in values) or 0 < min(values) == max(values) < 1:
        z = statistics.NormalDist().inv_cdf((1 + confidence) / 2)
        centre = (mean + z * z / (2 * count)) / (1 + z * z / count)
        half = z * math.sqrt(mean * (1 - mean) / count + z * z / (4 * count**2)) / (1 + z * z / count)
        return Estimate(mean, max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half)), count)
    found = _student(values, confidence)
    if found.low is None or found.high is None or not 0 <= min(values) <= max(values) <= 1:
        return found
    return Estimate(mean, max(0.0, found.low), min(1.0, found.high), count)


def _student(values: Sequence[float], confidence: float) -> Estimate:
    count = len(values)
    mean = statistics.fmean(values)
    if count < 2:
        return Estimate(mean, count=count)
    from scipy.special import stdtrit  # Slow to import, and most commands need no interval.

    half = float(stdtrit(count - 1, (1 + confidence) / 2)) * statistics.stdev(values) / math.sqrt(count)
    return Estimate(mean, mean - half, mean + half, count)


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that `k` of a task's samples, drawn without replacement, include a pass.

    It is an unbiased estimate of the chance that `k` new samples do (Chen et al., arXiv:2107.03374).
    """
    draws = math.comb(samples, k)
    return (draws - math.comb(samples - passed, k)) / draws


def paired_difference(
    first: Mapping[str, float], second: Mapping[str, float], confidence: float = 0.95
) -> Estimate | None:
    """The mean of second minus first over the items that both have, or None if they share none."""
    differences = [second[item] - first[item] for item in sorted(first.keys() & second.keys())]
    # Student's interval of equal differences is a single point. Give it only if the sign test agrees.
    if len(set(differences)) == 1 and differences[0] and 0.5 ** (len(differences) - 1) > 1 - confidence:
        return Estimate(differences[0], count=len(differences))
    return _student(differences, confidence) if differences else None


def over_seeds_and_items(runs: Sequence[Items]) -> Estimate:
    """A 95% interval for new seeds on new items, from the variances between seeds and between items.

    It is Banerjee's, which gives each variance its own t, and errs on the wide side. Satterthwaite's is too
    narrow where a few seeds vary far more than the items do.
    """
    items = sorted(set.intersection(*map(set, runs)))
    by_seed = [statistics.fmean(run[item] for item in items) for run in runs]
    by_item = [statistics.fmean(run[item] for run in runs) for item in items]
    parts = [
        (statistics.variance(one) / len(one), len(one) - 1) for one in (by_seed, by_item) if len(one) > 1
    ]
    value = statistics.fmean(by_seed)
    if not any(part for part, _ in parts):
        return Estimate(value, count=len(items))
    from scipy.special import stdtrit  # Slow to import.

    half = math.sqrt(sum(float(stdtrit(free, 0.975)) ** 2 * part for part, free in parts))
    return Estimate(value, value - half, value + half, len(items))


def within_bounds(share: Estimate) -> Estimate:
    if share.low is None or share.high is None:
        return share
    return Estimate(share.value, max(0.0, share.low), min(1.0, share.high), share.count)


def minus(first: Items, second: Items) -> Items:
    return {item: first[item] - second[item] for item in first.keys() & second.keys()}
