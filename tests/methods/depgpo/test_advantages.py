import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lineal.methods.depgpo.advantages import ADVANTAGE_RULES, AlgorithmSettings
from lineal.methods.policy.algorithms import token_shares
from lineal.methods.policy.attempts import Attempt, StepFacts


def attempt(reward, *seen, weights=None):
    weights = weights or [1.0] * len(seen)
    return Attempt(reward, tuple(StepFacts(text, 10, w) for text, w in zip(seen, weights, strict=True)))


def advantages(name, group, **more):
    chosen = AlgorithmSettings(name=name, epsilon=1e-12, **more)
    return ADVANTAGE_RULES[chosen.resolved.advantage](group, chosen)


ONE_IN_FOUR = [attempt(1, "task", "a"), attempt(0, "task"), attempt(0, "task"), attempt(0, "task")]


@pytest.mark.parametrize(
    ("name", "winner", "loser"), [("grpo", 1.5, -0.5), ("dapo", 1.5, -0.5), ("dr_grpo", 0.75, -0.25)]
)
def test_every_step_gets_the_group_relative_advantage(name, winner, loser):
    first, *others = advantages(name, ONE_IN_FOUR)
    assert first == pytest.approx([winner, winner])
    assert others == [pytest.approx([loser])] * 3


def test_anchored_compares_steps_that_saw_the_same_and_adds_nothing_to_a_lone_step():
    half = 0.5**0.5
    group = [attempt(1, "task", "listing", "alone"), attempt(0, "task", "listing")]
    assert advantages("gigpo", group, advantage="anchored") == [
        pytest.approx([2 * half, 2 * half, half]),
        pytest.approx([-2 * half, -2 * half]),
    ]


def test_gigpo_prefers_the_shorter_of_two_successes():
    short, long = advantages("gigpo", [attempt(1, "task"), attempt(1, "task", "more")])
    assert short[0] > 0 > long[0]


def test_depgpo_scales_each_step_by_its_weight():
    group = [attempt(1, "task", "a", "b", weights=[0, 4 / 3, 4 / 3]), *ONE_IN_FOUR[1:]]
    assert advantages("depgpo", group)[0] == pytest.approx([0, 2, 2])


def test_only_weighted_blame_punishes_a_right_write_that_a_failures_verifier_read():
    """Both attempts write the same list. The failure's verifier stops there, before the step at fault."""
    group = [attempt(1, "list", "copy", weights=[1, 1]), attempt(0, "list", "copy", weights=[2, 0])]

    def paid_to_the_list(**more):
        return sum(values[0] for values in advantages("depgpo", group, **more))

    assert paid_to_the_list() == pytest.approx(0)
    assert paid_to_the_list(blame="weighted") == pytest.approx(-(0.5**0.5))
    assert advantages("depgpo", group)[1] == advantages("grpo", group)[1]


@settings(derandomize=True, max_examples=60)
@given(st.lists(st.tuples(st.floats(-5, 5), st.integers(0, 4)), min_size=1, max_size=8))
def test_a_fallback_is_exactly_grpo(shapes):
    group = [attempt(reward, *["seen"] * steps) for reward, steps in shapes]
    assert advantages("depgpo", group) == advantages("grpo", group)


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "dapo", "gigpo", "depgpo"])
@pytest.mark.parametrize("size", [1, 3])
def test_equal_rewards_give_exact_zeros(name, size):
    assert advantages(name, [attempt(0.1, "task")] * size) == [[0.0]] * size


def test_each_aggregation_shares_out_the_batch_in_its_own_way():
    assert token_shares([1, 4], AlgorithmSettings(name="grpo")) == [1 / 2, 1 / 8]
    assert token_shares([1, 4], AlgorithmSettings(name="dapo")) == [1 / 5, 1 / 5]
    assert token_shares([1, 4], AlgorithmSettings(name="dr_grpo", constant_length=10)) == [1 / 20, 1 / 20]


def test_a_setting_overrides_the_named_algorithm():
    dapo = AlgorithmSettings(name="dapo", advantage="dependency", redraws=0).resolved
    assert (dapo.advantage, dapo.redraws, dapo.clip_high, dapo.aggregation) == (
        "dependency",
        0,
        0.28,
        "token",
    )
