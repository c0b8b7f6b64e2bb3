"""`lineal sweep`."""

from typing import TYPE_CHECKING, Any

import click

from lineal.cli.output import console, json_option, print_json, say, set_option, table
from lineal.methods.errors import RunError

if TYPE_CHECKING:
    from lineal.flows.sweep import Sweep
    from lineal.methods.statistics import Estimate


def _cells(estimate: "Estimate | None", form: str) -> list[str]:
    if estimate is None or estimate.value is None:
        return ["", ""]
    interval = "" if estimate.low is None else f"{estimate.low:{form}} to {estimate.high:{form}}"
    return [format(estimate.value, form), interval]


def _show_arms(found: "Sweep") -> None:
    from lineal.recipes.grid import title

    rows = [[arm.name, title(arm.setting), arm.seed, arm.start, arm.state] for arm in found.arms]
    console.print(table(["experiment", "setting", "seed", "fork of", "state"], rows, f"Sweep {found.name}"))


def _show_results(found: "Sweep") -> None:
    from lineal.recipes.grid import shown

    first = found.results[0]
    rows = []
    for row in found.results:
        verdict = ", ".join([row.verdict, *row.marks])
        by_seed = " ".join("–" if value is None else f"{value:.3g}" for value in row.by_seed)
        figures = [_cells(row.mean, ".4g")[0], by_seed, *_cells(row.difference, "+z.3g")]
        items = row.difference and row.difference.count
        rows.append([*map(shown, row.setting.values()), *figures, items, verdict])
    headings = [*first.setting, "mean", "by seed", "difference", "95% interval", "items", "verdict"]
    console.print(table(headings, rows, f"Sweep {found.name}: {found.metric}"))
    for row in found.results:
        for name, sign in row.collapsed.items():
            say(f"{name} collapsed in {sign}.")
    for arm in found.failed:
        say(f"{arm.name} failed: {arm.error}")
    if first.verdict == "incomplete":
        say("The first setting is the baseline. To compare the others, put another value first.")
    elif any(row.verdict == "not paired" for row in found.results):
        say("A setting that is not paired has results for other held-out items than the first.")


@click.command("sweep")
@click.argument("recipe")
@click.option(
    "--grid",
    multiple=True,
    required=True,
    metavar="KEY=A,B",
    help="A recipe key and its values, of which the first is the baseline. May be repeated.",
)
@click.option("--seeds", type=int, default=3, show_default=True, help="How many seeds each setting gets.")
@click.option("--name", help="What the experiments' names start with. By default RECIPE-sweep.")
@set_option
@click.option("--jobs", type=int, default=1, show_default=True, help="How many arms run at a time.")
@click.option("--metric", help="What to compare. By default the method's headline metric.")
@click.option("--plot", metavar="FILE", help="The PNG file to write. By default one in the workspace.")
@click.option("--dry-run", is_flag=True, help="Check the grid and the inputs, list the arms, and stop.")
@json_option
def sweep_command(
    recipe: str, grid: tuple[str, ...], settings: tuple[str, ...], as_json: bool, **options: Any
) -> None:
    """Run RECIPE with each setting of a grid under several seeds, and compare each with the first.

    Run it again to go on where it stopped, or with more values or seeds. It exits with 1 if an arm failed.
    """
    from lineal.flows.sweep import sweep
    from lineal.recipes.grid import parse_grid
    from lineal.recipes.keys import parse_settings

    found = sweep(recipe, parse_grid(grid), overrides=parse_settings(settings), **options)
    if as_json:
        print_json(found)
    else:
        (_show_results if found.results else _show_arms)(found)
        say("\n".join(found.notes))
        if found.plot:
            say(f"The plot is {found.plot}")
    if found.failed:
        raise RunError(
            f"{len(found.failed)} of {len(found.arms)} arms failed. `lineal logs {found.failed[0].name}` "
            "says more. Run the same command again to resume them."
        )
