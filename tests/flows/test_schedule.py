import os
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest
from prefect import get_client
from prefect.states import Cancelling

from lineal.flows.schedule import schedule, schedules, tick
from lineal.flows.session import prefect_session
from lineal.lineage.rollback import rollback
from lineal.lineage.status import experiment_status
from lineal.workspace.daemons import Daemon
from lineal.workspace.mirror import mlflow_client
from tests.prefect_runs import flow_run, prefect_client
from tests.toy import ROOT, Toy, wait_for

NEVER = "0 0 29 2 *"


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)  # Where a worker finds the toy's module.
    made = Toy(tmp_path)
    made.run(0)
    return made


@pytest.fixture
def events(toy, sql):
    query = f"""SELECT kind, detail FROM events v JOIN experiments e ON e.id = experiment_id
                WHERE name = '{toy.name}' AND kind ~ 'tick|schedule' ORDER BY v.id"""
    return lambda: [(row["kind"], row["detail"]) for row in sql(query)]


@pytest.fixture(scope="module")
def pages(workspace, lineal):
    """`lineal up`. What it adds is stopped afterwards, since an idle worker costs the other tests time."""
    yield lineal("up", "--json").json
    for name in ("worker", "ui", "mlflow"):
        if process := Daemon(workspace, name).process():
            family = [process, *process.children(recursive=True)]
            assert Daemon(workspace, name).stop()
            assert not [one for one in family if one.is_running() and one.status() != psutil.STATUS_ZOMBIE]


def ticked(toy):
    with prefect_session():
        return tick(toy.name, return_state=True).name


def paused(toy):
    [found] = (one for one in schedules() if one.experiment == toy.name)
    return found.paused


def test_one_collapse_pauses_the_schedule(toy, events):
    toy.run(0, score=0.01)
    schedule(toy.name, NEVER, rounds=5, worker=False)
    assert ticked(toy) == "Gated" and paused(toy)
    assert experiment_status(toy.name).head.number == 0
    assert events()[-1][0] == "schedule_paused" and "training collapsed" in events()[-1][1]


def test_a_tick_makes_no_round_from_settings_that_the_file_no_longer_has(toy, events):
    schedule(toy.name, NEVER, rounds=5, worker=False)
    toy.recipe.write_text(toy.recipe.read_text() + "\nscore = 0.7")
    assert ticked(toy) == "Failed" and "score: 0.5 -> 0.7" in events()[-1][1]
    assert len(experiment_status(toy.name).rounds) == 1


def test_a_tick_follows_a_rollback_and_pauses_at_the_last_round(toy, events):
    schedule(toy.name, NEVER, rounds=2, worker=False)
    assert ticked(toy) == "Completed" and not paused(toy)
    rollback(toy.name, to=0)
    assert [ticked(toy) for _ in range(3)] == ["Completed", "Completed", "Skipped"]
    assert [(one.number, one.attempt) for one in experiment_status(toy.name).rounds] == [
        (0, 1),
        (1, 2),
        (2, 1),
    ]
    assert paused(toy) and ("schedule_paused", "The head is at round 2, and the last round is 2.") in events()


def test_a_tick_during_a_round_is_skipped_and_recorded(toy, events):
    with toy.held(1) as running:
        assert ticked(toy) == "Skipped"
    [(kind, detail)] = events()
    assert kind == "tick_skipped" and f"pid {running.pid}," in detail and running.returncode == 0


def test_failed_and_gated_ticks_in_a_row_pause_the_schedule(toy, events):
    toy.run(0, score=0.4, gate__enabled=True, schedule__pause_after=2)
    schedule(toy.name, NEVER, worker=False)
    with toy.signal("fail"):
        assert ticked(toy) == "Failed" and not paused(toy)
    assert ticked(toy) == "Gated" and paused(toy)
    assert ("tick_failed", "The toy was told to fail.") in events()
    assert events()[-1] == ("schedule_paused", "2 ticks in a row failed or were gated.")
    schedule(toy.name, NEVER, worker=False)
    assert ticked(toy) == "Gated" and not paused(toy) and experiment_status(toy.name).head.number == 0


def test_schedules_are_made_listed_and_removed(toy, lineal, caplog):
    toy.run(1)
    assert lineal("schedule", toy.name, "--cron", NEVER, "--json").json["paused"]
    assert "paused from the start" in caplog.text and "--rounds" in caplog.text
    lineal(
        "schedule", toy.name, "--cron", "0 3 29 2 *", "--timezone", "Asia/Tokyo", "--rounds", 4, "--no-worker"
    )
    [found] = lineal("schedule", toy.name, "--json").json
    assert [found[key] for key in ("cron", "timezone", "paused", "last_round")] == [
        "0 3 29 2 *",
        "Asia/Tokyo",
        False,
        4,
    ]
    assert "Asia/Tokyo" in lineal("schedule").stdout
    lineal("schedule", toy.name, "--remove")
    assert lineal("schedule", toy.name, "--list", "--json").json == []
    for arguments, words in {
        (toy.name, "--remove"): "has no schedule",
        (toy.name, "--cron", "daily"): "not a cron expression",
        (toy.name, "--cron", "0 0 31 2 *"): "never",
        (toy.name, "--cron", NEVER, "--timezone", "Mars"): "no time zone",
        ("absent", "--cron", NEVER): "no experiment",
        ("--cron", NEVER): "Name the experiment",
    }.items():
        assert words in lineal("schedule", *arguments, expect=2).stderr


def test_up_serves_the_pages(toy, pages):
    with httpx.Client(trust_env=False, timeout=60) as client:
        assert all("<html" in client.get(pages[name], follow_redirects=True).text for name in pages)
        asked = {"name": toy.name, "alias": "head"}
        api = httpx.URL(pages["mlflow"]).join("/api/2.0/mlflow/registered-models/alias")
        head = client.get(api, params=asked).json()
    assert head["model_version"]["run_id"] == mlflow_client().get_model_version_by_alias(**asked).run_id


def test_a_cron_tick_on_a_worker_makes_a_round(toy, pages, events, lineal, workspace):
    lineal("schedule", toy.name, "--cron", f"* * * * * {int(time.time() + 9) % 60}")
    wait_for(lambda: events()[-1][0] == "schedule_paused" or paused(toy))
    made = experiment_status(toy.name).rounds[-1]
    assert (made.number, made.state) == (1, "done") and ("tick_done", "Round 1 made Toy-1.") in events()
    with prefect_session(), get_client(sync_client=True) as client:
        parent = client.read_task_run(client.read_flow_run(made.prefect_flow_run_id).parent_task_run_id)
        assert client.read_flow_run(parent.flow_run_id).auto_scheduled
    assert f"Starting {toy.name} round 1" in Daemon(workspace, "worker").log.read_text()


def test_prefect_deploys_runs_and_cancels_the_flows(toy, pages, lineal, sql):
    def shell(script):
        environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        script = f"set -e\n{lineal('env').stdout}{script}"
        done = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def deployed(names):
        with prefect_session(), get_client(sync_client=True) as client:
            found = map(client.read_deployment_by_name, names)
            return [
                (d.entrypoint, d.pull_steps, d.work_pool_name, d.parameter_openapi_schema["properties"])
                for d in found
            ]

    shell(f"""prefect --no-prompt deploy --all
              prefect deployment run lineal-run/experiment -p name={toy.name} -p rounds=900""")
    wait_for(lambda: experiment_status(toy.name).head.number >= 1)
    [row] = sql(f"""SELECT prefect_flow_run_id FROM events v JOIN experiments e ON e.id = experiment_id
                    WHERE name = '{toy.name}' AND kind = 'deployed_run'""")
    with toy.signal("hold"), prefect_client() as client:
        wait_for((toy.signals / "holding").exists)
        client.set_flow_run_state(row["prefect_flow_run_id"], Cancelling())
        wait_for(lambda: flow_run(row["prefect_flow_run_id"]).state.is_cancelled())
    stopped = experiment_status(toy.name).rounds[-1]
    assert (stopped.state, stopped.error) == ("stopped", "Stopped by Prefect's worker")
    assert flow_run(stopped.prefect_flow_run_id).state.is_cancelled()
    assert flow_run(row["prefect_flow_run_id"]).name == f"{toy.name} run to round 900"
    assert toy.run(stopped.number).head.id == stopped.id
    from_file = deployed(names := ["lineal-run/experiment", "lineal-tick/next-round"])
    assert lineal("workspace", "deploy", "--json").json == {"deployments": names}
    assert deployed(names) == from_file
