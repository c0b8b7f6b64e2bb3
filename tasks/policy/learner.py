"""An epoch's learner, which stays in memory from the first update to the checkpoint.

The stored batches are the truth, and a snapshot only shortens the way back to the latest weights: a resumed
epoch applies the batches since its last snapshot again.
"""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sqlalchemy import Connection

from lineal.db.locks import Claim
from lineal.db.policy.groups import count_applied, get_update, set_weights_hash
from lineal.db.rounds import branch
from lineal.db.training_runs import set_run
from lineal.methods.hashing import derive_seed
from lineal.methods.policy.turns import Experience
from lineal.models.decoders import Decoder
from lineal.models.distributed import Resident
from lineal.models.policy.update import BaseLearner, Learner, Lesson, load_learner
from lineal.models.policy.versions import Version
from lineal.models.weights import free_device
from lineal.recipes.policy import EpochRecipe, PolicyRecipe
from lineal.tasks.policy.versions import (
    HeldPolicy,
    epoch_run,
    hold_base,
    origin_of,
    release_policy,
    release_sampler,
    seconds_spent,
    timed,
    warn_and_record,
)
from lineal.tasks.rounds import commit, round_and_recipe
from lineal.tasks.training_runs import checkout
from lineal.workspace.database import reading
from lineal.workspace.progress import progress
from lineal.workspace.store import Store

ReadBatch = Callable[[Connection, int], list[Experience]]
"""A method's query for the trajectories and advantages that the update with this id trains on."""


class Course(NamedTuple):
    """How a method learns."""

    learner: type[BaseLearner]
    read_lesson: Callable[[Connection, Any, int], object]
    """Takes the recipe and an update's id, and returns the argument of the learner's `update`."""


def advantage_course(read_batch: ReadBatch) -> Course:
    def read_lesson(connection: Connection, recipe: PolicyRecipe, update_id: int) -> Lesson:
        cap = None if recipe.samples_exactly else recipe.update.importance_cap
        return Lesson(read_batch(connection, update_id), recipe.algorithm, recipe.rollouts.temperature, cap)

    return Course(Learner, read_lesson)


class EpochLearner:
    """Made by `resident_learner`. With one training process, it trains the policy that this process holds."""

    def __init__(self, claim: Claim, course: Course, stack: ExitStack) -> None:
        self.claim = claim
        self.round, self.recipe = round_and_recipe(claim, EpochRecipe)
        assert self.round.start_id is not None
        self.start_id = self.round.start_id
        self.run = epoch_run(claim)
        self.origin = origin_of(self.start_id, self.recipe.lora)
        self.in_process = self.recipe.update.processes == 1
        self._course = course
        self._storing: Future[None] | None = None
        torch.set_num_threads(self.recipe.threads)
        self.held = hold_base(claim, self.origin, self.recipe.lora, new_adapters=not self.origin.state)
        self._learner = stack.enter_context(closing(self._load()))
        self._background = stack.enter_context(ThreadPoolExecutor(1, "snapshots"))

    def _load(self) -> Resident[BaseLearner]:
        recipe = self.recipe
        seed = derive_seed(self.round.seed, "adapters")
        kind = self._course.learner
        with ExitStack() as stack:
            with timed("hashing"):
                snapshot = self._latest_snapshot(stack)
                reference = (
                    stack.enter_context(checkout(self._warm_start_id()))
                    if recipe.workload.reference
                    else None
                )
            with timed("loading"):
                if self.in_process:
                    return Resident(
                        1, partial(_learner_of, self.held, recipe, seed, snapshot, reference, kind)
                    )
                release_sampler()
                base = self.held.folder or stack.enter_context(Store().checkout(self.origin.base))
                version = Version(base, snapshot, recipe.lora)
                build = partial(load_learner, version, recipe.update, seed, reference, kind)
                return Resident(recipe.update.processes, build)

    def _warm_start_id(self) -> int:
        with reading() as connection:
            found = branch(connection, self.round.id)[0].checkpoint_id
        assert found is not None
        return found

    def _latest_snapshot(self, stack: ExitStack) -> Path | None:
        """The epoch's own snapshot, or else the one that the parent checkpoint ended with."""
        if own := stack.enter_context(self.run.snapshot()):
            return own
        if self.run.snapshot_step is not None:
            lost = "This epoch's snapshot was lost. Its updates are applied again, from their stored batches."
            with commit(self.claim) as connection:
                warn_and_record(connection, self.claim, "updates_repeated", lost)
                set_run(connection, self.run.id, snapshot_step=None)
            self.run.snapshot_step = None
        return stack.enter_context(Store().checkout(self.origin.state)) if self.origin.state else None

    def catch_up(self) -> None:
        """Reaches the weights of the last applied update."""
        saved = self.run.snapshot_step or 0
        with reading() as connection:
            applied = range(1, count_applied(connection, self.round.id) + 1)
            rows = [get_update(connection, round_id=self.round.id, number=number) for number in applied]
        steps = [row for row in rows if row.weights_hash]
        missing = [row for row in steps if row.number > saved]
        if missing:
            with progress("Stored updates applied again", len(missing)) as advance:
                for row in missing:
                    _, weights_hash = self.apply(row.id)
                    with commit(self.claim) as connection:
                        self.compare(connection, row.number, row.weights_hash, weights_hash)
                        set_weights_hash(connection, row.id, weights_hash)
                    self.snapshot_if_due(row.number)
                    advance(1)
        if steps:
            self.hand_over(steps[-1].number, steps[-1].id)
        elif self.in_process:
            self.held.now_at(self.start_id, None)

    def apply(self, update_id: int) -> tuple[Any, str | None]:
        """Returns the update's figures and the new weights' hash, or neither if it had nothing to learn."""
        recipe = self.recipe
        with reading() as connection:
            lesson = self._course.read_lesson(connection, recipe, update_id)
        self.finish_storing()
        release_sampler()
        torch.set_num_threads(recipe.threads)
        with timed("update"):
            updated = self._learner.call(self._course.learner.update, lesson)
        with timed("hashing"):
            return updated, self._learner.call(BaseLearner.weights_hash) if updated else None

    def compare(self, connection: Connection, number: int, earlier: str | None, now: str | None) -> None:
        if earlier not in (None, now):
            differs = f"Update {number}, applied again, does not give its earlier weights bit for bit."
            warn_and_record(connection, self.claim, "updates_repeated", differs)

    def hand_over(self, number: int, update_id: int) -> None:
        """Lets the samplers have the present weights, as the version that this update made."""
        if self.in_process:
            self.held.now_at(self.start_id, update_id)
        if self.recipe.runner.uses_workers or not self.in_process:
            self.finish_storing()
            with timed("storing"), tempfile.TemporaryDirectory(prefix="lineal-update-") as folder:
                self._learner.call(BaseLearner.save, Path(folder), whole=False)
                Store().share_weights(self.run.key, number, Path(folder))

    def snapshot_if_due(self, number: int) -> None:
        """Stores a snapshot while the next batch is sampled. It needs no copy, since `apply` waits for it."""
        if number - (self.run.snapshot_step or 0) >= self.recipe.update.snapshot_every:
            self._storing = self._background.submit(self._store_snapshot, number)

    def _store_snapshot(self, number: int) -> None:
        with timed("storing"), tempfile.TemporaryDirectory(prefix="lineal-snapshot-") as folder:
            self._learner.call(BaseLearner.save, Path(folder))
            self.run.save_snapshot(number, Path(folder))

    def finish_storing(self) -> None:
        """Waits for the snapshot that is being stored, and raises its error."""
        if storing := self._storing:
            self._storing = None
            storing.result()

    def save(self, snapshot: Path) -> None:
        self.finish_storing()
        snapshot.mkdir()
        self._learner.call(BaseLearner.save, snapshot)


def _learner_of(
    held: HeldPolicy,
    recipe: EpochRecipe,
    seed: int,
    snapshot: Path | None,
    reference: Path | None,
    kind: type[BaseLearner],
) -> BaseLearner:
    held.policy.adapt(recipe.lora, seed)
    frozen = Decoder.load(reference).model if reference else None
    learner = kind(held.policy.for_learning(), recipe.update, frozen)
    if snapshot is not None:
        learner.restore(snapshot)
    return learner


@contextmanager
def resident_learner(claim: Claim, course: Course) -> Iterator[EpochLearner]:
    """Yields the learner of an epoch that has no checkpoint yet, with every applied update in its weights."""
    seconds_spent.clear()
    try:
        with ExitStack() as stack:
            learner = EpochLearner(claim, course, stack)
            learner.catch_up()
            yield learner
    except BaseException:
        release_policy()  # Its weights may be halfway between two versions.
        raise
    free_device()
