"""The measures, tables and plot of the DepGPO study."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sqlalchemy import Row, text

import lineal
from lineal.flows.depgpo_audit import Audit
from lineal.lineage import plots
from lineal.lineage.arms import Arm
from lineal.methods.statistics import (
    Estimate,
    Items,
    mean_estimate,
    minus,
    over_seeds_and_items,
    paired_difference,
    within_bounds,
)
from lineal.workspace.database import reading
from studies import reporting
from studies.reporting import by_round, mean, points, pooled, print_table, rate

Arms = Mapping[str, Sequence[Arm]]
"""Each algorithm's runs by its title, in the order of their seeds."""
BASELINE = "GRPO"

ON_BRANCH = "SELECT round_id FROM experiment_rounds WHERE experiment = ANY(:names) AND on_head_branch"
_USAGE = f"""
SELECT sum(trajectories) AS trajectories, sum(no_relevant_write) AS no_write, sum(equal_credit) AS equal,
       sum(incomplete_trace) AS incomplete, sum(errors) AS errors,
       sum(flat_groups) / sum(groups) AS flat
FROM credit_usage WHERE round_id IN ({ON_BRANCH})"""
_REWARDS = f"""
SELECT avg(t.reward) FROM groups g JOIN trajectories t ON t.group_id = g.id JOIN rounds r ON r.id = g.round_id
WHERE g.split = 'train' AND g.draw = 0 AND r.id IN ({ON_BRANCH})
GROUP BY r.number, g.batch ORDER BY r.number, g.batch"""
_TEST_TASKS = f"""
SELECT DISTINCT k.name, k.path, t.sha256 FROM round_tasks k JOIN tasks t ON t.id = k.task_id
WHERE k.split = 'test' AND k.round_id IN ({ON_BRANCH}) ORDER BY k.name"""


def rows_of(query: str, arms: Sequence[Arm]) -> Sequence[Row[Any]]:
    with reading() as connection:
        return connection.execute(text(query), {"names": [arm.name for arm in arms]}).all()


def _by_instruction(by_task: Items) -> Items:
    with reading() as connection:
        instructions = dict(connection.execute(text("SELECT sha256, instruction FROM tasks")).all())
    return pooled((instructions[task], share) for task, share in by_task.items())


def passing(experiment: str, metric: str) -> Items:
    """The head's pass@1 on each instruction."""
    return _by_instruction(by_round(experiment, metric)[-1])


def learning_curve(arms: Sequence[Arm]) -> list[float]:
    """The mean reward of each update's batch, before the policy has trained on it."""
    return [reward for (reward,) in rows_of(_REWARDS, arms)]


def _areas(runs: Sequence[Arm]) -> Items:
    """By seed: the area under the learning curve, as a share of the greatest possible."""
    return {str(arm.settings["seed"]): statistics.fmean(learning_curve([arm])) for arm in runs}


def report_audit(found: Audit) -> None:
    needless = found.steps - found.rules["paper"].necessary
    print(
        f"The audit ran {found.trajectories} of its passes again. They have {found.steps} steps, of which "
        f"{needless} ({needless / found.steps:.1%}) are needless. The rules are ranked on the "
        f"{len(found.ranking.compared)} that beat their group.\n"
    )
    print_table(
        [
            "Rule",
            "Weight on necessary steps",
            f"Of {found.ranking.necessary} necessary steps, raised",
            "Lowered",
        ],
        (
            [
                f"`{one.rule}`, {one.credit_rules} rules" if one.credit_rules else f"`{one.rule}`",
                rate(mean_estimate(one.weight_shares)),
                one.raised,
                one.lowered,
            ]
            for one in found.ranking.rules
        ),
    )


def _report_passes(arms: Arms, start: Items, tested: Mapping[str, list[Items]]) -> None:
    rows = [["Warm start", "", rate(mean(start)), "", "", ""]]
    for title, runs in tested.items():
        gain = over_seeds_and_items([minus(run, start) for run in runs])
        lead = over_seeds_and_items(list(map(minus, runs, tested[BASELINE])))
        seeds = ", ".join(f"{100 * statistics.fmean(run.values()):.1f}" for run in runs)
        whole = rate(within_bounds(over_seeds_and_items(runs)))
        tuned = f"{arms[title][0].settings['update.rate']:g}"
        rows.append([title, tuned, whole, seeds, points(gain), "" if title == BASELINE else points(lead)])
    print_table(
        ["", "Rate", "Test pass@1", "By seed", "Points over the warm start", "Points over GRPO"], rows
    )


def _report_areas(arms: Arms) -> None:
    areas = {title: _areas(runs) for title, runs in arms.items()}
    rows = []
    for title, by_seed in areas.items():
        lead = None if title == BASELINE else paired_difference(areas[BASELINE], by_seed)
        seeds = ", ".join(f"{100 * area:.1f}" for area in by_seed.values())
        rows.append([title, rate(mean(by_seed)), seeds, points(lead)])
    print_table(["", "Area under the learning curve", "By seed", "Points over GRPO"], rows)


def _report_families(by_task: Mapping[str, Sequence[Items]], tasks: Sequence[Row[Any]]) -> None:
    family_of = {task.sha256: task.name.split("-", 2)[2] for task in tasks}
    shares = {
        title: pooled((family_of[task], share) for run in runs for task, share in run.items())
        for title, runs in by_task.items()
    }
    families = sorted(shares[BASELINE])
    print_table(
        ["Test pass@1", *(f"`{family}`" for family in families)],
        ([title, *(f"{found[family]:.0%}" for family in families)] for title, found in shares.items()),
    )


def _report_usage(arms: Arms) -> None:
    rows = []
    for title, runs in arms.items():
        count, *fallbacks, errors, flat = rows_of(_USAGE, runs)[0]
        uses_credit = runs[0].settings["algorithm.name"] == "depgpo"
        shares = [f"{one / count:.1%}" if uses_credit else "" for one in fallbacks]
        rows.append([title, f"{count / len(runs):,.0f}", errors, f"{flat:.1%}", *shares])
    fell_back = ("Fell back: no relevant write", "Equal credit", "Incomplete trace")
    print_table(["", "Trajectories in a run", "Errors", "Flat groups", *fell_back], rows)


def _plot(path: Path, arms: Arms, start: Items, tested: Mapping[str, list[Items]]) -> None:
    figure, (left, right) = plots.panels("Training reward, mean of the seeds", "Test pass@1, 95% intervals")
    for (title, runs), colour in zip(arms.items(), plots.COLOURS, strict=False):
        rewards = [Estimate(reward) for reward in learning_curve(runs)]
        reporting.curve(left, range(1, len(rewards) + 1), rewards, title, colour)
    left.set_xlabel("Update")
    left.xaxis.get_major_locator().set_params(integer=True)
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    ends = {title: within_bounds(over_seeds_and_items(runs)) for title, runs in tested.items()}
    reporting.shares(right, {"Warm start": mean(start), **ends}, ("grey", *plots.COLOURS))
    reporting.save(figure, path)


def report(warm: Arm, arms: Arms, path: Path) -> None:
    """Measures the warm start on the arms' test tasks, once, and compares all."""
    tasks = rows_of(_TEST_TASKS, arms[BASELINE][:1])
    warm_test = f"{warm.name}-test"
    lineal.evaluate_policy(warm.name, tasks=Path(tasks[0].path).parent, name=warm_test)
    [start] = by_round(warm_test, "pass_at_1")
    by_task = {
        title: [by_round(arm.name, "test_pass_at_1")[-1] for arm in runs] for title, runs in arms.items()
    }
    tested = {title: list(map(_by_instruction, runs)) for title, runs in by_task.items()}
    _report_passes(arms, _by_instruction(start), tested)
    _report_areas(arms)
    _report_families({"Warm start": [start], **by_task}, tasks)
    _report_usage(arms)
    _plot(path, arms, _by_instruction(start), tested)
