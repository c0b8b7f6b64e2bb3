"""What a user of Prefect's pages, events and work pools gets, from the session's real server."""

import json
import os
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import psycopg
import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright
from prefect.automations import Automation
from prefect.client.orchestration import SyncPrefectClient
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelling, Running

from examples.notify import NAME, notify
from lineal.db.rounds import round_on_branch
from lineal.flows import flow_runs, reports
from lineal.flows.delete import delete
from lineal.flows.deployments import run_experiment
from lineal.flows.markdown import literal, table
from lineal.flows.measurements import measure_in_flow
from lineal.flows.rename import rename
from lineal.flows.run import run
from lineal.flows.schedule import schedule, tick
from lineal.flows.session import error_folder, prefect_session
from lineal.flows.stop import stop
from lineal.lineage.fork import fork
from lineal.lineage.status import experiment_status
from lineal.methods.errors import RunError
from lineal.tasks.rounds import round_task
from lineal.workspace.daemons import Daemon
from lineal.workspace.database import reading
from lineal.workspace.mirror import mlflow_client
from lineal.workspace.mlflow_server import tracking_uri
from lineal.workspace.postgres import embedded_url
from lineal.workspace.prefect_server import prefect_environment, prefect_secret
from lineal.workspace.progress import progress
from lineal.workspace.services import addresses
from lineal.workspace.store import Store
from tests import toy as method
from tests.prefect_runs import artifacts, flow_run, last_measurement, prefect_client
from tests.toy import ROOT, Toy, wait_for
from tests.workspaces import switched

NEVER = "0 0 29 2 *"
MARKUP = '<img src="x"> **bold** [link](http://127.0.0.1/) `code` "quoted"'


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    made = Toy(tmp_path_factory.mktemp("prefect"))
    made.run(0)
    return made


@pytest.fixture
def name(origin, request, monkeypatch):
    """A fork whose head is round 0."""
    monkeypatch.setattr(flow_runs, "WATCH_SECONDS", 0.2)
    return fork(origin.name, f"{origin.name}-{request.node.name[5:35]}").name


def last_round(name):
    return experiment_status(name).rounds[-1]


def events(name, count):
    """Waits until Prefect has stored this many events of the experiment."""
    wanted = {"filter": {"resource": {"id": [f"lineal.experiment.{name}"]}, "order": "ASC"}}

    def stored():
        found = client.request("POST", "/events/filter", json=wanted).json()["events"]
        return len(found) >= count and found

    with prefect_client() as client:
        return wait_for(stored, 30)


def cancel(run_id):
    with prefect_client() as client:
        client.set_flow_run_state(run_id, Cancelling())


@pytest.fixture
def webhook():
    """The documented automation, and the messages that it has posted."""
    messages = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(json.loads(self.rfile.read(int(self.headers["content-length"])))["text"])
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server, prefect_session():
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        for _ in range(2):  # The second replaces the first.
            notify(f"http://127.0.0.1:{server.server_port}/hook")
        yield messages
        Automation.read(name=NAME).delete()
        server.shutdown()


def test_an_automation_calls_a_webhook_when_a_round_fails_or_is_gated(name, webhook, monkeypatch, workspace):
    @round_task
    def fail(claim):
        raise RunError(f"No answer from postgresql://ada:{name[::-1]}@host/db {MARKUP}")

    run(name=name, rounds=1)
    with monkeypatch.context() as patch, pytest.raises(RunError):
        patch.setattr(method, "next_round", fail)
        run(name=name, rounds=2, overrides={"score": 0.01})
    cause = f"No answer from postgresql://ada:***@host/db {MARKUP}"
    assert wait_for(lambda: webhook, 30) == [f"lineal.round.failed: {name} round 2. {cause}"]
    with pytest.raises(RunError, match="The gate kept"):
        run(name=name, rounds=2)
    wait_for(lambda: len(webhook) == 2, 30)
    assert webhook[1].startswith(f"lineal.round.gated: {name} round 2. training collapsed")

    finished, failed, gated = events(name, 3)
    done = last_round(name)
    assert [one["event"] for one in (finished, failed, gated)] == [
        f"lineal.round.{kind}" for kind in ("finished", "failed", "gated")
    ]
    assert finished["payload"] == {
        "experiment": name,
        "round": 1,
        "round_id": done.id,
        "attempt": 1,
        "label": "Toy-1",
        "metrics": {"score": done.metrics["score"].value},
        "cause": None,
    }
    assert finished["related"][0]["prefect.resource.id"] == f"prefect.flow-run.{done.prefect_flow_run_id}"
    [held_back] = experiment_status(name).other_rounds
    assert flow_run(held_back.prefect_flow_run_id).state_name == "Gated"
    assert "Gated, so the head stays" in artifacts(held_back.prefect_flow_run_id)["markdown"].data
    with psycopg.connect(embedded_url(workspace, "prefect")) as connection:
        for kept in ("events", "artifact", "flow_run_state", "log"):
            search = f"SELECT 1 FROM {kept} whole WHERE strpos(whole::text, %s) > 0"
            wait_for(lambda: connection.execute(search, ["ada:***@host"]).fetchone(), 30)  # noqa: B023
            assert not connection.execute(search, [name[::-1]]).fetchone(), kept


def test_runs_that_fail_before_their_round_announce_it_once(name, monkeypatch, workspace):
    def missing(recipe, number):
        raise RunError("The engine is gone.")

    monkeypatch.setattr(method, "components", missing)
    with prefect_session():
        state = tick(name, return_state=True)
    assert flow_run(state.state_details.flow_run_id).name == f"{name} tick for round 1"
    with prefect_session():
        run_experiment(name=name, rounds=1, return_state=True)
        with switched(LINEAL_DATABASE_URL=embedded_url(workspace, "absent")):
            assert tick(name, return_state=True).is_failed()
    found = [(one["event"], one["payload"]["round"], one["payload"]["cause"]) for one in events(name, 3)]
    assert found[:2] == [("lineal.round.failed", number, "The engine is gone.") for number in (1, None)]
    assert found[2][:2] == ("lineal.round.failed", None) and "absent" in found[2][2]


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not on the PATH")
def test_a_visitor_signs_in_at_a_link_and_cancels_a_run_that_then_resumes(name, workspace, monkeypatch):
    def visit(run_id):
        pages = addresses()["prefect"]
        with sync_playwright() as playwright:
            quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
            page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
            page.route(lambda url: not url.startswith(pages.removesuffix("v2")), lambda route: route.abort())
            page.goto(f"{pages}/runs/flow-run/{run_id}")
            page.get_by_placeholder("admin:pass").fill(prefect_secret(workspace))
            page.keyboard.press("Enter")
            page.get_by_text(f"{name} round 1").first.wait_for()
            shown = artifacts(run_id)["progress"]
            page.get_by_role("button", name="Open menu").first.click()
            page.get_by_role("menuitem", name="Cancel").click()
            page.get_by_role("button", name="Cancel Flow Run").click()
            report = wait_for(lambda: artifacts(run_id).get("markdown"), 30)
            page.goto(f"{pages}/artifacts/artifact/{report.id}")
            return shown, page.get_by_test_id("markdown-display").get_by_role("link").first.get_attribute(
                "href"
            )

    def next_round(claim):
        with progress("Toy *steps*", 10, 3):
            visits.append(pool.submit(visit, last_round(name).prefect_flow_run_id))
            wait_for(visits[0].done)
        visits[0].result()

    visits = []
    with ThreadPoolExecutor() as pool, monkeypatch.context() as patch:
        patch.setattr(method, "next_round", next_round)
        with pytest.raises(RunError, match=r"Cancelled in Prefect.*to resume"):
            run(name=name, rounds=1)
    shown, first_link = visits[0].result()
    stopped = last_round(name)
    assert (shown.data, shown.description) == (30, "` Toy *steps* `: 3 of 10")
    assert first_link == f"http://127.0.0.1:{Daemon(workspace, 'ui').port()}/rounds/{stopped.id}"
    assert (stopped.state, stopped.error) == ("stopped", "Cancelled in Prefect")
    assert flow_run(stopped.prefect_flow_run_id).state.is_cancelled()
    resumed = run(name=name, rounds=1).rounds[-1]
    assert (resumed.id, resumed.state) == (stopped.id, "done")
    assert artifacts(resumed.prefect_flow_run_id)["progress"].data == 100
    assert [one["event"] for one in events(name, 2)] == ["lineal.round.stopped", "lineal.round.finished"]


def test_a_late_cancellation_keeps_the_round_and_starts_no_other(name, monkeypatch):
    def next_round(claim):
        result = method.train(claim)
        cancel(last_round(name).prefect_flow_run_id)
        return result

    monkeypatch.setattr(flow_runs, "WATCH_SECONDS", 60)
    monkeypatch.setattr(method, "next_round", next_round)
    with pytest.raises(RunError, match="Cancelled in Prefect"):
        run(name=name, rounds=2)
    made = last_round(name)
    assert (made.number, made.state) == (1, "done") and flow_run(
        made.prefect_flow_run_id
    ).state.is_cancelled()


@pytest.mark.parametrize("how", ["cancelled", "stopped"])
def test_an_interrupted_tick_ends_as_cancelled(origin, how, monkeypatch, lineal):
    def next_round(claim):
        if how == "cancelled":
            cancel(last_round(name).prefect_flow_run_id)
        else:
            threading.Thread(target=stop, args=(name,)).start()
        wait_for(lambda: False, 30)

    name = fork(origin.name, f"{origin.name}-{how}").name
    monkeypatch.setattr(flow_runs, "WATCH_SECONDS", 0.2)
    monkeypatch.setattr(method, "next_round", next_round)
    with prefect_session():
        assert tick(name, return_state=True).name == "Cancelled"
    assert last_round(name).state == "stopped" and "tick_stopped" in lineal("logs", name).stdout


def test_an_outage_while_reporting_leaves_the_round_alone(name, monkeypatch, caplog):
    def refuse(client, artifact):
        tries.append(artifact.type)
        raise httpx.ConnectError("Connection refused")

    def next_round(claim):
        with progress("Toy steps", 10):
            wait_for(lambda: len(tries) > 1, 30)
        return method.train(claim)

    tries = []
    monkeypatch.setattr(SyncPrefectClient, "create_artifact", refuse)
    monkeypatch.setattr(method, "next_round", next_round)
    assert run(name=name, rounds=1).head.number == 1
    assert f"Prefect has no report of {name} round 1 (Connection refused)" in caplog.text
    assert flow_run(last_round(name).prefect_flow_run_id).state.is_completed()


def test_the_event_of_a_finished_round_comes_after_mlflow_has_it(name, monkeypatch):
    def emit_event(*_, **__):
        heads.append(mlflow_client().get_model_version_by_alias(name, "head").tags["lineal.label"])

    heads = []
    monkeypatch.setattr(reports, "emit_event", emit_event)
    run(name=name, rounds=1)
    assert heads == ["Toy-1"]


def test_a_result_survives_an_outage_at_the_last_moment(name, monkeypatch, caplog):
    def refuse(*_, **__):
        raise httpx.ConnectError("Connection refused")

    def work():
        monkeypatch.setattr(SyncPrefectClient, "set_flow_run_state", refuse)
        return "the result"

    with reading() as connection:
        head = round_on_branch(connection, name)
    assert measure_in_flow("audit", name, head, work, str) == "the result"
    assert "Prefect was not told that" in caplog.text


def test_a_deletion_waits_for_measurements_and_removes_the_runs_of_that_experiment_alone(
    name, origin, lineal, sql, monkeypatch, workspace
):
    def measure(work):
        with reading() as connection:
            head = round_on_branch(connection, name)
        measure_in_flow("audit", name, head, work, str)
        return last_measurement(sql, name)

    def rows_of(run_id):
        with psycopg.connect(embedded_url(workspace, "prefect")) as connection:
            query = "SELECT FROM {} WHERE flow_run_id = %s"
            return [connection.execute(query.format(kept), [run_id]).rowcount for kept in ("task_run", "log")]

    def beside_a_run():
        assert "An evaluation or audit of" in lineal("delete", name, "--yes", expect=1).stderr
        own = last_measurement(sql, name)
        run(name=name, rounds=1)
        measure(str)
        assert flow_run(own).state.is_running()

    monkeypatch.setattr("lineal.db.locks._GRACE_SECONDS", 0.3)
    killed = measure(beside_a_run)
    with prefect_client() as client:
        client.set_flow_run_state(killed, Running(), force=True)
    measure(str)
    assert flow_run(killed).state.is_crashed()

    inherited = last_round(name).prefect_flow_run_id
    fork(name, f"{name}-heir")
    schedule(name, NEVER, rounds=3, worker=False)
    with prefect_session():
        ticked = tick(name, return_state=True).state_details.flow_run_id
    own = last_round(name).prefect_flow_run_id
    assert artifacts(own) and artifacts(killed)
    errors = set(error_folder().glob("*"))
    with origin.signal("fail"), pytest.raises(RunError):
        run(name=name, rounds=3)
    failed = last_round(name).prefect_flow_run_id
    assert set(error_folder().glob("*")) > errors and wait_for(lambda: all(rows_of(own)), 30)
    assert delete(rename(name, f"{name}-2").name).flow_runs == 6
    assert set(error_folder().glob("*")) == errors
    wait_for(lambda: not any(rows_of(own)), 30)
    for gone in (killed, ticked, own, failed):
        assert artifacts(gone) == {}
        with pytest.raises(ObjectNotFound):
            flow_run(gone)
    assert flow_run(inherited).state.is_completed() and "markdown" in artifacts(inherited)


def test_a_worker_with_its_own_home_makes_a_round(name, workspace, lineal, tmp_path, monkeypatch, caplog):
    (here := tmp_path / "only here").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir(here)
        for more in (("--pool", "far"), ()):  # The second call keeps the pool.
            assert lineal("schedule", name, "--cron", NEVER, *more, "--json").json["pool"] == "far"
    here.rmdir()
    assert "far has no worker" in caplog.text and "set LINEAL_DATABASE_URL" in caplog.text
    assert (
        "cannot name a work pool"
        in lineal("schedule", name, "--cron", NEVER, "--pool", "a/b", expect=2).stderr
    )
    prefect = prefect_environment(workspace)
    far = {
        **{key: prefect[key] for key in ("PREFECT_API_URL", "PREFECT_API_AUTH_STRING")},
        "LINEAL_HOME": str(tmp_path / "home"),
        "LINEAL_DATABASE_URL": embedded_url(workspace, "lineal"),
        "LINEAL_STORE": str(Store().root),
        "MLFLOW_TRACKING_URI": tracking_uri(workspace),
        "PREFECT_HOME": str(tmp_path / "prefect"),
        "PYTHONPATH": str(ROOT),
    }
    command = [sys.executable, "-m", "prefect", "worker", "start", "--pool", "far", "--run-once"]
    with prefect_client() as client:
        deployment = client.read_deployment_by_name(f"lineal-tick/{name}-schedule")
        ticked = client.create_flow_run_from_deployment(deployment.id).id
    subprocess.run(command, env=os.environ | far, cwd=tmp_path, check=True, timeout=200)
    assert (flow_run(ticked).name, flow_run(ticked).state_name) == (f"{name} tick for round 1", "Completed")
    assert mlflow_client().get_model_version_by_alias(name, "head").tags["lineal.label"] == "Toy-1"
    assert [one["event"] for one in events(name, 1)] == ["lineal.round.finished"]
    assert "/rounds/" not in artifacts(last_round(name).prefect_flow_run_id)["markdown"].data
    assert not {"postgres", "store"} & {path.name for path in (tmp_path / "home").iterdir()}
    assert run(name=name, rounds=2).head.number == 2  # It trains on from the other home's weights.


def test_any_text_stays_text_in_a_table():
    reader = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    pieces = [*"`*_|\\<>[]()#!~&-\n ", "``", "a", "http://b.c", "&amp;", "<b>", "1."]
    draw = random.Random(0)
    for _ in range(500):
        text = "".join(draw.choices(pieces, k=draw.randint(1, 8)))
        cells = [one for one in reader.parse(table("ab", [(literal(text), "end")])) if one.type == "inline"]
        assert [one.content for one in cells[3:]] == ["end"]
        assert {child.type for child in cells[2].children} <= {"text", "code_inline"}
        shown = "".join(child.content for child in cells[2].children)
        assert shown == " ".join(text.split()).replace("|", "\N{BROKEN BAR}")
