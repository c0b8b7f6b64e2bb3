"""Exports what a round trained on as conversations: demonstrations in round 0, and trajectories later."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import Connection

from lineal.db.depgpo.listings import has_weighted_messages, kept_demonstrations
from lineal.db.rounds import Round
from lineal.lineage.depgpo.atif import export_atif
from lineal.lineage.depgpo.stored import Credited, depgpo_recipe, round_trajectories
from lineal.lineage.method import Examples
from lineal.lineage.policy.samples import conversation_text, demonstration_sample
from lineal.methods.policy.agents import Agent

_MESSAGES = [{"role": str, "content": str}]
_DEMONSTRATION = {
    "demonstration_id": int,
    "source": str,
    "source_sha256": str,
    "place": str,
    "messages": _MESSAGES,
}
_WEIGHTED = {"messages": [{"role": str, "content": str, "weight": int}]}
_TRAJECTORY = {
    "trajectory_id": int,
    "experiment": str,
    "round_number": int,
    "update": int,
    "group_id": int,
    "task": str,
    "task_sha256": str,
    "messages": _MESSAGES,
    "ending": str,
    "reward": float,
    "failure": str,
    "flags": [str],
    "fallback": str,
    "credits": [float],
    "factors": [float],
    "weights": [float],
    "advantages": [float],
}


def _trajectory_row(one: Credited, agent: Agent) -> dict[str, Any]:
    instruction = one.trajectory.evidence.instruction
    messages = [{"role": "user", "content": instruction}] if one.origin else agent.opening(instruction)
    judged = one.judged
    for step in one.trajectory.steps:
        messages.append({"role": "assistant", "content": step.reply})
        messages += [] if step.shown is None else [{"role": "user", "content": step.shown}]
    return {
        "trajectory_id": one.id,
        "experiment": one.round.experiment,
        "round_number": one.round.number,
        "update": one.group.batch,
        "group_id": one.group.id,
        "task": one.group.name,
        "task_sha256": one.group.sha256,
        "messages": messages,
        "ending": one.trajectory.ending,
        "reward": one.trajectory.reward,
        "failure": one.trajectory.failure or "",
        "flags": list(one.trajectory.flags),
        "fallback": judged.credit.fallback or "",
        "credits": list(judged.credit.step_credits),
        "factors": list(judged.credit.factors),
        "weights": list(judged.weights),
        "advantages": list(judged.advantages or ()),
    }


def _imported_row(one: Credited) -> dict[str, Any]:
    assert one.origin
    source = {"source": Path(one.origin.file).name, "source_sha256": one.origin.file_sha256}
    return _trajectory_row(one, depgpo_recipe(one.round).load_agent()) | source | {"place": one.origin.place}


def examples_of(connection: Connection, stored: Round) -> Examples:
    """Leaves out the trajectories that no update used: those of replaced groups, and those with an error."""
    if stored.of_import:
        rows = map(_imported_row, round_trajectories(connection, stored))
        return Examples(_TRAJECTORY | {"source": str, "source_sha256": str, "place": str}, rows)
    if not stored.number and not stored.recorded_by:
        columns = _DEMONSTRATION | (_WEIGHTED if has_weighted_messages(connection, stored.id) else {})
        return Examples(columns, map(dict, kept_demonstrations(connection, stored.id)))
    agent = depgpo_recipe(stored).load_agent()
    if stored.of_evaluation:
        every = round_trajectories(connection, stored)
        return Examples(_TRAJECTORY, (_trajectory_row(one, agent) for one in every))
    every = (one for one in round_trajectories(connection, stored) if one.group.split == "train")
    used = (one for one in every if not one.group.replaced and one.trajectory.error is None)
    return Examples(_TRAJECTORY, (_trajectory_row(one, agent) for one in used))


def samples_of(connection: Connection, stored: Round) -> Iterator[dict[str, Any]]:
    for row in examples_of(connection, stored).rows:
        if not stored.number:
            yield demonstration_sample(row)
            continue
        yield {name: row[name] for name in ("trajectory_id", "task", "reward", "ending")} | {
            "conversation": conversation_text(row["messages"]),
            "step_weights": ", ".join(f"{weight:.3g}" for weight in row["weights"]),
        }


def write_atif(connection: Connection, stored: Round, folder: Path) -> int:
    return export_atif(stored.id, folder)
