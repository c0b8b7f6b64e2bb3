"""A plugged-in method whose score on each item is its gain, plus the luck of every round so far."""

import random
import tempfile
from pathlib import Path
from typing import ClassVar

from lineal.db.metrics import record_measurements
from lineal.flows.method import Component, RoundResult
from lineal.methods.hashing import content_hash, file_hash
from lineal.recipes.base import Recipe
from lineal.tasks.rounds import commit, load_round
from lineal.tasks.training_runs import TrainingRun, checkout
from tests.toy import wait_for


class LuckRecipe(Recipe):
    FLOWS = LINEAGE = __name__
    RULES_VERSION = 1
    HEADLINE = "score"
    SHOWN: ClassVar = {"score": ".2f"}
    LATER = ("gain", "suite")
    OPERATIONAL = (*Recipe.OPERATIONAL, "data")

    signals: Path
    """A file `hold-GAIN-SEED` or `fail-GAIN-SEED` here makes that arm wait or fail; `fail-SIZE` a start."""
    data: Path
    size: int = 1
    gain: float = 0
    suite: str = "first"


def components(recipe, number):
    return [Component("data", file_hash(recipe.data), "data")]


def estimate(recipe):
    return {}


def next_round(claim):
    this = load_round(claim)
    recipe = this.recipe
    which = f"{recipe.gain}-{recipe.seed}" if this.number else recipe.size
    if (hold := recipe.signals / f"hold-{which}").exists():
        (recipe.signals / "holding").touch()
        wait_for(lambda: not hold.exists())
    if (recipe.signals / f"fail-{which}").exists():
        raise ValueError("it was told to fail")
    level = 0.5
    if this.start_id:
        with checkout(this.start_id) as folder:
            level = float((folder / "level").read_text()) + recipe.gain
    luck = random.Random(content_hash(this.seed, which))
    level += luck.gauss(0, 0.002)
    run = TrainingRun(claim, "toy", this.start_id)
    with tempfile.TemporaryDirectory() as name:
        Path(name, "level").write_text(repr(level))
        made = run.checkpoint_id or run.finish(Path(name), f"Luck-{this.number}")
    with commit(claim) as connection:
        scores = {str(item): level + luck.gauss(0, 0.02) for item in range(20)}
        record_measurements(connection, this.id, recipe.suite, {"score": scores})
    return RoundResult(made, content_hash(level))


first_round = next_round
