import pytest

from lineal.lineage.sweep_results import judge_gaps

CLEAR = [[0.3, 0.31, 0.32], [0.31, 0.3, 0.33], [0.3, 0.3, 0.3]]


@pytest.mark.parametrize(
    ("gaps", "same_start", "verdict"),
    [
        (CLEAR, True, "higher"),
        (CLEAR, False, "one start each"),
        (CLEAR[:1], True, "too few seeds"),
        ([[-1, -1, -1], [-1, -1, -1]], True, "lower"),
        ([[0, 0], [0, 0]], False, "identical"),
        ([[0.5, -0.5], [-0.5, 0.5], [0, 0]], True, "within noise"),
        ([[1, 0, 1, 0], [0, 1, 0, 1]], True, "within noise"),
        ([[0.3 - 0.2], [0.4 - 0.3]], True, "too few seeds"),
    ],
)
def test_a_verdict_claims_no_more_than_the_gaps_show(gaps, same_start, verdict):
    assert judge_gaps([dict(enumerate(gap)) for gap in gaps], same_start=same_start)[1] == verdict
