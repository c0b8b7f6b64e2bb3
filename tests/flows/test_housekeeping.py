"""Watching, stopping, renaming and rolling back an experiment while it runs, and its notes."""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from prefect import get_client

from lineal.db.locks import actor
from lineal.flows.run import run
from lineal.flows.schedule import _deployment, pause_schedule, resume_schedule, schedule, tick
from lineal.flows.session import prefect_session
from lineal.flows.stop import stop
from lineal.lineage.fork import fork
from lineal.lineage.logs import logs
from lineal.lineage.rollback import rollback
from lineal.lineage.status import experiment_status
from lineal.methods.errors import RunError
from lineal.workspace import activity
from lineal.workspace.mirror import mirror, mlflow_client
from lineal.workspace.progress import progress
from tests import toy as method
from tests.toy import Toy, wait_for

NEVER = "0 0 29 2 *"


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    made = Toy(tmp_path_factory.mktemp("housekeeping"))
    made.run(0)
    return made.name


@pytest.fixture
def name(origin, request, caplog, monkeypatch):
    """A fork whose head is round 0."""
    caplog.set_level("INFO", "lineal")
    monkeypatch.setattr(activity, "REPORT_SECONDS", 0.05)
    return fork(origin, f"{origin}-{request.node.name[5:30]}").name


@pytest.fixture
def meanwhile(monkeypatch):
    """Calls a function in another thread, while the next round waits for it at step 3 of 10."""
    with ThreadPoolExecutor() as pool:

        def arrange(function, until=None):
            def next_round(claim):
                with progress("Toy steps", 10, 1) as advance:
                    time.sleep(0.1)
                    advance(2)
                    started.append(pool.submit(function))
                    wait_for(until or started[0].done, 30)
                return method.train(claim)

            started = []
            monkeypatch.setattr(method, "next_round", next_round)
            return lambda: started[0].result(30)

        yield arrange


def test_a_running_round_is_watched_stopped_and_resumed(name, meanwhile, lineal, monkeypatch):
    def watch_and_stop():
        stage = wait_for(lambda: (found := experiment_status(name).stage) and found.rate and found)
        shown = lineal("status", name).stdout + lineal("status").stdout
        refused = [
            lineal(*words, expect=1).stderr for words in (("delete", name, "--yes"), ("rename", name, "x"))
        ]
        following = logs(name, follow=True)
        first = next(following)
        return stage, shown, refused, stop(name), [first, *following]

    monkeypatch.setattr("lineal.db.locks._GRACE_SECONDS", 0)
    schedule(name, NEVER, worker=False)
    result = meanwhile(watch_and_stop, until=lambda: False)
    with pytest.raises(RunError, match=f"Stopped by {actor()}.*to resume"):
        run(name=name)
    stage, shown, refused, halted, followed = result()
    assert (stage.name, stage.done, stage.total) == ("Toy steps", 3, 10)
    assert 1 < stage.rate <= 20 and 0 <= stage.seconds_left <= 7 / stage.rate
    assert shown.count("Toy steps: 3 of 10, ") == 2 and "left in this stage" in shown
    assert all(f"`lineal stop {name}`" in message for message in refused)
    assert halted.stopped.startswith("a run by") and halted.schedule_paused
    assert followed == list(logs(name))
    said = [(line.kind, line.message) for line in followed]
    assert ("info", f"Starting {name} round 1") in said and said[-1] == (
        "stopped",
        f"round 1: Stopped by {actor()}",
    )

    status = experiment_status(name)
    assert (status.rounds[-1].state, status.stage, status.schedule) == ("stopped", None, "paused")
    assert f"`lineal run --name {name} --rounds 1`" in status.next_step
    assert "Nothing was running" in lineal("stop", name).stdout
    monkeypatch.setattr(method, "next_round", method.train)
    resumed = run(name=name)
    assert (resumed.head.id, resumed.next_step) == (status.rounds[-1].id, None)


def test_a_failure_is_logged_with_its_place_and_ctrl_c_says_how_to_resume(name, lineal, monkeypatch, caplog):
    def fail(claim):
        raise ValueError("No answer from postgresql://ada:secret@host/db \x1b[2J") from KeyError("sk-key")

    monkeypatch.setattr(method, "next_round", fail)
    with pytest.raises(ValueError, match="No answer"):
        run(name=name)
    shown = lineal("logs", name, "--last", 1).stdout
    assert "error           ValueError: No answer" in shown and "in fail" in shown and "Starting" not in shown
    assert "\x1b" not in shown and "sk-key" not in shown and "ada:***@host" in shown
    assert "Resume round 1 with" in lineal("status", name).stdout
    lineal("logs", name, "--follow", "--json", expect=2)

    monkeypatch.setattr(method, "next_round", lambda claim: signal.raise_signal(signal.SIGINT))
    lineal("run", "--name", name, expect=1)
    assert "Interrupted. What was stored is kept. Run the same command again to resume." in caplog.text


def test_a_schedule_changes_during_a_round_and_a_waiting_rollback_comes_next(name, meanwhile, caplog, sql):
    def change():
        assert pause_schedule(name).paused and not resume_schedule(name, rounds=3, worker=False).paused
        assert schedule(name, "0 1 29 2 *", rounds=4, worker=False).last_round == 4
        return rollback(name, to=0, wait=True, reason="It used the wrong data.")

    schedule(name, NEVER, worker=False)
    result = meanwhile(
        change, until=lambda: sql("SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")
    )
    with prefect_session():
        assert tick(name, return_state=True).name == "Completed"
    status = result()
    assert (status.head.number, [one.state for one in status.other_rounds]) == (0, ["done"])
    assert "The head has moved from round 1 (Toy-1, " in caplog.text
    assert "Its schedule will build round 1 again at the next tick." in caplog.text
    [event] = (line for line in logs(name) if line.kind == "rolled_back")
    assert (event.message, event.actor) == ("round 1 -> round 0: It used the wrong data.", actor())


def test_a_rename_carries_over_to_mlflow_the_schedule_and_forks(name, origin, lineal, sql, monkeypatch):
    new = f"{origin}-renamed"
    run(name=name)
    fork(name, f"{origin}-grandchild")
    schedule(name, NEVER, rounds=5, timezone="Asia/Tokyo", worker=False)
    lineal("schedule", name, "--pause")
    client = mlflow_client()
    head = client.get_model_version_by_alias(name, "head")
    client.create_experiment(f"{origin}-in-mlflow")
    for taken, words in {
        origin: "already",
        "a b": "cannot name",
        f"{origin}-in-mlflow": "MLflow has",
    }.items():
        assert words in lineal("rename", name, taken, expect=2).stderr

    with monkeypatch.context() as patch:  # It ends after MLflow has the new name, and the mirror runs.
        patch.setattr("lineal.flows.schedule.move_schedule", lambda *_: sys.exit(9))
        lineal("rename", name, new, expect=9)
    mirror(name)
    assert lineal("rename", name, new, "--json").json["head"]["number"] == 1
    lineal("status", name, expect=2)
    moved = client.get_model_version_by_alias(new, "head")
    assert (moved.version, moved.run_id) == (head.version, head.run_id)
    [only] = client.search_runs([client.get_experiment_by_name(new).experiment_id])
    assert only.data.tags["lineal.experiment"] == new and client.get_experiment_by_name(name) is None
    assert only.info.run_name == f"{new} round 1: toy"
    [found] = lineal("schedule", new, "--json").json
    assert (found["cron"], found["timezone"], found["paused"]) == (NEVER, "Asia/Tokyo", True)
    with prefect_session(), get_client(sync_client=True):
        assert _deployment(name) is None and _deployment(new).parameters == {"experiment": new}
    assert sql(f"SELECT count(*) FROM events WHERE detail = 'from {new}'") == [{"count": 1}]


def test_notes_and_tags(name, lineal):
    lineal("note", name, "The [bold]second[/bold] try.\nIt is 'better'.")
    lineal("tag", name, "paper", "lr=3e-4", "paper")
    assert [one["name"] for one in lineal("status", "--tag", "paper", "--tag", "lr=3e-4", "--json").json] == [
        name
    ]
    assert "Tags: lr=3e-4, paper\nNote: The [bold]second[/bold] try.\nIt is" in lineal("status", name).stdout
    assert lineal("tag", name, "paper", "--remove", "--json").json["tags"] == ["lr=3e-4"]
    assert "No experiment is tagged paper" in lineal("status", "--tag", "paper").stdout
    assert "has no tag paper" in lineal("tag", name, "paper", "--remove", expect=2).stderr
    assert "cannot be a tag" in lineal("tag", name, "two words", expect=2).stderr
    assert "10,000 characters" in lineal("note", name, "x" * 10_001, expect=2).stderr
    assert lineal("note", name, "", "--json").json["note"] == ""
    assert "It is 'better'." in lineal("logs", name).stdout
