"""Turns the rules' decisions into rows. Writing and replay share these functions, so that they agree."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, Table

from lineal.db.bulk import copy_rows, reserve_ids, storable
from lineal.db.queen.tables import children, claims, examples, merges, roots
from lineal.methods.queen.decisions import Child, Decision

if TYPE_CHECKING:
    from lineal.methods.queen.facts import Claim

Values = dict[str, Any]


def root_values(decision: Decision) -> Values:
    return {
        "depth": decision.depth,
        "fen": decision.fen,
        "text": decision.text and storable(decision.text),
        "cp": decision.score.cp,
        "mate": decision.score.mate,
        "engine_move": decision.engine_move,
        "outcome": decision.outcome,
        "reason": storable(decision.reason),
        "call_id": decision.call_id,
        "expert_moves": " ".join(decision.expert_moves) or None,
    }


def child_values(child: Child) -> Values:
    return {
        "move": child.move,
        "san": child.san,
        "origin": child.origin,
        "fen": child.fen,
        "cp": child.score.cp,
        "mate": child.score.mate,
        "loss": child.loss,
        "text": child.text,
        "stated_cp": child.evaluation and child.evaluation.cp,
        "stated_mate": child.evaluation and child.evaluation.mate,
        "reply": child.reply,
        "reply_loss": child.reply_loss,
    }


def merge_values(decision: Decision) -> Values:
    assert decision.merge is not None
    fork = decision.merge.fork
    return {
        "text": decision.merge.text and storable(decision.merge.text),
        "call_id": decision.merge.call_id,
        "kept": decision.outcome == "kept",
        "fork_ply": fork and fork.ply,
        "merged_move": fork and fork.merged_move,
        "original_move": fork and fork.original_move,
        "merged_win_rate": fork and fork.merged_win_rate,
        "original_win_rate": fork and fork.original_win_rate,
    }


def claim_values(claim: "Claim") -> Values:
    return {
        "kind": claim.kind,
        "sentence": storable(claim.sentence),
        "moves": " ".join(claim.moves),
        "holds": claim.holds,
        "reason": storable(claim.reason),
    }


def example_values(decision: Decision) -> Values:
    assert decision.example is not None
    return {
        "fen": decision.fen,
        "position_key": decision.position_key,
        "text": storable(decision.example),
        "readable": storable(decision.readable),
    }


def _copy_values(connection: Connection, table: Table, rows: Iterator[Values]) -> None:
    if first := next(rows, None):
        copy_rows(connection, table, list(first), ([*row.values()] for row in itertools.chain([first], rows)))


def write_decisions(
    connection: Connection, round_id: int, chains: Sequence[tuple[int, Sequence[Decision]]]
) -> None:
    """Stores each sample's chain of roots, given with the sample's id."""
    every = [decision for _, chain in chains for decision in chain]
    root_ids = iter(reserve_ids(connection, roots, len(every)))
    child_ids = iter(reserve_ids(connection, children, sum(len(decision.children) for decision in every)))
    merge_ids = iter(reserve_ids(connection, merges, sum(decision.merge is not None for decision in every)))
    rows: dict[Table, list[Values]] = {table: [] for table in (roots, children, merges, examples)}
    for sample_id, chain in chains:
        came_from = None
        for decision in chain:
            root_id = next(root_ids)
            own = [next(child_ids) for _ in decision.children]
            merge_id = next(merge_ids) if decision.merge else None
            links = {"id": root_id, "round_id": round_id, "sample_id": sample_id, "from_child_id": came_from}
            rows[roots].append(links | root_values(decision))
            for place, child in enumerate(decision.children):
                links = {"id": own[place], "root_id": root_id, "place": place}
                rows[children].append(links | child_values(child))
            if decision.merge:
                links = {"id": merge_id, "root_id": root_id, "chosen_child_id": own[decision.merge.chosen]}
                rows[merges].append(links | merge_values(decision))
            if decision.example is not None:
                links = {"round_id": round_id, "root_id": root_id, "merge_id": merge_id}
                rows[examples].append(links | example_values(decision))
            came_from = None if decision.recurse_into is None else own[decision.recurse_into]
    for table, written in rows.items():
        _copy_values(connection, table, iter(written))
    # Most rows are claims. They are generated lazily, so that Postgres stores some while Python makes more.
    made = (
        {"root_id": root["id"], "number": number, **claim_values(claim)}
        for root, decision in zip(rows[roots], every, strict=True)
        for number, claim in enumerate(decision.claims)
    )
    _copy_values(connection, claims, made)
