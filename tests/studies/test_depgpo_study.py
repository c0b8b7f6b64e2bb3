from types import SimpleNamespace

import pytest

from lineal.flows.arms import run_arms
from lineal.lineage.arms import Arm
from lineal.methods.errors import InputError, RunError
from lineal.methods.policy.groups import SPLITS
from lineal.recipes.loading import load_recipe
from studies import depgpo as study
from studies.depgpo_report import ON_BRANCH, rows_of
from tests import tiny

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


def test_the_study_tunes_on_validation_and_reports_on_test(
    depgpo, lineal, sql, monkeypatch, capsys, tmp_path
):
    toy = study.Protocol("depgpo-smoke", ("grpo", "extended"), 0, (1e-3, 0.5), (101,), (1,))
    monkeypatch.setitem(study.PROTOCOLS, "short", toy)
    lineal("fork", depgpo, "toy-study", "--at", 0)  # Saves a warm start.
    sizes = tiny.flags({"generator.test": 2, "rollouts.updates": 1})
    study.main(
        ["--protocol", "short", "--name", "toy-study", "--jobs", "1", "--plot", f"{tmp_path}/p.png", *sizes]
    )
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()]
    stored = sql("SELECT experiment, metric, value FROM round_metrics WHERE experiment LIKE 'toy-study-%'")
    found = {(row["experiment"].removeprefix("toy-study-"), row["metric"]): row["value"] for row in stored}
    for key in toy.algorithms:
        tuning, test, area, *_ = (row[1:] for row in rows if row[0] == study.ALGORITHMS[key][0])
        shares = [found[f"{key}-{rate:g}-101", "pass_at_1"] for rate in toy.rates]
        assert tuning == [f"{share:.1%}" for share in shares]
        best = f"{toy.rates[shares.index(max(shares))]:g}"
        assert test[0] == best and test[2] == f"{100 * found[f'{key}-{best}-1', 'test_pass_at_1']:.1f}"
        assert area[1] == f"{100 * found[f'{key}-{best}-1', 'reward']:.1f}"
    assert not [name for name, metric in found if name.endswith("-101") and metric == "test_pass_at_1"]
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_an_untraced_run_trains_to_the_same_weights_and_replays(depgpo, lineal):
    settings = {"algorithm.name": "grpo", "evaluation.splits": [], "rollouts.updates": 1}
    arms = [
        Arm(depgpo, "depgpo-smoke").fork(f"traced-{flag}", settings | {"rollouts.trace_all": flag == "yes"})
        for flag in ("yes", "no")
    ]
    run_arms(arms)
    traced, untraced = (rows_of(_RESULT, [arm])[0] for arm in arms)
    assert traced.weights_hash and traced.weights_hash == untraced.weights_hash
    assert (traced.incomplete_trace, untraced.incomplete_trace) == (0, untraced.trajectories)
    lineal("replay", arms[1].name)
