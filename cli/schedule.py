"""`lineal schedule`."""

import click

from lineal.cli.output import console, json_option, print_json, print_result, say, table
from lineal.methods.errors import InputError


def _list(experiment: str | None, as_json: bool) -> None:
    from lineal.flows.schedule import schedules
    from lineal.lineage.status import experiment_status

    if experiment:
        experiment_status(experiment)  # A misspelt name is an error, not an empty list.
    found = [one for one in schedules() if experiment in (None, one.experiment)]
    if as_json:
        print_json(found)
    elif not found:
        say(
            f"There is no schedule. Make one with `lineal schedule {experiment or 'EXP'} --cron '0 3 * * *'`."
        )
    else:
        states = ("active", "paused")
        rows = [
            (s.experiment, s.cron, s.timezone, states[s.paused], s.pool, s.head, s.last_round, s.last_event)
            for s in found
        ]
        columns = ["experiment", "cron", "zone", "state", "pool", "head", "last round", "latest"]
        console.print(table(columns, rows))


@click.command("schedule")
@click.argument("experiment", required=False)
@click.option("--cron", metavar="EXPR", help="When to tick, such as '0 3 * * *'. A sixth field is seconds.")
@click.option("--timezone", default="UTC", show_default=True, help="The zone that --cron is read in.")
@click.option(
    "--rounds", type=click.IntRange(min=0), metavar="N", help="Set the last round, where it pauses."
)
@click.option(
    "--no-worker", is_flag=True, help="Start no worker here, since another machine runs the rounds."
)
@click.option("--pool", metavar="NAME", help="Leave the rounds to the workers of this Prefect work pool.")
@click.option("--list", "listing", is_flag=True, help="List schedules. This is the default without --cron.")
@click.option("--pause", is_flag=True, help="Start no further round. One that has begun goes on.")
@click.option("--resume", is_flag=True, help="Let a paused schedule tick again.")
@click.option("--remove", is_flag=True, help="Remove the experiment's schedule.")
@json_option
def schedule_command(
    experiment: str | None,
    cron: str | None,
    timezone: str,
    rounds: int | None,
    no_worker: bool,
    pool: str | None,
    listing: bool,
    pause: bool,
    resume: bool,
    remove: bool,
    as_json: bool,
) -> None:
    """Add one round to EXPERIMENT at each tick of --cron. A schedule can be changed while a round runs."""
    if (cron is not None) + listing + pause + resume + remove > 1:
        raise InputError("Give only one of --cron, --list, --pause, --resume and --remove.")
    if cron is None and not resume and rounds is not None:
        raise InputError("--rounds goes with --cron or --resume.")
    if cron is None and pool is not None:
        raise InputError("--pool goes with --cron.")
    if cron is None and not (pause or resume or remove):
        _list(experiment, as_json)
        return
    if experiment is None:
        raise InputError("Name the experiment, as in `lineal schedule EXP --cron '0 3 * * *'`.")
    from lineal.flows.schedule import pause_schedule, resume_schedule, schedule, unschedule

    if remove:
        unschedule(experiment)
        print_result({"removed": experiment}, f"The schedule of {experiment} is removed.", as_json)
        return
    if cron is not None:
        made = schedule(experiment, cron, rounds=rounds, timezone=timezone, worker=not no_worker, pool=pool)
    elif resume:
        made = resume_schedule(experiment, rounds=rounds, worker=not no_worker)
    else:
        made = pause_schedule(experiment)
    doing = "is paused" if made.paused else f"adds a round at each tick, up to round {made.last_round}"
    terms = f"{made.cron}, {made.timezone}, pool {made.pool}"
    print_result(made, f"The schedule of {experiment} ({terms}) {doing}.", as_json)
