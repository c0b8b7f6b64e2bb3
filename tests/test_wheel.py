"""The built wheel holds all that Lineal needs, and works away from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = [marker.parent.name for marker in ROOT.glob("*/py.typed")]
BEFORE = """
import logging, signal

def program_state():
    loggers = [(log.level, list(log.handlers)) for log in (logging.root, logging.getLogger("lineal"))]
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
    return loggers, [signal.getsignal(number) for number in signals]

state_before = program_state()
"""
AFTER = """
assert program_state() == state_before, program_state()
print(lineal.__file__)
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"],
        cwd=source,
        check=True,
        capture_output=True,
    )
    return next((source / "dist").glob("*.whl"))


def test_it_claims_one_name_and_leaves_no_file_out(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*") if path.is_file()]
    names = [path.relative_to(ROOT).as_posix() for path in files if "__pycache__" not in path.parts]
    assert packed == {f"lineal/{name.removeprefix('api/')}" for name in names}


def test_the_tutorial_runs_both_methods_and_makes_a_schedule_outside_the_checkout(wheel, tmp_path):
    """The new environment borrows this one's libraries, but not its editable Lineal."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    zipfile.ZipFile(wheel).extractall(site)
    (site / "libraries.pth").write_text(str(Path(pytest.__file__).parents[1]))
    (tmp_path / "lineal").mkdir()  # As in the folder above a checkout.
    environment = {name: value for name, value in os.environ.items() if "PREFECT_LOGGING" not in name}

    def python(*arguments):
        done = subprocess.run(
            [tmp_path / "env/bin/python", *arguments],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done

    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    done = python("-c", "\n".join([BEFORE, *blocks, AFTER]))
    assert done.stdout.splitlines()[-1].startswith(str(site))
    assert all(text in done.stdout for text in ("Pawn-2\n", "Policy-1\n", "0 3 1 1 *"))
    assert "Round 1 made Pawn-2" in done.stderr and not re.search(r"\| (INFO|WARNING|ERROR)", done.stderr)
    status = python("-m", "lineal.cli.main", "status", "chess", "--json")
    assert json.loads(status.stdout)["head"]["label"] == "Pawn-2"
