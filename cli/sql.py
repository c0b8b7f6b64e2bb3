"""`lineal sql`."""

import os
import sys

import click

from lineal.cli.output import console, json_option, print_json, table


@click.command("sql")
@click.argument("statement", metavar="[QUERY]", required=False)
@json_option
def sql_command(statement: str | None, as_json: bool) -> None:
    """Run one read-only QUERY (- reads it from stdin). Without one, open psql, read-only too."""
    from lineal.lineage.queries import query
    from lineal.workspace.database import database, database_url
    from lineal.workspace.dumps import client_command
    from lineal.workspace.settings import current_workspace

    if statement is None:
        database()
        command, environment = client_command(current_workspace(), "psql", database_url(current_workspace()))
        os.execve(command[0], command, {**environment, "PGOPTIONS": "-c default_transaction_read_only=on"})
    result = query(sys.stdin.read() if statement == "-" else statement)
    if as_json:
        print_json(result.records())
    else:
        console.print(table(result.columns, result.rows))
