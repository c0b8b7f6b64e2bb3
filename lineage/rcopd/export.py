"""What an RC-OPD round trained on, as examples for `lineal export`."""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection

from lineal.db.rcopd.chains import StoredChain, training_batches
from lineal.db.rcopd.problems import taught_demonstrations
from lineal.db.rounds import Round
from lineal.lineage.method import Examples
from lineal.lineage.policy.samples import demonstration_sample
from lineal.lineage.rcopd.why import story_of

_DEMONSTRATION = {"demonstration_id": int, "problem": str, "messages": [{"role": str, "content": str}]}
_TEXTS = ("valid", "fault", "dropped", "repair", "reason", "goal", "path_to_anchor")
_FROM_STORY = ("problem", "statement", "solution", "answer", "source", "source_sha256", "ending")
_SPAN = {"role": str, "first_token": int, "end_token": int, "weight": float, "teacher_ids": [int]}
_SEGMENT = dict.fromkeys(_TEXTS, str) | {"correct": bool, "kept_ids": [int], "ids": [int], "spans": [_SPAN]}
_CHAIN = {
    "chain_id": int,
    "batch": int,
    **dict.fromkeys(_FROM_STORY, str),
    "prompt_ids": [int],
    "segments": [_SEGMENT],
}


def _chain_row(connection: Connection, stored: StoredChain) -> dict[str, Any]:
    story = story_of(connection, stored)
    segments = []
    for shown, stretch in zip(story.segments, stored.chain.stretches, strict=True):
        spans = [
            dict(
                zip(
                    _SPAN,
                    (span.role, span.start, span.end, span.weight, list(span.teacher_ids or ())),
                    strict=True,
                )
            )
            for span in stored.spans
            if span.place == shown.place
        ]
        tokens = {"kept_ids": list(stretch.segment.kept_ids), "ids": list(stretch.segment.ids)}
        texts = {name: getattr(shown, name) or "" for name in _TEXTS}
        segments.append({**texts, "correct": shown.correct, **tokens, "spans": spans})
    facts = {name: getattr(story, name) for name in _FROM_STORY}
    return {
        "chain_id": story.id,
        "batch": story.batch,
        **facts,
        "prompt_ids": stored.row.prompt_ids,
        "segments": segments,
    }


def _demonstrations(connection: Connection, round_id: int) -> Iterator[dict[str, Any]]:
    for row in taught_demonstrations(connection, round_id):
        yield {"demonstration_id": row.id, "problem": row.place, "messages": row.messages}


def examples_of(connection: Connection, stored: Round) -> Examples:
    """Round 0's demonstrations, or an epoch's chains that had a loss."""
    if not stored.number:
        return Examples(_DEMONSTRATION, _demonstrations(connection, stored.id))
    batches = training_batches(connection, stored.id)
    return Examples(_CHAIN, (_chain_row(connection, one) for batch in batches for one in batch if one.spans))


def samples_of(connection: Connection, stored: Round) -> Iterator[dict[str, Any]]:
    """Each chain with its first attempt, and the first repair."""
    for row in examples_of(connection, stored).rows:
        if not stored.number:
            yield demonstration_sample(row)
            continue
        first = row["segments"][0]
        yield {name: row[name] for name in ("chain_id", "statement", "answer", "ending")} | {
            "attempt": first["valid"] + first["fault"] + first["dropped"],
            "fault": first["fault"],
            "repair": first["repair"],
        }
