"""A blueprint describes one generated task. A task family is a function that draws a blueprint."""

import random
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lineal.methods.policy.agents import Printed


@dataclass(frozen=True)
class Move:
    """One step of a script, with its output, so that demonstrations can be written without a sandbox."""

    shell: str
    output: str = ""
    status: int = 0
    detours: Sequence[Sequence["Move"]] = field(default=(), compare=False)
    """Series of needless moves, one of which a demonstration may make first. Without any, it makes a move
    that suits every task."""

    @property
    def printed(self) -> Printed:
        return Printed(self.output, self.status)


@dataclass(frozen=True)
class Blueprint:
    instruction: str
    files: Mapping[str, str]
    """The text of each file at the start, by its path under /app."""
    check: str
    """Bash text that succeeds when the task is solved."""
    solution: Sequence[Move]
    mistakes: Sequence[Sequence[Move]]
    """Plausible scripts that fail the check."""


Family = Callable[[random.Random], Blueprint]

_DOCKERFILE = "FROM debian:bookworm-slim\nWORKDIR /app\nCOPY app/ /app/\n"
_CONFIG = 'version = "1.0"\n\n[agent]\ntimeout_sec = 120.0\n\n[verifier]\ntimeout_sec = 30.0\n'
_VERIFIER = """#!/bin/bash
solved() {{
{check}
}}
if solved 2>/dev/null; then reward=1; else reward=0; fi
echo "$reward" > /logs/verifier/reward.txt
"""


def is_generated(dockerfile: str | None, folder: Path) -> bool:
    """Whether a task has the generator's Dockerfile and settings. Such a task needs no particular image."""
    try:
        return dockerfile == _DOCKERFILE and (folder / "task.toml").read_bytes() == _CONFIG.encode()
    except OSError:
        return False


def lines(items: Sequence[str]) -> str:
    return "".join(f"{item}\n" for item in items)


def holds(path: str, text: str) -> str:
    """A bash test that a file holds `text`. It starts no program, and never blocks on a named pipe."""
    return f'[[ -f {path} && "$(<{path})" == {shlex.quote(text.rstrip())} ]]'


def harbor_files(blueprint: Blueprint) -> dict[str, str]:
    return {
        "instruction.md": f"{blueprint.instruction}\n",
        "task.toml": _CONFIG,
        "environment/Dockerfile": _DOCKERFILE,
        **{f"environment/app/{path}": text for path, text in blueprint.files.items()},
        "tests/test.sh": _VERIFIER.format(check=blueprint.check),
        "solution/solve.sh": lines(["#!/bin/bash", *(move.shell for move in blueprint.solution)]),
    }


def write_task(blueprint: Blueprint, folder: Path) -> None:
    (folder / "environment/app").mkdir(parents=True)
    for name, text in harbor_files(blueprint).items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        path.chmod(0o755 if name.endswith(".sh") else 0o644)  # The task's hash must not depend on the umask.
