"""Reads the passing trajectories of a stored experiment as demonstrations, in any agent's format."""

import functools
import logging
from dataclasses import dataclass
from pathlib import Path

from lineal.db.experiments import present_name
from lineal.db.rounds import branch, round_on_branch
from lineal.environments.terminal.demonstration_files import DemonstrationRecord
from lineal.environments.terminal.transcripts.actions import read_transcript
from lineal.environments.terminal.transcripts.conversations import conversations
from lineal.lineage.method import extras_of
from lineal.methods.errors import InputError
from lineal.methods.hashing import content_hash
from lineal.methods.policy.agents import Agent
from lineal.workspace.database import has_database, reading

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PassedRecord(DemonstrationRecord):
    trajectory_id: int
    task_sha256: str


def named_experiment(name: str) -> str:
    """The present name of the experiment that a recipe names."""
    if not has_database():
        raise InputError(f"warm_start.experiments names {name!r}, but this workspace has no experiments.")
    with reading() as connection:
        if (found := present_name(connection, name)) != name:
            _say_renamed(name, found)
    return found


@functools.cache
def _say_renamed(old: str, new: str) -> None:
    log.warning("warm_start.experiments names %s, which has been renamed. The warm start uses %s.", old, new)


def read_experiment(name: str, agent: Agent) -> list[PassedRecord]:
    """The order depends only on content, and not on when an endpoint answered. Raises if none is usable."""
    records = []
    with reading() as connection:
        for stored in branch(connection, round_on_branch(connection, name).id):
            method = extras_of(stored.recipe, "give demonstrations", "passed_attempts")
            for key, task, document in method.passed_attempts(connection, stored):
                place = f"trajectory {key}"
                try:
                    [messages] = conversations(read_transcript(document, Path()), agent)
                    records.append(PassedRecord(place, messages, trajectory_id=key, task_sha256=task))
                except InputError as error:
                    records.append(PassedRecord(place, (), str(error), trajectory_id=key, task_sha256=task))
    if not any(record.messages for record in records):
        cause = f" {records[0].place}: {records[0].problem}" if records else ""
        raise InputError(f"The experiment {name} has no passing trajectory to learn from.{cause}")
    return sorted(records, key=lambda record: (record.task_sha256, content_hash(record.messages)))
