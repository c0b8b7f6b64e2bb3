"""One shard of chains: attempt, check, diagnose, repair and continue, then store it all at once."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch
from sqlalchemy import Connection

from lineal.db.bulk import storable
from lineal.db.locks import Claim
from lineal.db.policy.groups import Draw, get_update, latest_version_id
from lineal.db.rcopd.chains import ChainSlot, store_chains
from lineal.db.rcopd.problems import problems_by_id, usable_problem_ids
from lineal.db.rounds import Round, branch
from lineal.methods.hashing import derive_seed
from lineal.methods.needs import Provider, settle
from lineal.methods.policy.groups import choose_tasks
from lineal.methods.rcopd.chains import Continue, Diagnose, RepairChain, Tokenise, run_chain
from lineal.methods.rcopd.problems import Problem
from lineal.models.decoders import Decoder, context_length
from lineal.models.rcopd.student import Student
from lineal.models.samplers.local import LocalSampler
from lineal.recipes.models import SamplingSettings
from lineal.recipes.rcopd import RCOPDRecipe
from lineal.tasks.policy.samplers import policy_sampler
from lineal.tasks.rcopd.judges import Diagnosing, checker_identity, diagnoser_name, load_checker
from lineal.tasks.rounds import commit_shard, round_and_recipe, round_task
from lineal.workspace.database import reading


def chain_slots(connection: Connection, this: Round, recipe: RCOPDRecipe, draw: Draw) -> list[ChainSlot]:
    """The chains of a batch, or of a held-out split. They follow from the round's seed and problems."""
    pool = usable_problem_ids(connection, this.id, draw.split)
    samples = recipe.evaluation.samples
    if draw.split == "train":
        size = recipe.rollouts.problems_per_update
        pool = [pool[place] for place in choose_tasks(len(pool), size, this.seed, draw.batch - 1, 0, size)]
        samples = recipe.rollouts.attempts
    return [ChainSlot(slot, sample, own) for slot, own in enumerate(pool) for sample in range(samples)]


def _sampling(recipe: RCOPDRecipe, *, held_out: bool) -> SamplingSettings:
    own = recipe.evaluation if held_out else recipe.rollouts
    return SamplingSettings(
        temperature=own.temperature,
        top_k=0 if held_out else recipe.rollouts.top_k,
        top_p=own.top_p,
        max_tokens=own.reply_tokens or recipe.rollouts.reply_tokens,
        batch=recipe.rollouts.shard_size,
    )


def _thinking(decoder: Decoder) -> Decoder:
    """The policy's own tokenizer stays as it is, since it is saved with each checkpoint."""
    thinking = Decoder(decoder.model, copy.deepcopy(decoder.tokenizer))
    thinking.start_thinking()
    return thinking


def _run_chains(
    claim: Claim,
    version: tuple[int, int | None],
    problems: Sequence[Problem],
    seeds: Sequence[int],
    *,
    held_out: bool,
) -> list[RepairChain]:
    this, recipe = round_and_recipe(claim, RCOPDRecipe)
    torch.set_num_threads(recipe.threads)
    decoder, open_sampler = policy_sampler(claim, recipe, *version)
    sampling = _sampling(recipe, held_out=held_out)
    context = recipe.workload.sampled_context if held_out else recipe.workload.context
    student = Student(
        _thinking(decoder) if held_out and recipe.evaluation.thinking else decoder,
        recipe.prompts,
        problems,
        seeds,
        load_checker(recipe.problems.checker),
        context=min(context, context_length(decoder.model)),
        reply_tokens=sampling.max_tokens,
        step_break=recipe.diagnoser.break_text,
        held_out=held_out,
        clean=storable,
    )
    rules = [
        run_chain(one, recipe.algorithm, student.step_break, held_out=held_out) for one in student.openings
    ]
    stop_ids = student.renderer.stop_tokens
    cache_bytes = recipe.rollouts.cache_gigabytes * 1e9
    with (
        open_sampler(sampling, stop_ids)
        if open_sampler
        else nullcontext(LocalSampler(decoder.model, sampling, stop_ids, cache_bytes))
    ) as sampler:
        recites = recipe.algorithm.name == "references" and not held_out
        providers: dict[type, Provider] = {
            Diagnose: Diagnosing(this, recipe, problems),
            Tokenise: student.tokenise,
            Continue: student.recite if recites else partial(student.sample, sampler),
        }
        return [chain for chain in settle(rules, providers) if chain]


@round_task
def sample_chains(claim: Claim, number: int, draw: Draw, checkpoint_id: int) -> None:
    this, recipe = round_and_recipe(claim, RCOPDRecipe)
    size = recipe.rollouts.shard_size
    held_out = draw.split != "train"
    links: dict[str, int | None] = {"checkpoint_id": checkpoint_id}
    with reading() as connection:
        slots = chain_slots(connection, this, recipe, draw)[number * size :][:size]
        by_id = problems_by_id(connection, {one.problem_id for one in slots})
        if not held_out:
            links["version_id"] = latest_version_id(connection, this.id)
            links["update_id"] = get_update(connection, round_id=this.id, number=draw.batch).id
            if recipe.workload.reference:
                links["teacher_id"] = branch(connection, this.id)[0].checkpoint_id
    problems = [by_id[one.problem_id] for one in slots]
    # Every checkpoint is evaluated with the same random numbers, which sharpens paired comparisons.
    seeds = [
        derive_seed(
            recipe.seed if held_out else (this.seed, draw.batch, one.slot), problem.sha256, one.sample
        )
        for one, problem in zip(slots, problems, strict=True)
    ]
    found = _run_chains(claim, (checkpoint_id, links.get("version_id")), problems, seeds, held_out=held_out)
    with commit_shard(claim, draw.stage, number) as connection:
        store_chains(
            connection,
            slots,
            found,
            diagnoser_name(recipe.diagnoser),
            round_id=this.id,
            split=draw.split,
            batch=draw.batch,
            checker=checker_identity(recipe.problems.checker),
            **links,
        )
