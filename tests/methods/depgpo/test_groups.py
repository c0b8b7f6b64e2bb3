from collections import Counter

import pytest

from lineal.methods.depgpo.advantages import AlgorithmSettings, dependency_advantages
from lineal.methods.depgpo.groups import judge_group
from lineal.methods.depgpo.settings import CreditSettings
from lineal.methods.errors import InputError
from lineal.methods.policy.groups import Step, Trajectory, choose_tasks
from lineal.methods.policy.turns import Turn
from lineal.methods.terminal.evidence import Checked, Command, Evidence, FileVersion

EVIDENCE = Evidence(
    "Write out.txt",
    2,
    (Command(0, 0, "pwd"), Command(1, 1, "echo x > out.txt")),
    versions=(FileVersion(1, 1, b"/out.txt", "text", b"x\n"),),
    checked=(Checked("file", b"/out.txt"),),
)
STEPS = tuple(Step(Turn([1], [2] * tokens), "", "", b"", 0, "completed", "") for tokens in (1, 3))


def judge(rewards, draw=0, rule=dependency_advantages, **algorithm):
    group = [Trajectory(0, STEPS, "done", r, "broken" if r is None else None, b"", EVIDENCE) for r in rewards]
    return judge_group(group, draw, CreditSettings(), AlgorithmSettings(epsilon=1e-12, **algorithm), rule)


def test_an_error_is_left_out_of_its_group_and_not_scored_zero():
    passed, broken, failed = judge([1, None, 0]).trajectories
    assert broken.advantages is None
    assert passed.advantages == pytest.approx([0, 4 / 3 * 0.5**0.5])
    assert failed.advantages == pytest.approx([-(0.5**0.5)] * 2)
    assert judge([1, None, 1]).flat
    assert judge([None, None]).flat


def test_flat_groups_are_replaced_a_bounded_number_of_times():
    assert [judge([0, 0], draw, redraws=2).replaced for draw in range(3)] == [True, True, False]
    assert not judge([0, 1], redraws=2).replaced
    assert not judge([0, 0]).replaced


def test_a_held_out_group_gets_credit_but_no_advantage():
    [one, _] = judge([1, 0], draw=None).trajectories
    assert (one.credit.factors, one.advantages) == ((0, 2), None)


@pytest.mark.parametrize("values", [[[1.0], [1.0]], [[1, 1], [1, float("nan")]]])
def test_a_rule_that_gives_no_number_for_each_step_is_refused(values):
    with pytest.raises(InputError, match="one finite number for each step"):
        judge([1, 0], rule=lambda *_: values)


def test_first_draws_see_every_task_equally_often_in_an_order_that_follows_the_seed():
    def epoch(seed):
        return [place for update in range(5) for place in choose_tasks(10, 4, seed, update, 0, 4)]

    assert Counter(epoch(0)) == dict.fromkeys(range(10), 2)
    assert epoch(0) == epoch(0) != epoch(1)
    assert choose_tasks(1, 3, 0, 0, 0, 3) == choose_tasks(1, 3, 0, 0, 2, 3) == [0, 0, 0]
