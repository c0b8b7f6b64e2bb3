from types import SimpleNamespace

import pytest

from lineal.methods.errors import InputError, RunError
from lineal.methods.policy.groups import SPLITS
from lineal.recipes.loading import load_recipe
from studies import depgpo as study
from studies.arms import Arm
from studies.depgpo_report import ON_BRANCH, rows_of
from studies.forks import finish_arms

_RESULT = f"SELECT * FROM updates JOIN credit_usage USING (round_id) WHERE round_id IN ({ON_BRANCH})"


def test_the_long_protocol_has_new_seeds_for_the_test_and_trains_on_each_task_once():
    protocol = study.PROTOCOLS["long"]
    assert len(set(protocol.seeds) - set(protocol.tuning_seeds)) >= 5
    recipe = load_recipe(protocol.recipe)
    assert (
        recipe.rounds * recipe.rollouts.updates * recipe.rollouts.tasks_per_update <= recipe.generator.train
    )


def test_no_run_before_the_test_has_test_tasks_and_all_have_one_budget():
    warm = study.warm_start("study", "depgpo-long", {"generator.test": 9, "evaluation.splits": ["test"]})
    tuned = [study.trained(warm, key, 1e-3, 101, {}) for key in ("grpo", "paper", "extended", *study.RIVALS)]
    recipes = [load_recipe(arm.recipe, arm.settings) for arm in (warm, study.sampled(warm, 3), *tuned)]
    assert {recipe.generator.test for recipe in recipes} == {0}
    assert len({recipe.model_dump_json(exclude={"algorithm", "credit"}) for recipe in recipes[2:]}) == 1
    assert {recipe.algorithm.resolved.redraws for recipe in recipes} == {0}


def test_the_rivals_are_the_best_rules_that_are_not_compared_anyway():
    def audit(*rules):
        return SimpleNamespace(ranking=SimpleNamespace(rules=[SimpleNamespace(rule=one) for one in rules]))

    assert study.best_rivals(audit("dependency", "g2po", "group", "centred", "hgpo", "gigpo"), 2) == [
        "g2po",
        "hgpo",
    ]
    with pytest.raises(RunError, match="cannot be ranked"):
        study.best_rivals(audit(), 2)


def test_a_study_without_test_tasks_is_refused_before_it_trains():
    with pytest.raises(InputError, match="needs held-out tasks"):
        study.main(["--set", "generator.test=0"])


def test_without_trace_all_only_what_may_use_weights_is_traced():
    def traced(advantage, trace_all=False):
        recipe = load_recipe(
            "depgpo-smoke", {"algorithm.advantage": advantage, "rollouts.trace_all": trace_all}
        )
        return [split for split in SPLITS if recipe.traces(split)]

    assert traced("group", trace_all=True) == list(SPLITS)
    assert traced("group") == traced("hgpo") == []
    assert traced("dependency") == traced("mine:rule") == ["train"]


def test_an_untraced_run_trains_to_the_same_weights_and_replays(depgpo, lineal):
    settings = {"algorithm.name": "grpo", "evaluation.splits": [], "rollouts.updates": 1}
    arms = [
        Arm(depgpo, "depgpo-smoke").fork(f"traced-{flag}", settings | {"rollouts.trace_all": flag == "yes"})
        for flag in ("yes", "no")
    ]
    finish_arms(arms)
    traced, untraced = (rows_of(_RESULT, [arm])[0] for arm in arms)
    assert traced.weights_hash and traced.weights_hash == untraced.weights_hash
    assert (traced.incomplete_trace, untraced.incomplete_trace) == (0, untraced.trajectories)
    lineal("replay", arms[1].name)
