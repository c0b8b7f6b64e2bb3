"""The `lineal` command. Subcommands load on use, so that `--help` needs none of their imports."""

import importlib
import logging
import os
import signal
import sys
import threading
from typing import Any

import click
from click.shell_completion import CompletionItem

from lineal.cli.completion import add_completion
from lineal.cli.variants import Variants
from lineal.methods.errors import InputError, LinealError
from lineal.methods.garbage import collect_less
from lineal.methods.registry import built_in_methods
from lineal.workspace.console import console_notes, plain
from lineal.workspace.settings import masked

# By section of --help, then by name: the command's module within `lineal`, and its line.
# A method declares its own commands: see `lineal.methods.registry`.
COMMANDS = {
    "Train": {
        "init": ("cli.housekeeping", "Write a commented recipe to start from."),
        "run": ("cli.run", "Create or continue an experiment."),
        "status": ("cli.status", "List experiments, or show one's rounds and metrics."),
        "schedule": ("cli.schedule", "Add a round at each tick of a clock; list or remove schedules."),
        "rollback": ("cli.fork", "Make an earlier round the head."),
        "fork": ("cli.fork", "Start an experiment from a round of another."),
        "compare": ("cli.compare", "Compare two recipes, and their results item by item."),
        "sweep": ("cli.sweep", "Run a grid of settings under several seeds, and compare them."),
    },
    "Look after experiments": {
        "logs": ("cli.housekeeping", "Print or follow an experiment's log."),
        "stop": ("cli.housekeeping", "Interrupt a running round, so that it can resume."),
        "note": ("cli.housekeeping", "Set an experiment's note."),
        "tag": ("cli.housekeeping", "Add or remove an experiment's tags."),
        "rename": ("cli.housekeeping", "Give an experiment another name."),
        "delete": ("cli.housekeeping", "Delete an experiment, except what its forks inherit."),
    },
    "Ask where it came from": {
        "replay": ("cli.replay", "Recompute stored decisions, or see what a setting would change."),
        "impact": ("cli.impact", "Follow a source, task or phrase to the checkpoints that inherit it."),
        "ui": ("web.app", "Browse experiments, examples and trajectories as web pages."),
        "sql": ("cli.sql", "Run a read-only query, or open psql."),
    },
    "Use a checkpoint": {
        "export": ("cli.export", "Write out a checkpoint, or what it was trained on."),
    },
    "Check inputs": {},
    "Workspace": {
        "up": ("cli.services", "Start the servers, the worker and the web pages."),
        "down": ("cli.services", "Stop everything that this workspace started."),
        "doctor": ("cli.services", "Say what is missing, and how to get it."),
        "workspace": ("cli.workspace", "Back up, restore, verify, prune, mirror or migrate."),
        "env": ("cli.services", "Print shell exports for the prefect and mlflow commands."),
        "completion": ("cli.completion", "Print the script for a shell's tab completion."),
    },
}


def _sections() -> dict[str, dict[str, list[tuple[str, str]]]]:
    """All commands, each with its declarations. Within a section, those of the methods come first."""
    sections: dict[str, dict[str, list[tuple[str, str]]]] = {title: {} for title in COMMANDS}
    for declared in [*(method.commands for method in built_in_methods().values()), COMMANDS]:
        for title, commands in declared.items():
            for name, declaration in commands.items():
                sections.setdefault(title, {}).setdefault(name, []).append(declaration)
    return sections


def _load(module: str, name: str) -> click.Command:
    items = vars(importlib.import_module(f"lineal.{module}")).values()
    command = next(item for item in items if isinstance(item, click.Command) and item.name == name)
    add_completion(command)
    return command


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for section in _sections().values() for name in section]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for section in _sections().values():
            if cmd_name in section:
                found = [_load(module, cmd_name) for module, _ in section[cmd_name]]
                return Variants(found) if len(found) > 1 else found[0]
        return None

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """Click's own would import every command for its help."""
        lines = {
            name: declared[0][1] for section in _sections().values() for name, declared in section.items()
        }
        names = [
            CompletionItem(name, help=line) for name, line in lines.items() if name.startswith(incomplete)
        ]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in _sections().items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:9}", line) for name in section for _, line in section[name]])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except LinealError as error:
            click.echo(f"Error: {plain(masked(error))}", err=True)
            ctx.exit(2 if isinstance(error, InputError) else 1)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="lineal")
def lineal() -> None:
    """Post-training that aims the learning signal at the steps that mattered, and keeps the proof.

    State lives in the workspace: $LINEAL_HOME, or ./.lineal.
    """


def main() -> None:
    collect_less()
    logging.raiseExceptions = False  # Otherwise Prefect reports each log batch that it cannot send.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Wind down as on Ctrl-C.
    try:
        with console_notes():
            lineal(prog_name="lineal")
    except SystemExit as end:
        if "prefect" in sys.modules:  # At exit it sends its queued events, for minutes if its server is gone.
            timer = threading.Timer(5 if end.code else 60, os._exit, [end.code or 0])
            timer.daemon = True
            timer.start()
        raise


if __name__ == "__main__":
    main()
