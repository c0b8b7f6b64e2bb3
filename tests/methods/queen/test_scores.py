import math

import pytest

from lineal.methods.queen.scores import Score

WORST_TO_BEST = [
    *(Score(mate=moves) for moves in (0, -1, -5)),
    *(Score(cp=cp) for cp in (-(10**7), -1, 0, 250, 10**7)),
    *(Score(mate=moves) for moves in (5, 1)),
]


@pytest.mark.parametrize("cp", [-900, -111, 0, 35, 2000])
def test_the_win_rate_is_the_papers_logistic_curve(cp):
    assert Score(cp=cp).win_rate == pytest.approx(1 / (1 + math.exp(-0.00368208 * cp)))


def test_scores_sort_from_being_mated_to_mating():
    assert sorted(WORST_TO_BEST, key=lambda score: score.order) == WORST_TO_BEST
    rates = [score.win_rate for score in WORST_TO_BEST]
    assert rates == sorted(rates)
    assert (rates[0], rates[-1]) == (0, 1)


def test_backing_up_reverses_the_order_and_counts_the_mating_move():
    backed_up = [score.backed_up() for score in WORST_TO_BEST]
    assert sorted(backed_up, key=lambda score: score.order) == backed_up[::-1]
    assert (backed_up[0], backed_up[1], backed_up[-1]) == (Score(mate=1), Score(mate=2), Score(mate=-1))
