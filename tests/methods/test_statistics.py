import math
import random
from itertools import combinations
from operator import mul

import pytest

from lineal.methods.statistics import mean_estimate, over_seeds_and_items, paired_difference, pass_at_k


def test_a_rate_has_wilsons_interval():
    estimate = mean_estimate([1] * 8 + [0] * 2)
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)


def test_a_paired_interval_covers_the_true_difference_about_95_times_in_100():
    chance, covered = random.Random(0), 0
    for _ in range(1000):
        first = {str(item): chance.gauss(0, 5) for item in range(12)}
        found = paired_difference(first, {item: value + chance.gauss(1, 1) for item, value in first.items()})
        covered += found.low < 1 < found.high
    assert 930 <= covered <= 970


def test_only_shared_items_are_paired():
    assert paired_difference({"a": 0, "b": 1}, {"b": 3, "c": 9}).value == 2
    assert paired_difference({"a": 0}, {"b": 1}) is None


def test_the_interval_of_a_share_stays_within_its_range():
    assert (mean_estimate([0.25, 0.75]).low, mean_estimate([0.25, 0.75]).high) == (0, 1)


def test_two_equal_shares_are_no_certainty():
    assert mean_estimate([0.5, 0.5]).low < 0.1


@pytest.mark.parametrize("samples", range(1, 8))
def test_pass_at_k_is_the_share_of_subsets_with_a_pass_and_is_unbiased(samples):
    for k in range(1, samples + 1):
        subsets = list(combinations(range(samples), k))
        estimates = [pass_at_k(samples, passed, k) for passed in range(samples + 1)]
        assert estimates == [
            sum(min(one) < passed for one in subsets) / len(subsets) for passed in range(samples + 1)
        ]
        chances = [
            math.comb(samples, passed) * 0.3**passed * 0.7 ** (samples - passed)
            for passed in range(samples + 1)
        ]
        assert sum(map(mul, chances, estimates)) == pytest.approx(1 - 0.7**k)


def test_the_interval_covers_the_truth_when_seeds_and_items_both_vary():
    rng, covered, widths = random.Random(0), 0, []
    for _ in range(400):
        items = {str(item): rng.gauss(0, 0.2) for item in range(40)}
        seeds = [rng.gauss(0.1, 0.03) for _ in range(3)]
        found = over_seeds_and_items(
            [{item: own + seed + rng.gauss(0, 0.05) for item, own in items.items()} for seed in seeds]
        )
        covered += found.low < 0.1 < found.high
        widths.append(found.high - found.low)
    assert 0.93 < covered / 400 < 0.99 and sum(widths) / 400 < 0.2


@pytest.mark.parametrize("seeds", [2, 3])
def test_the_interval_covers_the_truth_when_a_few_seeds_dominate(seeds):
    rng, covered = random.Random(0), 0
    for _ in range(600):
        lucks = [rng.gauss(0, 0.1) for _ in range(seeds)]
        runs = [{str(item): luck + rng.gauss(0, 0.1) for item in range(20)} for luck in lucks]
        found = over_seeds_and_items(runs)
        covered += found.low < 0 < found.high
    assert 0.95 <= covered / 600 < 1
