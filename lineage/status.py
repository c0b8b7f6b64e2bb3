"""The state of each experiment: its head, its rounds and their metrics."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from uuid import UUID

from sqlalchemy import Connection, Row

from lineal.db.activity import read_stage
from lineal.db.checkpoints import checkpoint_aliases
from lineal.db.locks import is_held
from lineal.db.metrics import read_metrics
from lineal.db.rounds import (
    EVALUATOR,
    UNFINISHED,
    Round,
    branch,
    experiment_names,
    get_experiment,
    measured_on,
    round_notes,
    rounds_of,
)
from lineal.db.ticks import schedule_state
from lineal.methods.registry import built_in_methods
from lineal.methods.statistics import Estimate
from lineal.workspace.database import has_database, reading


@dataclass(frozen=True)
class Head:
    id: int
    """The head round's id."""
    number: int
    label: str
    checkpoint_id: int | None
    """None for an import, whose `label` names its agents and models."""


@dataclass(frozen=True)
class RoundStatus:
    id: int
    number: int
    attempt: int
    state: str
    """As stored, except that a running round whose process is gone is `interrupted`."""
    label: str | None
    alias: str | None
    checkpoint_id: int | None
    dataset_hash: str | None
    prefect_flow_run_id: UUID | None
    inherited: bool
    error: str | None
    metrics: dict[str, Estimate]
    measured_on: list[str]
    notes: list[str]


@dataclass(frozen=True)
class RunningStage:
    name: str
    """What the run is counting, such as "Shards mined"."""
    done: int
    total: int | None
    rate: float | None
    """How many it has done in a second, on average. None until one is done."""
    seconds_left: float | None
    """For this stage, at that rate."""

    def in_words(self) -> str:
        parts = [f"{self.name}: {self.done:,}" + (f" of {self.total:,}" if self.total else "")]
        if rate := self.rate:
            seconds, unit = (
                (1, "a second") if rate >= 1 else (60, "a minute") if rate >= 1 / 60 else (3600, "an hour")
            )
            parts.append(f"{rate * seconds:,.1f} {unit}")
        if self.seconds_left is not None:
            parts.append(f"{timedelta(seconds=round(self.seconds_left))} left in this stage")
        return ", ".join(parts)


@dataclass(frozen=True)
class ExperimentStatus:
    name: str
    method: str
    head: Head | None
    """The round that the next one starts from. None until round 0 is done."""
    held_by: str | None
    """The process that is working on the experiment, if there is one."""
    rounds: list[RoundStatus]
    """The head's branch from round 0, then the unfinished round if there is one."""
    other_rounds: list[RoundStatus]
    """The rounds that were gated, abandoned or rolled back."""
    imported: bool
    """Whether its rounds hold imported or recorded trajectories, and so have no checkpoints."""
    recorded_by: str | None
    """The trainer or command that records it."""
    note: str
    tags: list[str]
    stage: RunningStage | None
    """Where a running round is. None between two stages."""
    next_step: str | None
    """What to do about a round that failed, was interrupted or was gated."""
    schedule: str | None
    """`active` or `paused`, as Lineal last left it. `schedules` asks Prefect itself."""

    def held_out_sets(self) -> list[str]:
        """Says in a sentence for each held-out set which rounds were measured on it."""
        measured = [item for item in self.rounds if item.measured_on]
        numbers: dict[str, list[str]] = {}
        for item in measured:
            numbers.setdefault("; ".join(item.measured_on), []).append(str(item.number))
        if len(numbers) == 1:
            return [f"Measured on {sets}." for sets in numbers]
        return [f"Round {', '.join(these)}: measured on {sets}." for sets, these in numbers.items()]


def _next_step(experiment: Row[Any], every: list[Round]) -> str | None:
    """For an experiment that nothing holds."""
    name = experiment.name
    last = max((item for item in every if item.experiment == name), key=lambda item: item.id, default=None)
    if last is None or experiment.recorded_by not in (None, EVALUATOR):
        return None
    run = f"`lineal run --name {name} --rounds {last.number}`"
    if last.state == "gated" and last.parent_id == experiment.head_id:
        return (
            f"Make another attempt at round {last.number} with {run}, or accept this one with "
            f"`lineal rollback {name} --to-id {last.id}`."
        )
    if last.state not in UNFINISHED:
        return None
    if experiment.imported:
        return f"Resume it with the same `{experiment.recorded_by or 'lineal import'}`."
    return (
        f"Resume round {last.number} with {run}, or give it up with `lineal rollback {name} --discard`. "
        f"`lineal logs {name}` shows how far it came."
    )


def _status(connection: Connection, name: str) -> ExperimentStatus:
    experiment = get_experiment(connection, name)
    along = branch(connection, experiment.head_id)
    every = rounds_of(connection, name)
    held = is_held(connection, experiment.id)
    figures = read_metrics(connection, [item.id for item in every])
    aliases = checkpoint_aliases(connection)

    def shown(item: Round) -> RoundStatus:
        return RoundStatus(
            id=item.id,
            number=item.number,
            attempt=item.attempt,
            state="interrupted" if item.state == "running" and not held else item.state,
            label=item.label,
            alias=aliases.get(item.checkpoint_id or 0),
            checkpoint_id=item.checkpoint_id,
            dataset_hash=item.dataset_hash,
            prefect_flow_run_id=item.prefect_flow_run_id,
            inherited=item.experiment != name,
            error=item.error,
            metrics=figures[item.id],
            measured_on=measured_on(connection, item.id),
            notes=round_notes(connection, item.id),
        )

    head = None
    if along:
        assert along[-1].label is not None
        head = Head(along[-1].id, along[-1].number, along[-1].label, along[-1].checkpoint_id)
    current = [*along, *(item for item in every if item.state in UNFINISHED)]
    others = [item for item in every if item not in current]
    holder = experiment.holder if held else None
    stage = read_stage(connection, experiment.id) if held else None
    return ExperimentStatus(
        name,
        experiment.method,
        head,
        holder,
        [*map(shown, current)],
        [*map(shown, others)],
        experiment.imported,
        experiment.recorded_by,
        note=experiment.note,
        tags=experiment.tags,
        stage=RunningStage(**stage._asdict()) if stage else None,
        next_step=None if held else _next_step(experiment, every),
        schedule=schedule_state(connection, experiment.id),
    )


def experiment_status(experiment: str) -> ExperimentStatus:
    """Gives an experiment's head, and its rounds with their metrics."""
    with reading() as connection:
        return _status(connection, experiment)


def all_experiments(*, tags: str | Iterable[str] = ()) -> list[ExperimentStatus]:
    """Gives the status of every experiment that has all these tags, oldest first."""
    if not has_database():
        return []
    with reading() as connection:
        names = experiment_names(connection, [tags] if isinstance(tags, str) else tags)
        return [_status(connection, name) for name in names]


def shown_metrics(name: str) -> dict[str, str]:
    """The metrics that sum up a round of this experiment, each with its format."""
    with reading() as connection:
        experiment = get_experiment(connection, name)
    if built_in := built_in_methods().get(experiment.method):
        return built_in.shown
    from lineal.recipes.loading import revise_recipe  # Recipes take longer to import than all else here.

    return revise_recipe(experiment.recipe).SHOWN
