"""`lineal why`. Every method's variant is loaded to choose one, so this imports its own only when it runs."""

import click

from lineal.cli.output import json_option, print_json


@click.command("why")
@click.argument("example_id", type=int, required=False)
@click.option("--root", "root_id", type=int, metavar="ID", help="Show this root, kept or dropped.")
@json_option
def why_command(example_id: int | None, root_id: int | None, as_json: bool) -> None:
    """Show how a training example was derived, from its merge back to the file that it started in.

    The view example_provenance lists examples, and the table roots what was dropped too.
    """
    from lineal.cli.queen.why_view import print_derivation
    from lineal.lineage.queen.why import why

    (print_json if as_json else print_derivation)(why(example_id, root_id=root_id))
