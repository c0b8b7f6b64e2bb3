"""The built wheel holds all that Lineal needs, and works away from the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests import tiny

ROOT = Path(__file__).parents[1]
FOLDERS = [marker.parent.name for marker in ROOT.glob("*/py.typed")]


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
    assert packed == {f"lineal/{path.relative_to(ROOT)}" for path in files if "__pycache__" not in path.parts}


def test_it_runs_both_methods_and_makes_a_schedule_outside_the_checkout(wheel, tmp_path):
    """The new environment borrows this one's libraries, but not its editable Lineal."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    zipfile.ZipFile(wheel).extractall(site)
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))

    def python(*arguments):
        done = subprocess.run(
            [tmp_path / "env/bin/python", *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert python("-c", "import lineal.db; print(lineal.db.__file__)").startswith(str(site))
    command = ("-m", "lineal.cli.main")
    status = python(*command, "run", "queen-smoke", "--name", "wheel", "--json", *tiny.flags(tiny.QUEEN))
    assert json.loads(status)["head"]["label"] == "Pawn-2"
    status = python(*command, "run", "depgpo-smoke", "--name", "wheel-terminal", "--json")
    assert json.loads(status)["head"]["label"] == "Policy-1"
    assert "0 3 1 1 *" in python(*command, "schedule", "wheel", "--cron", "0 3 1 1 *", "--rounds", "2")
    python(*command, "schedule", "wheel", "--remove")
