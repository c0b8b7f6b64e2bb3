"""Reads the steps of a trajectory from a file: a JSON array of shell texts, or ATIF."""

import json
from pathlib import Path
from typing import Any

from lineal.environments.terminal.text_files import read_text
from lineal.methods.errors import InputError

SHELL_ARGUMENTS = ("keystrokes", "command", "cmd")
SHELL_TOOLS = {"bash_command", "bash", "shell", "execute_bash", "exec_command", "run_shell_command"}
ENDS_WORK = {"mark_task_complete", "finish"}
NO_EFFECT = {*ENDS_WORK, "think"}


def read_steps(path: Path) -> list[str]:
    """The shell text of each step. An ATIF step is one agent turn, with a line for each shell call."""
    try:
        document = json.loads(read_text(Path(path)))
    except (ValueError, RecursionError) as error:
        raise InputError(f'{path} is not valid JSON: {error}. Write steps as ["ls", "cat a.txt"].') from None
    steps = document.get("steps") if isinstance(document, dict) else document
    if not isinstance(steps, list):
        raise InputError(f"{path} must hold a JSON array of shell texts, or an ATIF trajectory with `steps`.")
    texts = (step_shell(step, f"{path}, step {number}") for number, step in enumerate(steps, 1))
    return [text for text in texts if text is not None]


def step_shell(step: Any, place: str) -> str | None:
    """None for an ATIF step that is not the agent's. `place` names the step in an error."""
    if isinstance(step, str):
        return step
    if not isinstance(step, dict) or step.get("source") not in ("agent", "user", "system"):
        raise InputError(f"{place} is neither shell text nor an ATIF step from the agent, user or system.")
    if step["source"] != "agent":
        return None
    calls = step.get("tool_calls") or []
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise InputError(f"{place}: tool_calls must be an array of objects.")
    return "\n".join(
        _call_text(call, place) for call in calls if str(call.get("function_name")) not in NO_EFFECT
    )


def _call_text(call: dict[str, Any], place: str) -> str:
    name, arguments = str(call.get("function_name")), call.get("arguments")
    if name.lower() not in SHELL_TOOLS:
        raise InputError(f"{place} calls the tool {name[:60]!r}, and only shell commands can be replayed.")
    for key in SHELL_ARGUMENTS if isinstance(arguments, dict) else ():
        if isinstance(text := call["arguments"].get(key), str):
            return text.removesuffix("\n")
    raise InputError(f"{place} calls {name} without shell text in `keystrokes` or `command`.")
