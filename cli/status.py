"""`lineal status`."""

import textwrap
from typing import TYPE_CHECKING

import click

from lineal.cli.output import console, json_option, print_json, say, table
from lineal.methods.errors import InputError
from lineal.methods.registry import suggested_recipe

if TYPE_CHECKING:
    from lineal.lineage.status import ExperimentStatus, RoundStatus
    from lineal.methods.statistics import Estimate


def _figure(estimate: "Estimate | None", form: str) -> str:
    if estimate is None or estimate.value is None:
        return ""
    if estimate.low is None or estimate.high is None or form != ".1%":
        return format(estimate.value, form)
    if abs(estimate.low + estimate.high - 2 * estimate.value) > 0.03:  # Near 0 or 1 it is lopsided.
        return f"{estimate.value:.1%} ({estimate.low * 100:.0f}–{estimate.high * 100:.0f})"
    return f"{estimate.value:.1%} ±{(estimate.high - estimate.low) * 50:.0f}"


def _name(item: "RoundStatus") -> str:
    return (item.label or "") + (f" ({item.alias})" if item.alias else "")


def _list(found: "list[ExperimentStatus]") -> None:
    rows = [
        {
            "experiment": item.name,
            "method": item.method,
            "head round": item.head and item.head.number,
            "checkpoint": item.head and item.head.label,
            "last round": item.rounds[-1].state if item.rounds else "new",
            "stage": item.stage and item.stage.in_words(),
            "schedule": item.schedule,
            "tags": ", ".join(item.tags),
            "note": textwrap.shorten(item.note, 60, placeholder="…"),
        }
        for item in found
    ]
    optional = ("stage", "schedule", "tags", "note")
    headings = [key for key in rows[0] if key not in optional or any(row[key] for row in rows)]
    console.print(table(headings, ([row[key] for key in headings] for row in rows)))


def show_status(status: "ExperimentStatus") -> None:
    from lineal.lineage.status import shown_metrics

    every = [*status.rounds, *status.other_rounds]
    shown = {
        name: form
        for name, form in shown_metrics(status.name).items()
        if any(name in r.metrics for r in every)
    }
    made = "policy" if status.recorded_by else "imported from" if status.imported else "checkpoint"
    headings = ["round", "id", made, "state", *(name.replace("_", " ") for name in shown)]

    def row(item: "RoundStatus") -> list[object]:
        state = "head" if status.head and status.head.id == item.id else item.state
        figures = [_figure(item.metrics.get(name), form) for name, form in shown.items()]
        return [item.number, item.id, _name(item), state, *figures]

    rows = [row(item) for item in status.rounds]
    latest = {name: figure for item in status.rounds for name, figure in item.metrics.items()}
    for baseline in sorted(
        {name.partition("/")[2].partition("/")[0] for name in latest if name.startswith("baseline/")}
    ):
        figures = [_figure(latest.get(f"baseline/{baseline}/{name}"), form) for name, form in shown.items()]
        rows.append(["", "", baseline.replace("_", " "), "", *figures])
    console.print(table(headings, rows, f"{status.name} ({status.method})"))
    if status.other_rounds:
        console.print(table(headings, map(row, status.other_rounds), "Off the head's branch"))
    for sentence in status.held_out_sets():
        say(sentence)
    for item in every:
        for note in item.notes:
            say(f"Round {item.number} (id {item.id}): {note}")
        if item.error and item.state != "abandoned":
            say(f"Round {item.number} (id {item.id}) is {item.state}: {item.error}")
    if status.held_by:
        say(f"Held by {status.held_by}.")
    if status.stage:
        say(f"{status.stage.in_words()}.")
    if status.next_step:
        say(status.next_step)
    if status.schedule:
        say(f"Its schedule is {status.schedule}.")
    if status.tags:
        say(f"Tags: {', '.join(status.tags)}")
    if status.note:
        say(f"Note: {status.note}")


@click.command("status")
@click.argument("experiment", required=False)
@click.option("--tag", "tags", multiple=True, help="List only experiments with this tag. May be repeated.")
@json_option
def status_command(experiment: str | None, tags: tuple[str, ...], as_json: bool) -> None:
    """List experiments, or show EXPERIMENT's rounds. Rates come with their 95% interval, in points."""
    from lineal.lineage.status import all_experiments, experiment_status

    if experiment is not None and tags:
        raise InputError("--tag chooses among all experiments, so leave out the name.")
    if experiment is not None:
        (print_json if as_json else show_status)(experiment_status(experiment))
    elif as_json:
        print_json(all_experiments(tags=tags))
    elif found := all_experiments(tags=tags):
        _list(found)
    elif tags:
        say(f"No experiment is tagged {' and '.join(tags)}.")
    else:
        say(f"No experiments yet. Try: lineal run {suggested_recipe()}")
