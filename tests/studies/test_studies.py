import subprocess
import sys
from pathlib import Path

import pytest

from lineal.flows.arms import run_arms
from lineal.lineage.arms import Arm
from lineal.methods.errors import InputError
from lineal.recipes.loading import load_recipe
from studies import depgpo, rcopd
from studies import queen as queen_study
from tests import tiny


def test_a_study_imports_prefect_only_once_its_log_is_off_the_console():
    program = "import sys, studies.depgpo, studies.queen, studies.rcopd; sys.exit('prefect' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)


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
    warm = depgpo.warm_start("study", "depgpo-study", {})
    recipes = [depgpo.trained(warm, key, 1e-3, 1, {}).resolved for key in depgpo.ALGORITHMS]
    assert len({recipe.model_dump_json() for recipe in recipes}) == len(depgpo.ALGORITHMS)


def test_a_fork_runs_and_is_reported_and_a_changed_recipe_is_refused(queen, sql, tmp_path, capsys):
    main = Arm(queen, "queen-smoke", tiny.QUEEN | {"rounds": 2})
    fork = main.fork("control", {"rules.depth": 0, "rounds": 1})
    run_arms([main, fork])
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
        run_arms([main.fork("control", {"rules.depth": 2})])


def test_rcopds_arms_differ_and_have_equal_batches_and_compute():
    warm = Arm("study", "rcopd-quick", {"rollouts.token_passes": 1000})
    forks = [rcopd.fork(warm, key, 1e-3, 1, "test") for key in rcopd.ALGORITHMS]
    recipes = [load_recipe(arm.recipe, arm.settings) for arm in forks]
    assert len({recipe.algorithm for recipe in recipes}) == 5
    assert {(recipe.chains_per_update, recipe.rollouts.token_passes) for recipe in recipes} == {(64, 1000)}
