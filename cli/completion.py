"""`lineal completion`, and what the shell offers for a command's arguments."""

from contextlib import suppress

import click
from click.shell_completion import CompletionItem, get_completion_class

from lineal.methods.errors import LinealError


def _experiments() -> list[CompletionItem]:
    """A key press must start no server and migrate nothing, so a stopped workspace has no names."""
    from sqlalchemy import exc

    from lineal.db.rounds import experiment_names
    from lineal.workspace.daemons import Daemon
    from lineal.workspace.database import connect
    from lineal.workspace.settings import current_workspace

    workspace = current_workspace()
    if workspace.database_url or Daemon(workspace, "postgres").process():
        with suppress(LinealError, exc.DBAPIError), connect(workspace).connect() as connection:
            connection.detach()
            return [*map(CompletionItem, experiment_names(connection))]
    return []


def _recipes() -> list[CompletionItem]:
    from lineal.recipes.files import shipped_recipes

    return [*map(CompletionItem, shipped_recipes())]


_OFFERS = {
    **dict.fromkeys(("experiment", "reference", "checkpoint", "name", "a", "b"), _experiments),
    **dict.fromkeys(("recipe", "extends"), _recipes),
}


class _Completed(click.types.StringParamType):
    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        offer = _OFFERS.get(param.name or "")
        found = [item for item in (offer() if offer else ()) if item.value.startswith(incomplete)]
        return found if found or offer is _experiments else [CompletionItem(incomplete, type="file")]


def add_completion(command: click.Command) -> None:
    """Lets the command's text parameters complete by their names. Those of any other name complete files."""
    for parameter in command.params:
        if parameter.type is click.STRING:
            parameter.type = _Completed()
    for inner in command.commands.values() if isinstance(command, click.Group) else ():
        add_completion(inner)


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion_command(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands, options, recipes and experiments in SHELL.

    For bash, add this to ~/.bashrc: eval "$(lineal completion bash)"
    """
    kind = get_completion_class(shell)
    assert kind is not None
    click.echo(kind(ctx.find_root().command, {}, "lineal", "_LINEAL_COMPLETE").source())
