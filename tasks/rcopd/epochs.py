"""Plans an epoch's batches, weighs their tokens for the learner, and records what came of them."""

import logging

from sqlalchemy import Connection

from lineal.db.locks import Claim
from lineal.db.metrics import read_metrics, record_measurements, record_metrics
from lineal.db.policy.groups import Draw, count_applied, latest_version_id, plan_updates
from lineal.db.rcopd.chains import (
    accuracies,
    chain_figures,
    chains_hash,
    read_chains,
    store_spans,
    training_batches,
)
from lineal.db.rcopd.problems import usable_problem_ids
from lineal.lineage.rcopd.replay import weigh_stored
from lineal.methods.hashing import content_hash
from lineal.methods.policy.groups import Split
from lineal.methods.policy.turns import Experience, Turn
from lineal.methods.rcopd.chains import FALLBACKS
from lineal.methods.rcopd.spans import lacks_room, token_passes
from lineal.models.rcopd.distiller import Distiller, Tuition, taught_rows
from lineal.recipes.rcopd import RCOPDRecipe
from lineal.tasks.policy.learner import Course
from lineal.tasks.policy.updates import note_reset
from lineal.tasks.policy.versions import warn_and_record
from lineal.tasks.rcopd.judges import checker_identity
from lineal.tasks.rcopd.sampling import chain_slots
from lineal.tasks.rounds import (
    commit,
    commit_shard,
    done_shards,
    recipe_of,
    round_and_recipe,
    round_task,
    shard_count,
)
from lineal.workspace.database import reading

log = logging.getLogger(__name__)

MOST_FALLBACKS = 0.8
"""If a larger share of the diagnosed chains falls back, the user is told that the epoch was OPSD."""
_CURES = {
    "budget_spent": "Raise algorithm.repairs, or give easier problems.",
    "no_error_found": "Raise rollouts.reply_tokens if attempts are cut off, or use a stronger diagnoser.",
    "bad_diagnosis": "The column flaw of the table diagnoses says what was wrong with each reply.",
    "leaked_answer": "Use a stronger diagnoser, or change prompts.diagnoser.",
}


def _read_tuition(connection: Connection, recipe: RCOPDRecipe, update_id: int) -> Tuition:
    stored = read_chains(connection, update_id=update_id)
    rows = [row for one in stored for row in taught_rows(one.chain, one.spans)]
    return Tuition(rows, recipe.rollouts.temperature, recipe.algorithm.cap)


DISTILLATION = Course(Distiller, _read_tuition)


def first_attempts(connection: Connection, update_id: int) -> list[Experience]:
    """What the policy sampled for an update, from which the epoch's divergence is measured."""
    found = [one.chain for one in read_chains(connection, update_id=update_id)]
    firsts = [(chain.opening.prompt_ids, chain.stretches[0].segment) for chain in found]
    return [
        Experience([Turn(prompt, one.ids, one.logprobs)], [1.0]) for prompt, one in firsts if one.logprobs
    ]


@round_task
def open_batches(claim: Claim) -> tuple[int, int]:
    """Returns how many of the epoch's updates are applied already, and the most that it has."""
    recipe = recipe_of(claim, RCOPDRecipe)
    with commit(claim) as connection:
        applied = count_applied(connection, claim.round_id)
        if not applied:
            note_reset(connection, claim)
        return applied, recipe.updates_per_epoch(len(usable_problem_ids(connection, claim.round_id, "train")))


def plan_chains(claim: Claim, draw: Draw) -> int:
    """Gives a batch its update. Returns the number of shards to sample."""
    this, recipe = round_and_recipe(claim, RCOPDRecipe)
    with commit(claim) as connection:
        if draw.split == "train":
            plan_updates(connection, this.id, draw.batch)
        return shard_count(len(chain_slots(connection, this, recipe, draw)), recipe.rollouts.shard_size)


def weigh_batch(claim: Claim, number: int) -> int:
    """Stores the spans of a batch whose shards are all stored. Returns the batch's cost in token passes."""
    recipe = recipe_of(claim, RCOPDRecipe)
    with reading() as connection:
        batch = read_chains(connection, round_id=claim.round_id, split="train", batch=number)
    spans = weigh_stored(batch, [one.chain for one in batch], recipe.algorithm)
    if number not in done_shards(claim, "spans"):
        with commit_shard(claim, "spans", number) as connection:
            store_spans(connection, spans)
    return sum(token_passes(one.chain, spans[one.row.id], recipe.update.passes) for one in batch)


def _report_fallbacks(connection: Connection, claim: Claim, figures: dict[str, float]) -> None:
    if figures["errors"]:
        message = f"Chains that are left out, since the diagnoser was unreachable: {figures['errors']:.0f}."
        warn_and_record(connection, claim, "diagnoser_unreachable", message)
    if figures["cut_off_share"] > 0.5:
        log.warning(
            "%.0f%% of first attempts were cut off. Raise rollouts.reply_tokens or rollouts.context_tokens.",
            100 * figures["cut_off_share"],
        )
    if (share := figures.get("fallback_share")) is None:
        return
    reasons = {name: figures[f"{name}_share"] for name in FALLBACKS if figures[f"{name}_share"]}
    listed = ", ".join(f"{name} {part:.1%}" for name, part in reasons.items())
    told = f"{share:.1%} of the wrong attempts fell back to OPSD" + (f" ({listed})" if listed else "")
    if share > MOST_FALLBACKS:
        cure = _CURES[max(reasons, key=reasons.__getitem__)]
        warn_and_record(
            connection, claim, "fell_back", f"{told}, so this epoch was close to plain OPSD. {cure}"
        )
    else:
        log.info("%s.", told)


def _report_lengths(connection: Connection, claim: Claim, recipe: RCOPDRecipe) -> None:
    """Records the epoch's compute, and warns of attempts that could not be taught as they should be."""
    spent = 0
    cramped = 0
    diagnosed: list[int] = []
    for batch in training_batches(connection, claim.round_id):
        for one in batch:
            spent += token_passes(one.chain, one.spans, recipe.update.passes)
            cramped += lacks_room(one.chain, recipe.algorithm)
            if (first := one.chain.stretches[0]).reply:
                diagnosed.append(len(first.segment.steps))
    record_metrics(connection, claim.round_id, {"token_passes": spent, "chains_without_room": cramped})
    if cramped:
        message = (
            f"Chains that were taught in part or not at all, since prompt and reply do not fit: {cramped}. "
            "Raise rollouts.context_tokens."
        )
        warn_and_record(connection, claim, "context_full", message)
    if diagnosed.count(1) > len(diagnosed) / 2:
        message = (
            "Most diagnosed attempts were a single step, so a repair replaced all of it. "
            'Set diagnoser.step_break = "line", or ask for paragraphs in prompts.student.'
        )
        warn_and_record(connection, claim, "single_steps", message)


def close_batches(claim: Claim) -> str:
    """Says how often the epoch fell back, and returns the hash of what it trained on."""
    with reading() as connection:
        dataset_hash = chains_hash(connection, claim.round_id)
    if not done_shards(claim, "report"):
        with commit_shard(claim, "report") as connection:
            _report_lengths(connection, claim, recipe_of(claim, RCOPDRecipe))
            _report_fallbacks(connection, claim, chain_figures(connection, claim.round_id, None))
            if latest_version_id(connection, claim.round_id) is None:
                message = "This epoch left the weights unchanged, since no chain had a loss."
                warn_and_record(connection, claim, "no_update", message)
    return dataset_hash


@round_task
def record_accuracy(claim: Claim, split: Split) -> None:
    """The confidence interval is over problems."""
    recipe = recipe_of(claim, RCOPDRecipe)
    metric = "accuracy" if split == "validation" else f"{split}_accuracy"
    with commit(claim) as connection:
        if not (by_problem := accuracies(connection, claim.round_id, split)):
            return
        limits = (recipe.rollouts.reply_tokens, recipe.rollouts.context_tokens)
        asking = (recipe.prompts.student, checker_identity(recipe.problems.checker))
        suite = content_hash(
            list(by_problem), recipe.evaluation.model_dump(exclude={"splits"}), limits, asking
        )
        record_measurements(connection, claim.round_id, suite, {metric: by_problem})
        found = read_metrics(connection, [claim.round_id])[claim.round_id][metric]
    log.info(
        "%s accuracy is %.1f%%, on %d problems", split.capitalize(), 100 * (found.value or 0), len(by_problem)
    )
