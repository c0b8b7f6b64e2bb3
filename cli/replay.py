"""`lineal replay`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from lineal.cli.output import console, json_option, print_json, say, set_option, table
from lineal.methods.errors import RunError

if TYPE_CHECKING:
    from lineal.lineage.method import Difference
    from lineal.lineage.replay import Replay

_WIDEST = 60


def _cells(stored: Any, recomputed: Any) -> list[str]:
    """The two values as table cells. Long texts are cut to the place where they first differ."""
    texts = [" ".join(str(value).split()) for value in (stored, recomputed)]
    same = next((at for at, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), min(map(len, texts)))
    start = max(0, same - 20) if max(map(len, texts)) > _WIDEST else 0
    return [
        "…" * bool(start) + text[start:][:_WIDEST] + "…" * (len(text) > start + _WIDEST) for text in texts
    ]


def _show_rows(found: Sequence["Difference"], title: str, heading: str, most: int) -> None:
    rows = [
        (item.table, item.row_id, item.column, *_cells(item.stored, item.recomputed)) for item in found[:most]
    ]
    if rows:
        console.print(table(["table", "id", "column", "stored", heading], rows, title))
    if len(found) > most:
        say(f"These are the first {most}; --json lists more.")


def _show(report: "Replay") -> None:
    counts = ["checked", "mismatches", *(["changed", "needs_evidence"] if report.settings else [])]
    rows = [
        (item.number, item.id, item.state, *(f"{getattr(item, n):,}" for n in counts))
        for item in report.rounds
    ]
    console.print(
        table(["round", "id", "state", *(n.replace("_", " ") for n in counts)], rows, report.experiment)
    )
    _show_rows(report.mismatched, "Mismatches", "recomputed", 50)
    if report.outcomes:
        console.print(table(["outcome", "cases"], report.outcomes.items(), "What would change"))
    _show_rows(report.changes, "Rows that would change", "would be", 10)
    say(f"{report.checked:,} rows checked, {report.mismatches:,} mismatches.")
    if report.settings:
        say(
            f"{report.changed:,} rows would change, and {report.needs_evidence:,} cases would need new "
            "evidence. Nothing was written."
        )


@click.command("replay")
@click.argument("experiment")
@click.option("--round", "round_number", type=int, metavar="N", help="Only this round of the head's branch.")
@click.option("--round-id", type=int, metavar="ID", help="Only this round, on any branch.")
@click.option("--merge", type=int, metavar="ID", help="Only this merge, with its root and children.")
@click.option("--trajectory", type=int, metavar="ID", help="Only this trajectory.")
@click.option("--unit", type=int, metavar="ID", help="Only this row, of the kind that the method replays.")
@click.option("--workers", type=int, metavar="N", help="The most processes. By default, one for each core.")
@set_option
@json_option
def replay_command(experiment: str, settings: tuple[str, ...], as_json: bool, **choice: int | None) -> None:
    """Recompute EXPERIMENT's stored decisions from their evidence, with no model, engine or sandbox.

    A row that does not follow is named, and the exit status is 1. With --set, show what that setting would
    have changed. Nothing is written.
    """
    from lineal.lineage.replay import replay
    from lineal.lineage.replay_workers import usable_cores
    from lineal.recipes.keys import parse_settings

    if choice["workers"] is None:  # A command has changed no rule in memory, so it can share any.
        choice["workers"] = usable_cores()
    report = replay(experiment, overrides=parse_settings(settings), **choice)
    (print_json if as_json else _show)(report)
    if report.mismatches and not settings:
        raise RunError(f"Stored rows that do not follow from their evidence: {report.mismatches:,}.")
