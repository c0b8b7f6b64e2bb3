"""The rules that compare single steps: a case that was worked out apart from the code, and invariants."""

import math
import random
from dataclasses import replace

import pytest

from lineal.methods.policy.advantages import SHARED_RULES
from lineal.methods.policy.advantages.central import betweenness
from lineal.methods.policy.advantages.g2po import state_values
from lineal.methods.policy.advantages.graphgpo import goal_distances
from lineal.methods.policy.advantages.hcapo import hindsight_ratios
from lineal.methods.policy.algorithms import RULE_KEYS, ObjectiveSettings
from lineal.methods.policy.attempts import Attempt, NoHindsight, StepFacts
from lineal.methods.policy.visits import visits_of

RULES = ["gigpo", "hgpo", "graphgpo", "g2po", "gagpo", "central", "hcapo"]
DIVIDED = {"normalisation": "mean_std_norm"}


def attempt(reward, seen, scores=None):
    scores = scores or [-ord(text) % 5 - 4.0 if reward else None for text in seen]
    return Attempt(reward, tuple(StepFacts(text, 10, 1.0, h) for text, h in zip(seen, scores, strict=True)))


def paid(name, group, **keys):
    """Every step's advantage, in one list."""
    settings = ObjectiveSettings(name=name, **keys)
    found = SHARED_RULES[settings.resolved.advantage](group, settings)
    assert [len(values) for values in found] == [len(one.steps) for one in group]
    return [value for values in found for value in values]


def random_groups(rewards=(0, 0, 1, 1, 0.3)):
    """With revisits, shared states, and attempts without a step."""
    draw = random.Random(0)
    for _ in range(40):
        paths = [["S", *draw.choices("SXYZ", k=5)][: draw.randint(0, 6)] for _ in range(draw.randint(1, 6))]
        yield [attempt(draw.choice(rewards), path) for path in paths]


WORKED = [
    attempt(1, "SXY", [-3, -1, -0.2]),
    attempt(1, "SY", [-1, -0.5]),
    attempt(0, "SXY"),
    attempt(0, "SXW"),
]
# fmt: off
PAID = [
    ("grpo", {"advantage": "anchored"},
     [1.687, 2.021, 1.443, 1.776, 1.443, -1.731, -1.443, -2.021, -1.731, -1.443, -0.866]),
    ("gigpo", {}, [0.985, 1.179, 0.879, 1.032, 0.879, -0.918, -0.771, -1.121, -0.918, -0.771, -0.455]),
    ("gigpo", DIVIDED, [1.866, 2.199, 1.622, 1.954, 1.622, -1.736, -1.448, -2.025, -1.736, -1.448, -0.870]),
    ("hgpo", {}, [0.948, 1.414, 0.935, 1.051, 0.707, -0.999, -0.707, -1.092, -0.999, -0.707, 0]),
    ("graphgpo", {}, [0.544, 1.622, 1.622, 2.544, 1.622, -1.370, -0.293, -2.025, -1.370, -2.025, -0.870]),
    ("g2po", {}, [0.301, 1.067, 1.224, 0.966, 1.224, -0.699, 0.067, -1.776, -0.699, -1.199, -0.476]),
    ("g2po", DIVIDED, [0.053, 2.571, 2.675, 3.068, 2.675, -1.862, 0.656, -4.026, -1.862, -3.011, -0.937]),
    ("gagpo", {}, [0.691, 1.466, 0.853, 1.087, 0.853, -0.806, -0.504, -1.740, -1.056, -0.832, -0.011]),
    ("hcapo", {}, [1.426, 1.990, 2.388, 1.789, 2.086, *[-1.757] * 6]),
    ("central", {}, [1.866, 2.529, 2.199, 1.954, 2.199, -1.736, -1.613, -3.180, -1.736, -1.613, -0.870]),
]
# fmt: on


@pytest.mark.parametrize(("name", "keys", "expected"), PAID)
def test_the_worked_case(name, keys, expected):
    assert paid(name, WORKED, **keys) == pytest.approx(expected, abs=5.1e-4)


def test_the_worked_cases_distances_values_betweenness_and_episode_terms():
    visits = visits_of(WORKED, 0.95)
    assert [goal_distances(visits)[state] for state in "SXYW"] == [2, 2, 1, 3]
    values = [state_values(visits, 0.95)[state] for state in "SXYW"]
    assert values == pytest.approx([0.440, 0.301, 0.633, 0], abs=5.1e-4)
    assert [betweenness(visits)[state] for state in "SXYW"] == [0, 1, 3.5, 0.5]
    assert paid("gigpo", WORKED, step_share=0) == pytest.approx([0.545] * 5 + [-0.455] * 6, abs=5.1e-4)
    divided = paid("gigpo", WORKED, step_share=0, **DIVIDED)
    assert divided == pytest.approx([1.044] * 5 + [-0.870] * 6, abs=5.1e-4)


@pytest.mark.parametrize("name", RULES)
def test_neither_the_order_of_attempts_nor_the_names_of_states_matter(name):
    names = {"S": "goal", "X": "dead", "Y": "", "Z": "S"}
    for group in random_groups():
        expected = paid(name, group)
        assert all(map(math.isfinite, expected))
        first = len(group[0].steps)
        assert paid(name, [*group[1:], group[0]]) == pytest.approx(
            expected[first:] + expected[:first], abs=1e-8
        )
        renamed = [
            replace(one, steps=tuple(replace(step, seen=names[step.seen]) for step in one.steps))
            for one in group
        ]
        assert paid(name, renamed) == expected


@pytest.mark.parametrize("name", RULES)
def test_a_group_without_reward_gets_exact_zeros(name):
    assert not any(value for group in random_groups([0]) for value in paid(name, group))


@pytest.mark.parametrize("name", ["gigpo", "graphgpo", "g2po", "gagpo", "central"])
def test_advantages_sum_to_zero_over_the_groups_steps(name):
    for group in random_groups():
        assert sum(paid(name, group)) == pytest.approx(0, abs=1e-8)


@pytest.mark.parametrize("name", [name for name in RULES if name != "hcapo"])
def test_of_two_passes_the_shorter_way_is_preferred_although_the_group_is_flat(name):
    short, _, long, *_ = paid(name, [attempt(1, "SY"), attempt(1, "SXY")])
    assert short > 0 > long


@pytest.mark.parametrize("name", ["gigpo", "hgpo", "graphgpo", "gagpo", "central"])
def test_rounding_gives_identical_attempts_no_advantage(name):
    for reward in (1, 0.1, 0.7):
        assert not any(paid(name, [attempt(reward, "ABCDEFG")] * 3))


def test_hgpo_without_history_standardises_the_returns_of_each_state():
    for group in random_groups():
        states = [step.seen for one in group for step in one.steps]
        found = paid("hgpo", group, history=0, epsilon=1e-12)
        for state in set(states):
            own = [value for seen, value in zip(states, found, strict=True) if seen == state]
            assert sum(own) == pytest.approx(0, abs=1e-8)
            assert not any(own) or sum(value**2 for value in own) == pytest.approx(len(own))


def test_hgpo_leaves_out_a_comparison_that_is_zero_but_for_rounding():
    group = [
        attempt(0.1, "AX"),
        attempt(0.2, "BX"),
        attempt(0.3, "AX"),
        attempt(0.1, "BX"),
        attempt(0.3, "CX"),
    ]
    assert paid("hgpo", group)[3] == pytest.approx(1, abs=1e-4)  # Only the match of B and X counts.


def test_gagpo_with_a_lambda_of_one_is_the_return_less_the_states_mean_return():
    for group in random_groups():
        both = paid("gigpo", group)
        gaps = [
            whole - episode for whole, episode in zip(both, paid("gigpo", group, step_share=0), strict=True)
        ]
        spread = math.sqrt(sum(gap**2 for gap in gaps) / max(len(gaps), 1))
        expected = [gap / (spread + 1e-6) for gap in gaps]
        assert paid("gagpo", group, gae_lambda=1) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("reward", [10, 0.9, -1])
def test_g2po_values_an_end_on_the_scale_of_its_rewards(reward):
    expected = [reward * value for value in paid("g2po", [attempt(1, "SXY"), attempt(1, "SY")])]
    assert paid("g2po", [attempt(reward, "SXY"), attempt(reward, "SY")]) == pytest.approx(expected)


def test_graphgpo_has_only_its_episode_term_if_no_attempt_passes():
    for group in random_groups([0, 0.3, 0.9]):
        assert paid("graphgpo", group) == paid("graphgpo", group, step_share=0)


def test_central_multiplies_gigpos_step_term_by_one_to_two():
    for group in random_groups():
        columns = (
            paid("central", group, step_share=0),
            paid("gigpo", group, **DIVIDED),
            paid("central", group),
        )
        for episode, plain, scaled in zip(*columns, strict=True):
            low, high = sorted([plain - episode, 2 * (plain - episode)])
            assert low - 1e-9 <= scaled - episode <= high + 1e-9


@pytest.mark.parametrize(
    "key", [key.removeprefix("algorithm.") for key in RULE_KEYS if key != "algorithm.blame"]
)
def test_each_key_of_the_rules_changes_one_of_them(key):
    value = {"normalisation": "mean_norm", "history": 0}.get(key, 0.5)
    assert any(paid(name, WORKED, **{key: value}) != paid(name, WORKED) for name in RULES)


@pytest.mark.parametrize("shift", [0, -10_000])
def test_the_worked_cases_hindsight_ratios_depend_only_on_the_differences_of_scores(shift):
    shifted = attempt(1, "SXY", [score + shift for score in (-3, -1, -0.2)])
    assert hindsight_ratios(shifted, ObjectiveSettings()) == pytest.approx([0.8, 1.055, 1.2], abs=5.1e-4)


def test_hcapo_never_pays_a_step_of_a_better_attempt_less_than_grpo_does():
    for group in random_groups():
        assert paid("hcapo", group, step_share=0) == paid("grpo", group)
        pairs = zip(paid("hcapo", group), paid("grpo", group), strict=True)
        assert all(own >= plain for own, plain in pairs if plain > 0)


def test_hcapo_refuses_a_rewarded_attempt_that_lacks_a_score():
    with pytest.raises(NoHindsight, match="hcapo"):
        paid("hcapo", [attempt(0.5, "SX", [-1, None]), attempt(0, "S")])
