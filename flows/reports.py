"""What a round leaves in Prefect when it ends: a report, and an event for automations."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from prefect.events import emit_event
from sqlalchemy import Connection, Row

from lineal.db.metrics import read_metrics
from lineal.db.overview import training_runs_of
from lineal.db.rounds import Round, get_round, round_notes
from lineal.flows.flow_runs import WatchedRun, cause_of, was_asked_for
from lineal.flows.markdown import MOST_CHARACTERS, document, link, literal, table
from lineal.flows.method import Funnel
from lineal.flows.session import experiment_tag
from lineal.methods.statistics import Estimate
from lineal.workspace.database import reading
from lineal.workspace.services import lasting_address
from lineal.workspace.settings import masked

FunnelReader = Callable[[Connection, int], Funnel]
_EVENTS = {"done": "finished", "gated": "gated"}
"""By the state of a round that has reached its end."""
_announced: ContextVar[set[str]] = ContextVar("announced")


def report_key(experiment: Row[Any], kind: str) -> str:
    """Prefect lists the artifacts that share a key as its versions. A key has few kinds of character."""
    words = experiment_tag(experiment).removeprefix("lineal:").lower()
    return re.sub("[^a-z0-9]", "-", f"{words}-{kind}")


def _figure(value: float | None) -> str:
    return "" if value is None else format(value, ",.0f" if abs(value) >= 1000 else ".4g")


def metrics_table(metrics: Mapping[str, Estimate]) -> str:
    return table(
        ("Metric", "Value", "Low", "High", "Items"),
        (
            (literal(name), *map(_figure, (one.value, one.low, one.high, one.count or None)))
            for name, one in metrics.items()
        ),
    )


def _funnel_table(funnel: Funnel) -> str:
    return table(
        ("Funnel", "Outcome", "Count", "Share"),
        (
            (literal(things), literal(outcome), f"{count:,}", f"{count / sum(counts.values()):.1%}")
            for things, counts in funnel.items()
            for outcome, count in counts.items()
            if count
        ),
    )


def round_link(round_id: int) -> str | None:
    address = lasting_address("lineage")
    return address and link("The round in Lineal's browser", f"{address}/rounds/{round_id}")


def _links(connection: Connection, this: Round) -> str:
    runs = [run for run in training_runs_of(connection, [this.id]) if run.mlflow_run_id]
    address = lasting_address("mlflow") if runs else None
    lines = [round_link(this.id) or f"Round id {this.id} in Lineal's browser"]
    for run in runs:
        shown = link("MLflow", f"{address}/#/runs/{run.mlflow_run_id}") if address else "MLflow"
        lines.append(f"{shown}: the training run {literal(run.name)}, {literal(run.mlflow_run_id)}")
    return "\n".join(f"- {line}" for line in lines)


def _outcome(this: Round) -> str:
    if this.state == "done":
        return f"Finished: {literal(this.label)}."
    if this.state == "gated":
        return f"Gated, so the head stays: {literal(this.error)}"
    if this.state == "abandoned":
        return "Nothing was stored."
    return f"Stopped, and can resume: {literal(this.error or this.state)}"


def _round_report(title: str, round_id: int, funnel: FunnelReader | None) -> str:
    with reading() as connection:
        this = get_round(connection, round_id)
        return document(
            f"## {literal(title)}",
            _outcome(this),
            *map(literal, round_notes(connection, round_id)),
            _links(connection, this),
            metrics_table(dict(sorted(read_metrics(connection, [round_id])[round_id].items()))),
            _funnel_table(funnel(connection, round_id) if funnel else {}),
        )


def report_round(
    watched: WatchedRun, experiment: Row[Any], round_id: int, funnel: FunnelReader | None, *, finished: bool
) -> None:
    key = report_key(experiment, "rounds")
    watched.report(key, lambda: _round_report(watched.title, round_id, funnel), finished=finished)


def announce(
    experiment: str,
    number: int | None,
    error: BaseException | None,
    round_id: int | None = None,
    watched: WatchedRun | None = None,
) -> None:
    """Sends the event of a round's end, in the background. A round that could not open has no id.

    The stored state decides, since an error may come after the round has reached its end.
    """
    kind = "finished" if error is None else "stopped" if was_asked_for(error) else "failed"
    cause = error and cause_of(error)
    payload: dict[str, Any] = {"experiment": experiment, "round": number, "round_id": round_id}
    payload |= {"attempt": None, "label": None, "metrics": {}}
    if round_id:
        with suppress(Exception), reading() as connection:  # The database may be what failed.
            this = get_round(connection, round_id)
            if this.state in _EVENTS:
                kind = _EVENTS[this.state]
                cause = this.error
            metrics = read_metrics(connection, [round_id])[round_id]
            values = {name: one.value for name, one in metrics.items() if one.value is not None}
            finite = {name: value for name, value in values.items() if math.isfinite(value)}
            payload |= {"attempt": this.attempt, "label": this.label, "metrics": finite}
    related = []
    if watched and watched.id:
        run = {
            "prefect.resource.id": f"prefect.flow-run.{watched.id}",
            "prefect.resource.name": watched.title,
        }
        related.append({**run, "prefect.resource.role": "flow-run"})
    resource = {"prefect.resource.id": f"lineal.experiment.{experiment}", "prefect.resource.name": experiment}
    payload["cause"] = cause and masked(cause)[:MOST_CHARACTERS]
    _announced.get(set()).add(kind)
    with suppress(Exception):  # A method may have more metrics than an event holds.
        emit_event(f"lineal.round.{kind}", resource, related=related, payload=payload)


@contextmanager
def announcing_failure(experiment: str) -> Iterator[None]:
    """For a run that no one watches: announces an error of this block that no round's event has told of."""
    kinds: set[str] = set()
    token = _announced.set(kinds)
    try:
        yield
    except Exception as error:
        if kinds <= {"finished"} and not was_asked_for(error.__context__ or error):
            announce(experiment, None, error)
        raise
    finally:
        _announced.reset(token)
