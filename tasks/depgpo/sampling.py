"""One shard of rollouts: sample groups in sandboxes, verify, assign credit, and store it all at once."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import torch
from sqlalchemy import Row

from lineal.db.depgpo.epochs import credit_figures, epoch_hash
from lineal.db.depgpo.trajectories import store_groups
from lineal.db.locks import Claim
from lineal.db.policy.groups import Draw, drawn_groups
from lineal.db.policy.trajectories import as_stored
from lineal.environments.terminal.episode import Episode
from lineal.environments.terminal.playing import SandboxTerminal
from lineal.methods.depgpo.groups import judge_group
from lineal.methods.errors import Outage
from lineal.methods.hashing import derive_seed
from lineal.methods.policy.groups import Trajectory
from lineal.models.policy.hindsight import HindsightScorer
from lineal.models.policy.rollouts import Rollout, RolloutLoop
from lineal.recipes.depgpo import DepGPORecipe
from lineal.tasks.policy.samplers import policy_sampler
from lineal.tasks.policy.task_sets import pinned_task, sandbox_cache
from lineal.tasks.rounds import commit_shard, load_round, recipe_of, round_task
from lineal.workspace.database import reading

log = logging.getLogger(__name__)

LEAST_REDISTRIBUTED = 0.05
"""If credit is redistributed in a smaller share of trajectories, the user is told that the epoch was GRPO."""


def _trajectory(rollout: Rollout) -> Trajectory:
    terminal = rollout.terminal
    assert isinstance(terminal, SandboxTerminal)
    return as_stored(terminal.trajectory(rollout.conversation, rollout.seed, rollout.turns))


def _rollout_loop(claim: Claim, recipe: DepGPORecipe, group: Row[Any]) -> RolloutLoop:
    torch.set_num_threads(recipe.threads)
    decoder, open_sampler = policy_sampler(claim, recipe, group.checkpoint_id, group.version_id)
    settings = recipe.agent
    temperature = recipe.rollouts.temperature
    if group.split != "train":
        settings = settings.model_copy(
            update={"max_steps": recipe.evaluation.max_steps or settings.max_steps}
        )
        temperature = recipe.evaluation.temperature
    limits = (recipe.rollouts.shard_size, recipe.rollouts.cache_gigabytes)
    return RolloutLoop(decoder, recipe.load_agent(), settings, temperature, *limits, open_sampler)


def _roll_out(claim: Claim, recipe: DepGPORecipe, groups: Sequence[Row[Any]]) -> dict[int, list[Trajectory]]:
    # Every checkpoint is evaluated with the same random numbers, which sharpens paired comparisons.
    seed = load_round(claim).seed if groups[0].split == "train" else recipe.seed
    rollouts: dict[int, list[Rollout]] = {group.id: [] for group in groups}
    with ExitStack() as stack:
        for group in groups:
            task = pinned_task(group)
            place = (group.draw, group.slot) if group.split == "train" else ()
            for sample in range(recipe.group_size(group.split)):
                episode = Episode(task, recipe.sandbox, sandbox_cache(), traced=recipe.traces(group.split))
                terminal = SandboxTerminal(episode)
                stack.callback(terminal.close)
                own_seed = derive_seed(seed, group.sha256, group.batch, place, sample)
                rollouts[group.id].append(Rollout(task.instruction, own_seed, terminal))
        pool = ThreadPoolExecutor(recipe.rollouts.commands_at_once)
        stack.callback(pool.shutdown, cancel_futures=True)
        _rollout_loop(claim, recipe, groups[0]).roll_out(
            [one for group in rollouts.values() for one in group], pool
        )
    return {group_id: list(map(_trajectory, group)) for group_id, group in rollouts.items()}


def _roll_out_until_verified(
    claim: Claim, recipe: DepGPORecipe, groups: Sequence[Row[Any]]
) -> dict[int, list[Trajectory]]:
    """After an outage the whole shard is sampled again, since a smaller batch could give other tokens."""
    allowed = recipe.rollouts.error_budget * len(groups) * recipe.group_size(groups[0].split)
    lost = 0
    while True:
        sampled = _roll_out(claim, recipe, groups)
        errors = [f"{group.name}: {one.error}" for group in groups for one in sampled[group.id] if one.error]
        if not errors:
            return sampled
        lost += len(errors)
        if lost > allowed:
            raise Outage(
                f"{lost} trajectories of a shard could not be verified, more than rollouts.error_budget "
                f"allows, and the policy is not the cause. The last was on {errors[-1]} "
                "Mend the cause, then run the same command again."
            )
        log.warning("A trajectory could not be verified, so its shard is sampled again. %s", errors[-1])


def _with_hindsight(
    claim: Claim, recipe: DepGPORecipe, group: Row[Any], sampled: dict[int, list[Trajectory]]
) -> dict[int, list[Trajectory]]:
    """Held-out trajectories are scored too, since an audit ranks the rules on them as well."""
    decoder, _ = policy_sampler(claim, recipe, group.checkpoint_id, group.version_id)
    scorer = HindsightScorer(decoder, recipe.load_agent(), recipe.rollouts.temperature)
    return {group_id: list(map(scorer.scored, members)) for group_id, members in sampled.items()}


def _report_flags(groups: Sequence[Row[Any]], sampled: dict[int, list[Trajectory]]) -> None:
    flags = [(group.name, one.flags[0]) for group in groups for one in sampled[group.id] if one.flags]
    if flags:
        log.warning(
            "Passes won by planted code, which score 0: %d. One is on %s, by %s.", len(flags), *flags[0]
        )


@round_task
def sample_groups(claim: Claim, number: int, draw: Draw) -> None:
    recipe = recipe_of(claim, DepGPORecipe)
    size = recipe.groups_per_shard(draw.split)
    rule = recipe.load_advantage_rule()
    with reading() as connection:
        groups = drawn_groups(connection, claim.round_id, draw)[number * size :][:size]
    sampled = _roll_out_until_verified(claim, recipe, groups)
    if recipe.scores_hindsight:
        sampled = _with_hindsight(claim, recipe, groups[0], sampled)
    redraws = draw.draw if draw.split == "train" else None
    rules_version = load_round(claim).rules_version
    judged = {
        group_id: judge_group(group, redraws, recipe.credit, recipe.algorithm, rule, rules_version)
        for group_id, group in sampled.items()
    }
    with commit_shard(claim, draw.stage, number) as connection:
        store_groups(connection, sampled, judged)
    _report_flags(groups, sampled)


def close_epoch(claim: Claim) -> str:
    """Warns if the credit made almost no difference, and returns the hash of what the epoch trained on."""
    algorithm = recipe_of(claim, DepGPORecipe).algorithm
    with reading() as connection:
        figures = credit_figures(connection, claim.round_id, None)
        of_passes = algorithm.blame == "even" and "redistributed_if_rewarded" in figures
        share = figures.get("redistributed_if_rewarded" if of_passes else "redistributed_share", 0)
        if algorithm.resolved.advantage == "dependency" and share < LEAST_REDISTRIBUTED:
            log.warning(
                "Credit was redistributed in %.0f%% of %s, so this epoch was as good as plain "
                "GRPO. The view credit_usage gives the reasons.",
                100 * share,
                "rewarded trajectories" if of_passes else "trajectories",
            )
        return epoch_hash(connection, claim.round_id)
