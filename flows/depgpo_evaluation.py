"""`lineal eval --tasks`: samples a policy on terminal tasks, stores every trajectory, and gives pass@k."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row

from lineal.db.bulk import storable
from lineal.db.depgpo.epochs import trajectory_fates
from lineal.db.experiments import (
    Pinned,
    abandon_unfinished,
    adopt_recipe,
    check_name,
    create_experiment,
    open_round,
    pinned_components,
    recipe_changes,
)
from lineal.db.locks import Writer, check_owner, writing
from lineal.db.policy.evaluations import (
    SPLIT,
    evaluated_tasks,
    evaluation_hash,
    set_problem,
    stored_samples,
    write_evaluation,
)
from lineal.db.policy.images import round_images, write_round_images
from lineal.db.rounds import (
    EVALUATOR,
    Round,
    find_experiment,
    get_experiment,
    get_round,
    move_head,
    rounds_of,
    set_round,
)
from lineal.db.training_runs import finish_round
from lineal.environments.terminal.images.bases import sandbox_identity
from lineal.environments.terminal.replays import FAILED_DOWNLOAD
from lineal.environments.terminal.sandbox.doctor import sandbox_problems
from lineal.environments.terminal.task import task_folders
from lineal.flows.measurements import fill_in_flow
from lineal.flows.session import naming_outages
from lineal.lineage.policy.evaluations import PolicyEvaluation, evaluation_report, record_figures
from lineal.methods.errors import InputError, Outage
from lineal.methods.hashing import derive_seed
from lineal.recipes.components import component_identity
from lineal.recipes.keys import describe, flatten, within
from lineal.recipes.policy import TerminalRecipe
from lineal.tasks.depgpo.evaluating import DRAW, plan_tasks, store_samples
from lineal.tasks.policy.measuring import MeasuredPolicy, PlannedSample, TaskSandboxes
from lineal.tasks.policy.named_policies import find_policy
from lineal.tasks.policy.task_sets import TaskSet, read_task
from lineal.workspace.activity import reporting
from lineal.workspace.database import database, has_database, reading, reopen_database
from lineal.workspace.progress import progress
from lineal.workspace.settings import masked


def evaluate_policy(
    policy: str | Path,
    *,
    tasks: str | Path,
    name: str,
    base_url: str | None = None,
    key_variable: str | None = None,
    format: str | None = None,
    samples: int | None = None,
    workers: int = 8,
    overrides: Mapping[str, Any] | None = None,
) -> PolicyEvaluation:
    """Measures pass@k on the folder `tasks`, and stores the traced trajectories in the experiment `name`.

    `policy` is a checkpoint `EXP[@LABEL]`, or a Hugging Face model or folder. With `base_url` it is a model
    at that OpenAI-compatible endpoint, whose key is in the environment variable `key_variable`. `format` is
    `agent.format`, and `samples` is `evaluation.samples`. `overrides` takes further recipe keys, and an
    endpoint's settings under `endpoint`. What is stored is not sampled again, so the same call resumes.
    """
    check_name(name)
    if not 1 <= workers <= 1024:
        raise InputError(f"There can be 1 to 1,024 workers, and not {workers}.")
    named = {
        "endpoint.base_url": base_url,
        "endpoint.key_variable": key_variable,
        "agent.format": format,
        "evaluation.samples": samples,
    }
    keys = flatten(overrides or {}) | {key: value for key, value in named.items() if value is not None}
    given = _read_tasks(Path(os.path.abspath(os.path.expanduser(tasks))))
    if problems := sandbox_problems():
        raise InputError(" ".join(problems))
    measured, recipe = find_policy(
        os.path.abspath(policy) if isinstance(policy, Path) else policy, "depgpo", keys, workers
    )
    pinned = [
        ("policy", measured.identity, measured.label),
        (f"{SPLIT} tasks", given.identity, str(given.origin)),
        ("agent", component_identity(recipe.agent.format, "agent"), recipe.agent.format),
        ("sandbox", sandbox_identity(recipe.sandbox), recipe.sandbox.root),
    ]
    if not _is_finished(name, recipe, pinned):
        measured.check()
    with database().begin() as connection:
        experiment_id = create_experiment(connection, name, recipe, {}, imported=True, recorded_by=EVALUATOR)
        experiment_id = experiment_id or get_experiment(connection, name).id
    with naming_outages(), writing(database(), experiment_id, "an evaluation") as writer, reporting(writer):
        with _commit(writer) as connection:
            this = _its_round(connection, name, recipe, pinned) or _begin(connection, name, recipe, pinned)
            write_evaluation(connection, this.id, samples=recipe.evaluation.samples, **measured.columns)
            groups = plan_tasks(connection, this, given)
            if this.state != "done":
                set_round(connection, this.id, state="running", error=None, policy=storable(measured.label))
        plan = _plan(this, recipe, given)
        sample = partial(_sample, writer, this, measured, plan, groups)
        try:
            if this.state == "done" and all(one.stored for one in plan):
                stored = sample()  # There is nothing to play, so Prefect need not start.
            else:
                stored = fill_in_flow("evaluation", this, writer, sample, trajectory_fates)
        except Outage as error:
            raise Outage(f"{error} Nothing is held against the policy: the same command resumes.") from error
    with reading() as connection:
        return evaluation_report(connection, get_round(connection, this.id), stored, FAILED_DOWNLOAD)


def _read_tasks(folder: Path) -> TaskSet:
    """Copies of a task count once. The order depends only on content, so that a renamed task can resume."""
    distinct = {task.sha256: task for task in map(read_task, reversed(task_folders(folder)))}
    found = [task for _, task in sorted(distinct.items())]
    if all(task.problem for task in found):
        raise InputError(f"No task in {folder} can be read. {found[0].problem}")
    return TaskSet(SPLIT, folder, found)


def _is_finished(name: str, recipe: TerminalRecipe, pinned: Pinned) -> bool:
    """A finished evaluation is reported without its server or its weights."""
    if not has_database():
        return False
    reopen_database()
    with reading() as connection:
        this = _its_round(connection, name, recipe, pinned)
    return this is not None and this.state == "done"


def _its_round(connection: Connection, name: str, recipe: TerminalRecipe, pinned: Pinned) -> Round | None:
    """An experiment holds one evaluation. Raises `InputError` if that is not the one that is asked for."""
    experiment = find_experiment(connection, name)
    if experiment and experiment.recorded_by != EVALUATOR:
        raise InputError(f"The experiment {name} exists, and is no evaluation. Choose another --name.")
    this = next((one for one in rounds_of(connection, name) if one.state != "abandoned"), None)
    if this is None:
        return None
    keys = recipe_changes(this.stored_recipe, recipe)
    harmless = ("runner", "decoder", "algorithm")  # An evaluation gives no advantage.
    changes = [describe({key: keys[key]}) for key in keys if not within(key, harmless)]
    before = {role: identity for role, identity, _ in pinned_components(connection, this.id)}
    changes = changes or [f"its {role}" for role, identity, _ in pinned if before.get(role) != identity]
    if changes and stored_samples(connection, this.id):
        raise InputError(
            f"{name} holds an evaluation that differs from this one ({', '.join(changes)}). "
            "Choose another --name."
        )
    return None if changes else this


def _begin(connection: Connection, name: str, recipe: TerminalRecipe, pinned: Pinned) -> Round:
    """Replaces an earlier try that stored no trajectory."""
    experiment = get_experiment(connection, name)
    abandon_unfinished(connection, experiment.id)
    adopt_recipe(connection, experiment, recipe, {})
    return open_round(connection, experiment, recipe, pinned)[0]


@contextmanager
def _commit(writer: Writer) -> Iterator[Connection]:
    with database().begin() as connection:
        check_owner(connection, writer)
        yield connection


def _plan(this: Round, recipe: TerminalRecipe, given: TaskSet) -> list[PlannedSample]:
    """The seeds are those of a training round's own evaluation, and are the same for every policy."""
    with reading() as connection:
        stored = stored_samples(connection, this.id)
    return [
        PlannedSample(
            task.loaded,
            number,
            derive_seed(recipe.seed, task.sha256, DRAW.batch, (), number),
            (task.sha256, number) in stored,
        )
        for task in given.tasks
        if task.loaded
        for number in range(recipe.evaluation.samples)
    ]


def _sample(
    writer: Writer,
    this: Round,
    measured: MeasuredPolicy,
    plan: Sequence[PlannedSample],
    groups: Mapping[str, Row[Any]],
) -> int:
    """Plays and stores what is missing, closes the round, and returns the number of new trajectories."""
    assert isinstance(this.recipe, TerminalRecipe)
    with reading() as connection:
        images = round_images(connection, this.id)
    sandboxes = TaskSandboxes(this.recipe.sandbox, images)
    stored = 0
    with (
        closing(measured.play(plan, sandboxes)) as batches,
        progress("Trajectories", len(plan), sum(one.stored for one in plan)) as advance,
    ):
        for played in filter(None, batches):
            with _commit(writer) as connection:
                if sandboxes.images != images:
                    images = sandboxes.images
                    write_round_images(connection, this.id, images)
                store_samples(connection, this, groups, played)
                if this.state == "done":  # A task that was left out has become usable.
                    _measure(connection, this)
            stored += len(played)
            advance(len(played))
    with _commit(writer) as connection:
        for sha256, problem in sandboxes.problems.items():
            set_problem(connection, this.id, groups[sha256].task_id, problem and masked(problem))
    if this.state != "done":
        with _commit(writer) as connection:
            _measure(connection, this)
            finish_round(connection, this.id, state="done")
            move_head(connection, this.experiment_id, None, this.id, "advanced")
    return stored


def _measure(connection: Connection, this: Round) -> None:
    rows = evaluated_tasks(connection, this.id)
    if not any(row.complete for row in rows):
        raise InputError(f"No task can be run here. {rows[0].task}: {rows[0].problem}")
    record_figures(connection, this.id)
    set_round(connection, this.id, dataset_hash=evaluation_hash(connection, this.id))
