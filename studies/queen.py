"""Does search distillation teach? Seven rounds on pawn endings, beside six controls.

Every arm has the same seed, so the same held-out positions, and the same steps of fine-tuning.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lineal.methods.errors import InputError, RunError
from lineal.methods.queen.settings import RuleSettings
from lineal.methods.statistics import paired_difference
from lineal.recipes.keys import flatten, parse_settings
from lineal.recipes.loading import load_recipe
from lineal.recipes.queen import QueenRecipe
from studies import reporting
from studies.arms import Arm, as_command, by_round, parser, plot_path, run_arms, try_arms
from studies.reporting import mean, points, print_table, rate

_LENGTHS = {"line_plies", "sentences"}  # They say how much a small model can write, not what is kept.
MAIN = "Search distillation"


def _rules(rules: RuleSettings) -> dict[str, Any]:
    return flatten({"rules": rules.model_dump(mode="json", exclude=_LENGTHS)})


def _recipe(name: str, settings: dict[str, Any]) -> QueenRecipe:
    if not isinstance(recipe := load_recipe(name, settings), QueenRecipe):
        raise InputError(f"{name} is no Queen recipe.")
    return recipe


def arms(name: str, recipe_name: str, settings: dict[str, Any]) -> dict[str, Arm]:
    recipe, main = _recipe(recipe_name, settings), Arm(name, recipe_name, settings)
    seeding, later = recipe.seeding.train.steps, recipe.train.steps
    if seeding is None or later is None:
        raise InputError("The arms need equal budgets. Set seeding.train.steps and train.steps.")
    steps = {"seeding.train.steps": seeding + recipe.rounds * later}
    positions = {"seeding.positions": recipe.seeding.positions + recipe.rounds * recipe.round.roots}
    return {
        MAIN: main,
        "The same steps on the seed data": main.varied("seeds", steps, rounds=0),
        "No encoder": main.varied("no-encoder", {"encoder.kind": "none"}),
        "No curriculum": main.varied("no-curriculum", {"curriculum.stages": []}),
        "The paper's rules": main.fork("paper", _rules(RuleSettings())),
        "The released rules": main.fork("released", _rules(_recipe("queen-released", {}).rules)),
        "The teacher on as many positions": main.varied("taught", steps | positions, rounds=0),
    }


def _plot(path: Path, found: dict[str, Arm]) -> None:
    figure, (left, right) = reporting.panels(
        "First moves that are no mistake", "Error of the stated evaluation"
    )
    last = len(by_round(found[MAIN].name, "no_mistake"))
    for (title, arm), colour in zip(found.items(), reporting.COLOURS, strict=False):
        for axes, metric in ((left, "no_mistake"), (right, "evaluation_error")):
            estimates = [mean(items) for items in by_round(arm.name, metric)]
            if arm.rounds == 0:
                axes.axhline(estimates[0].value, color=colour, linestyle="--", label=title)
            else:
                reporting.curve(axes, range(1, len(estimates) + 1), estimates, title, colour)
            axes.set_xticks(range(1, last + 1))
            axes.set_xlabel("Checkpoint, from Pawn-1")
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    reporting.save(figure, path)


def report(found: dict[str, Arm], path: Path) -> None:
    """An arm that stopped is shown as far as it came."""
    curves = {title: rounds for title, arm in found.items() if (rounds := by_round(arm.name, "no_mistake"))}
    ours, chance = curves[MAIN][-1], by_round(found[MAIN].name, "baseline/random_mover/no_mistake")[0]
    rows = [["Random mover", "", rate(mean(chance)), "", points(paired_difference(ours, chance)), "100.0%"]]
    for title, rounds in curves.items():
        arm, first, last = found[title], rounds[0], rounds[-1]
        if last.keys() != ours.keys():
            raise RunError(f"{arm.name} has other held-out positions than {found[MAIN].name}.")
        began, gain = rate(mean(first)), points(paired_difference(first, last))
        if arm.rounds == 0:
            began = gain = ""
        elif len(rounds) < len(curves[MAIN]):
            title += f" (stopped at Pawn-{len(rounds)})"
        behind = "" if title == MAIN else points(paired_difference(ours, last))
        rows.append(
            [
                title,
                began,
                rate(mean(last)),
                gain,
                behind,
                f"{mean(by_round(arm.name, 'legal')[-1]).value:.1%}",
            ]
        )
    print_table(
        ["", "Pawn-1", "At the end", "Points gained", "Points over search distillation", "Legal"], rows
    )
    _plot(path, {title: found[title] for title in curves})


def main(words: Sequence[str] | None = None) -> None:
    args = parser(__doc__, "queen-endgames").parse_args(words)
    found = arms(args.name, args.recipe, parse_settings(args.set))
    # Round 0 comes first, for the forks, and fills the store of engine results that all arms use.
    run_arms([replace(found[MAIN], rounds=0)])
    faults = try_arms(list(found.values()), args.jobs)
    if args.name not in faults:
        report(found, plot_path(args, "rounds"))
    if faults:
        raise RunError("\n".join(faults.values()))


if __name__ == "__main__":
    as_command(main)
