import random

import pytest

from lineal.methods.errors import InputError
from lineal.recipes.loading import load_recipe
from studies import arms, depgpo, rcopd
from studies import queen as queen_study
from studies.reporting import over_seeds_and_items
from tests import tiny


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


def test_queens_arms_all_differ_and_share_a_seed_and_a_budget():
    recipes = []
    for arm in queen_study.arms("study", "queen-endgames", {}).values():
        recipes.append(recipe := load_recipe("queen-endgames", arm.settings))
        rounds = recipe.rounds if arm.rounds is None else arm.rounds
        steps, main = recipe.seeding.train.steps + rounds * recipe.train.steps, recipes[0]
        assert steps == main.seeding.train.steps + 7 * main.train.steps
        assert (recipe.seed, recipe.held_out) == (main.seed, main.held_out)
    assert len({recipe.model_dump_json() for recipe in recipes}) == 7


def test_queens_arms_need_steps():
    with pytest.raises(InputError, match="equal budgets"):
        queen_study.arms("study", "queen-paper", {})


def test_each_algorithm_is_a_recipe_of_its_own():
    recipes = [load_recipe("depgpo-study", settings) for _, settings in depgpo.ALGORITHMS.values()]
    assert len({recipe.model_dump_json() for recipe in recipes}) == len(depgpo.ALGORITHMS)


def test_a_fork_runs_and_is_reported_and_a_changed_recipe_is_refused(queen, sql, tmp_path, capsys):
    main = arms.Arm(queen, "queen-smoke", tiny.QUEEN | {"rounds": 2})
    fork = main.fork("control", {"rules.depth": 0, "rounds": 1})
    arms.run_arms([main, fork])
    queen_study.report({queen_study.MAIN: main, "Control": fork}, tmp_path / "plot.png")
    [end] = sql(f"""SELECT value FROM metrics JOIN experiments e ON head_id = round_id
                    WHERE e.name = '{fork.name}' AND metrics.name = 'no_mistake'""")
    [row] = [line for line in capsys.readouterr().out.splitlines() if "Control (stopped at Pawn-2)" in line]
    [legal] = sql(f"""SELECT value FROM metrics JOIN experiments e ON head_id = round_id
                      WHERE e.name = '{fork.name}' AND metrics.name LIKE 'eval/legal%/no_mistake'""")
    assert row.split(" | ")[1].startswith(f"{end['value']:.1%}")
    assert row.split(" | ")[3].startswith(f"{legal['value']:.1%}")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(InputError, match=r"rules\.depth: 0 -> 2"):
        arms.run_arms([main.fork("control", {"rules.depth": 2})])


def test_rcopds_arms_differ_and_have_equal_batches_and_compute():
    warm = arms.Arm("study", "rcopd-quick", {"rollouts.token_passes": 1000})
    forks = [rcopd.fork(warm, key, 1e-3, 1, "test") for key in rcopd.ALGORITHMS]
    recipes = [load_recipe(arm.recipe, arm.settings) for arm in forks]
    assert len({recipe.algorithm for recipe in recipes}) == 5
    assert {(recipe.chains_per_update, recipe.rollouts.token_passes) for recipe in recipes} == {(64, 1000)}
