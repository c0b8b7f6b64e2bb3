"""The table of calls to chat models, and its queries."""

from collections.abc import Iterable

from sqlalchemy import Connection, Integer, Table, Text, func, select
from sqlalchemy.dialects.postgresql import JSONB, insert

from lineal.db import tables as _shared  # noqa: F401  The foreign key below needs its tables.
from lineal.db.schema import identity, link, metadata, one_of, optional, required, stamp
from lineal.methods.needs import Answered

chat_calls = Table(
    "chat_calls",
    metadata,
    identity(),
    required("key", Text, "The hash of the model's identity, the messages and the seed.", unique=True),
    link("round_id", "rounds", "The round that paid for it.", index=True),
    required("role", Text, "teacher, merger, judge or diagnoser."),
    required("model", Text, "The model's name."),
    required("messages", JSONB, "The prompt, as [role, content] pairs."),
    required("reply", Text, "The answer."),
    required("reasoning", Text, "What the model thought first."),
    optional("finish_reason", Text, "As the server gave it."),
    optional("rejection", Text, "empty, cut_off or refused, if it is no answer."),
    optional("detail", Text, "The server's reason for a refusal."),
    optional("prompt_tokens", Integer, "As the server counted them."),
    optional("completion_tokens", Integer, "As the server counted them."),
    stamp("answered_at", "When."),
    one_of("role", "teacher", "merger", "judge", "diagnoser"),
    comment="Every call to a chat model. A stored one is never made again.",
)


def write_call(connection: Connection, **columns: object) -> None:
    """Does nothing if another process has stored a call with this key."""
    connection.execute(insert(chat_calls).values(**columns).on_conflict_do_nothing())


def read_replies(connection: Connection, keys: Iterable[str]) -> dict[str, Answered]:
    """The stored replies, by key. Keys without a stored call are left out."""
    calls = chat_calls.c
    query = select(calls.key, calls.reply, calls.rejection, calls.id).where(calls.key == func.any(list(keys)))
    return {key: Answered(*rest) for key, *rest in connection.execute(query)}


def tokens_used(connection: Connection, round_id: int) -> dict[str, int]:
    """The round's `prompt_tokens` and `completion_tokens`. A total of 0 is left out."""
    totals = (func.sum(chat_calls.c[name]).label(name) for name in ("prompt_tokens", "completion_tokens"))
    row = connection.execute(select(*totals).where(chat_calls.c.round_id == round_id)).one()
    return {name: total for name, total in row._asdict().items() if total}
