"""Runs a task's tests in the live sandbox. The tests and the reward are in mounts that only it has."""

import io
import json
import math
import re
import tarfile
from collections.abc import Mapping

from lineal.environments.terminal.launch import VERIFIER, limits, quote
from lineal.environments.terminal.sandbox import Sandbox
from lineal.environments.terminal.task import Task
from lineal.environments.terminal.tree import Tree

MOUNTS = ("--bind", f"{VERIFIER}/tests", "/tests", "--bind", f"{VERIFIER}/logs", "/logs/verifier")
RUNS_PYTEST = re.compile(r"(?m)^[^#\n]*\bpytest\b")
PYTEST_SUMMARY = re.compile(rb"(?m)^(?:=+ )?(\d+ \w+(?:, \d+ \w+){0,9}) in [\d.]+s")
NOT_INSTALLED = re.compile(
    rb"(?:pytest|uvx?|python[\d.]*): (?:command )?not found|No module named '?pytest|unrecognized arguments"
)
COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
LARGEST_REWARD_FILE = 1 << 16


class NoReward(Exception):
    """The verifier gave no verdict."""


def run_verifier(sandbox: Sandbox, task: Task, environment: Mapping[str, str]) -> tuple[float | str, bytes]:
    """The reward, or why there is none; and the verifier's output."""
    script = "test.sh" if task.format == "harbor" else "run-tests.sh"
    sandbox.unpack(_archive(task, script), f"{VERIFIER}/tests")
    seconds = min(sandbox.settings.verifier_seconds, task.verifier_seconds or math.inf)
    line = f"{limits(sandbox.settings)}; cd {quote(task.dockerfile.directory)}; exec bash /tests/{script}"
    variables = {**environment, **dict(task.verifier_environment)}
    status, output = sandbox.run(["bash", "-c", line], variables, seconds, MOUNTS)
    try:
        if status is None:
            raise NoReward(f"did not finish within {seconds:g} s")
        return _reward(task, sandbox.verifier_files, output), output
    except NoReward as problem:
        return f"The verifier {problem}{f' (exit status {status})' if status else ''}.", output


def _archive(task: Task, script: str) -> bytes:
    task.require_unchanged()
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path in sorted(task.directory.glob("tests/*")):
            if path.name != script:
                archive.add(path, path.name)
        text = task.test_script.encode()  # As it was read, so with plain newlines.
        entry = tarfile.TarInfo(script)
        entry.size, entry.mode = len(text), 0o755
        archive.addfile(entry, io.BytesIO(text))
    return buffer.getvalue()


def _reward(task: Task, files: Tree, output: bytes) -> float:
    if task.format == "terminal-bench-1":
        outcomes = _pytest_outcomes(output)
        if outcomes is None:
            raise NoReward("printed no pytest summary, so its tests did not run")
        return float(b"passed" in outcomes and b"failed" not in outcomes and b"error" not in outcomes)
    reward = _harbor_reward(files)
    # Such scripts write 0 whenever pytest fails, even to start.
    if reward == 0 and RUNS_PYTEST.search(task.test_script) and _pytest_is_missing(output):
        raise NoReward("could not start pytest, so its tests did not run")
    return reward


def _pytest_outcomes(output: bytes) -> bytes | None:
    summaries: list[bytes] = PYTEST_SUMMARY.findall(COLOUR.sub(b"", output))
    return summaries[-1] if summaries else None


def _pytest_is_missing(output: bytes) -> bool:
    return _pytest_outcomes(output) is None and bool(NOT_INSTALLED.search(output))


def _harbor_reward(files: Tree) -> float:
    for name in ("reward.json", "reward.txt"):
        state = files.state(b"/logs/" + name.encode(), LARGEST_REWARD_FILE)
        if state.kind == "absent":
            continue
        try:
            value = _json_reward(state.content) if name == "reward.json" else state.content
            if state.kind == "text" and math.isfinite(reward := float(value)):
                return reward
        except (ValueError, TypeError, OverflowError, RecursionError):
            pass
        raise NoReward(
            f"wrote {state.content[:80].decode(errors='replace')!r} to {name}, which is not one reward"
        )
    raise NoReward("wrote neither reward.json nor reward.txt in /logs/verifier")


def _json_reward(content: bytes) -> float:
    """The key `reward`, the only key, or a bare number."""
    value = json.loads(content)
    if isinstance(value, dict):
        value = next(iter(value.values())) if len(value) == 1 else value.get("reward")
    return float(value)
