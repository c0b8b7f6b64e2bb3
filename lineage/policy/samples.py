"""Conversations as the cells of a table of samples."""

from collections.abc import Iterable, Mapping
from typing import Any


def conversation_text(messages: Iterable[Mapping[str, Any]]) -> str:
    """Leaves out the system prompt, which is the same in every row."""
    return "\n\n".join(f"{one['role']}: {one['content']}" for one in messages if one["role"] != "system")


def demonstration_sample(row: Mapping[str, Any]) -> dict[str, Any]:
    return {"demonstration_id": row["demonstration_id"], "conversation": conversation_text(row["messages"])}
