"""Reads a user's demonstrations, ATIF trajectories or chat JSONL, as conversations in the agent's format."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lineal.environments.terminal.step_files import ENDS_WORK, step_shell
from lineal.environments.terminal.text_files import read_text
from lineal.methods.depgpo.agent import Action, Agent, Message, Printed
from lineal.methods.errors import InputError

_ROLES = {
    **dict.fromkeys(("user", "human", "tool", "observation"), "user"),
    **dict.fromkeys(("assistant", "gpt"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
}


@dataclass(frozen=True)
class Record:
    """It has either messages, or the problem for which it is skipped."""

    place: str
    messages: Sequence[Message] = ()
    problem: str | None = None


def demonstration_files(paths: Sequence[Path]) -> list[Path]:
    """In a folder: every .jsonl file, and every trajectory.json, or else every .json."""
    files = []
    for path in paths:
        found = [path] if path.is_file() else sorted(path.rglob("*.jsonl"))
        if path.is_dir():
            found += sorted(path.rglob("trajectory.json")) or sorted(path.rglob("*.json"))
        if not found:
            raise InputError(
                f"{path} is no file, and no folder with .json or .jsonl files. Correct warm_start.files."
            )
        files += found
    return files


def read_demonstrations(path: Path, agent: Agent) -> list[Record]:
    """A bad record is kept with its problem. A file with no usable record is refused."""
    records = []
    for place, document in _documents(path):
        try:
            records.append(Record(place, _conversation(document, agent)))
        except InputError as error:
            records.append(Record(place, problem=str(error)))
    if not any(record.messages for record in records):
        cause = f"{records[0].place}: {records[0].problem}" if records else "it is empty."
        raise InputError(f"{path} holds no usable demonstration; {cause}")
    return records


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        return InputError(f"It is not valid JSON: {error}.")


def _documents(path: Path) -> Iterator[tuple[str, Any]]:
    if path.suffix.lower() == ".json" and not isinstance(whole := _parse(read_text(path)), InputError):
        several = isinstance(whole, list) and not any(
            isinstance(item, dict) and "role" in item for item in whole
        )
        yield from (
            (f"record {number}", item) for number, item in enumerate(whole if several else [whole], 1)
        )
        return
    try:
        with path.open("rb") as file:
            encoding = "utf-16" if file.read(2) in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        with path.open(encoding=encoding, errors="replace") as lines:
            yield from (
                (f"line {number}", _parse(line)) for number, line in enumerate(lines, 1) if line.strip()
            )
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _conversation(document: Any, agent: Agent) -> list[Message]:
    if isinstance(document, InputError):
        raise document
    fields = document if isinstance(document, dict) else {"messages": document}
    items = fields.get("steps") or fields.get("messages") or fields.get("conversations")
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InputError("It needs a list of objects under `messages` (a chat) or `steps` (ATIF).")
    messages = _from_atif(items, agent) if fields.get("steps") else _from_chat(items, agent)
    roles = [message["role"] for message in messages]
    if "assistant" not in roles or "user" not in roles[: roles.index("assistant")]:
        raise InputError("It needs a task from the user, and then at least one reply.")
    return messages


def _text(content: Any) -> str:
    parts = content if isinstance(content, list) else [content or ""]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InputError("A message holds something other than text.")
    return "".join(map(str, texts))


def _from_chat(items: list[dict[str, Any]], agent: Agent) -> list[Message]:
    """Replies are kept as written. A chat with no system message gets the agent's opening."""
    messages = []
    for item in items:
        role = str(item.get("role", item.get("from")))
        if role not in _ROLES:
            raise InputError(f"A message has the role {role[:40]!r}; use system, user and assistant.")
        if item.get("tool_calls"):
            raise InputError("A message has tool calls. Write commands into the reply's text, or give ATIF.")
        messages.append({"role": _ROLES[role], "content": _text(item.get("content", item.get("value")))})
    if messages and messages[0]["role"] == "user":
        return agent.opening(messages[0]["content"]) + messages[1:]
    return messages


def _from_atif(steps: list[dict[str, Any]], agent: Agent) -> list[Message]:
    """The first user step is the task. A last agent step that runs nothing ends the work."""
    task = next((step for step in steps if step.get("source") == "user"), None)
    messages = agent.opening(_text(task.get("message"))) if task else []
    shells = [(step, step_shell(step, f"Step {number}")) for number, step in enumerate(steps, 1)]
    replies = [(step, shell.strip()) for step, shell in shells if shell is not None]
    for step, shell in replies:
        said_so = any(str(call.get("function_name")) in ENDS_WORK for call in step.get("tool_calls") or ())
        action = Action(shell or None, done=step is replies[-1][0] and (said_so or not shell))
        if not action.malformed:
            messages.append({"role": "assistant", "content": agent.write(action, _text(step.get("message")))})
            messages.append({"role": "user", "content": agent.show(Printed(_observed(step)))})
    return messages[:-1]


def _observed(step: dict[str, Any]) -> str:
    observation = step.get("observation") or {"results": []}
    results = observation.get("results") if isinstance(observation, dict) else None
    if not isinstance(results, list) or not all(isinstance(result, dict) for result in results):
        raise InputError("An observation needs a list of objects under `results`.")
    return "\n".join(_text(result.get("content")) for result in results)
