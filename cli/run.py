"""`lineal run`."""

from typing import Any

import click

from lineal.cli.output import console, json_option, print_json, say, set_option, table
from lineal.cli.status import show_status


def _show_plan(report: dict[str, Any]) -> None:
    from lineal.recipes.keys import flatten

    say(f"{report['experiment']} would run rounds: {', '.join(map(str, report['rounds'])) or 'none'}\n")
    console.print(table(["key", "value"], flatten(report["recipe"]).items(), "Recipe"))
    parts = [(item["role"], item["name"], item["identity"][:12]) for item in report["components"]]
    console.print(table(["role", "name", "identity"], parts, "Checked"))
    figures = [
        (key, f"{value:,}" if isinstance(value, int) else value)
        for key, value in flatten(report["estimate"]).items()
        if key not in ("devices.fits", "devices.advice")
    ]
    console.print(table(["what", "estimate"], figures, "Estimates"))
    if devices := report["estimate"].get("devices"):
        verdict = {True: "fits", False: "may not fit", None: "was not fully checked against"}[devices["fits"]]
        say(
            "\n".join(
                [f"At its longest sequences, the recipe {verdict} {devices['found']}.", *devices["advice"]]
            )
        )


@click.command("run")
@click.argument("recipe", required=False)
@click.option("--name", help="The experiment. By default the recipe's name.")
@click.option(
    "--rounds", type=int, metavar="N", help="Stop when the head is round N. By default the recipe's last."
)
@click.option("--games", multiple=True, metavar="FILE", help="A PGN file to draw positions from.")
@click.option("--puzzles", multiple=True, metavar="FILE", help="A Lichess puzzle CSV.")
@click.option("--positions", multiple=True, metavar="FILE", help="A list of FENs or EPD lines.")
@click.option("--tasks", multiple=True, metavar="DIR", help="A folder of terminal tasks.")
@click.option("--problems", multiple=True, metavar="FILE", help="Problems with answers, as JSONL or Parquet.")
@set_option
@click.option(
    "--keep-recipe", is_flag=True, help="Go on with the stored settings, though their file has changed."
)
@click.option("--dry-run", is_flag=True, help="Check the inputs, print the recipe and estimates, and stop.")
@json_option
def run_command(
    recipe: str | None,
    name: str | None,
    rounds: int | None,
    settings: tuple[str, ...],
    keep_recipe: bool,
    dry_run: bool,
    as_json: bool,
    **files: tuple[str, ...],
) -> None:
    """Create or continue an experiment from RECIPE, a shipped name or a TOML file.

    Run it again to go on where it stopped. Files and --set keys stay with the experiment, so
    `lineal run --name EXP --rounds N` is enough later on.
    """
    from lineal.flows import run
    from lineal.recipes.keys import parse_settings

    given: dict[str, Any] = {
        "name": name,
        "rounds": rounds,
        "files": files,
        "overrides": parse_settings(settings),
        "keep_recipe": keep_recipe,
    }
    if dry_run:
        (print_json if as_json else _show_plan)(run.plan(recipe, **given).report())
    else:
        (print_json if as_json else show_status)(run.run(recipe, **given))
