"""Does dependency credit help? Algorithms start from one warm start, with the same tasks and updates.

1. The audit ranks the advantage rules on the warm start's training tasks. The best join the comparison.
2. Each algorithm tries the same rates under the same seeds, and keeps the best on the validation tasks.
3. Only then are the test tasks generated. Each algorithm runs with new seeds, and is measured on them.
"""

import argparse
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lineal.flows.arms import run_arms
from lineal.flows.depgpo_audit import Audit, audit
from lineal.lineage.arms import Arm
from lineal.methods.errors import InputError, RunError
from lineal.recipes.keys import parse_settings
from lineal.recipes.loading import load_recipe
from studies.depgpo_report import passing, report, report_audit
from studies.options import as_command, parser, plot_path, positive
from studies.reporting import by_round, mean, print_table, rate

ALGORITHMS: dict[str, tuple[str, dict[str, Any]]] = {
    "grpo": ("GRPO", {"algorithm.name": "grpo"}),
    "dapo": ("DAPO", {"algorithm.name": "dapo"}),
    "anchored": ("GiGPO (anchored)", {"algorithm.name": "gigpo", "algorithm.anchored_gigpo": True}),
    "paper": ("DepGPO, the paper's rules", {"algorithm.name": "depgpo", "credit.rules": "paper"}),
    "unfiltered": (
        "DepGPO, no verifier filter",
        {"algorithm.name": "depgpo", "credit.rules": "paper", "credit.verifier_filter": False},
    ),
    "extended": ("DepGPO, extended rules", {"algorithm.name": "depgpo", "credit.rules": "extended"}),
    "even": (
        "DepGPO, extended rules, even blame",
        {"algorithm.name": "depgpo", "credit.rules": "extended", "algorithm.blame": "even"},
    ),
}
RIVALS = {
    "gigpo": "GiGPO",
    "hgpo": "HGPO",
    "graphgpo": "GraphGPO",
    "g2po": "G2PO",
    "gagpo": "GAGPO",
    "central": "Central",
    "hcapo": "HCAPO",
}
"""The rules among which the audit chooses."""
ALGORITHMS |= {name: (title, {"algorithm.name": name}) for name, title in RIVALS.items()}


@dataclass(frozen=True)
class Protocol:
    """Everything that is fixed before a test task is run. The recipe has the tasks and the budget."""

    recipe: str
    algorithms: Sequence[str]
    rivals: int
    """How many more algorithms the audit chooses."""
    rates: Sequence[float]
    tuning_seeds: Sequence[int]
    seeds: Sequence[int]
    audited: int = 60
    """The most passing trajectories that the audit runs again."""


PROTOCOLS = {
    "long": Protocol(
        recipe="depgpo-long",
        algorithms=("grpo", "paper", "extended", "even"),
        rivals=2,
        rates=(5e-4, 1e-3, 2e-3),
        tuning_seeds=(101, 102),
        seeds=(1, 2, 3, 4, 5),
    ),
    "short": Protocol(
        recipe="depgpo-study",
        algorithms=("grpo", "dapo", "anchored", "paper", "unfiltered", "extended"),
        rivals=0,
        rates=(6e-4, 1.2e-3, 2.4e-3),
        tuning_seeds=(0,),
        seeds=(1, 2, 3),
    ),
}


def warm_start(name: str, recipe: str, settings: Mapping[str, Any]) -> Arm:
    """It has no test tasks and the paper's algorithm, and so has a fork unless it asks for others."""
    paper = {"algorithm.name": "depgpo", "algorithm.blame": "weighted"}
    untested = {"generator.test": 0, "evaluation.splits": ["validation"]}
    return Arm(name, recipe, {**paper, **settings, **untested}, rounds=0)


def sampled(warm: Arm, groups: int) -> Arm:
    """A fork with one large batch, so that the warm start itself samples every group."""
    batch = {"rollouts.updates": 1, "rollouts.tasks_per_update": groups, "rollouts.hindsight": True}
    return warm.fork(f"sampled-{groups}", batch | {"rounds": 1, "evaluation.splits": []})


def trained(warm: Arm, algorithm: str, learning_rate: float, seed: int, measured: Mapping[str, Any]) -> Arm:
    settings = {"seed": seed, "update.rate": learning_rate, "rollouts.trace_all": False, **measured}
    return warm.fork(f"{algorithm}-{learning_rate:g}-{seed}", ALGORITHMS[algorithm][1] | settings)


def best_rivals(found: Audit, count: int) -> list[str]:
    ranked = [one.rule for one in found.ranking.rules if one.rule in RIVALS]
    if len(ranked) < count:
        raise RunError("No audited pass beat its group, so the rules cannot be ranked. Raise --audited.")
    return ranked[:count]


def _choose_rivals(warm: Arm, protocol: Protocol, jobs: int) -> list[str]:
    run_arms([sample := sampled(warm, groups=-(-protocol.audited // 2))])
    found = audit(sample.name, round_number=1, most=protocol.audited, workers=jobs)
    rivals = best_rivals(found, protocol.rivals)
    report_audit(found)
    return rivals


def _validation(arms: Sequence[Arm]) -> float:
    return statistics.fmean(statistics.fmean(by_round(arm.name, "pass_at_1")[-1].values()) for arm in arms)


def tune(warm: Arm, algorithms: Sequence[str], protocol: Protocol, jobs: int) -> dict[str, float]:
    """Each algorithm's best rate, by the mean of the tuning seeds. A tie goes to the lower rate."""
    rates = sorted(protocol.rates)
    arms = {
        (key, one): [trained(warm, key, one, seed, {}) for seed in protocol.tuning_seeds]
        for key in algorithms
        for one in rates
    }
    run_arms([arm for runs in arms.values() for arm in runs], jobs)
    found = {key: {one: _validation(arms[key, one]) for one in rates} for key in algorithms}
    print_table(
        ["Validation pass@1", *(f"Rate {one:g}" for one in rates)],
        ([ALGORITHMS[key][0], *(f"{share:.1%}" for share in found[key].values())] for key in algorithms),
    )
    return {key: max(rates, key=found[key].__getitem__) for key in algorithms}


def _arguments(words: Sequence[str] | None) -> tuple[argparse.Namespace, Protocol]:
    options = parser(__doc__, "")
    options.add_argument("--protocol", choices=PROTOCOLS, default="long", help="long or short tasks")
    options.add_argument("--until", choices=("audit", "tuning"), help="stop there, before any test task")
    departures = options.add_argument_group("departures from the protocol")
    departures.add_argument("--rates", type=float, nargs="+")
    departures.add_argument("--seeds", type=positive, help="how many")
    departures.add_argument("--tuning-seeds", type=positive, help="how many")
    departures.add_argument("--audited", type=positive, help="passing trajectories")
    args = options.parse_args(words)
    args.name = args.name or f"depgpo-{args.protocol}"
    fixed = PROTOCOLS[args.protocol]
    changes = {
        "recipe": args.recipe,
        "rates": args.rates and sorted(set(args.rates)),
        "seeds": args.seeds and range(1, args.seeds + 1),
        "tuning_seeds": args.tuning_seeds and range(101, args.tuning_seeds + 101),
        "audited": args.audited,
    }
    protocol = replace(fixed, **{key: value for key, value in changes.items() if value})
    if set(protocol.seeds) & set(protocol.tuning_seeds):
        raise InputError("The tuning seeds start at 101, so there can be at most 100 other seeds.")
    if protocol != fixed or args.set:
        print(f"These figures depart from the protocol `{args.protocol}`.\n")
    return args, protocol


def main(words: Sequence[str] | None = None) -> None:
    args, protocol = _arguments(words)
    settings = parse_settings(args.set)
    tasks = load_recipe(protocol.recipe, settings).generator
    if not (tasks.validation and tasks.test):
        raise InputError("The study needs held-out tasks. Set generator.validation and generator.test.")

    run_arms([warm := warm_start(args.name, protocol.recipe, settings)])
    print(f"The warm start's validation pass@1 is {rate(mean(passing(warm.name, 'pass_at_1')))}.\n")
    rivals = _choose_rivals(warm, protocol, args.jobs) if protocol.rivals else []
    if args.until == "audit":
        return

    rates = tune(warm, [*protocol.algorithms, *rivals], protocol, args.jobs)
    if args.until == "tuning":
        return

    on_test = {"generator.test": tasks.test, "evaluation.splits": ["test"]}
    arms = {
        ALGORITHMS[key][0]: [trained(warm, key, best, seed, on_test) for seed in protocol.seeds]
        for key, best in rates.items()
    }
    run_arms([arm for runs in arms.values() for arm in runs], args.jobs)
    report(warm, arms, plot_path(args, "rewards"))


if __name__ == "__main__":
    as_command(main)
