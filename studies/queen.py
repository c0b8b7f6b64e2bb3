"""Does search distillation teach? Seven rounds on pawn endings, beside five controls.

Every arm has the same seed, so the same held-out positions, and the same steps of fine-tuning.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lineal.methods.queen.settings import RuleSettings
from lineal.methods.statistics import paired_difference
from lineal.recipes.keys import flatten, parse_settings
from lineal.recipes.loading import load_recipe
from lineal.recipes.queen import QueenRecipe
from studies import reporting
from studies.arms import Arm, by_round, parser, plot_path, run_arms
from studies.reporting import mean, points, print_table, rate

_LENGTHS = {"line_plies", "sentences"}  # They say how much a small model can write, not what is kept.
MAIN = "Search distillation"


def _rules(rules: RuleSettings) -> dict[str, Any]:
    return flatten({"rules": rules.model_dump(mode="json", exclude=_LENGTHS)})


def _recipe(name: str, settings: dict[str, Any] | None = None) -> QueenRecipe:
    recipe = load_recipe(name, settings or {})
    assert isinstance(recipe, QueenRecipe)
    return recipe


def arms(name: str, recipe_name: str, settings: dict[str, Any]) -> dict[str, Arm]:
    recipe = _recipe(recipe_name, settings)
    seeding, later = recipe.seeding.train.steps, recipe.train.steps
    if seeding is None or later is None:
        raise SystemExit("The arms need equal budgets. Set seeding.train.steps and train.steps.")
    all_on_seeds = {"seeding.train.steps": seeding + recipe.rounds * later}
    return {
        MAIN: Arm(name, recipe_name, settings),
        "The same steps on the seed data": Arm(
            f"{name}-seeds", recipe_name, settings | all_on_seeds, rounds=0
        ),
        "No encoder": Arm(f"{name}-no-encoder", recipe_name, settings | {"encoder.kind": "none"}),
        "No curriculum": Arm(f"{name}-no-curriculum", recipe_name, settings | {"curriculum.stages": []}),
        "The paper's settings": Arm(f"{name}-paper", name, _rules(RuleSettings()), fork=True),
        "The released settings": Arm(
            f"{name}-released", name, _rules(_recipe("queen-released").rules), fork=True
        ),
    }


def _plot(path: Path, found: dict[str, Arm]) -> None:
    figure, (left, right) = reporting.panels(
        "First moves that are no mistake", "Error of the stated evaluation"
    )
    last = len(by_round(found[MAIN].name, "no_mistake"))
    for (title, arm), colour in zip(found.items(), reporting.COLOURS, strict=True):
        for axes, metric in ((left, "no_mistake"), (right, "evaluation_error")):
            estimates = [mean(items) for items in by_round(arm.name, metric)]
            if arm.rounds == 0:
                axes.axhline(estimates[0].value, color=colour, linestyle="--", label=title)
            else:
                reporting.curve(axes, range(1, len(estimates) + 1), estimates, title, colour)
            axes.set_xticks(range(1, last + 1))
            axes.set_xlabel("Checkpoint, from Pawn-1")
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    reporting.save(figure, path)


def report(found: dict[str, Arm], path: Path) -> None:
    ours = by_round(found[MAIN].name, "no_mistake")[-1]
    chance = by_round(found[MAIN].name, "baseline/random_mover/no_mistake")[0]
    rows = [["Random mover", "", rate(mean(chance)), "", points(paired_difference(ours, chance)), "100.0%"]]
    for title, arm in found.items():
        first, *_, last = 2 * by_round(arm.name, "no_mistake")
        if last.keys() != ours.keys():
            raise SystemExit(f"{arm.name} has other held-out positions than {found[MAIN].name}.")
        began, gain = (
            (rate(mean(first)), points(paired_difference(first, last))) if arm.rounds != 0 else ("", "")
        )
        behind = "" if title == MAIN else points(paired_difference(ours, last))
        legal = f"{mean(by_round(arm.name, 'legal')[-1]).value:.1%}"
        rows.append([title, began, rate(mean(last)), gain, behind, legal])
    print_table(
        ["", "Pawn-1", "At the end", "Points gained", "Points over search distillation", "Legal"], rows
    )
    _plot(path, found)


def main(words: Sequence[str] | None = None) -> None:
    options = parser(__doc__, "queen-endgames")
    options.add_argument("--recipe", default="queen-endgames")
    args = options.parse_args(words)
    found = arms(args.name, args.recipe, parse_settings(args.set))
    # Round 0 comes first, for the forks, and fills the store of engine results that all arms use.
    run_arms([Arm(args.name, args.recipe, found[MAIN].settings, rounds=0)], 1)
    run_arms(list(found.values()), args.jobs)
    report(found, plot_path(args, "rounds"))


if __name__ == "__main__":
    main()
