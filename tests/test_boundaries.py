"""The core names no method, and each import contract in pyproject.toml can fail."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from lineal.methods.registry import built_in_methods

ROOT = Path(__file__).parents[1]
FOLDERS = [marker.parent.name for marker in ROOT.glob("*/py.typed") if marker.parent.name != "api"]
CONTRACTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
METHOD_MODULES = [module for contract in CONTRACTS for module in contract.get("protected_modules", ())]
# The schema's comments are fixed by the released migrations.
STORED_COMMENTS = ("queen, depgpo, or a plugged-in method.", "A second name, such as Queen.")

# By the start of a contract's name: new modules, each with an import that the contract must refuse.
BREACHES = {
    "Layers": {
        "web.new": "lineal.cli.output",
        "cli.new": "lineal.web.charts",
        "db.new": "lineal.flows.method",
    },
    "Only Queen": {
        "lineage.new": "lineal.methods.queen.tokens",
        "methods.depgpo.new": "lineal.methods.queen.tokens",
        "flows.new": "lineal.flows.queen",
        "tasks.new": "lineal.environments.chess.stockfish",
    },
    "Only DepGPO": {
        "models.new": "lineal.methods.depgpo.credit",
        "web.queen.new": "lineal.web.depgpo.pages",
        "recipes.new": "lineal.recipes.depgpo",
    },
    "Only RC-OPD": {
        "tasks.policy.new": "lineal.methods.rcopd.chains",
        "flows.other": "lineal.environments.problems.files",
    },
    "History is read": {"workspace.new": "torch"},
    "Lineage needs no": {"lineage.other": "prefect"},
    "The papers' rules": {"methods.new": "sqlalchemy"},
    "Models and environments": {"environments.new": "mlflow"},
}


def belongs_to_a_method(path):
    """By the import contracts. A template belongs to the package that holds it."""
    module = ".".join(["lineal", *path.with_suffix("").parts])
    patterns = [re.escape(pattern).replace(r"\*", r"\w+") for pattern in METHOD_MODULES]
    return any(re.match(rf"{pattern}(\.|$)", module) for pattern in patterns)


def test_each_built_in_method_has_a_contract():
    assert [name for name in built_in_methods() if f"lineal.*.{name}" not in METHOD_MODULES] == []


def test_no_generic_file_names_a_method():
    names = re.compile("|".join(built_in_methods()), re.IGNORECASE)
    files = [
        path.relative_to(ROOT)
        for folder in FOLDERS
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".html", ".css", ".sh") and path.parent.name != "versions"
    ]
    generic = [path for path in files if not belongs_to_a_method(path)]
    assert Path("web/pages.py") in generic
    assert [
        f"{path}: {line.strip()}"
        for path in generic
        for line in (ROOT / path).read_text().splitlines()
        if names.search(line) and not any(comment in line for comment in STORED_COMMENTS)
    ] == []


def test_each_contract_refuses_a_new_module_that_breaks_it(tmp_path):
    package = tmp_path / "lineal"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, package / folder, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "__init__.py").touch()
    for breaches in BREACHES.values():
        for module, imported in breaches.items():
            (package / f"{module.replace('.', '/')}.py").write_text(f"import {imported}\n")
    done = subprocess.run(
        [Path(sys.executable).with_name("lint-imports"), "--no-cache", "--config", ROOT / "pyproject.toml"],
        cwd=tmp_path,
        env={**os.environ, "COLUMNS": "200"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and f"0 kept, {len(CONTRACTS)} broken" in done.stdout, done.stdout
    reports = done.stdout.partition("Broken contracts")[2]
    starts = sorted(reports.index(name) for name in BREACHES)
    for name, breaches in BREACHES.items():
        start = reports.index(name)
        report = reports[start : next((later for later in starts if later > start), None)]
        for module, imported in breaches.items():
            assert f"lineal.{module} -> {imported} " in report, (name, module)
