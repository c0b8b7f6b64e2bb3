"""`lineal why --chain`. It is loaded for every `why`, so it imports the rest only when it runs."""

import click

from lineal.cli.output import json_option, print_json


@click.command("why")
@click.option("--chain", "chain_id", type=int, required=True, metavar="ID", help="Show this RC-OPD chain.")
@json_option
def why_command(chain_id: int, as_json: bool) -> None:
    """Show an attempt at a problem, its diagnoses and repairs, and the tokens that were taught.

    The view chain_provenance lists chains.
    """
    from lineal.cli.rcopd.why_view import print_story
    from lineal.lineage.rcopd.why import load_chain

    (print_json if as_json else print_story)(load_chain(chain_id))
