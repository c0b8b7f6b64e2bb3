"""`lineal impact`."""

from typing import TYPE_CHECKING

import click

from lineal.cli.output import console, json_option, print_json, say, table
from lineal.methods.errors import InputError, RunError

if TYPE_CHECKING:
    from lineal.lineage.impact import Impact, LeakCheck

_IDS = 5
_LEAKS = 50


def _show_impact(found: "Impact") -> None:
    if found.not_searched:
        say(f"Not searched, since their method cannot be: {', '.join(found.not_searched)}.")
    if not found.uses:
        say("No training data matches, so no checkpoint is affected.")
        return
    uses = [
        (
            use.experiment,
            use.round_number,
            use.round_id,
            f"{use.count:,} {use.what}",
            ", ".join(map(str, use.ids[:_IDS])) + ", …" * (use.count > _IDS),
        )
        for use in found.uses
    ]
    console.print(table(["experiment", "round", "round id", "what", "ids"], uses, "Training data"))
    heirs = [
        (
            item.experiment,
            item.label,
            item.checkpoint_id,
            "trained on it" if item.direct else "inherits it",
            ", ".join(item.head_of),
        )
        for item in found.checkpoints
    ]
    console.print(table(["experiment", "checkpoint", "id", "how", "head of"], heirs, "Checkpoints"))
    say("To train without it, see the --exclude options of `lineal fork`.")


def _show_leaks(check: "LeakCheck") -> None:
    if check.leaks:
        rows = [(leak.item, leak.table, leak.row_id, leak.round_id) for leak in check.leaked[:_LEAKS]]
        console.print(table(["evaluated on", "table", "id", "round id"], rows, "Leaks"))
    elif check.evaluated:
        say(
            f"None of {check.evaluated:,} evaluation positions or tasks reached the training data of "
            f"{check.label} or its ancestors (rounds 0 to {check.rounds - 1})."
        )
    else:
        say(f"{check.label} and its ancestors were evaluated on nothing, so there is nothing to check.")


@click.command("impact")
@click.argument("experiment", required=False)
@click.option("--source", "sources", multiple=True, metavar="FILE", help="A source's file, name or hash.")
@click.option(
    "--game",
    "--puzzle",
    "--task",
    "--problem",
    "records",
    multiple=True,
    metavar="ID",
    help="A game's or puzzle's id, or a task's or problem's name.",
)
@click.option(
    "--phrase",
    "phrases",
    multiple=True,
    metavar="TEXT",
    help="Words in an explanation or problem, in any case.",
)
@click.option(
    "--leaks", is_flag=True, help="Check that nothing evaluated on was trained on. Takes EXP[@LABEL]."
)
@json_option
def impact_command(experiment: str | None, leaks: bool, as_json: bool, **asked: tuple[str, ...]) -> None:
    """Show the training data that something produced, and every checkpoint that inherits it.

    Without EXPERIMENT, all are searched. Options may be repeated, and data that matches any of them counts.
    """
    from lineal.lineage.impact import check_leaks, impact

    if not leaks:
        (print_json if as_json else _show_impact)(impact(experiment, **asked))
        return
    if experiment is None or any(asked.values()):
        raise InputError("--leaks takes an experiment and nothing else: lineal impact EXP --leaks.")
    check = check_leaks(experiment)
    (print_json if as_json else _show_leaks)(check)
    if check.leaks:
        raise RunError(f"Rows of training data that hold an evaluation position or task: {check.leaks:,}.")
