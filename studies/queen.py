"""Does search distillation teach? Seven rounds on pawn endings, beside as many steps on the seed data.

The arms of one seed have the same held-out positions, and the same steps of fine-tuning. Each is measured
unaided and with legal decoding, so that learning the rules cannot pass for strength.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lineal.flows.arms import run_arms, try_arms
from lineal.flows.queen_evaluation import evaluate
from lineal.lineage import plots
from lineal.lineage.arms import Arm
from lineal.methods.errors import InputError, RunError
from lineal.methods.queen.settings import RuleSettings
from lineal.methods.statistics import Items, paired_difference
from lineal.recipes.keys import flatten, parse_settings
from lineal.recipes.loading import load_recipe
from lineal.recipes.queen import QueenRecipe
from studies import reporting
from studies.options import as_command, parser, plot_path
from studies.reporting import by_round, mean, points, print_table, rate

_LENGTHS = {"line_plies", "sentences"}  # They say how much a small model can write, not what is kept.
MAIN = "Search distillation"
CONTROL = "The same steps on the seed data"


def _rules(rules: RuleSettings) -> dict[str, Any]:
    return flatten({"rules": rules.model_dump(mode="json", exclude=_LENGTHS)})


def _recipe(name: str, settings: dict[str, Any]) -> QueenRecipe:
    if not isinstance(recipe := load_recipe(name, settings), QueenRecipe):
        raise InputError(f"{name} is no Queen recipe.")
    return recipe


def arms(name: str, recipe_name: str, settings: dict[str, Any]) -> dict[str, Arm]:
    recipe = _recipe(recipe_name, settings)
    main = Arm(name, recipe_name, settings)
    seeding = recipe.seeding.train.steps
    later = recipe.train.steps
    if seeding is None or later is None:
        raise InputError("The arms need equal budgets. Set seeding.train.steps and train.steps.")
    steps = {"seeding.train.steps": seeding + recipe.rounds * later}
    positions = {"seeding.positions": recipe.seeding.positions + recipe.rounds * recipe.round.roots}
    return {
        MAIN: main,
        CONTROL: main.varied("seeds", steps, rounds=0),
        "No encoder": main.varied("no-encoder", {"encoder.kind": "none"}),
        "No curriculum": main.varied("no-curriculum", {"curriculum.stages": []}),
        "The paper's rules": main.fork("paper", _rules(RuleSettings())),
        "The released rules": main.fork("released", _rules(_recipe("queen-released", {}).rules)),
        "The teacher on as many positions": main.varied("taught", steps | positions, rounds=0),
    }


def _plot(path: Path, found: dict[str, Arm]) -> None:
    figure, (left, right) = plots.panels("First moves that are no mistake", "Error of the stated evaluation")
    last = len(by_round(found[MAIN].name, "no_mistake"))
    for (title, arm), colour in zip(found.items(), plots.COLOURS, strict=False):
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


def _evaluated(experiment: str, number: int, player: str) -> Items:
    general, puzzles = (
        by_round(experiment, f"eval/{player}/{positions}/no_mistake")[number]
        for positions in ("general", "puzzles")
    )
    return general | puzzles


def _with_legal_decoding(experiment: str, number: int) -> Items:
    evaluate(f"{experiment}@{number}", only=["substantiation"], raw=True, legal=True)
    return _evaluated(experiment, number, "legal_decoding")


def report(found: dict[str, Arm], path: Path) -> None:
    """One seed's table and plot. An arm that stopped is shown as far as it came."""
    curves = {title: rounds for title, arm in found.items() if (rounds := by_round(arm.name, "no_mistake"))}
    main = found[MAIN].name
    last = len(curves[MAIN]) - 1
    ours = _with_legal_decoding(main, last)

    def row(title: str, unaided: Items | None, legal: Items | None, strength: Items) -> list[str]:
        behind = "" if strength is ours else points(paired_difference(ours, strength))
        alone = [rate(mean(unaided)), f"{mean(legal).value:.1%}"] if unaided and legal else ["", ""]
        return [title, *alone, rate(mean(strength)), behind]

    rows = [row("Pawn-1", curves[MAIN][0], by_round(main, "legal")[0], _with_legal_decoding(main, 0))]
    for title, rounds in curves.items():
        arm = found[title]
        if rounds[-1].keys() != ours.keys():
            raise RunError(f"{arm.name} has other held-out positions than {main}.")
        strength = ours if title == MAIN else _with_legal_decoding(arm.name, len(rounds) - 1)
        if arm.rounds != 0 and len(rounds) <= last:
            title += f" (stopped at Pawn-{len(rounds)})"
        rows.append(row(title, rounds[-1], by_round(arm.name, "legal")[-1], strength))
    if expert := _evaluated(main, last, "expert"):
        rows.append(row("The expert alone", None, None, expert))
    rows.append(row("Random mover", None, None, by_round(main, "baseline/random_mover/no_mistake")[0]))
    print_table([main, "Unaided", "Legal", "With legal decoding", "Points over search distillation"], rows)
    _plot(path, {title: found[title] for title in curves})


def main(words: Sequence[str] | None = None) -> None:
    options = parser(__doc__, "queen-endgames")
    options.add_argument(
        "--seeds", type=int, nargs="+", default=[2, 3], help="the recipe was tuned under seed 1"
    )
    options.add_argument("--ablations", action="store_true", help="add five more arms to each seed")
    args = options.parse_args(words)
    studies = {}
    for seed in dict.fromkeys(args.seeds):
        every = arms(f"{args.name}-{seed}", args.recipe, parse_settings(args.set) | {"seed": seed})
        studies[seed] = every if args.ablations else {title: every[title] for title in (MAIN, CONTROL)}
    # Round 0 comes first, for the forks, and fills the store of engine results that all arms use.
    run_arms([replace(found[MAIN], rounds=0) for found in studies.values()], args.jobs)
    faults = try_arms([arm for found in studies.values() for arm in found.values()], args.jobs)
    plot = plot_path(args, "rounds")
    for seed, found in studies.items():
        if found[MAIN].name not in faults:
            report(found, plot.with_stem(f"{plot.stem}-{seed}"))
    if faults:
        raise RunError("\n".join(f"{name} failed: {cause}" for name, cause in faults.items()))


if __name__ == "__main__":
    as_command(main)
