"""Why does weighted blame fail on long tasks? Shows where a failure's blame lands, and then changes that.

It uses the warm start and the tuning seeds of `studies/run depgpo`, and no test task. The first table is on
groups that the warm start sampled. The second trains again, with one change at a time.
"""

import shutil
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lineal.flows.arms import run_arms
from lineal.lineage.arms import Arm
from lineal.methods.errors import InputError
from lineal.recipes.keys import parse_settings
from lineal.workspace.settings import current_workspace
from studies.depgpo import PROTOCOLS, sampled, trained, warm_start
from studies.depgpo_report import ON_BRANCH, rows_of
from studies.options import as_command, parser
from studies.reporting import by_round, print_table

_STEPS = f"""
SELECT split_part(k.name, '-', 3) AS family, k.path, s.reply, c.advantage,
       sum(c.advantage) OVER own / sum(c.weight) OVER own AS flat
FROM groups g JOIN round_tasks k USING (round_id, task_id) JOIN trajectories t ON t.group_id = g.id
JOIN steps s ON s.trajectory_id = t.id JOIN step_credits c USING (trajectory_id, step)
WHERE g.split = 'train' AND g.round_id IN ({ON_BRANCH}) AND c.advantage IS NOT NULL
WINDOW own AS (PARTITION BY t.id)"""
_TRAINING_TASKS = f"SELECT path FROM round_tasks WHERE split = 'train' AND round_id IN ({ON_BRANCH})"
_OUTCOMES = f"""
SELECT split_part(task, '-', 3), avg(reward) FROM trajectory_outcomes
WHERE split = 'validation' AND round_number = 1 AND round_id IN ({ON_BRANCH}) GROUP BY 1 ORDER BY 1"""


def _report_right_steps(sample: Arm) -> None:
    """A right step is a line of its task's solution. Its advantages are summed over passes and failures."""
    sums: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
    for step in rows_of(_STEPS, [sample]):
        if step.reply in Path(step.path, "solution/solve.sh").read_text().splitlines():
            sums[step.family, step.reply.split()[0]].append((step.flat, step.advantage))
    print_table(
        ["Family", "Right steps", "Count", "Summed advantage under GRPO", "Under DepGPO"],
        (
            [
                f"`{family}`",
                f"`{program}`",
                len(pairs),
                *(f"{sum(one):+.0f}" for one in zip(*pairs, strict=True)),
            ]
            for (family, program), pairs in sorted(sums.items())
        ),
    )


def _with_thorough_verifiers(warm: Arm, sample: Arm) -> Path:
    """Copies the training tasks. Each verifier gives the same reward, but goes on past a failed check."""
    folder = current_workspace().folder("studies") / f"{warm.name}-thorough"
    for (path,) in rows_of(_TRAINING_TASKS, [sample]):
        script = Path(shutil.copytree(path, folder / Path(path).name, dirs_exist_ok=True), "tests/test.sh")
        text = script.read_text()
        if "]] && [[" not in text or "]]\n}" not in text:
            raise InputError(f"The verifier of {path} is no chain of checks, as those of the long tasks are.")
        text = text.replace("]] && [[", "]] || failed=1; [[")
        script.write_text(text.replace("]]\n}", "]] && [[ ! $failed ]]\n}"))
    return folder


def main(words: Sequence[str] | None = None) -> None:
    protocol = PROTOCOLS["long"]
    options = parser(__doc__, protocol.recipe)
    options.add_argument("--rate", type=float, default=5e-4)
    args = options.parse_args(words)
    warm = warm_start(args.name, args.recipe, parse_settings(args.set))
    sample = sampled(warm, groups=protocol.audited // 2)
    run_arms([warm, sample])
    _report_right_steps(sample)

    def runs(algorithm: str, suffix: str = "", changes: dict[str, Any] | None = None) -> list[Arm]:
        plain = [trained(warm, algorithm, args.rate, seed, {}) for seed in protocol.tuning_seeds]
        if not changes:
            return plain
        return [
            warm.fork(f"{suffix}-{args.rate:g}-{one.settings['seed']}", {**one.settings, **changes})
            for one in plain
        ]

    thorough = {"tasks.train": [str(_with_thorough_verifiers(warm, sample))], "tasks.validation_share": 0}
    arms = {
        "GRPO": runs("grpo"),
        "DepGPO, with weighted blame": runs("extended"),
        "... with verifiers that make every check": runs("extended", "thorough", thorough),
        "... with even blame": runs("even"),
        "... with no verifier filter": runs("extended", "no-filter", {"credit.verifier_filter": False}),
        "... with a floor of 0.5": runs("extended", "floor", {"credit.floor": 0.5}),
    }
    run_arms([arm for own in arms.values() for arm in own], args.jobs)
    rows = []
    for title, own in arms.items():
        by_seed = (statistics.fmean(by_round(arm.name, "pass_at_1")[-1].values()) for arm in own)
        families = dict(rows_of(_OUTCOMES, own))
        rows.append(
            [
                title,
                ", ".join(f"{100 * one:.1f}" for one in by_seed),
                *(f"{one:.0%}" for one in families.values()),
            ]
        )
    print_table(["", "Validation pass@1 by seed", *(f"`{family}`" for family in families)], rows)


if __name__ == "__main__":
    as_command(main)
