"""RC-OPD, and the algorithms that it is compared with: a warm start, then one epoch in each round."""

import math
from typing import Any

from sqlalchemy import Connection

from lineal.db.locks import Claim
from lineal.db.policy.groups import Draw
from lineal.db.policy.tasks import demonstration_states
from lineal.db.rcopd.chains import chain_figures
from lineal.db.rcopd.listings import count_endings
from lineal.flows.devices import Demand, Stage, advising, device_report
from lineal.flows.method import Component, Funnel, RoundResult
from lineal.flows.policy_stages import SAMPLING, UPDATE, WARM_START
from lineal.flows.shards import free_gpus, run_shards
from lineal.methods.errors import InputError
from lineal.methods.hashing import content_hash
from lineal.models.chat.client import open_chat
from lineal.models.decoders import decoder_identity
from lineal.models.policy.footprints import empty_policy
from lineal.models.rcopd.footprints import teaching_bytes
from lineal.models.weights import count_parameters, trainable
from lineal.recipes.components import component_identity
from lineal.recipes.rcopd import RCOPDRecipe
from lineal.tasks.chat_calls import release_chats
from lineal.tasks.policy.checkpoints import record_divergence, record_times, store_checkpoint
from lineal.tasks.policy.learner import resident_learner
from lineal.tasks.policy.samplers import closing_samplers, rest_samplers
from lineal.tasks.policy.updates import apply_update
from lineal.tasks.policy.versions import epoch_run, release_policy
from lineal.tasks.policy.warm_start import fine_tune
from lineal.tasks.rcopd import epochs
from lineal.tasks.rcopd.judges import checker_identity, load_diagnoser
from lineal.tasks.rcopd.problems import (
    GENERATED_DEMONSTRATIONS,
    generated_demonstrations,
    problem_sources,
    register_problems,
    store_dial_demonstrations,
)
from lineal.tasks.rcopd.sampling import sample_chains
from lineal.tasks.rounds import recipe_of
from lineal.workspace.progress import progress


@closing_samplers()
def first_round(claim: Claim) -> RoundResult:
    """The warm start. Its checkpoint is the first student, and the teacher of every later round."""
    register_problems(claim)
    store_dial_demonstrations(claim)
    free_gpus()
    release_policy()  # An earlier run in this process may have left its weights on the GPU.
    with advising(recipe_of(claim, RCOPDRecipe), WARM_START):
        result = RoundResult(*fine_tune(claim))
    _evaluate(claim, result.checkpoint_id)
    return result


@closing_samplers()
def next_round(claim: Claim) -> RoundResult:
    """One epoch."""
    register_problems(claim)
    checkpoint_id = epoch_run(claim).checkpoint_id or _train(claim)
    release_chats()
    dataset_hash = epochs.close_batches(claim)
    recipe = recipe_of(claim, RCOPDRecipe)
    if not recipe.rollouts.top_k and recipe.rollouts.top_p == 1:  # A cut changes the stored probabilities.
        with advising(recipe, SAMPLING):
            record_divergence(claim, checkpoint_id, epochs.first_attempts)
    _evaluate(claim, checkpoint_id)
    record_times(claim)
    return RoundResult(checkpoint_id, dataset_hash)


def _train(claim: Claim) -> int:
    recipe = recipe_of(claim, RCOPDRecipe)
    applied, updates = epochs.open_batches(claim)
    passes_left = recipe.rollouts.token_passes or math.inf
    if recipe.rollouts.token_passes:
        passes_left -= sum(epochs.weigh_batch(claim, number) for number in range(1, applied + 1))
    free_gpus()
    with advising(recipe, DISTILLING), resident_learner(claim, epochs.DISTILLATION) as learner:
        with progress("Policy updates", updates, applied) as advance:
            for number in range(applied + 1, updates + 1):
                if passes_left <= 0:
                    break
                # 1. Attempt each problem. Diagnose, repair and continue the wrong attempts.
                _sample(claim, Draw("train", number), learner.start_id, "Shards of chains")

                # 2. Choose the spans that are taught, with their teachers and weights.
                passes_left -= epochs.weigh_batch(claim, number)

                # 3. Move the student towards the teachers on those spans.
                free_gpus(rest_samplers)
                apply_update(learner, number, chain_figures, last=number == updates or passes_left <= 0)
                advance(1)
        return store_checkpoint(learner, chain_figures)


def _sample(claim: Claim, draw: Draw, checkpoint_id: int, title: str) -> None:
    shards = epochs.plan_chains(claim, draw)
    with advising(recipe_of(claim, RCOPDRecipe), SAMPLING):
        run_shards(sample_chains, claim, draw.stage, shards, draw, checkpoint_id, title=title)


def _evaluate(claim: Claim, checkpoint_id: int) -> None:
    for split in recipe_of(claim, RCOPDRecipe).evaluation.splits:
        _sample(claim, Draw(split, 1), checkpoint_id, f"Shards of {split}")
        epochs.record_accuracy(claim, split)


def funnel(connection: Connection, round_id: int) -> Funnel:
    found = {"demonstrations": demonstration_states(connection, round_id)}
    for (split, ending), count in count_endings(connection, round_id).items():
        found.setdefault(f"{split} chains", {})[ending] = count
    return found


def _diagnoser(recipe: RCOPDRecipe) -> Component:
    settings = recipe.diagnoser
    if settings.kind == "exact" and recipe.problems.gives("train"):
        raise InputError(
            'The exact diagnoser knows only generated problems. For your own, set diagnoser.kind = "chat" '
            "and diagnoser.chat, and name a pretrained decoder."
        )
    if load_diagnoser(settings.kind):
        return Component("diagnoser", component_identity(settings.kind, "diagnoser"), settings.kind)
    if settings.chat is None:
        raise InputError(
            "RC-OPD needs a diagnoser. Set diagnoser.chat.model and diagnoser.chat.base_url, or set "
            'algorithm.name = "opsd", which needs none.'
        )
    try:
        (chat := open_chat(settings.chat)).check()
    except InputError as error:
        raise InputError(f"diagnoser.chat: {error}") from None
    return Component("diagnoser", chat.identity, settings.chat.model)


def components(recipe: RCOPDRecipe, number: int) -> list[Component]:
    if not recipe.problems.gives("train") and not recipe.generator.train:
        raise InputError("There are no problems to train on. Give --problems FILE, or set problems.dataset.")
    parts = [Component(one.role, one.identity, str(one.origin)) for one in problem_sources(recipe)]
    parts.append(Component("checker", checker_identity(recipe.problems.checker), recipe.problems.checker))
    parts.append(Component("prompts", content_hash(recipe.prompts.model_dump()), "prompts"))
    if recipe.algorithm.name == "rcopd":
        parts.append(_diagnoser(recipe))
    if number == 0:
        if shown := generated_demonstrations(recipe):
            parts.append(Component("demonstrations", content_hash(shown), GENERATED_DEMONSTRATIONS))
        elif recipe.decoder.name is None:
            raise InputError(
                "A new model needs demonstrations. Set generator.demonstrations, or name a decoder."
            )
        parts.append(Component("decoder", decoder_identity(recipe.decoder), recipe.decoder.name or "new"))
    return list({part[:2]: part for part in parts}.values())


def _distilling(recipe: RCOPDRecipe) -> Demand:
    plain = UPDATE.demand(recipe)
    return plain._replace(each=plain.each + teaching_bytes(recipe))


DISTILLING = Stage(UPDATE.name, _distilling, UPDATE.cures)


def estimate(recipe: RCOPDRecipe) -> dict[str, Any]:
    """Loads no weights. The problems that will be held out or excluded are counted too."""
    sources = list(problem_sources(recipe))
    problems = sum(len(one.found.records) for one in sources if one.split == "train")
    skipped = [reason for one in sources for reason in one.found.skipped]
    updates = recipe.updates_per_epoch(problems)
    chains = updates * recipe.chains_per_update
    repairs = recipe.algorithm.repairs if recipe.algorithm.name == "rcopd" else 0
    stages = [WARM_START] if recipe.generator.demonstrations else []
    return {
        "parameters": count_parameters(empty_policy(recipe, adapted=False)),
        "trained_parameters": sum(value.numel() for value in trainable(empty_policy(recipe)).values()),
        "training_problems": problems,
        "skipped_records": len(skipped),
        "first_skipped": skipped[0] if skipped else None,
        "updates_per_epoch": updates,
        "chains_per_epoch": chains,
        "most_diagnoses_per_epoch": chains * repairs,
        "most_tokens_sampled_per_epoch": chains * (1 + repairs) * recipe.rollouts.reply_tokens,
        "devices": device_report(recipe, [*stages, SAMPLING, DISTILLING]),
    }
