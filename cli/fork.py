"""`lineal fork` and `lineal rollback`."""

from typing import Any

import click

from lineal.cli.output import json_option, print_json, say, set_option
from lineal.cli.status import show_status
from lineal.methods.errors import InputError


@click.command("fork")
@click.argument("experiment")
@click.argument("name", metavar="NEW")
@click.option("--at", type=int, metavar="N", help="The last round that they share. By default the head.")
@click.option("--at-id", type=int, metavar="ID", help="The same by id, on any branch.")
@set_option
@click.option(
    "--exclude-source",
    "exclude_sources",
    multiple=True,
    metavar="FILE",
    help="A source's file, name or hash.",
)
@click.option(
    "--exclude-game",
    "--exclude-puzzle",
    "--exclude-task",
    "--exclude-problem",
    "exclude_records",
    multiple=True,
    metavar="ID",
    help="A game's or puzzle's id, or a task's or problem's name.",
)
@click.option(
    "--exclude-phrase",
    "exclude_phrases",
    multiple=True,
    metavar="TEXT",
    help="Words in an explanation or problem.",
)
@json_option
def fork_command(
    experiment: str, name: str, settings: tuple[str, ...], as_json: bool, **options: Any
) -> None:
    """Make the experiment NEW, which shares EXPERIMENT's rounds up to --at and then goes its own way.

    With an exclusion, it starts before the first round that trained on it, and never trains on it itself.
    """
    from lineal.lineage.fork import fork
    from lineal.recipes.keys import parse_settings

    status = fork(experiment, name, overrides=parse_settings(settings), **options)
    if as_json:
        print_json(status)
    elif status.head:
        show_status(status)
        say(f"Continue it with: lineal run --name {name} --rounds {status.head.number + 1}")
    else:
        say(f"Start it with: lineal run --name {name}")


@click.command("rollback")
@click.argument("experiment")
@click.option("--to", type=int, metavar="N", help="The round's number on the head's branch.")
@click.option("--to-id", type=int, metavar="ID", help="A round's id, on any branch of the experiment.")
@click.option("--discard", is_flag=True, help="Only give up the unfinished round, and leave the head.")
@click.option("--wait", is_flag=True, help="If a run or tick holds the experiment, take the next turn.")
@click.option("--reason", default="", metavar="TEXT", help="Why. It is recorded, with who you are.")
@json_option
def rollback_command(
    experiment: str, to: int | None, to_id: int | None, discard: bool, wait: bool, reason: str, as_json: bool
) -> None:
    """Make a round the head of EXPERIMENT. Nothing is deleted, and the next run starts a new branch."""
    from lineal.lineage.rollback import rollback

    if to is None and to_id is None and not discard:
        raise InputError("Say where to: --to N, --to-id ID or --discard.")
    (print_json if as_json else show_status)(
        rollback(experiment, to=to, to_id=to_id, reason=reason, wait=wait)
    )
