import os
import random

import pytest

from lineal.environments.terminal.generator.blueprint import Blueprint, Move, holds, write_task
from lineal.environments.terminal.generator.families import FAMILIES
from lineal.environments.terminal.generator.long_families import LONG_FAMILIES
from lineal.environments.terminal.generator.splits import (
    demonstrations,
    draw_tasks,
    generate_tasks,
    generated_identity,
    script,
)
from lineal.environments.terminal.replays import check_task, run_steps
from lineal.environments.terminal.task import load_task, task_folders
from lineal.methods.depgpo.credit import assign_credit
from lineal.methods.depgpo.settings import CreditSettings
from lineal.methods.errors import InputError
from lineal.methods.hashing import content_hash
from lineal.methods.policy.agents import AgentSettings, PlainAgent
from lineal.methods.policy.groups import SPLITS
from lineal.methods.terminal.settings import SandboxSettings
from lineal.recipes.loading import load_recipe
from lineal.recipes.policy import GeneratorSettings

HERE = "tests.environments.terminal.generator.test_generator"


def greeting(rng):
    word = f"hello{rng.randrange(40)}"
    return Blueprint(
        f"Write {word} to out.txt", {}, holds("/app/out.txt", word), [Move(f"echo {word} > out.txt")], []
    )


@pytest.mark.parametrize("family", [*FAMILIES.values(), greeting])
def test_the_sandbox_prints_and_scores_what_the_scripts_say(family, tmp_path):
    rng = random.Random(1)
    blueprint = family(rng)
    write_task(blueprint, tmp_path / "task")
    task, cache = load_task(tmp_path / "task"), tmp_path / "cache"
    assert check_task(task, SandboxSettings(), cache).sound
    roundabout = script(blueprint, GeneratorSettings(mistakes=0, detours=0.8), rng)
    for moves, reward in [(roundabout, 1), *((mistake, 0) for mistake in blueprint.mistakes)]:
        results, verdict = run_steps(task, [move.shell for move in moves], SandboxSettings(), cache)
        assert [(one.output.decode(), one.exit_status) for one in results] == [
            (m.output, m.status) for m in moves
        ]
        assert verdict.reward == reward
        if reward:
            credits = assign_credit(verdict.evidence, CreditSettings(rules="extended")).step_credits
            earned = [credit > 0 for credit in credits]
            assert earned == [move in blueprint.solution for move in moves]


@pytest.mark.parametrize("family", LONG_FAMILIES.values())
def test_a_long_task_passes_with_every_detour_and_fails_with_each_mistake(family, tmp_path):
    rng = random.Random(1)
    blueprint = family(rng)
    write_task(blueprint, tmp_path / "task")
    task, cache = load_task(tmp_path / "task"), tmp_path / "cache"
    assert check_task(task, SandboxSettings(), cache).sound
    roundabout = script(blueprint, GeneratorSettings(mistakes=0, detours=0.999), rng)
    assert all(one in roundabout for move in blueprint.solution for detour in move.detours for one in detour)
    for moves, reward in [(roundabout, 1), *((mistake, 0) for mistake in blueprint.mistakes)]:
        shells = [move.shell for move in moves]
        results, verdict = run_steps(task, shells, SandboxSettings(), cache, traced=False)
        assert [(one.output.decode(), one.exit_status) for one in results] == [
            (move.output, move.status) for move in moves
        ]
        assert verdict.reward == reward


def test_the_long_solutions_take_8_steps_or_more_and_leave_room_for_detours():
    recipe = load_recipe("depgpo-long")
    lengths = {len(task.solution) for task in draw_tasks(recipe.generator, "train").values()}
    assert min(lengths) >= 8 and max(lengths) + 8 <= recipe.agent.max_steps


def test_the_short_families_give_the_tasks_and_demonstrations_that_were_released():
    recipe = load_recipe("depgpo-study", {"generator.demonstrations": 300})
    shown = list(demonstrations(recipe.generator, recipe.load_agent()))
    assert generated_identity(recipe.generator).startswith("1a61e8a046a24d51")
    assert content_hash(shown).startswith("1335ea37286d72e3")


def test_no_seed_puts_a_held_out_instruction_into_training_or_a_demonstration():
    seen = {split: set() for split in SPLITS}
    for seed in range(3):
        settings = GeneratorSettings(seed=seed, train=100, validation=30, test=30, demonstrations=200)
        for split in SPLITS:
            seen[split] |= {task.instruction for task in draw_tasks(settings, split).values()}
        shown = demonstrations(settings, PlainAgent(AgentSettings(system="")))
        seen["train"] |= {messages[0]["content"] for _, messages in shown}
    assert min(map(len, seen.values())) > 50
    assert len(set.union(*seen.values())) == sum(map(len, seen.values()))


def test_a_seed_gives_the_same_distinct_tasks_whatever_the_count_or_umask(tmp_path):
    def hashes(name, **settings):
        generate_tasks(GeneratorSettings(validation=0, **settings), tmp_path / name)
        return [load_task(folder).content_hash for folder in task_folders(tmp_path / name)]

    many, before = hashes("many", train=12), os.umask(0o077)
    try:
        assert hashes("few", train=5) == many[:5]
    finally:
        os.umask(before)
    assert len({*many, *hashes("other", train=12, seed=1)}) == 24


def test_the_share_of_failing_demonstrations_is_a_setting():
    rng = random.Random(0)
    blueprint, settings = FAMILIES["edit_config"](rng), GeneratorSettings(mistakes=0.3, detours=0)
    assert 250 < sum(script(blueprint, settings, rng) != blueprint.solution for _ in range(1000)) < 350


def test_a_plugged_in_family_is_drawn_from_until_it_runs_out():
    settings = GeneratorSettings(families=[f"{HERE}:greeting", "edit_config"], train=2, validation=60)
    assert list(draw_tasks(settings, "train")) == ["train-00000-greeting", "train-00001-edit_config"]
    with pytest.raises(InputError, match=r"has only \d different tasks in the validation split"):
        draw_tasks(settings, "validation")
    with pytest.raises(InputError, match="must return a Blueprint"):
        draw_tasks(GeneratorSettings(families=["builtins:str"]), "train")


def test_a_folder_that_holds_something_is_left_alone(tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(InputError, match="already holds something"):
        generate_tasks(GeneratorSettings(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]
