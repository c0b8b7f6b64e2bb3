"""Why do runs fall apart at a high rate? Separates what the credit does from what the rate does.

First every rule is given the same batches, which the warm start sampled, and its weights, its gradients and
its first step are measured. Then GRPO and the extended rules train at the high rate, under the same seeds.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from lineal.db.checkpoints import manifest
from lineal.db.rounds import round_on_branch
from lineal.flows.arms import run_arms
from lineal.lineage.arms import Arm
from lineal.lineage.depgpo.stored import round_trajectories
from lineal.methods.depgpo.advantages import AlgorithmSettings, dependency_advantages
from lineal.methods.depgpo.groups import Judged, judge_group
from lineal.methods.depgpo.settings import RULES_VERSION, CreditSettings
from lineal.methods.policy.groups import Trajectory
from lineal.methods.policy.turns import Experience
from lineal.models.policy.batches import rows_with_loss
from lineal.models.policy.update import Learner, Lesson, divergence, load_learner
from lineal.models.policy.versions import Version
from lineal.recipes.keys import parse_settings
from lineal.recipes.loading import load_recipe
from lineal.recipes.policy import PolicyRecipe, UpdateSettings
from lineal.workspace.database import reading
from lineal.workspace.store import Store
from studies.depgpo import ALGORITHMS, sampled, trained, warm_start
from studies.depgpo_report import ON_BRANCH, learning_curve, rows_of
from studies.options import as_command, parser, positive
from studies.reporting import print_table

RULES = {
    "GRPO": (CreditSettings(floor=1), RULES_VERSION),
    "The paper's rules": (CreditSettings(rules="paper"), RULES_VERSION),
    "Extended, version 1": (CreditSettings(rules="extended"), 1),
    "Extended": (CreditSettings(rules="extended"), RULES_VERSION),
}
"""Each one's credit settings and version. With a floor of 1 every weight is 1, which is GRPO."""
WINDOW = 5
"""The updates whose rewards are averaged in one column."""
_NORMS = f"SELECT avg(gradient_norm), max(gradient_norm) FROM updates WHERE round_id IN ({ON_BRANCH})"
_ALGORITHM = AlgorithmSettings(blame="weighted")

Batch = list[tuple[Trajectory, Judged]]


def _batches(groups: Sequence[Sequence[Trajectory]], rule: str, size: int) -> list[Batch]:
    credit, version = RULES[rule]
    batches: list[Batch] = [[] for _ in range(len(groups) // size)]
    for number, group in enumerate(groups[: size * len(batches)]):
        judged = judge_group(group, 0, credit, _ALGORITHM, dependency_advantages, version)
        batches[number // size] += zip(group, judged.trajectories, strict=True)
    return batches


def _lesson(batch: Batch, recipe: PolicyRecipe) -> Lesson:
    experiences = [
        Experience([step.turn for step in one.steps], judged.advantages)
        for one, judged in batch
        if judged.advantages
    ]
    return Lesson(experiences, _ALGORITHM, recipe.rollouts.temperature)


def _learner(weights: Path, learning_rate: float) -> Learner:
    return load_learner(Version(weights), UpdateSettings(rate=learning_rate), 0, None)


def _gradient(learner: Learner, lesson: Lesson) -> torch.Tensor:
    """The gradient before clipping."""
    parameters = learner.state.parameters.values()
    if not (rows := rows_with_loss(lesson.batch, lesson.algorithm)):
        return torch.zeros(sum(one.numel() for one in parameters))
    norm = learner.accumulate(rows, lesson).gradient_norm
    clipped = torch.cat([one.grad.flatten() for one in parameters if one.grad is not None])
    learner.state.optimizer.zero_grad()
    return torch.nn.functional.normalize(clipped, dim=0) * norm


def _first_step(weights: Path, learning_rate: float, lessons: Sequence[Lesson]) -> float:
    """How far one step moves the warm start, in nats a token. It is measured on the next batch."""
    moved = []
    for lesson, other in zip(lessons, [*lessons[1:], lessons[0]], strict=True):
        learner = _learner(weights, learning_rate)
        learner.update(lesson)
        moved.append(divergence(learner.model, other.batch, other.temperature) or 0.0)
    return statistics.fmean(moved)


def _weight_figures(batches: Sequence[Batch]) -> list[str]:
    """The deviation of the weights over tokens, whose mean is 1, and the greatest weight."""
    weights = [
        weight
        for batch in batches
        for one, judged in batch
        for step, weight in zip(one.steps, judged.weights, strict=True)
        for _ in step.turn.reply
    ]
    return [f"{statistics.pstdev(weights):.2f}", f"{max(weights):.1f}"]


def compare_on_same_batches(sample: Arm, recipe: PolicyRecipe, rates: Sequence[float]) -> None:
    torch.set_num_threads(recipe.threads)
    groups: dict[int, list[Trajectory]] = {}
    with reading() as connection:
        this = round_on_branch(connection, sample.name, 1)
        for one in round_trajectories(connection, this):
            if not one.held_out:
                groups.setdefault(one.group.id, []).append(one.trajectory)
        assert this.start_id is not None
        files = manifest(connection, this.start_id)
    gradients = {}
    rows = []
    with Store().checkout(files) as weights:
        learner = _learner(weights, rates[0])
        for rule in RULES:
            batches = _batches(list(groups.values()), rule, recipe.rollouts.tasks_per_update)
            lessons = [_lesson(batch, recipe) for batch in batches]
            gradients[rule] = own = torch.stack([_gradient(learner, lesson) for lesson in lessons])
            norm = own.norm(dim=1).mean()
            spread = math.sqrt(own.var(dim=0).sum())
            cosine = torch.cosine_similarity(own, gradients["GRPO"]).mean()
            steps = [f"{_first_step(weights, one, lessons):.3f}" for one in rates]
            rows.append(
                [rule, *_weight_figures(batches), f"{norm:.2f}", f"{spread:.2f}", f"{cosine:.2f}", *steps]
            )
    of_weights = ("Deviation of the weights", "Greatest weight")
    of_gradients = ("Gradient's norm", "Its deviation between batches", "Cosine to GRPO's")
    print_table(["", *of_weights, *of_gradients, *(f"First step's KL at {one:g}" for one in rates)], rows)


def compare_in_training(warm: Arm, learning_rate: float, seeds: int, jobs: int) -> None:
    arms = {
        f"{ALGORITHMS[key][0]}, seed {seed}": trained(
            warm, key, learning_rate, seed, {"evaluation.splits": []}
        )
        for key in ("grpo", "extended")
        for seed in range(1, seeds + 1)
    }
    arms = {title: replace(arm, name=f"{arm.name}-unmeasured") for title, arm in arms.items()}
    run_arms(list(arms.values()), jobs)
    rows = []
    for title, arm in arms.items():
        rewards = learning_curve([arm])
        windows = [rewards[start : start + WINDOW] for start in range(0, len(rewards), WINDOW)]
        norms = (f"{norm or 0:.2f}" for norm in rows_of(_NORMS, [arm])[0])
        rows.append([title, ", ".join(f"{statistics.fmean(part):.2f}" for part in windows), *norms])
    print_table(
        [f"At {learning_rate:g}", f"Reward, by {WINDOW} updates", "Mean norm of the gradient", "Greatest"],
        rows,
    )


def main(words: Sequence[str] | None = None) -> None:
    options = parser(__doc__, "depgpo-study")
    options.set_defaults(name="depgpo-short")
    options.add_argument("--rates", type=float, nargs="+", default=[6e-4, 1.2e-3, 2.4e-3])
    options.add_argument("--seeds", type=positive, default=3)
    options.add_argument("--batches", type=int, choices=range(2, 65), default=8, metavar="2..64")
    args = options.parse_args(words)
    warm = warm_start(args.name, args.recipe, parse_settings(args.set))
    recipe = load_recipe(warm.recipe, warm.settings)
    assert isinstance(recipe, PolicyRecipe)
    sample = sampled(warm, args.batches * recipe.rollouts.tasks_per_update)
    run_arms([warm, sample])
    compare_on_same_batches(sample, recipe, args.rates)
    compare_in_training(warm, max(args.rates), args.seeds, args.jobs)


if __name__ == "__main__":
    as_command(main)
