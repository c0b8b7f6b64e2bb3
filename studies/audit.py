"""Is the credit true? Audits a policy's passing trajectories, and with --tasks real tasks' solutions too.

The trajectories are those of the recipe's warm start on its held-out tasks, and of one epoch from there on
its training tasks.
"""

from collections.abc import Sequence
from pathlib import Path

from lineal.environments.terminal.task import task_folders
from lineal.flows.arms import run_arms
from lineal.flows.depgpo_audit import Audit, audit, audit_solutions
from lineal.lineage import plots
from lineal.lineage.arms import Arm
from lineal.methods.depgpo.audit import MISSES
from lineal.methods.errors import RunError
from lineal.methods.statistics import Estimate
from lineal.recipes.keys import parse_settings
from studies import reporting
from studies.options import as_command, parser, plot_path, positive
from studies.reporting import mean, points, pooled, print_table, rate


def _part(count: int, whole: int) -> str:
    return f"{count} of {whole} ({count / whole:.1%})" if whole else ""


def _by_instruction(found: Audit, shares: Sequence[float]) -> Estimate:
    return mean(pooled(zip(found.instructions, shares, strict=True)))


def report(title: str, found: Audit) -> None:
    for name, reason in found.left_out.items():
        print(f"Left out {name}: {reason}")
    if not found.trajectories:
        raise RunError(f"{title}: all were left out.")
    rules, needed = found.rules.values(), found.rules["paper"].necessary
    print(f"\n{title}: {found.trajectories}, with {found.steps} steps, of which {needed} are necessary.")
    print(f"Without {found.undecided} others, the verifier gave no reward.\n")
    gains = (
        [ours - flat for ours, flat in zip(one.weight_shares, found.grpo_weight_shares, strict=True)]
        for one in rules
    )
    shares = (found.grpo_weight_shares, *(one.weight_shares for one in rules))
    writing = (_part(one.writing_lines_with_credit, one.writing_lines) for one in rules)
    rows = [
        ["Necessary steps with credit", "", *(_part(one.with_credit, needed) for one in rules)],
        ["... of those that write lines", "", *writing],
        ["Necessary steps with weight", "All", *(_part(one.with_weight, needed) for one in rules)],
        ["Weight on necessary steps", *(rate(_by_instruction(found, one)) for one in shares)],
        ["... in points over GRPO", "", *(points(_by_instruction(found, one)) for one in gains)],
        ["Fell back to GRPO", "", *(_part(one.fallbacks, found.trajectories) for one in rules)],
    ]
    rows += [
        [f"Miss: {meaning}", "", *(str(one.misses.get(kind, 0)) for one in rules)]
        for kind, meaning in MISSES.items()
        if any(kind in one.misses for one in rules)
    ]
    print_table(["", "GRPO", "The paper's rules", "Extended rules"], rows)


def _plot(path: Path, audits: dict[str, Audit]) -> None:
    figure, axes = plots.panels(*(f"{title}: weight on necessary steps" for title in audits))
    figure.set_figheight(2.2)
    for one, found in zip(axes, audits.values(), strict=True):
        shares = (found.grpo_weight_shares, *(rules.weight_shares for rules in found.rules.values()))
        names = ("GRPO", "The paper's rules", "Extended rules")
        reporting.shares(one, dict(zip(names, (_by_instruction(found, own) for own in shares), strict=True)))
    reporting.save(figure, path)


def main(words: Sequence[str] | None = None) -> None:
    options = parser(__doc__, "depgpo-study")
    options.add_argument("--most", type=positive, default=250, help="generated trajectories")
    options.add_argument("--tasks", type=Path, help="a folder of Terminal-Bench or Harbor tasks")
    args = options.parse_args(words)
    if args.tasks:
        task_folders(args.tasks)  # Refuses a wrong folder now.
    settings = parse_settings(args.set) | {"evaluation.splits": ["validation", "test"]}
    warm = Arm(args.name, args.recipe, settings, rounds=0)
    policy = warm.fork("audited", {"evaluation.splits": []})
    run_arms([warm])
    run_arms([policy])
    audits = {"Generated trajectories": audit(policy.name, most=args.most, workers=args.jobs)}
    report(*next(iter(audits.items())))
    if args.tasks:
        audits["Solutions"] = audit_solutions(args.tasks, workers=args.jobs)
        report("Solutions", audits["Solutions"])
    _plot(plot_path(args, "audit"), audits)


if __name__ == "__main__":
    as_command(main)
