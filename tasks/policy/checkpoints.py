"""Stores an epoch's last version as its checkpoint, and checks that one."""

import logging
import shutil
import tempfile
from pathlib import Path

import torch

from lineal.db.checkpoints import has_adapter, manifest, without_adapter
from lineal.db.locks import Claim
from lineal.db.metrics import record_metrics
from lineal.db.policy.groups import get_update, latest_version_id, training_figures
from lineal.models.decoders import context_length
from lineal.models.policy.update import divergence
from lineal.recipes.policy import EpochRecipe, PolicyRecipe
from lineal.tasks.policy.learner import EpochLearner, ReadBatch
from lineal.tasks.policy.updates import ReadFigures
from lineal.tasks.policy.versions import (
    hold_snapshot,
    release_policy,
    release_sampler,
    sampling_policy,
    seconds_spent,
    timed,
    warn_and_record,
)
from lineal.tasks.rounds import commit, recipe_of, round_task
from lineal.workspace.database import reading

log = logging.getLogger(__name__)

DIVERGENCE_TRAJECTORIES = 16
"""The divergence is measured on up to this many of the epoch's first batch, which the parent sampled."""
DIVERGENCE_TOKENS = 512
"""Fewer trajectories are taken, down to two, if they have about this many sampled tokens."""
TIMED_WORK = ("loading", "hashing", "storing", "update")


@round_task
def store_checkpoint(learner: EpochLearner, method_figures: ReadFigures) -> int:
    """Records the epoch's figures, stores its last version, and returns that checkpoint's id."""
    claim = learner.claim
    with commit(claim) as connection:
        record_metrics(connection, claim.round_id, method_figures(connection, claim.round_id, None))
        changed = latest_version_id(connection, claim.round_id) is not None
    learner.finish_storing()
    label = f"Policy-{learner.round.number}"
    with tempfile.TemporaryDirectory(prefix="lineal-policy-") as folder:
        return (_store_changed if changed else _store_unchanged)(learner, label, Path(folder))


def _store_unchanged(learner: EpochLearner, label: str, empty: Path) -> int:
    with reading() as connection:
        weights = manifest(connection, learner.start_id)
        state = manifest(connection, learner.start_id, "optimizer") if learner.origin.state else []
    return learner.run.finish(empty, label, kept={"weights": weights, "optimizer": state})


def _store_changed(learner: EpochLearner, label: str, folder: Path) -> int:
    """With LoRA only the adapter is new. The base's files are listed again, so they are kept with it."""
    weights = folder / "weights"
    state = folder / "state"
    with timed("storing"):
        learner.save(state)
    held = learner.held if learner.in_process else hold_snapshot(learner.claim, learner.start_id, state)
    base = learner.origin.base if learner.recipe.lora else []
    with timed("storing"):
        if has_adapter(base):  # An earlier adapter was merged into it, so this base is not stored yet.
            assert held.folder is not None
            shutil.copytree(held.folder, weights, copy_function=lambda old, new: Path(new).symlink_to(old))
            base = []
        held.policy.save(weights)
        made = learner.run.finish(weights, label, optimizer=state, kept={"weights": base})
    held.now_at(made, None)
    with reading() as connection:
        held.files = without_adapter(manifest(connection, made))
    held.folder = held.folder if learner.recipe.lora else None
    return made


def record_times(claim: Claim) -> None:
    """Records this process's time on weights. After an interruption, it covers only the part since then."""
    with commit(claim) as connection:
        times = {f"{work}_seconds": seconds_spent.pop(work, 0.0) for work in TIMED_WORK}
        record_metrics(connection, claim.round_id, times)


def report_groups(learner: EpochLearner) -> None:
    """Warns of an epoch whose groups of trajectories could teach little."""
    claim = learner.claim
    with reading() as connection:
        figures = training_figures(connection, claim.round_id, None)
    if figures["context_full_share"] > 0.5:
        advice = _context_advice(recipe_of(claim, PolicyRecipe), context_length(learner.held.policy.model))
        log.warning("Most trajectories ran out of context. %s", advice)
    _warn_of_flat_epoch(claim, figures)


def _context_advice(recipe: PolicyRecipe, longest: int) -> str:
    """Names the lower of the two limits: the agent's, and `longest`, which is the model's."""
    allowed = recipe.agent.context_tokens
    if allowed < longest:
        return f"Raise agent.context_tokens from {allowed}. The model takes up to {longest}."
    both = ", and raise agent.context_tokens too" if allowed == longest else ""
    if recipe.decoder.name is None:
        return f"The limit is decoder.context ({longest}). Start a new experiment with a larger one{both}."
    return f"The model takes only {longest} tokens. Set decoder.name to one with a longer context{both}."


def _warn_of_flat_epoch(claim: Claim, figures: dict[str, float]) -> None:
    all_flat = figures["flat_share"] == 1
    cause = (
        f"every group had equal rewards (the mean is {figures.get('reward', 0):.3g}). "
        "The tasks are too hard or too easy for the policy."
    )
    with commit(claim) as connection:
        if latest_version_id(connection, claim.round_id) is None:
            reason = cause if all_flat else "every advantage was 0."
            message = f"This epoch took no optimizer step and left the weights unchanged, since {reason}"
            warn_and_record(connection, claim, "no_update", message)
        elif all_flat:
            log.warning("In this epoch %s", cause)


@round_task
def record_divergence(claim: Claim, checkpoint_id: int, read_batch: ReadBatch) -> None:
    """Measures how far the epoch has moved the policy. That shows a collapse without any held-out task."""
    recipe = recipe_of(claim, EpochRecipe)
    with reading() as connection:
        batch = read_batch(connection, get_update(connection, round_id=claim.round_id, number=1).id)
    tokens = sum(one.reply_tokens for one in batch)
    count = min(DIVERGENCE_TRAJECTORIES, max(2, len(batch) * DIVERGENCE_TOKENS // max(tokens, 1)))
    spread = batch[:: max(1, len(batch) // count)][:count]
    torch.set_num_threads(recipe.threads)
    model = sampling_policy(claim, checkpoint_id, None, recipe.rollouts.precision).model
    found = divergence(model, spread, recipe.rollouts.temperature)
    del model
    if recipe.runner.uses_workers and torch.cuda.is_available():
        release_policy()  # The workers that evaluate need the GPU.
    elif recipe.rollouts.sampler != "local":
        release_sampler()  # So does the server.
    if found is not None:
        with commit(claim) as connection:
            record_metrics(connection, claim.round_id, {"divergence": found})
