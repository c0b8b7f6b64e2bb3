"""The geometry of an experiment's checkpoint tree: the head's branch on top, and every other one below it.

Branches that leave later lie nearer the top, so no line crosses another.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Row

from lineal.lineage.status import ExperimentStatus, RoundStatus

COLUMN = 124
LANE = 76
_BEND = 18


@dataclass(frozen=True)
class Node:
    x: int
    y: int
    label: str
    note: str
    kind: str
    """head, branch, unfinished, aside or fork; or early or encoder, for round 0's first checkpoints."""
    link: str
    edge: str
    """The line that leads to it, as an SVG path. No two nodes share any part of one."""
    fed: bool
    """Whether that line comes from a frozen encoder."""


@dataclass
class _Sprig:
    label: str
    note: str
    kind: str
    link: str
    children: "list[_Sprig]" = field(default_factory=list)


@dataclass(frozen=True)
class CheckpointTree:
    nodes: list[Node]
    width: int
    height: int


def _kind_and_word(item: RoundStatus, status: ExperimentStatus) -> tuple[str, str]:
    """A round's `Node.kind`, and the word that its note shows."""
    if status.head and item.id == status.head.id:
        return "head", "head"
    if item not in status.rounds:
        return "aside", "rolled back" if item.state == "done" else item.state
    if item.state not in ("done", "gated"):
        return "unfinished", item.state
    return "branch", "inherited" if item.inherited else ""


def _edge(parent: Node, above: Node | None, y: int) -> str:
    """`above` is the sibling that was placed last, whose line this one branches from."""
    trunk = parent.x + COLUMN // 2
    turn = f"q{_BEND} 0 {_BEND} {_BEND}"
    if y == parent.y:
        return f"M{parent.x} {y}h{COLUMN}"
    if above is None:
        start = f"M{parent.x} {parent.y}H{trunk - _BEND}{turn}"
    elif above.y == parent.y:
        start = f"M{trunk - _BEND} {parent.y}{turn}"
    else:
        start = f"M{trunk} {above.y - _BEND}"
    return f"{start}V{y - _BEND}q0 {_BEND} {_BEND} {_BEND}H{parent.x + COLUMN}"


def _laid_out(roots: Sequence[_Sprig]) -> CheckpointTree:
    """Goes depth first. A first child stays in its parent's lane, unless it leaves the head's branch."""
    nodes: list[Node] = []
    last_child: dict[Node | None, Node] = {}
    lanes = 0
    waiting: list[tuple[_Sprig, Node | None]] = [(root, None) for root in reversed(roots)]
    while waiting:
        sprig, parent = waiting.pop()
        above = last_child.get(parent)
        if parent and not above and (parent.y > LANE or sprig.kind not in ("aside", "fork")):
            y = parent.y
        else:
            y = lanes * LANE + 22
            lanes += 1
        x = parent.x + COLUMN if parent else COLUMN // 2
        edge = _edge(parent, above, y) if parent else ""
        fed = parent is not None and parent.kind == "encoder"
        last_child[parent] = node = Node(x, y, sprig.label, sprig.note, sprig.kind, sprig.link, edge, fed)
        nodes.append(node)
        waiting += [(child, node) for child in reversed(sprig.children)]
    return CheckpointTree(nodes, max((node.x for node in nodes), default=0) + COLUMN // 2 + 8, lanes * LANE)


def checkpoint_tree(
    status: ExperimentStatus,
    parents: Mapping[int, int | None],
    runs: Sequence[Row[Any]],
    forks: Sequence[Row[Any]],
) -> CheckpointTree:
    """`parents` maps each round's id to its parent's."""
    roots: list[_Sprig] = []
    children: dict[int | None, list[_Sprig]] = {}
    encoders = {run.encoder_id for run in runs}
    for item in (*status.rounds, *status.other_rounds):
        link = f"/rounds/{item.id}"
        made = []
        for run in runs:
            if run.round_id == item.id and run.checkpoint_id not in (None, item.checkpoint_id):
                kind = "encoder" if run.checkpoint_id in encoders else "early"
                note = "frozen encoder" if kind == "encoder" else f"round {item.number}"
                made.append(_Sprig(run.label, note, kind, link))
        kind, word = _kind_and_word(item, status)
        note = f"round {item.number}" + (f" · {word}" if word else "")
        siblings = children.get(parents[item.id], roots)
        for sprig in (*made, _Sprig(item.alias or item.label or "…", note, kind, link)):
            siblings.append(sprig)
            siblings = sprig.children
        children[item.id] = siblings
    for fork in forks:
        children[fork.forked_from_id].append(_Sprig(fork.name, "fork", "fork", f"/experiments/{fork.name}"))
    return _laid_out(roots)
