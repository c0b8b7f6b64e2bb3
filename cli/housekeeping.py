"""`lineal init`, `logs`, `stop`, `note`, `tag`, `rename` and `delete`."""

import shlex
from typing import TYPE_CHECKING

import click

from lineal.cli.output import json_option, print_json, print_result, say
from lineal.methods.errors import InputError

if TYPE_CHECKING:
    from lineal.flows.delete import Deleted


@click.command("init")
@click.argument("path", default="recipe.toml")
@click.option("--extends", metavar="RECIPE", help="The shipped recipe to start from. By default the demo's.")
@json_option
def init_command(path: str, extends: str | None, as_json: bool) -> None:
    """Write a commented recipe to the new file PATH, which is recipe.toml by default."""
    from lineal.recipes.starter import init

    written = init(path, extends=extends)
    words = f"Wrote {written}. Edit it, and check it with: lineal run {shlex.quote(str(written))} --dry-run"
    print_result({"path": written}, words, as_json)


@click.command("logs")
@click.argument("experiment")
@click.option("--follow", "-f", is_flag=True, help="Go on printing new lines until the run ends.")
@click.option("--last", "-n", type=click.IntRange(min=0), metavar="N", help="Start with the last N lines.")
@json_option
def logs_command(experiment: str, follow: bool, last: int | None, as_json: bool) -> None:
    """Print EXPERIMENT's events and what its runs said, scheduled ones too. Times are local."""
    from lineal.lineage.logs import logs

    if follow and as_json:
        raise InputError("--json prints one value, so it cannot follow. Give only one of the two.")
    lines = logs(experiment, last=last, follow=follow)
    if as_json:
        print_json(list(lines))
        return
    for line in lines:
        message = line.message.replace("\n", "\n    ")
        words = f"{line.at.astimezone():%Y-%m-%d %H:%M:%S}  {line.kind:15} {message}".rstrip()
        style = {"info": "", "warning": "yellow", "error": "red"}.get(line.kind, "bold")
        say(f"{words} ({line.actor})" if line.actor else words, style)


@click.command("stop")
@click.argument("experiment")
@json_option
def stop_command(experiment: str, as_json: bool) -> None:
    """Interrupt what is running on EXPERIMENT, on any host, and pause its schedule. The round can resume."""
    from lineal.flows.stop import stop
    from lineal.lineage.status import experiment_status

    done = stop(experiment)
    words = [f"Stopped {done.stopped}." if done.stopped else f"Nothing was running on {experiment}."]
    if done.schedule_paused:
        words.append(f"Its schedule is paused until `lineal schedule {experiment} --resume`.")
    if next_step := experiment_status(experiment).next_step:
        words.append(next_step)
    print_result(done, "\n".join(words), as_json)


@click.command("note")
@click.argument("experiment")
@click.argument("text")
@json_option
def note_command(experiment: str, text: str, as_json: bool) -> None:
    """Make TEXT the note that `status` shows for EXPERIMENT. An empty TEXT removes the note."""
    from lineal.lineage.notes import note

    status = note(experiment, text)
    print_result(status, f"The note of {experiment} is {'stored' if status.note else 'removed'}.", as_json)


@click.command("tag")
@click.argument("experiment")
@click.argument("tags", nargs=-1, required=True)
@click.option("--remove", is_flag=True, help="Take these tags off.")
@json_option
def tag_command(experiment: str, tags: tuple[str, ...], remove: bool, as_json: bool) -> None:
    """Add TAGS to EXPERIMENT. `lineal status --tag TAG` lists the experiments that have one."""
    from lineal.lineage.notes import tag

    status = tag(experiment, tags, remove=remove)
    print_result(status, f"The tags of {experiment}: {', '.join(status.tags) or 'none'}.", as_json)


@click.command("rename")
@click.argument("experiment")
@click.argument("new")
@json_option
def rename_command(experiment: str, new: str, as_json: bool) -> None:
    """Give EXPERIMENT the name NEW, also in MLflow and in its schedule."""
    from lineal.flows.rename import rename

    print_result(
        rename(experiment, new),
        f"{experiment} is now {new}. Give `lineal run` the option --name {new} from now on.",
        as_json,
    )


def _described(deleted: "Deleted") -> str:
    from lineal.workspace.pruning import in_units

    tables = ", ".join(f"{table} {count:,}" for table, count in deleted.rows.items())
    lines = [
        f"{'This would delete' if deleted.dry_run else 'Deleted'} {deleted.experiment}:",
        f"  Rows: {sum(deleted.rows.values()):,} ({tables or 'they were deleted earlier'})",
        f"  Files: {deleted.files:,} ({in_units(deleted.bytes)})",
        f"  MLflow runs: {deleted.mlflow_runs:,}",
        f"  Prefect flow runs: {deleted.flow_runs:,}",
        *(["  Its schedule"] if deleted.schedule else []),
    ]
    for heir, numbers in deleted.kept.items():
        lines.append(
            f"Kept for its fork {heir}: round{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}."
        )
    return "\n".join(lines)


@click.command("delete")
@click.argument("experiment")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@click.option("--dry-run", is_flag=True, help="Say what would go, and change nothing.")
@json_option
def delete_command(experiment: str, yes: bool, dry_run: bool, as_json: bool) -> None:
    """Delete EXPERIMENT's rows, checkpoints, MLflow runs and schedule for good.

    What a fork inherits stays, and becomes that fork's. If it is interrupted, run it again.
    """
    from lineal.flows.delete import delete

    if not (yes or dry_run):
        click.echo(_described(delete(experiment, dry_run=True)), err=True)
        click.confirm("This cannot be undone. Delete it?", abort=True, err=True)
    deleted = delete(experiment, dry_run=dry_run)
    print_result(deleted, _described(deleted) if yes or dry_run else f"Deleted {experiment}.", as_json)
