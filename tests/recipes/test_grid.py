import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lineal.methods.errors import InputError
from lineal.methods.registry import built_in_methods
from lineal.recipes.grid import check_comparable, expand, first_round_part, parse_grid, slug
from lineal.recipes.keys import within
from lineal.recipes.loading import load_recipe, recipe_keys

TEXTS = st.text("a ,'\"[]{}=\\é", max_size=6)
VALUES = st.recursive(st.integers(-9, 9) | st.booleans() | TEXTS, st.lists, max_leaves=4)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(VALUES, min_size=1, max_size=4))
def test_any_values_survive_their_commas_and_make_a_name(values):
    assert parse_grid([f"key={','.join(map(json.dumps, values))}"]) == {"key": values}
    assert re.fullmatch(r"[\w.-]{1,40}", slug(dict(enumerate(values))), re.ASCII)


def test_values_are_read_as_set_reads_them():
    assert parse_grid([" a = 1e-3, null,don't,won't", "b={rank=8,alpha=4},'x,y'"]) == {
        "a": [0.001, None, "don't", "won't"],
        "b": [{"rank": 8, "alpha": 4}, "x,y"],
    }


def test_a_name_does_not_depend_on_the_order_of_the_keys():
    assert slug({"b": 1e-5, "a": "grpo"}) == slug({"a": "grpo", "b": 1e-5}) == "grpo-1e-05"


def checked(recipe, texts, overrides):
    found = expand(parse_grid(texts), overrides, 3)
    check_comparable(found, [load_recipe(recipe, overrides | one) for one in found])
    return found


@pytest.mark.parametrize(
    ("texts", "overrides", "message"),
    [
        (["train.rate"], {}, "KEY=A,B"),
        (["train.rate=1,2,"], {}, "an empty value"),
        (["train.rate=1"], {}, "two values or more"),
        (["curriculum.stages=[1,2]"], {}, "two values or more"),
        (["curriculum.stages=1,2"], {}, "valid tuple"),
        (["curriculum.stages=[1,2],[1"], {}, "no whole list"),
        (["train.rate=1e-3,0.001"], {}, "repeats a value"),
        (["train.rate=1,nan"], {}, "finite number"),
        (["train.rate=1,2", "train.rate=3,4"], {}, "in two grids"),
        (["train.rate=1,2"], {"train.rate": 3}, "cannot be set as well"),
        (["train.rate=1,2", "train={steps=1},{steps=2}"], {}, "cannot be set as well"),
        ([f"key{number}=1,2,3,4" for number in range(30)], {}, "A sweep may have 500"),
        (["seed=1,2"], {}, "Use --seeds"),
        (["runner.workers=1,2"], {}, "changes no result"),
        (["gate.enabled=true,false"], {}, "has no gate"),
        (["rounds=0,1"], {}, "rounds = 1 or more"),
        (["held_out.positions=8,16"], {}, "which items are held out"),
        (['sources.endgames=["KPvK"],["KRvK"]'], {}, "which items are held out"),
    ],
)
def test_a_bad_grid_is_refused(texts, overrides, message):
    with pytest.raises(InputError, match=message):
        checked("queen-smoke", texts, overrides)


@pytest.mark.parametrize(("recipe", "section"), [("depgpo-smoke", "tasks"), ("rcopd-smoke", "problems")])
def test_training_data_may_vary_only_if_the_held_out_set_is_no_part_of_it(recipe, section):
    grid = [f'{section}.train=["a"],["b"]']
    assert len(checked(recipe, grid, {f"{section}.validation": ["c"]})) == 2
    with pytest.raises(InputError, match="which items are held out"):
        checked(recipe, grid, {})


@pytest.mark.parametrize(
    ("recipe", "later", "first"),
    [
        ("queen-smoke", "train.rate rules.depth", "rules.facts rules.mistake merger.kind engine.nodes"),
        ("depgpo-smoke", "update.rate credit.rules rounds", "agent.format lora.rank decoder.width"),
        ("rcopd-smoke", "algorithm.name rollouts.updates", "rollouts.context_tokens prompts.fault"),
    ],
)
def test_only_keys_that_round_0_never_reads_share_it(recipe, later, first):
    setting = dict.fromkeys(f"{later} {first}".split())
    assert list(first_round_part(setting, load_recipe(recipe))) == first.split()


@pytest.mark.parametrize("method", built_in_methods())
def test_the_declared_keys_exist(method):
    recipe = load_recipe(f"{method}-smoke")
    assert {*recipe.LATER, *recipe.held_out_keys()} <= recipe_keys(type(recipe)).keys()
    assert not [key for key in recipe.LATER if within(key, recipe.FIXED)]
