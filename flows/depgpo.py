"""DepGPO, and the algorithms that it is compared with: a warm start, then one epoch in each round."""

from typing import Any

from sqlalchemy import Connection

from lineal.db.depgpo.epochs import credit_figures, read_batch, trajectory_fates
from lineal.db.locks import Claim
from lineal.db.policy.groups import Draw, training_figures
from lineal.db.policy.tasks import demonstration_states
from lineal.environments.terminal.images.bases import sandbox_identity
from lineal.environments.terminal.sandbox.doctor import sandbox_problems
from lineal.flows.devices import advising, device_report
from lineal.flows.method import Component, Funnel, RoundResult
from lineal.flows.policy_stages import SAMPLING, UPDATE, WARM_START
from lineal.flows.shards import free_gpus, run_shards
from lineal.methods.errors import InputError
from lineal.methods.policy.agents import tools_of
from lineal.models.decoders import decoder_identity
from lineal.models.policy.footprints import empty_policy
from lineal.models.tool_templates import check_named_decoder
from lineal.models.weights import count_parameters, trainable
from lineal.recipes.components import component_identity
from lineal.recipes.depgpo import DepGPORecipe
from lineal.tasks.depgpo.sampling import close_epoch, sample_groups
from lineal.tasks.policy.checkpoints import record_divergence, record_times, report_groups, store_checkpoint
from lineal.tasks.policy.evaluation import plan_evaluation, record_pass_rate, report_pass_rate
from lineal.tasks.policy.held_out import count_training_tasks, settle_held_out, task_components
from lineal.tasks.policy.learner import advantage_course, resident_learner
from lineal.tasks.policy.samplers import closing_samplers, rest_samplers
from lineal.tasks.policy.task_sets import check_tasks, register_tasks, report_tasks
from lineal.tasks.policy.updates import apply_update, open_epoch, plan_groups
from lineal.tasks.policy.versions import epoch_run, release_policy
from lineal.tasks.policy.warm_start import demonstration_sources, fine_tune, store_demonstrations
from lineal.tasks.rounds import recipe_of
from lineal.workspace.progress import progress


@closing_samplers()
def first_round(claim: Claim) -> RoundResult:
    """The warm start."""
    _choose_sound_tasks(claim)
    store_demonstrations(claim)
    free_gpus()
    release_policy()  # An earlier run in this process may have left its weights on the GPU.
    with advising(recipe_of(claim, DepGPORecipe), WARM_START):
        result = RoundResult(*fine_tune(claim))
    _evaluate(claim, result.checkpoint_id)
    return result


@closing_samplers()
def next_round(claim: Claim) -> RoundResult:
    """One epoch."""
    # 1. Check the tasks, and hold some out.
    _choose_sound_tasks(claim)

    # 2. Train the policy, and store it.
    checkpoint_id = epoch_run(claim).checkpoint_id or _train(claim)

    # 3. Measure the checkpoint.
    dataset_hash = close_epoch(claim)
    with advising(recipe_of(claim, DepGPORecipe), SAMPLING):
        record_divergence(claim, checkpoint_id, read_batch)
    _evaluate(claim, checkpoint_id)
    record_times(claim)
    return RoundResult(checkpoint_id, dataset_hash)


def _train(claim: Claim) -> int:
    """For each batch: sample, verify and assign credit, then update the policy."""
    applied, updates = open_epoch(claim)
    free_gpus()
    course = advantage_course(read_batch)
    with advising(recipe_of(claim, DepGPORecipe), UPDATE), resident_learner(claim, course) as learner:
        with progress("Policy updates", updates, applied) as advance:
            for number in range(applied + 1, updates + 1):
                _sample_batch(claim, number)
                free_gpus(rest_samplers)
                apply_update(learner, number, _figures, last=number == updates)
                advance(1)
        report_groups(learner)
        return store_checkpoint(learner, _figures)


def _figures(connection: Connection, round_id: int, batch: int | None) -> dict[str, float]:
    return training_figures(connection, round_id, batch) | credit_figures(connection, round_id, batch)


def _choose_sound_tasks(claim: Claim) -> None:
    run_shards(check_tasks, claim, "checks", register_tasks(claim), title="Shards of task checks")
    settle_held_out(claim)
    report_tasks(claim)


def _sample(claim: Claim, draw: Draw, shards: int, title: str) -> None:
    with advising(recipe_of(claim, DepGPORecipe), SAMPLING):
        run_shards(sample_groups, claim, draw.stage, shards, draw, title=title)


def _sample_batch(claim: Claim, number: int) -> None:
    """Samples a group for each task. With DAPO's sampling, groups with equal rewards are then replaced."""
    draw = Draw("train", number)
    while shards := plan_groups(claim, draw):
        _sample(claim, draw, shards, "Shards of rollouts")
        draw = draw._replace(draw=draw.draw + 1)


def _evaluate(claim: Claim, checkpoint_id: int) -> None:
    settings = recipe_of(claim, DepGPORecipe).evaluation
    for split in settings.splits:
        for draw in (Draw(split, run + 1) for run in range(settings.runs)):
            shards = plan_evaluation(claim, checkpoint_id, draw)
            _sample(claim, draw, shards, f"Shards of {split}")
        record_pass_rate(claim, split)
        report_pass_rate(claim, split)


def funnel(connection: Connection, round_id: int) -> Funnel:
    shown = demonstration_states(connection, round_id)
    return {"demonstrations": shown, **trajectory_fates(connection, round_id)}


def components(recipe: DepGPORecipe, number: int) -> list[Component]:
    if problems := sandbox_problems():
        raise InputError(" ".join(problems))
    recipe.load_agent()  # Loading refuses a bad name before any work starts.
    recipe.load_advantage_rule()
    if recipe.scores_hindsight and recipe.rollouts.sampler != "local":
        raise InputError(
            'The rule hcapo and rollouts.hindsight need rollouts.sampler = "local", '
            "since the sampler's own model computes the hindsight scores."
        )
    plugged = {"agent": recipe.agent.format, "advantage rule": recipe.algorithm.resolved.advantage}
    parts = [Component(role, component_identity(name, role), name) for role, name in plugged.items()]
    parts.append(Component("sandbox", sandbox_identity(recipe.sandbox), recipe.sandbox.root))
    parts += [Component(*part) for part in task_components(recipe)]
    if number == 0:
        shown = [
            Component("demonstrations", one.identity, str(one.origin))
            for one in demonstration_sources(recipe)
        ]
        if not shown and recipe.decoder.name is None:
            raise InputError(
                "A new model needs demonstrations. Set generator.demonstrations, or name a decoder."
            )
        decoder = Component("decoder", decoder_identity(recipe.decoder), recipe.decoder.name or "new")
        check_named_decoder(recipe.decoder, tools_of(recipe.load_agent()))
        parts += [*shown, decoder]
    return list({part[:2]: part for part in parts}.values())


def estimate(recipe: DepGPORecipe) -> dict[str, Any]:
    """Loads no weights. `update_gigabytes` leaves activations out, and `devices` has the true peaks."""
    parameters = count_parameters(empty_policy(recipe, adapted=False))
    trained = sum(value.numel() for value in trainable(empty_policy(recipe)).values())
    taught = recipe.generator.demonstrations or recipe.warm_start.files or recipe.warm_start.experiments
    stages = [WARM_START] if taught else []
    tasks = count_training_tasks(recipe) if recipe.tasks.train or recipe.generator.train else 0
    updates = recipe.updates_per_epoch(tasks)
    longest = min(recipe.agent.max_steps * recipe.agent.reply_tokens, recipe.agent.context_tokens)
    trajectories = updates * recipe.rollouts.tasks_per_update * recipe.rollouts.group_size
    return {
        "parameters": parameters,
        "trained_parameters": trained,
        "update_gigabytes": round((4 * parameters + 12 * trained) / 1e9, 3),
        "checkpoint_gigabytes": round((4 * parameters + 12 * trained) / 1e9, 3),
        "training_tasks": tasks,
        "updates_per_epoch": updates,
        "trajectories_per_epoch": trajectories,
        "most_tokens_sampled_per_epoch": trajectories * longest,
        "devices": device_report(recipe, [*stages, SAMPLING, UPDATE]),
    }
