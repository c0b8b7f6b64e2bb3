"""`why` and `status` spend nearly all their time on imports, so each keeps to those that it needs."""

import subprocess
import sys

import pytest

PROGRAM = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
from lineal.cli.main import main
main()"""
HEAVY = {
    *("alembic", "httpx", "mlflow", "numpy", "prefect", "pydantic", "scipy", "torch", "urllib.request"),
    *("lineal.environments", "lineal.methods.queen.facts", "lineal.models", "lineal.recipes"),
}


@pytest.mark.parametrize(("command", "unused"), [("why", "lineal.lineage.rcopd"), ("status", "chess")])
def test_a_question_imports_nothing_heavy(command, unused, queen, sql):
    [example] = sql(f"SELECT max(example_id) AS id FROM example_provenance WHERE experiment = '{queen}'")
    argument = str(example["id"]) if command == "why" else queen
    done = subprocess.run(
        [sys.executable, "-P", "-c", PROGRAM, command, argument], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert queen in done.stdout
    imported = set(done.stderr.split())
    assert "sqlalchemy" in imported
    assert not imported & {*HEAVY, unused}
