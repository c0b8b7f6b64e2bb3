"""Works out which tasks and demonstrations `exclude.sources` and `exclude.records` stand for."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sqlalchemy import Connection

from lineal.db.policy.exclusions import (
    KnownTask,
    named_tasks,
    pin_demonstrations,
    pinned_demonstrations,
    stored_demonstrations,
    tasks_beside,
    tasks_of_round,
    write_source_tasks,
)
from lineal.db.policy.tasks import usable_tasks
from lineal.db.rounds import Round
from lineal.lineage.method import Asked, given_files
from lineal.lineage.policy.contents import (
    Texts,
    asked_of,
    demonstrations_in,
    tasks_in,
    texts_of,
    with_likeness,
)
from lineal.methods.hashing import content_hash
from lineal.recipes.base import Exclusions
from lineal.recipes.policy import TerminalRecipe


class ExcludedTasks:
    """Tells whether a task is excluded.

    It is if it has an excluded task's files. It also is if it has that task's instruction, unless that
    instruction is known to be shared with a task that is not excluded.
    """

    def __init__(self, connection: Connection, wanted: Exclusions) -> None:
        named = named_tasks(connection, wanted.sources, wanted.records)
        named += [task for path in given_files(wanted) if path.is_dir() for task in tasks_in(path)]
        self.named = [with_likeness(task) for task in named]
        self.instructions = {asked_of(task.instruction) for task in self.named} - {""}
        self._same = _identities(self.named)
        beside = tasks_beside(connection, {task.sha256 for task in named}) if named else []
        alike = [with_likeness(task) for task in beside if asked_of(task.instruction) in self.instructions]
        others = [task for task in alike if not _identities([task]) & self._same]
        self._others = _identities(others)
        told_apart = {task.sha256 for task in self.named if task.likeness}
        unsure = {asked_of(task.instruction) for task in self.named if task.sha256 not in told_apart}
        self._shared = {asked_of(task.instruction) for task in others} - unsure

    def covers(self, task: KnownTask) -> bool:
        if task.sha256 in self._same:
            return True
        if (instruction := asked_of(task.instruction)) not in self.instructions:
            return False
        identities = _identities([with_likeness(task)])
        return bool(identities & self._same) or not (instruction in self._shared or identities & self._others)


def _identities(found: Iterable[KnownTask]) -> set[str]:
    return {identity for task in found for identity in (task.sha256, task.likeness) if identity}


class ExcludedDemonstrations:
    """Tells whether a demonstration is excluded: it is in an excluded source, or shows an excluded task."""

    def __init__(
        self, connection: Connection, within: Round, wanted: Exclusions, more: Iterable[Texts] = ()
    ) -> None:
        recipe = within.recipe
        assert isinstance(recipe, TerminalRecipe)
        self._template = recipe.agent.task
        tasks = ExcludedTasks(connection, wanted)
        # An instruction that a remaining training task also has is no reason to drop a demonstration.
        given = tasks_of_round(connection, within.id)
        usable = (given[row.id] for row in usable_tasks(connection, within.id, "train"))
        remaining = {asked_of(task.instruction) for task in usable if not tasks.covers(task)}
        self._instructions = tasks.instructions - remaining
        self._replies: dict[str, set[tuple[str, ...]]] = defaultdict(set)
        stored = stored_demonstrations(connection, wanted.sources)
        excluded = [*more, *(texts_of(row.messages, row.template) for row in stored)]
        excluded += pinned_demonstrations(connection, wanted.sources)
        for _, found in _given_demonstrations(given_files(wanted), recipe):
            excluded += found
        for task, *replies in excluded:
            self._replies[task].add(tuple(replies))

    def covers(self, messages: Sequence[Mapping[str, Any]]) -> bool:
        """A copy may be cut short, or have its commands written in another agent's format."""
        shown = asked_of("\n".join(one["content"] for one in messages if one["role"] != "assistant"))
        task, *replies = texts_of(messages, self._template)
        return any(instruction.strip() in shown for instruction in self._instructions) or any(
            all(ours in theirs or theirs in ours for ours, theirs in zip(replies, known, strict=False))
            for known in self._replies.get(task, ())
        )


def _given_demonstrations(paths: Iterable[Path], recipe: TerminalRecipe) -> Iterator[tuple[str, list[Texts]]]:
    for path in paths:
        yield from demonstrations_in(path, recipe)


def pin_exclusions(connection: Connection, parent: Sequence[Round], asked: Asked) -> Exclusions:
    """Stores what the given files and folders hold, so that the exclusion outlasts them."""
    recipe = parent[-1].recipe
    assert isinstance(recipe, TerminalRecipe)
    hashes = list(asked.sources)
    for folder in filter(Path.is_dir, asked.files):
        found = tasks_in(folder)
        write_source_tasks(connection, found)
        hashes += [task.source_sha256 for task in found[:1]]
    for sha256, shown in _given_demonstrations(asked.files, recipe):
        pin_demonstrations(connection, sha256, shown)
        hashes.append(sha256)
    return asked.exclusions().model_copy(update={"sources": tuple(dict.fromkeys(hashes))})


def excluded_contents(connection: Connection, experiment_id: int, wanted: Exclusions) -> set[str]:
    """Pins the excluded demonstrations that only rounds hold. Identifies those, and the excluded tasks."""
    found = _identities(ExcludedTasks(connection, wanted).named)
    for sha256 in wanted.sources:
        pinned = [*map(tuple, pinned_demonstrations(connection, [sha256]))]
        read = {
            tuple(texts_of(row.messages, row.template)) for row in stored_demonstrations(connection, [sha256])
        }
        if new := sorted(read.difference(pinned)):
            pin_demonstrations(connection, sha256, [*pinned, *new])
        found |= {content_hash(texts) for texts in (*pinned, *new)}
    return found
