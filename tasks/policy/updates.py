"""Plans an epoch's updates and the groups that they train on, and applies each update."""

from collections.abc import Callable
from dataclasses import asdict

from sqlalchemy import Connection

from lineal.db.locks import Claim
from lineal.db.policy.groups import (
    Draw,
    count_applied,
    drawn_groups,
    get_update,
    latest_version_id,
    mark_applied,
    plan_updates,
    write_groups,
)
from lineal.db.policy.tasks import usable_tasks
from lineal.db.training_runs import set_run, write_curves
from lineal.methods.policy.groups import choose_tasks
from lineal.recipes.policy import EpochRecipe, PolicyRecipe
from lineal.tasks.policy.learner import EpochLearner
from lineal.tasks.policy.versions import origin_of, warn_and_record
from lineal.tasks.rounds import commit, recipe_of, round_and_recipe, round_task, shard_count
from lineal.workspace.database import reading

ReadFigures = Callable[[Connection, int, int | None], dict[str, float]]
"""A method's query for its figures, given a round's id and a batch's number (None: the whole epoch)."""


@round_task
def open_epoch(claim: Claim) -> tuple[int, int]:
    """Returns how many of the epoch's updates are applied already, and how many it has in all."""
    recipe = recipe_of(claim, PolicyRecipe)
    with commit(claim) as connection:
        count = recipe.updates_per_epoch(len(usable_tasks(connection, claim.round_id, "train")))
        plan_updates(connection, claim.round_id, count)
        applied = count_applied(connection, claim.round_id)
        if not applied:
            note_reset(connection, claim)
    return applied, count


def note_reset(connection: Connection, claim: Claim) -> None:
    """Warns if the epoch cannot go on with its parent's optimizer state."""
    this, recipe = round_and_recipe(claim, EpochRecipe)
    assert this.start_id is not None
    if reason := origin_of(this.start_id, recipe.lora).reset:
        warn_and_record(connection, claim, "optimizer_reset", f"The optimizer starts anew, since {reason}.")


@round_task
def plan_groups(claim: Claim, draw: Draw) -> int:
    """Chooses the draw's tasks, and the policy version that samples them.

    Returns the number of shards to sample, which is 0 once the batch is full.
    """
    this, recipe = round_and_recipe(claim, PolicyRecipe)
    count = size = recipe.rollouts.tasks_per_update
    with commit(claim) as connection:
        if draw.draw:
            previous = drawn_groups(connection, this.id, draw._replace(draw=draw.draw - 1))
            count = sum(group.replaced for group in previous)
        if count and not drawn_groups(connection, this.id, draw):
            pool = usable_tasks(connection, this.id, "train")
            places = choose_tasks(len(pool), size, this.seed, draw.batch - 1, draw.draw, count)
            shared = {
                "checkpoint_id": this.start_id,
                "version_id": latest_version_id(connection, this.id),
                "update_id": get_update(connection, round_id=this.id, number=draw.batch).id,
            }
            write_groups(connection, this.id, draw, [pool[place].id for place in places], **shared)
    return shard_count(count, recipe.groups_per_shard("train"))


@round_task
def apply_update(learner: EpochLearner, number: int, method_figures: ReadFigures, *, last: bool) -> None:
    """Takes the update's steps, commits its row, and hands the new version to the samplers."""
    claim = learner.claim
    with reading() as connection:
        row = get_update(connection, round_id=claim.round_id, number=number)
        figures = method_figures(connection, claim.round_id, number)
    updated, weights_hash = learner.apply(row.id)
    found = asdict(updated) if updated else {}
    found = {key: value for key, value in found.items() if value is not None}
    measured = learner.run.meter.read() | figures | found
    curves = [(learner.run.id, key, number, value) for key, value in measured.items()]
    with commit(claim) as connection:
        mark_applied(connection, row.id, found | {"weights_hash": weights_hash})
        write_curves(connection, curves)
        set_run(connection, learner.run.id, mirrored_at=None)
        learner.compare(connection, number, row.weights_hash, weights_hash)
    if updated and not last:  # The checkpoint follows the last one.
        learner.hand_over(number, row.id)
        learner.snapshot_if_due(number)
