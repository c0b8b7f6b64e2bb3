"""A plugged-in method whose rounds take no time, for testing what surrounds a round.

Its weights are the text of its inputs. A test steers it through files in the folder `signals`.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar
from uuid import uuid4

from lineal.db.metrics import record_measurements
from lineal.flows.method import Component, RoundResult
from lineal.flows.run import run
from lineal.methods.errors import RunError
from lineal.methods.hashing import content_hash, file_hash
from lineal.recipes.base import Recipe
from lineal.tasks.rounds import commit, load_round, round_task
from lineal.tasks.training_runs import TrainingRun, checkout

ROOT = Path(__file__).parent.parent
LINEAL = [sys.executable, "-m", "lineal.cli.main"]


class ToyRecipe(Recipe):
    FLOWS = LINEAGE = "tests.toy"
    RULES_VERSION = 1
    HEADLINE = "score"
    SHOWN: ClassVar = {"score": ".2f"}
    FIXED = ("size",)
    FLAGS: ClassVar = {"positions": "inputs"}

    signals: str
    inputs: tuple[Path, ...] = ()
    size: int = 1000
    score: float = 0.5


def components(recipe, number):
    return [Component("inputs", file_hash(path), str(path)) for path in recipe.inputs]


def estimate(recipe):
    return {}


@round_task
def train(claim):
    this = load_round(claim)
    recipe, training = this.recipe, TrainingRun(claim, "toy", this.start_id)
    signals = Path(recipe.signals)
    data = content_hash([this.seed, [path.read_text() for path in recipe.inputs]])
    with tempfile.TemporaryDirectory() as name:
        weights, state = Path(name, "weights"), Path(name, "state")
        for folder in (weights, state):
            folder.mkdir()
            (folder / "own").write_text(f"{folder.name} {signals} {data}".ljust(recipe.size))
        (weights / "shared").write_text(f"The same in every checkpoint of {signals}.")
        training.log(1, {"loss": 1 / (this.number + 1)})
        training.save_snapshot(1, state)
        while (signals / "hold").exists():
            (signals / "holding").touch()
            time.sleep(0.05)
        if (signals / "fail").exists():
            raise RunError("The toy was told to fail.")
        if this.start_id:
            with checkout(this.start_id) as parent:
                assert (parent / "own").read_text().startswith("weights")
        made = training.checkpoint_id or training.finish(weights, f"Toy-{this.number}", optimizer=state)
    with commit(claim) as connection:
        results = {str(item): recipe.score + item * this.number / 1000 for item in range(8)}
        record_measurements(connection, this.id, "toy", {"score": results})
    return RoundResult(made, data)


first_round = next_round = train


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return found


class Toy:
    """One experiment of this method."""

    def __init__(self, folder):
        self.name = f"toy-{uuid4().hex[:8]}"
        self.signals, self.recipe = folder / self.name, folder / f"{self.name}.toml"
        self.signals.mkdir()
        self.recipe.write_text(
            f'method = "tests.toy:ToyRecipe"\nsignals = "{self.signals}"\nretention.free_gigabytes = 0'
        )

    def run(self, rounds, **overrides):
        keys = {key.replace("__", "."): value for key, value in overrides.items()}
        return run(self.recipe, rounds=rounds, overrides=keys)

    @contextmanager
    def signal(self, name):
        (self.signals / name).touch()
        try:
            yield
        finally:
            (self.signals / name).unlink()

    @contextmanager
    def held(self, rounds):
        """A `lineal run` in a process of its own, which waits in the middle of a round during the block."""
        command = [*LINEAL, "run", str(self.recipe), "--rounds", str(rounds)]
        (self.signals / "holding").unlink(missing_ok=True)
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        process = subprocess.Popen(command, cwd=ROOT, text=True, **pipes)
        try:
            with self.signal("hold"):
                wait_for(lambda: (self.signals / "holding").exists() or process.poll() is not None)
                assert process.poll() is None, process.stderr.read()
                yield process
            process.wait(60)
        finally:
            process.kill()
            process.stderr.close()
