"""A workspace that the release's own code made, opened by today's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import chess
import mlflow
import psycopg
import pytest

from lineal.workspace.mirror import mlflow_client
from lineal.workspace.postgres import embedded_url
from tests import tiny
from tests.toy import ROOT
from tests.workspaces import another_workspace, switched

RELEASE = "27adc01"
METHODS = {"queen": tiny.QUEEN, "depgpo": {}}
COLUMNS = """SELECT table_name::text, array_agg(quote_ident(column_name) ORDER BY ordinal_position)
             FROM information_schema.columns
             WHERE table_schema = 'public' AND table_name <> 'lineal_version' GROUP BY 1"""
FINISH = """
import lineal
from lineal.methods.garbage import collect_less

collect_less()
lineal.run("queen-smoke", name="queen", rounds=3)  # The recipe has changed since, and must still resume.
lineal.run(name="depgpo", rounds=3)
"""


def contents(connection, columns):
    """Every row of these tables and views, in these columns."""
    query = "SELECT ROW({})::text FROM {} ORDER BY 1"
    return {
        table: connection.execute(query.format(", ".join(names), table)).fetchall()
        for table, names in columns.items()
    }


@pytest.fixture(scope="module")
def today(lineal):
    def call(*arguments, expect=0):
        done = lineal(*arguments, "--json", expect=expect)
        return done.json or done.stderr

    return call


@pytest.fixture(scope="module")
def released(tmp_path_factory, today):
    """Gives what the release stored, and what the same columns hold after the upgrade."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"This checkout's history lacks commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    (package := folder / "lineal").mkdir()
    (package / "__init__.py").touch()
    subprocess.run(["tar", "-x", "-C", package], input=archive.stdout, check=True)
    with another_workspace(folder / "home") as workspace:
        program = [sys.executable, Path(__file__).with_name("released_history.py"), json.dumps(METHODS)]
        made = subprocess.run(
            program, cwd=folder, env={**os.environ, "PYTHONPATH": str(folder)}, capture_output=True, text=True
        )
        assert made.stdout.splitlines() == [f"{name} Stopped halfway." for name in METHODS], made.stderr
        with psycopg.connect(embedded_url(workspace, "lineal"), autocommit=True) as connection:
            assert connection.execute("SELECT * FROM lineal_version").fetchall() == [("0001",)]
            columns = dict(connection.execute(COLUMNS))
            before = contents(connection, columns)
            today("status")
            after = contents(connection, columns)
        yield before, after


def test_every_row_is_intact(released, today):
    before, after = released
    assert all(before[table] for table in ("examples", "merges", "commands", "step_credits", "round_funnel"))
    assert after == before
    assert today("workspace", "verify")["problems"] == []


def test_an_id_that_names_two_things_is_refused(released, today):
    head = today("status", "queen")["head"]
    said = today("compare", f"queen@id:{head['id']}", "queen", expect=2)
    assert f"queen@round:{head['id']} or queen@checkpoint:{head['id']}" in said
    assert today("compare", f"queen@round:{head['id']}", "queen")["a"]["round_id"] == head["id"]


@pytest.mark.parametrize(
    ("name", "row", "column"),
    [("queen", {"fen": chess.STARTING_FEN}, "move"), ("depgpo", {"instruction": "List the files."}, "reply")],
)
def test_its_versions_predict_once_they_are_mirrored(released, today, name, row, column, tmp_path):
    client = mlflow_client()
    old = client.get_model_version_by_alias(name, "head")
    today("workspace", "mirror", name)
    assert client.get_model_version_by_alias(name, "head").version == old.version
    uri = client.tracking_uri
    with switched(MLFLOW_TRACKING_URI=uri, LINEAL_EMBEDDED_MLFLOW_TRACKING_URI=uri):
        model = mlflow.pyfunc.load_model(f"models:/{name}@head", dst_path=str(tmp_path))
    assert model.predict([row])[column][0]
    run = client.get_run(old.run_id)
    assert run.info.run_name.startswith(f"{name} round 1: ") and run.inputs.dataset_inputs
    assert int(run.data.tags["lineal.samples"]) > 0


@pytest.fixture(scope="module")
def finished(released, today):
    """Runs both to round 3, in a process that ends before their Prefect does. Gives the old statuses."""
    statuses = {name: today("status", name) for name in METHODS}
    done = subprocess.run([sys.executable, "-c", FINISH], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return statuses


@pytest.mark.parametrize("name", METHODS)
def test_it_finishes_replays_and_pairs_with_new_rounds(finished, today, name):
    old = finished[name]
    assert [item["state"] for item in old["rounds"]] == ["done", "done", "stopped"]
    new = today("status", name)
    assert [item["id"] for item in new["rounds"][:3]] == [item["id"] for item in old["rounds"]]
    assert [item["state"] for item in new["rounds"]] == ["done"] * 4

    report = today("replay", name)
    assert (len(report["rounds"]), report["mismatches"]) == (5, 0) and report["checked"] > 100
    [left] = old["other_rounds"]
    headline = today("compare", f"{name}@round:{left['id']}", name)["metrics"][0]
    assert headline["difference"]["count"] > 1
