"""`lineal import`: runs other agents' trajectories again under the tracer, and stores them with credit."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row

from lineal.db.bulk import storable
from lineal.db.depgpo.epochs import trajectory_fates
from lineal.db.depgpo.imports import (
    import_figures,
    import_hash,
    imported_hashes,
    imported_policies,
    origins_by_hash,
)
from lineal.db.experiments import (
    IMAGE_ROLE,
    abandon_unfinished,
    adopt_recipe,
    check_name,
    create_experiment,
    open_round,
    pinned_components,
    recipe_changes,
)
from lineal.db.locks import Writer, check_owner, writing
from lineal.db.metrics import record_metrics
from lineal.db.policy.images import round_images, write_round_images
from lineal.db.rounds import (
    Round,
    find_experiment,
    get_experiment,
    move_head,
    set_round,
    unfinished_round,
)
from lineal.db.sources import register_source
from lineal.db.training_runs import finish_round
from lineal.environments.terminal.images.bases import sandbox_identity
from lineal.environments.terminal.recordings import LeftOut, read_recordings
from lineal.environments.terminal.sandbox.doctor import sandbox_problems
from lineal.methods.errors import InputError
from lineal.methods.hashing import content_of
from lineal.methods.policy.groups import Trajectory
from lineal.recipes.components import component_identity
from lineal.recipes.depgpo import DepGPORecipe
from lineal.recipes.keys import flatten, within
from lineal.recipes.loading import revise_recipe
from lineal.tasks.depgpo.importing import Matched, Rerunner, store_imported_group
from lineal.tasks.policy.matching import TaskIndex
from lineal.workspace.activity import reporting
from lineal.workspace.database import database, has_database, reading, reopen_database
from lineal.workspace.progress import progress
from lineal.workspace.settings import masked

log = logging.getLogger(__name__)

LARGEST_GROUP = 64
"""A group's traces stay in memory until it is stored, so further trajectories of a task make another."""
_SETTABLE = ("credit", "sandbox", "algorithm")


@dataclass(frozen=True)
class ImportedTrajectory:
    trajectory_id: int
    task: str
    file: str
    place: str
    """Its line or record in the file."""
    agent: str | None
    model: str | None
    matched_by: str
    """What tied it to its task: `hash`, `name_and_instruction`, `name` or `instruction`."""
    reward: float
    recorded_reward: float | None
    reward_differs: bool | None
    """None if no reward was recorded."""
    recorded_error: str | None
    """The exception that its Harbor trial recorded."""
    failure: str | None
    """How its commands broke the verifier, which makes the reward 0."""
    flags: list[str]
    """The planted files that won its pass, which makes the reward 0."""
    stopped_steps: int
    """Steps that met a limit of the sandbox, or ended the shell."""
    fallback: str | None
    """Why its credit was not redistributed."""


@dataclass(frozen=True)
class Imported:
    experiment: str
    stored: int
    """The trajectories that this call added."""
    repeated: int
    """Records that the experiment held already, or that the files hold more than once."""
    trajectories: list[ImportedTrajectory]
    """Every trajectory of the files that the experiment now holds."""
    left_out: list[LeftOut]
    """What cannot be read, or matched to a task."""
    failed: list[LeftOut]
    """What got no reward, because of its task or the sandbox. Another call tries it again."""


def import_trajectories(
    files: str | Path | Iterable[str | Path],
    *,
    tasks: str | Path,
    name: str,
    overrides: Mapping[str, Any] | None = None,
    workers: int = 2,
) -> Imported:
    """Runs the trajectories in `files` again on their `tasks`, and stores them in the experiment `name`.

    `files` are ATIF files, chats, Harbor's job folders, or folders of these. `overrides` takes the keys under
    `credit`, `sandbox` and `algorithm`, and they stay with the experiment. What the experiment holds already
    is skipped, so the same call resumes an interrupted one.
    """
    check_name(name)
    if not 1 <= workers <= 256:
        raise InputError(f"There can be 1 to 256 workers, and not {workers}.")
    given = flatten(overrides or {})
    if other := [key for key in given if not within(key, _SETTABLE)]:
        raise InputError(
            f"An import does not use {other[0]}. It takes the keys under {', '.join(_SETTABLE)}."
        )
    paths = [_absolute(path) for path in ([files] if isinstance(files, str | Path) else files)]
    if not paths:
        raise InputError("Give the files or folders to import.")
    recipe = _recipe(_existing(name), given)
    values = flatten(recipe.model_dump(mode="json"))  # With paths made absolute.
    given = {key: values.get(key, value) for key, value in given.items()}
    if problems := sandbox_problems():
        raise InputError(" ".join(problems))
    index = TaskIndex(_absolute(tasks))
    matched, left_out = _match(paths, index)
    # Of several copies the first is kept, but a trial's comes before any other, since it has the reward.
    ranked = sorted(matched, key=lambda one: not one.recording.of_trial)
    distinct = {one.recording.sha256: one for one in reversed(ranked)}

    # Imported late, so that bad input is reported without waiting for Prefect to load.
    from lineal.flows.measurements import fill_in_flow
    from lineal.flows.session import naming_outages

    rule = recipe.algorithm.resolved.advantage
    pinned = [
        ("advantage rule", component_identity(rule, "advantage rule"), rule),
        ("sandbox", sandbox_identity(recipe.sandbox), recipe.sandbox.root),
    ]
    with database().begin() as connection:
        create_experiment(connection, name, recipe, given, imported=True)
        experiment = get_experiment(connection, name)
    with naming_outages(), writing(database(), experiment.id, "an import") as writer, reporting(writer):
        with _commit(writer) as connection:
            known = imported_hashes(connection, experiment.id)
            new = [one for key, one in sorted(distinct.items()) if key not in known]
            this = _open_round(connection, name, given, pinned, new)
        failed = []
        if this:
            fill = partial(_fill_round, this, writer, new, index, workers)
            failed = fill_in_flow("import", this, writer, fill, trajectory_fates)
    with reading() as connection:
        rows = origins_by_hash(connection, name, list(distinct))
    names = [field.name for field in fields(ImportedTrajectory)]
    held = [ImportedTrajectory(*(row._mapping[key] for key in names)) for row in rows]
    return Imported(name, len(new) - len(failed), len(matched) - len(new), held, left_out, failed)


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _existing(name: str) -> Row[Any] | None:
    if not has_database():
        return None
    reopen_database()
    with reading() as connection:
        return find_experiment(connection, name)


def _recipe(experiment: Row[Any] | None, given: Mapping[str, Any]) -> DepGPORecipe:
    if experiment and experiment.recorded_by:
        raise InputError(f"{experiment.recorded_by} records {experiment.name}. Import under another --name.")
    if experiment and not experiment.imported:
        raise InputError(f"{experiment.name} trains a model. Import under another --name.")
    recipe = revise_recipe(experiment.recipe if experiment else {"method": "depgpo"}, given, "The settings")
    assert isinstance(recipe, DepGPORecipe)
    recipe.load_advantage_rule()  # Loading refuses a bad name before any work starts.
    if recipe.scores_hindsight:
        raise InputError("An import has no model to compute the hindsight scores that the rule hcapo needs.")
    return recipe


def _match(paths: Sequence[Path], index: TaskIndex) -> tuple[list[Matched], list[LeftOut]]:
    matched = []
    left_out = []
    for found in read_recordings(paths):
        if isinstance(found, LeftOut):
            left_out.append(found)
            continue
        try:
            matched.append(Matched(found, content_of(found.file), *index.match(found)))
        except InputError as error:
            left_out.append(LeftOut(found.file, found.place, str(error)))
    if not matched:
        reasons = "".join(f"\n{one.file}, {one.place}: {one.reason}" for one in left_out[:10])
        more = f"\nAnother {len(left_out) - 10:,} were left out too." if len(left_out) > 10 else ""
        raise InputError(f"No trajectory can be imported.{reasons}{more}")
    if unsure := [one for one in matched if one.matched_by == "name"]:
        log.warning(
            "Trajectories that name a task without showing its instruction: %d. One is on %s, in %s.",
            *(len(unsure), unsure[0].task.name, unsure[0].recording.file),
        )
    return matched, left_out


@contextmanager
def _commit(writer: Writer) -> Iterator[Connection]:
    with database().begin() as connection:
        check_owner(connection, writer)
        yield connection


def _policy(pairs: Iterable[Sequence[str | None]]) -> str:
    """Names the agents and models of a round, such as "terminus-2 with my-model"."""
    names = sorted({" with ".join(filter(None, pair)) or "an unnamed agent" for pair in pairs})
    return storable(", ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} others")


def _open_round(
    connection: Connection,
    name: str,
    given: Mapping[str, Any],
    pinned: Sequence[tuple[str, str, str]],
    new: Sequence[Matched],
) -> Round | None:
    """Resumes or starts the round for `new`. An unfinished one that cannot take them is closed as it is."""
    experiment = get_experiment(connection, name)
    recipe = _recipe(experiment, given)
    changed = recipe_changes(experiment.recipe, recipe)
    if unfinished := unfinished_round(connection, experiment.id):
        before = pinned_components(connection, unfinished.id)
        same_parts = {part for part in before if not part[0].startswith(IMAGE_ROLE)} == set(pinned)
        if changed or not new or not same_parts or unfinished.rules_version != recipe.RULES_VERSION:
            _close_round(connection, unfinished)
            experiment = get_experiment(connection, name)
    if not new:
        if changed:
            log.warning("Nothing is new, so the settings stay. Try `lineal replay --set`, or another --name.")
        return None
    adopt_recipe(connection, experiment, recipe, {**experiment.overrides, **given})
    this, _ = open_round(connection, experiment, recipe, pinned)
    policy = _policy((one.recording.agent, one.recording.model) for one in new)
    set_round(connection, this.id, state="running", error=None, policy=policy)
    return this


def _close_round(connection: Connection, this: Round) -> None:
    """Makes the round the head, or abandons it if it holds nothing."""
    if not (policies := imported_policies(connection, this.id)):
        abandon_unfinished(connection, this.experiment_id)
        return
    record_metrics(connection, this.id, import_figures(connection, this.id))
    digest = import_hash(connection, this.id)
    finish_round(connection, this.id, state="done", error=None, policy=_policy(policies), dataset_hash=digest)
    move_head(connection, this.experiment_id, this.parent_id, this.id, "advanced")


def _groups(new: Sequence[Matched]) -> list[list[Matched]]:
    by_task = defaultdict(list)
    for one in new:
        by_task[one.task.name, one.task.content_hash].append(one)
    return [
        members[start : start + LARGEST_GROUP]
        for _, members in sorted(by_task.items())
        for start in range(0, len(members), LARGEST_GROUP)
    ]


def _without_reward(one: Matched, outcome: object) -> LeftOut:
    cause = "Another trajectory of its group got no reward." if isinstance(outcome, Trajectory) else outcome
    return LeftOut(one.recording.file, one.recording.place, f"{one.task.name}: {masked(cause)}")


def _fill_round(
    this: Round, writer: Writer, new: Sequence[Matched], index: TaskIndex, workers: int
) -> list[LeftOut]:
    """Runs and stores the trajectories a group at a time, closes the round, and returns those that failed."""
    assert isinstance(this.recipe, DepGPORecipe)
    with reading() as connection:
        rerunner = Rerunner(this.recipe, round_images(connection, this.id), workers)
    failed = []
    with (
        closing(rerunner.run(_groups(new))) as groups,
        progress("Trajectories run again", len(new)) as advance,
    ):
        for group in groups:
            ran = [(one, outcome) for one, outcome in group if isinstance(outcome, Trajectory)]
            if len(ran) < len(group):  # Advantages compare a whole group, so none of it is stored.
                failed += [_without_reward(one, outcome) for one, outcome in group]
            else:
                with _commit(writer) as connection:
                    source_id = register_source(connection, "tasks", index.identity, index.folder)
                    write_round_images(connection, this.id, rerunner.images)
                    store_imported_group(connection, this, source_id, ran)
            advance(len(group))
    with _commit(writer) as connection:
        _close_round(connection, this)
    return failed
