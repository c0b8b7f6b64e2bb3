from lineal.flows.run import run
from lineal.recipes.keys import within
from lineal.recipes.queen import QueenRecipe
from tests import tiny

CHANGED = {
    "round.roots": 7,
    "sampling": {"temperature": 1, "top_k": 3, "max_tokens": 4, "batch": 5},
    "merger.chat.model": "unused",
    "merger.chat.base_url": "http://127.0.0.1:1/v1",
    "merger.constrained": False,
    "train": {"steps": 1, "batch": 2, "rate": 0.5},
    "sources.shares.own_games": 50,
    "sources.opponent_nodes": 1,
    "sources.own_game_plies": 1,
    "rules.inject_at": 0.9,
    "rules.fill": False,
    "rules.recurse_on": ["wrong_value"],
    "rules.choice_margin": 0.9,
    "rules.value_margin": 0.9,
    "rules.depth": 3,
    "rules.at_limit": "discard",
    "rules.child_lines": "written",
    "rules.evaluation": "engine",
    "rules.evaluation_margin": 0.001,
    "rules.mistaken_best": "drop",
    "rules.filter_margin": 0.9,
    "rules.line_plies": 1,
    "rules.sentences": 0,
}


def test_the_keys_that_share_a_start_do_not_change_its_checkpoint(queen, sql):
    assert all(any(within(key, [later]) for key in CHANGED) for later in QueenRecipe.LATER)
    run("queen-smoke", name="later-keys", rounds=0, overrides=tiny.QUEEN | CHANGED)
    first, second = sql(f"""SELECT content_hash FROM checkpoint_lineage
                            WHERE experiment IN ('{queen}', 'later-keys') AND label = 'Pawn-1'""")
    assert first == second
