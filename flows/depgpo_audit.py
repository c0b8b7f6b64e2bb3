"""`lineal audit`: finds the steps that a pass needs by leaving each out, and compares the credit to that."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from lineal.db.depgpo.audits import passing_trajectories, read_audits, write_audit
from lineal.db.policy.images import round_images
from lineal.db.policy.trajectories import read_trajectories
from lineal.db.rounds import branch, round_on_branch
from lineal.environments.terminal.commands import split_steps
from lineal.environments.terminal.images.bases import stand_ins
from lineal.environments.terminal.replays import necessary_steps, run_steps
from lineal.environments.terminal.sandbox.doctor import sandbox_problems
from lineal.environments.terminal.task import load_task, task_folders
from lineal.flows.markdown import document, literal, table
from lineal.lineage.depgpo.stored import depgpo_recipe, load_trajectory
from lineal.methods.depgpo.advantages import AlgorithmSettings
from lineal.methods.depgpo.audit import Counterfactuals, Findings, findings, necessary_share
from lineal.methods.depgpo.ranking import Ranking, rank_rules
from lineal.methods.depgpo.settings import CreditSettings
from lineal.methods.errors import InputError, Outage
from lineal.methods.policy.algorithms import RULE_KEYS
from lineal.methods.policy.attempts import Attempt
from lineal.methods.policy.groups import step_facts
from lineal.methods.terminal.settings import SandboxSettings
from lineal.recipes.depgpo import DepGPORecipe
from lineal.recipes.keys import flatten, within
from lineal.recipes.loading import revise_recipe
from lineal.workspace.database import database, reading
from lineal.workspace.progress import progress
from lineal.workspace.settings import current_workspace

T = TypeVar("T")
_Outcome = Counterfactuals | tuple[str, str]
"""A trajectory's result; or its name, and why it was left out of the audit."""
_NOT_AGAIN = "its steps did not pass when run again"


@dataclass(frozen=True)
class Audit:
    trajectories: int
    instructions: list[str]
    """The instruction of each trajectory's task, in the order of `grpo_weight_shares`."""
    left_out: dict[str, str]
    steps: int
    undecided: int
    """Steps without which the verifier gave no reward. They do not count as necessary."""
    grpo_weight_share: float | None
    grpo_weight_shares: list[float]
    rules: dict[str, Findings]
    """The findings under the `paper` rules, and under the `extended` ones."""
    ranking: Ranking
    """Every built-in advantage rule, by the weight that it would have put on necessary steps."""


def _audit(
    work: Callable[[T], _Outcome],
    items: Sequence[T],
    credit: CreditSettings,
    algorithm: AlgorithmSettings,
    workers: int,
) -> Audit:
    if problems := sandbox_problems():
        raise InputError(" ".join(problems))
    audited = []
    left_out = {}
    pool = ThreadPoolExecutor(workers)
    try:
        with progress("Trajectories audited", len(items)) as advance:
            for outcome in pool.map(work, items):
                if isinstance(outcome, Counterfactuals):
                    audited.append(outcome)
                else:
                    left_out[outcome[0]] = outcome[1]
                advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
    shares = [necessary_share(one) for one in audited]
    credits = [credit.model_copy(update={"rules": rules}) for rules in ("paper", "extended")]
    return Audit(
        trajectories=len(audited),
        instructions=[one.evidence.instruction for one in audited],
        left_out=left_out,
        steps=sum(len(one.shells) for one in audited),
        undecided=sum(needed is None for one in audited for needed in one.necessary),
        grpo_weight_share=statistics.fmean(shares) if shares else None,
        grpo_weight_shares=shares,
        rules={one.rules: findings(audited, one) for one in credits},
        ranking=rank_rules(audited, algorithm, credits),
    )


def _audit_trajectory(trajectory_id: int) -> _Outcome:
    """Runs the trajectory with its own round's sandbox settings and images, unless its audit is stored."""
    found = load_trajectory(trajectory_id)
    name = str(trajectory_id)
    shells = [step.shell for step in found.trajectory.steps]
    tokens = [len(step.turn.reply) for step in found.trajectory.steps]
    with reading() as connection:
        known = read_audits(connection, [trajectory_id])
        images = round_images(connection, found.round.id)
        members = read_trajectories(connection, [found.group.id])
    necessary: Sequence[bool | None] | None = known.get(trajectory_id)
    if trajectory_id not in known:
        sandbox = depgpo_recipe(found.round).sandbox
        cache = current_workspace().folder("sandbox")
        try:
            task = load_task(Path(found.group.path))
            if task.content_hash != found.group.sha256:
                return name, f"its task {found.group.path} has changed since"
            task = replace(task, images=images or stand_ins(task))
            necessary = necessary_steps(task, [shell or "" for shell in shells], sandbox, cache)
        except (InputError, Outage) as error:
            return name, str(error)
        if None not in (necessary or ()):  # A missing reward may be due to an outage, so it is not stored.
            with database().begin() as connection:
                write_audit(connection, trajectory_id, necessary)
    if necessary is None:
        return name, _NOT_AGAIN
    attempts = {
        key: Attempt(one.reward, step_facts(one))
        for (_, key), one in members.items()
        if one.reward is not None
    }
    group = tuple(attempts.values())
    place = list(attempts).index(trajectory_id)
    return Counterfactuals(name, found.trajectory.evidence, shells, tokens, necessary, group, place)


def audit(
    experiment: str,
    *,
    round_number: int | None = None,
    most: int = 200,
    overrides: Mapping[str, Any] | None = None,
    workers: int = 2,
) -> Audit:
    """Audits up to `most` different passing trajectories of the head's branch, or of one round on it.

    Complete results are stored and reused, so an audit with other `overrides` runs no sandbox. It takes the
    keys under `credit`, and those under `algorithm` that the advantage rules read.
    """
    given = flatten(overrides or {})
    if other := [key for key in given if not within(key, ("credit", *RULE_KEYS)) or key == "credit.rules"]:
        raise InputError(
            f"An audit cannot vary {other[0]}. It reports every advantage rule, and both rule sets of "
            f"credit. It takes the other keys under credit, and {', '.join(RULE_KEYS)}."
        )
    with reading() as connection:
        last = round_on_branch(connection, experiment, round_number)
        rounds = branch(connection, last.id) if round_number is None else [last]
        depgpo_recipe(last)  # Refuses an experiment of another method.
        revised = revise_recipe(last.stored_recipe, given)
        assert isinstance(revised, DepGPORecipe)
        ids = passing_trajectories(connection, [one.id for one in rounds], most)
    if not ids:
        raise InputError(f"{experiment} has no passing trajectory there, so there is nothing to audit.")
    from lineal.flows.measurements import measure_in_flow  # Prefect is slow to import.

    work = partial(_audit, _audit_trajectory, ids, revised.credit, revised.algorithm, workers)
    return measure_in_flow("audit", experiment, last, work, _described)


def _described(found: Audit) -> str:
    credited = (
        (rules, f"{one.necessary:,}", f"{one.with_credit:,}", f"{one.fallbacks:,}")
        for rules, one in found.rules.items()
    )
    ranked = (
        (literal(one.rule), one.credit_rules or "", f"{one.weight_share:.1%}") for one in found.ranking.rules
    )
    return document(
        f"Trajectories audited: {found.trajectories:,}. Left out: {len(found.left_out):,}.",
        table(("Credit rules", "Necessary steps", "With credit", "Fallbacks"), credited),
        table(("Advantage rule", "Credit rules", "Weight on necessary steps"), ranked),
    )


def audit_solutions(
    folder: Path,
    credit: CreditSettings | None = None,
    sandbox: SandboxSettings | None = None,
    *,
    workers: int = 2,
) -> Audit:
    """Audits the solutions of the tasks in `folder`, one statement a step, and each step as one token.

    It needs no server, and stores nothing.
    """
    limits = sandbox or SandboxSettings()
    cache = current_workspace().folder("sandbox")

    def solution(place: Path) -> _Outcome:
        try:
            task = load_task(place)
            if not (steps := split_steps(task.solution or "")):
                return place.name, "it has no solution script"
            _, verdict = run_steps(task, steps, limits, cache, with_solution=True)
            if verdict.reward is None or verdict.reward < 1:
                return place.name, verdict.error or f"split into steps, it scores {verdict.reward:g}"
            necessary = necessary_steps(task, steps, limits, cache, with_solution=True)
        except (InputError, Outage) as error:
            return place.name, str(error)
        if necessary is None:
            return place.name, _NOT_AGAIN
        return Counterfactuals(place.name, verdict.evidence, steps, [1] * len(steps), necessary)

    return _audit(solution, task_folders(folder), credit or CreditSettings(), AlgorithmSettings(), workers)
