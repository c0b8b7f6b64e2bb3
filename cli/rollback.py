"""`lineal rollback`."""

import click

from lineal.cli.output import json_option, print_json
from lineal.cli.status import show_status
from lineal.methods.errors import InputError


@click.command("rollback")
@click.argument("experiment")
@click.option("--to", type=int, metavar="N", help="The round's number on the head's branch.")
@click.option("--to-id", type=int, metavar="ID", help="A round's id, on any branch of the experiment.")
@click.option("--discard", is_flag=True, help="Only give up the unfinished round, and leave the head.")
@json_option
def rollback_command(
    experiment: str, to: int | None, to_id: int | None, discard: bool, as_json: bool
) -> None:
    """Make a round the head of EXPERIMENT. Nothing is deleted, and the next run starts a new branch."""
    from lineal.lineage.rollback import rollback

    if to is None and to_id is None and not discard:
        raise InputError("Say where to: --to N, --to-id ID or --discard.")
    (print_json if as_json else show_status)(rollback(experiment, to=to, to_id=to_id))
