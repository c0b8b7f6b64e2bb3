"""Does teaching the repaired step help? Five algorithms start from one warm start, with equal compute.

Each algorithm tries the same rates under seed 0, and keeps the one that does best on the validation problems.
Only then is it run with the other seeds, and measured on the test problems.
"""

import argparse
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import lineal
from lineal.flows.arms import run_arms
from lineal.lineage import plots
from lineal.lineage.arms import Arm
from lineal.methods.errors import InputError
from lineal.methods.statistics import Items, minus, over_seeds_and_items, within_bounds
from lineal.recipes.keys import parse_settings
from lineal.recipes.loading import load_recipe
from studies import reporting
from studies.options import as_command, parser, plot_path, positive
from studies.reporting import by_round, mean, points, print_table, rate

GROUP = 4
"""GRPO's attempts at each problem. It takes fewer problems, so that every batch has equally many chains."""
ALGORITHMS: dict[str, tuple[str, dict[str, Any]]] = {
    "rcopd": ("RC-OPD", {"algorithm.name": "rcopd"}),
    "capped": ("RC-OPD, capped at 0.05", {"algorithm.name": "rcopd", "algorithm.cap": 0.05}),
    "opsd": ("OPSD", {"algorithm.name": "opsd"}),
    "references": ("Fine-tuning on references", {"algorithm.name": "references"}),
    "grpo": ("GRPO", {"algorithm.name": "grpo", "rollouts.attempts": GROUP}),
}


def warm_start(args: argparse.Namespace) -> Arm:
    """It is round 0 of the recipe's own experiment, which may exist already."""
    warm = Arm(args.name, args.recipe, parse_settings(args.set), rounds=0)
    run_arms([warm])
    epoch = {"rounds": 1, "rollouts.updates": 10**6, "rollouts.token_passes": args.token_passes}
    return replace(warm, settings={**warm.settings, **epoch})


def fork(warm: Arm, algorithm: str, learning_rate: float, seed: int, split: str) -> Arm:
    settings = ALGORITHMS[algorithm][1] | {"seed": seed, "update.rate": learning_rate}
    chains = load_recipe(warm.recipe, warm.settings).chains_per_update
    settings["rollouts.problems_per_update"] = chains // settings.get("rollouts.attempts", 1)
    return warm.fork(f"{algorithm}-{learning_rate:g}-{seed}", settings | {"evaluation.splits": [split]})


def _right(arm: Arm, metric: str, number: int = -1) -> Items:
    if not (found := by_round(arm.name, metric)[number]):
        raise InputError(f"{arm.name} has no {metric}. Give it validation and test problems.")
    return found


def _mean_figure(arms: Sequence[Arm], metric: str, form: str) -> str:
    found = [lineal.status(arm.name).rounds[-1].metrics.get(metric) for arm in arms]
    return format(statistics.fmean(one.value for one in found), form) if all(found) else ""


def tune(warm: Arm, rates: Sequence[float], jobs: int) -> dict[str, float]:
    arms = {(key, one): fork(warm, key, one, 0, "validation") for key in ALGORITHMS for one in rates}
    run_arms(list(arms.values()), jobs)
    found = {key: statistics.fmean(_right(arm, "accuracy").values()) for key, arm in arms.items()}
    print_table(
        ["Validation accuracy", *(f"Rate {one:g}" for one in rates)],
        ([title, *(f"{found[key, one]:.1%}" for one in rates)] for key, (title, _) in ALGORITHMS.items()),
    )
    return {key: max(rates, key=lambda one, key=key: found[key, one]) for key in ALGORITHMS}


def report(warm: Arm, arms: dict[str, list[Arm]], path: Path) -> None:
    start = _right(warm, "test_accuracy", 0)
    tested = {key: [_right(arm, "test_accuracy") for arm in runs] for key, runs in arms.items()}
    ends = {ALGORITHMS[key][0]: within_bounds(over_seeds_and_items(runs)) for key, runs in tested.items()}
    rows = [["Warm start", rate(mean(start)), *[""] * 5]]
    for (key, runs), (title, end) in zip(tested.items(), ends.items(), strict=True):
        seeds = ", ".join(f"{100 * statistics.fmean(run.values()):.1f}" for run in runs)
        gain = over_seeds_and_items([minus(run, start) for run in runs])
        lead = None if key == "rcopd" else over_seeds_and_items(list(map(minus, tested["rcopd"], runs)))
        costs = (
            _mean_figure(arms[key], "token_passes", ",.0f"),
            _mean_figure(arms[key], "fallback_share", ".1%"),
        )
        rows.append([title, rate(end), seeds, points(gain), points(lead), *costs])
    gaps = ("Points over the warm start", "RC-OPD's lead")
    print_table(["", "Test accuracy", "By seed", *gaps, "Token passes", "Fell back"], rows)
    figure, [axes] = plots.panels("Test accuracy, 95% intervals")
    reporting.shares(axes, {"Warm start": mean(start), **ends}, ("grey", *plots.COLOURS))
    reporting.save(figure, path)


def main(words: Sequence[str] | None = None) -> None:
    options = parser(__doc__, "rcopd-quick")
    options.set_defaults(jobs=1)
    options.add_argument("--rates", type=float, nargs="+", default=[3e-4, 1e-3, 3e-3])
    options.add_argument("--seeds", type=positive, default=3)
    options.add_argument("--token-passes", type=positive, default=100_000, help="each arm's compute")
    args = options.parse_args(words)
    warm = warm_start(args)
    for metric in ("accuracy", "test_accuracy"):
        _right(warm, metric, 0)
    arms = {
        key: [fork(warm, key, best, seed + 1, "test") for seed in range(args.seeds)]
        for key, best in tune(warm, args.rates, args.jobs).items()
    }
    run_arms([arm for runs in arms.values() for arm in runs], args.jobs)
    report(warm, arms, plot_path(args, "accuracy"))


if __name__ == "__main__":
    as_command(main)
