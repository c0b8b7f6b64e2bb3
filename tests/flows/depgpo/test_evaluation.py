"""`lineal eval --tasks`, every command on what it stored, and a warm start from it."""

import json
import logging
import os
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import replace

import pytest

import lineal as api
from lineal.environments.terminal.episode import Episode
from lineal.lineage.depgpo import demonstrations
from lineal.lineage.depgpo.stored import round_trajectories
from lineal.methods.errors import Outage
from lineal.methods.hashing import derive_seed
from lineal.recipes.loading import load_recipe
from lineal.tasks.policy.stored_demonstrations import read_experiment
from lineal.tasks.policy.task_sets import read_task
from tests.environments.terminal.making import write_task
from tests.flows.depgpo.parts import rounds
from tests.prefect_runs import artifacts, flow_run
from tests.standin import DOWN, HANG, TOO_LONG, Answer, Fault, StandIn

KEY = "sk-a-key-of-some-length"
NOISE = "echo noise > /tmp/notes"
SOLVE = "echo done > out.txt"
PASSES = {"always": 3, "once": 1, "never": 0}
QUICK = {"endpoint.backoff": 0.01, "endpoint.retries": 1}


def fenced(shell):
    return f"```bash\n{shell}\n```"


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("measured")
    for name in PASSES:
        write_task(folder / name, instruction=f"Write out.txt, {name}.")
    return folder


@pytest.fixture(scope="module")
def place(tasks):
    """The task, sample and step of a call, which its seed gives away."""
    seeds = {
        derive_seed(derive_seed(0, read_task(tasks / name).sha256, 1, (), sample), step) % 2**31: (
            name,
            sample,
            step,
        )
        for name in PASSES
        for sample in range(3)
        for step in range(10)
    }
    return lambda call: seeds[call.body["seed"]]


@pytest.fixture(scope="module")
def script(place):
    def reply(call):
        name, sample, step = place(call)
        if step == 0:
            return Answer(fenced(NOISE), extra={"reasoning_content": "First a note."})
        return f"{fenced(SOLVE if sample < PASSES[name] else 'true')}\nTASK COMPLETE"

    return reply


def measure(server, tasks, name, samples=3, overrides=(), **options):
    overrides = QUICK | dict(overrides)
    return api.evaluate_policy(
        "scripted",
        tasks=tasks,
        name=name,
        base_url=server.url,
        samples=samples,
        overrides=overrides,
        **options,
    )


@pytest.fixture(scope="module")
def report(lineal, tasks, script):
    together = threading.Barrier(3, timeout=60)

    def flaky(call):
        if call.number < 3:
            together.wait()  # It breaks unless three conversations are held at once.
        return DOWN if call.attempt == 0 else script(call)

    with StandIn(flaky) as server:
        words = ("--base-url", server.url, "--samples", 3, "--workers", 3, "--set", "endpoint.backoff=0.01")
        found = lineal("eval", "scripted", "--tasks", tasks, "--name", "measured", *words, "--json").json
    assert (server.most_in_flight, len(server.calls)) == (3, 2 * 18)
    return found


def credit_of(trajectory_id):
    found = api.credit(trajectory_id)
    return found.trajectory.reward, found.judged.credit, found.judged.weights


def test_it_gives_pass_at_k_over_tasks_and_an_outage_costs_no_sample(lineal, report, sql):
    assert {task["task"]: task["passed"] for task in report["tasks"]} == PASSES
    values = {k: estimate["value"] for k, estimate in report["pass_at"].items()}
    assert values == pytest.approx({"1": 4 / 9, "2": (1 + 2 / 3) / 3, "3": 2 / 3})
    assert report["pass_at"]["3"] == pytest.approx(
        {"value": 2 / 3, "low": 0.2077, "high": 0.9385, "count": 3}, abs=1e-4
    )
    assert (report["stored"], report["endings"], report["steps"], report["malformed_steps"]) == (
        9,
        {"done": 9},
        18,
        0,
    )
    assert report["completion_tokens"] == 9 * 6 + 4 * 8 + 5 * 5  # The stand-in counts words.
    [only] = lineal("status", "measured", "--json").json["rounds"]
    assert (only["label"], only["metrics"]["pass_at_2"]["value"]) == ("scripted", values["2"])
    rows = sql("SELECT task, samples, passed FROM evaluated_tasks WHERE experiment = 'measured'")
    assert {row["task"]: (row["samples"], row["passed"]) for row in rows} == {
        k: (3, n) for k, n in PASSES.items()
    }


def test_it_is_a_flow_run_with_a_report(report):
    run = flow_run(api.status(report["experiment"]).rounds[0].prefect_flow_run_id)
    assert (run.name, run.state.is_completed()) == (f"{report['experiment']} evaluation round 0", True)
    assert "| validation trajectories | rewarded" in artifacts(run.id)["markdown"].data


def test_credit_replay_audit_and_the_pages_work(lineal, report, client):
    shown = lineal("credit", report["example_id"], "--json").json
    assert [(one["text"], one["credit"]) for one in shown["commands"]] == [(NOISE, 0), (SOLVE, 1)]
    replayed = lineal("replay", "measured", "--json").json
    assert replayed["checked"] > 50 and replayed["mismatches"] == 0
    assert lineal("audit", "measured", "--most", 1, "--json").json["trajectories"] == 1
    link = f"/trajectories/{report['example_id']}"
    paths = ["/experiments/measured", f"/rounds/{api.status('measured').head.id}", link]
    pages = [client.get(path).raise_for_status().text for path in paths]
    assert "44.4%" in pages[0] and f'"{link}"' in pages[1] and f"{len(fenced(NOISE))} bytes" in pages[2]


def test_its_export_imports_again_with_the_same_credit(lineal, report, tasks, tmp_path):
    lineal("export", "measured", tmp_path / "atif", "--format", "atif")
    step = json.loads((tmp_path / "atif" / f"{report['example_id']}.json").read_text())["steps"][1]
    assert (step["reasoning_content"], step["metrics"]["completion_tokens"]) == ("First a note.", 6)
    again = api.import_trajectories(tmp_path / "atif", tasks=tasks, name="measured-again")
    assert again.stored == 9
    for one in again.trajectories:
        assert credit_of(one.trajectory_id) == credit_of(
            int(os.path.basename(one.file).removesuffix(".json"))
        )
    assert lineal("export", "measured", tmp_path / "rows.parquet", "--json").json["count"] == 9


def calling(shell):
    call = {"id": "given", "function": {"name": "bash", "arguments": json.dumps({"command": shell})}}
    return Answer(None, "tool_calls", {"tool_calls": [call], "reasoning_content": "Hm."})


def typing(shell):
    keys = [{"keystrokes": f"{shell}\n", "duration": 30}] if shell else []
    return json.dumps({"analysis": "", "plan": "", "commands": keys, "task_complete": shell != NOISE})


@pytest.mark.parametrize(
    ("format", "replies"),
    [
        ("tools", [calling(NOISE), calling(SOLVE), "TASK COMPLETE"]),
        ("terminus-2", [typing(NOISE), typing(SOLVE), typing(None)]),
    ],
)
def test_each_format_is_played_and_imports_again(tasks, tmp_path, format, replies):
    with StandIn(lambda call: replies[call.number]) as server:
        found = measure(server, tasks / "once", f"in-{format}", 1, format=format)
    assert (found.pass_at[1].value, found.endings, found.malformed_steps) == (1, {"done": 1}, 0)
    assert api.credit(found.example_id).judged.credit.step_credits == (0, 1, 0)
    if format == "tools":
        asked = server.calls[-1].body
        reply, result = asked["messages"][-2:]
        assert [tool["function"]["name"] for tool in asked["tools"]] == ["bash"]
        assert (reply["reasoning_content"], result["role"], result["tool_call_id"]) == (
            "Hm.",
            "tool",
            "given",
        )
    api.export(found.experiment, tmp_path / "atif", format="atif")
    [again] = api.import_trajectories(tmp_path / "atif", tasks=tasks, name=f"from-{format}").trajectories
    assert credit_of(again.trajectory_id) == credit_of(found.example_id)


def test_it_resumes_after_a_kill_and_an_outage_and_pays_for_nothing_stored(
    lineal, report, tasks, script, place
):
    reached = threading.Event()

    def hangs(call):
        if call.number < 8:
            return script(call)
        reached.set()
        return HANG

    def stored():
        rows = api.query("SELECT task FROM trajectory_outcomes WHERE experiment = 'killed'").records()
        return len(rows)

    with StandIn(hangs) as server:
        words = [
            "eval",
            "scripted",
            "--tasks",
            tasks,
            "--name",
            "killed",
            "--base-url",
            server.url,
            "--samples",
            "3",
        ]
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "lineal.cli.main", *words, "--workers", "1"]
        ) as process:
            try:
                assert reached.wait(120)
                while stored() < 4:
                    assert process.poll() is None
                with open(f"/proc/{process.pid}/maps") as loaded:
                    assert "libtorch" not in loaded.read()
            finally:
                process.kill()
        paid = {place(call) for call in server.calls[:8]}

    with StandIn(lambda call: script(call) if call.number < 3 else DOWN) as moved:
        with pytest.raises(Outage, match=r"HTTP 503.*the same command resumes"):
            measure(moved, tasks, "killed", workers=1)
        [stopped] = api.status("killed").rounds
        assert (stopped.state, stopped.metrics, stored()) == ("stopped", {}, 5)
        moved.script = script
        assert measure(moved, tasks, "killed").stored == 4
    assert not paid & set(map(place, moved.calls))
    assert api.status("killed").rounds[0].dataset_hash == api.status("measured").rounds[0].dataset_hash
    shown = lineal(*words).stdout  # Both servers are gone.
    assert "44.4%" in shown and "Nothing new was sampled" in shown
    assert "evaluation.samples: 3 -> 4" in lineal(*words, "--samples", 4, expect=2).stderr
    assert "(its policy)" in lineal(*words, "--set", "endpoint.revision=b", expect=2).stderr
    paired = {one.name: one for one in api.compare("measured", "killed").metrics}
    assert (paired["pass_at_2"].verdict, paired["pass_at_2"].difference.count) == ("identical", 3)


def test_a_full_context_ends_a_trajectory_and_its_work_still_counts(tasks, place, sql):
    def overflows(call):
        _, sample, step = place(call)
        if step == 0:
            return fenced(SOLVE if sample < 2 else f"{SOLVE} #{' word' * 200}")
        return TOO_LONG if sample == 0 else fenced("yes word | head -200")

    with StandIn(overflows) as server:
        found = measure(server, tasks / "once", "full", overrides={"agent.context_tokens": 200})
    assert (found.endings, found.tasks[0].passed) == ({"context_full": 3}, 2)
    assert found.refusals == {"context_full": 1}
    rows = sql(
        "SELECT o.steps, o.reward, array_agg(c.finish_reason ORDER BY c.step), max(c.detail) "
        "FROM trajectory_outcomes o JOIN endpoint_calls c USING (trajectory_id) "
        "JOIN trajectories t ON t.id = trajectory_id "
        "WHERE experiment = 'full' GROUP BY t.sample, 1, 2 ORDER BY t.sample"
    )
    assert [tuple(row.values()) for row in rows] == [
        (1, 1, ["stop", "context_full"], f"HTTP 400 ({TOO_LONG.message})"),
        (2, 1, ["stop", "stop", "stop"], None),
        (1, 0, ["stop"], None),
    ]


def test_the_models_faults_use_up_a_step_and_an_unexplained_refusal_is_no_verdict(
    tasks, place, sql, monkeypatch, caplog
):
    replies = [
        Answer(fenced(SOLVE), "length"),
        None,
        Fault(500, f"Failed to parse input at pos 3: {KEY}"),
        Fault(400, "It was flagged."),
        f"\0\n{fenced(f'echo {KEY}')}\nTASK COMPLETE",
    ]
    monkeypatch.setenv("SCRIPTED_KEY", KEY)
    caplog.set_level(logging.DEBUG, "lineal")
    with StandIn(lambda call: Fault(400, f"Roles must alternate, {KEY}.")) as server:
        with pytest.raises(Outage, match=r"Roles must alternate, \*\*\*"):
            measure(server, tasks / "once", "faulty", 2, key_variable="SCRIPTED_KEY")
        server.script = lambda call: replies[place(call)[2]]
        found = measure(server, tasks / "once", "faulty", 1, key_variable="SCRIPTED_KEY")
    assert {call.headers["authorization"] for call in server.calls} == {f"Bearer {KEY}"}
    assert all(message["content"] for message in server.calls[-1].body["messages"])
    assert (found.tasks[0].passed, found.steps, found.malformed_steps) == (0, 5, 4)
    assert found.refusals == {"content_filter": 1, "unparsed": 1}
    reasons = api.credit(found.example_id).idle_steps
    assert "cut off" in reasons[0] and "malformed" in reasons[1] and "Failed to parse" in reasons[2]
    for table in ("rounds", "events", "experiments", "evaluations", "endpoint_calls", "steps", "commands"):
        assert sql(f"SELECT 1 FROM {table} r WHERE strpos(CAST(r AS text), '{KEY}') > 0") == []
    assert KEY not in caplog.text


def test_a_task_that_the_model_never_saw_is_left_out_and_a_failed_download_is_named(lineal, tmp_path):
    offline = "echo 'curl: (6) Could not resolve host'; echo 0 > /logs/verifier/reward.txt"
    write_task(tmp_path / "offline", offline, "Fetch it.")
    write_task(tmp_path / "flagged", instruction="Break in.")
    with StandIn(lambda call: TOO_LONG) as server:
        words = ("eval", "m", "--tasks", tmp_path, "--name", "unseen", "--base-url", server.url)
        assert "must hold the prompt and agent.reply_tokens" in lineal(*words, expect=2).stderr
        server.script = lambda call: Fault(400, "Flagged.") if "Break" in call.prompt else "TASK COMPLETE"
        shown = " ".join(lineal(*words, "--samples", 1, expect=1).stdout.split())
    assert "Tasks: 1." in shown and "Left out flagged: The server refuses its first request" in shown
    assert "failed after a download did: 1, such as offline" in shown


def test_a_sample_without_a_reward_counts_and_a_task_that_cannot_run_is_named(lineal, tmp_path, monkeypatch):
    write_task(tmp_path / "good")
    write_task(tmp_path / "silent", "true")
    write_task(tmp_path / "unreadable", files={"task.toml": "["})
    write_task(tmp_path / "late", instruction="Write it.")
    enter = Episode.__enter__
    tries = Counter()

    def offline(episode):
        if episode.task.name == "late":
            raise api.InputError("Its download failed.")
        return enter(episode)

    def crashes_once(episode, verify=Episode.verify):
        tries[episode.task.name] += 1
        if episode.task.name == "good" and tries["good"] == 1:
            episode._crash = "The sandbox died."
        return verify(episode)

    with StandIn(lambda call: f"{fenced(SOLVE)}\nTASK COMPLETE") as server:
        words = (
            "eval",
            "m",
            "--tasks",
            tmp_path,
            "--name",
            "partly",
            "--base-url",
            server.url,
            "--samples",
            1,
        )
        with monkeypatch.context() as patch:
            patch.setattr(Episode, "__enter__", offline)
            patch.setattr(Episode, "verify", crashes_once)
            found = lineal(*words, "--json", expect=1).json
        assert [(one["task"], one["passed"], one["errors"]) for one in found["tasks"]] == [
            ("good", 1, 0),
            ("silent", 0, 1),
        ]
        assert (found["pass_at"]["1"]["value"], len(server.calls)) == (0.5, 3)
        assert [one["task"] for one in found["left_out"]] == ["late", "unreadable"]
        shown = lineal(*words, expect=1).stdout
    assert "Added now: 1." in shown and "66.7%" in shown and "Left out unreadable" in shown
    assert api.status("partly").rounds[0].metrics["pass_at_1"].count == 3
    assert api.replay("partly").mismatches == 0


def test_a_checkpoint_and_its_export_repeat_what_its_round_measured(lineal, smoke, sql, tmp_path):
    head = rounds(smoke)[-1]
    paths = sql(f"SELECT split, path FROM round_tasks WHERE round_id = {head.round_id} AND state = 'usable'")
    folders = {row["split"]: os.path.dirname(row["path"]) for row in paths}

    def hashes(experiment):
        return sql(
            "SELECT content_hash FROM trajectory_outcomes o JOIN trajectories t ON t.id = o.trajectory_id "
            f"WHERE experiment = '{experiment}' AND split = 'validation' AND round_id >= {head.round_id} "
            "ORDER BY 1"
        )

    found = api.evaluate_policy(smoke, tasks=folders["validation"], name="own")
    assert (found.policy, found.pass_at[1]) == (
        f"{smoke}@Policy-1",
        api.status(smoke).rounds[-1].metrics["pass_at_1"],
    )
    assert not any(task.trained_on for task in found.tasks)
    assert len(hashes("own")) == 4 and hashes("own") == hashes(smoke)
    assert sql("SELECT DISTINCT checkpoint_id FROM evaluated_tasks WHERE experiment = 'own'") == [
        {"checkpoint_id": head.checkpoint_id}
    ]

    api.export(smoke, tmp_path / "model", format="checkpoint")
    [recipe] = (row["recipe"] for row in sql(f"SELECT recipe FROM rounds WHERE id = {head.round_id}"))
    same = {
        "agent": recipe["agent"],
        "threads": recipe["threads"],
        "evaluation.temperature": recipe["evaluation"]["temperature"],
    }
    api.evaluate_policy(
        tmp_path / "model", tasks=folders["validation"], name="exported", samples=2, overrides=same
    )
    assert hashes("exported") == hashes("own")

    shown = lineal("eval", smoke, "--tasks", folders["train"], "--name", "seen", "--samples", 1).stdout
    assert "Tasks that this checkpoint was trained on: 4" in shown


def test_passing_trajectories_are_a_warm_start_but_for_those_of_held_out_tasks(
    lineal, report, tasks, sql, tmp_path, caplog
):
    # A training task shares the instruction of the held-out one, so only its hash tells them apart.
    write_task(tmp_path / "twin", instruction="Write out.txt, once.", files={"README.md": "Another."})
    keys = {
        "tasks.train": [str(tmp_path / "twin")],
        "tasks.validation": [str(tasks / "once")],
        "generator.demonstrations": 0,
        "warm_start.experiments": ["measured"],
        "warm_start.training.steps": 1,
        "evaluation.splits": [],
        "rollouts": {"group_size": 2, "tasks_per_update": 1},
    }
    api.rename("measured", "measured-before")  # The recipe's name for it still leads there.
    try:
        api.run("depgpo-smoke", name="distilled", rounds=0, overrides=keys)
        assert "The warm start uses measured-before" in caplog.text
        for taking in (("rename", "distilled", "measured"), ("fork", "distilled", "measured")):
            assert "is now measured-before" in lineal(*taking, expect=2).stderr
    finally:
        api.rename("measured-before", "measured")
    rows = sql(
        "SELECT o.task, o.reward, d.state, d.messages FROM demonstrations d "
        "JOIN trajectory_outcomes o USING (trajectory_id) "
        f"WHERE d.round_id = {rounds('distilled')[0].round_id} AND o.experiment = 'measured' ORDER BY 1"
    )
    assert [(row["task"], row["reward"], row["state"]) for row in rows] == [
        *[("always", 1, "kept")] * 3,
        ("once", 1, "held_out"),
    ]
    replies = [one["content"] for one in rows[0]["messages"] if one["role"] == "assistant"]
    assert replies == [f"<think>First a note.</think>\n{NOISE}", f"{SOLVE}\ndone"]
    assert [one.experiment for one in api.impact(sources=["measured-before"]).checkpoints] == ["distilled"]
    assert api.check_leaks("distilled").leaks == 0

    later = ("--set", f'tasks.validation=["{tasks / "always"}"]', "--set", "agent.max_steps=1")
    lineal("run", "--name", "distilled", "--rounds", 1, *later)
    assert "Held-out tasks that the warm start trained on: 1, such as always" in caplog.text
    assert api.check_leaks("distilled").leaks == 3


def test_a_training_run_offers_no_trajectory_of_its_held_out_tasks(smoke, monkeypatch):
    def passing(connection, stored):
        for one in round_trajectories(connection, stored):
            splits[one.id] = one.group.split
            yield replace(one, trajectory=replace(one.trajectory, reward=1.0))

    splits = {}
    monkeypatch.setattr(demonstrations, "round_trajectories", passing)
    offered = read_experiment(smoke, load_recipe("depgpo-smoke").load_agent())
    assert set(splits.values()) == {"train", "validation"}
    assert {one.trajectory_id for one in offered} == {key for key in splits if splits[key] == "train"}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("absent", "no experiment 'absent'"),
        ("measured", "no checkpoint"),
        ("m --key-variable K", "Only an endpoint takes endpoint.key_variable"),
        (f"m --base-url URL --key-variable {KEY}", "name of an environment variable"),
        (f"m --base-url http://me:{KEY}@127.0.0.1/v1", "no password"),
        ("m --base-url URL --key-variable UNSET_KEY", "UNSET_KEY is not set"),
        ("m --base-url URL/wrong", "usually ends in /v1"),
        ("m --base-url URL --format morse", "no agent format 'morse'"),
        ("m --base-url URL --set update.rate=1", "update.rate has no effect"),
        ("m --base-url URL --set endpoint.max_tokens=9", "comes from agent.reply_tokens"),
        ("m --base-url URL --legal", "No such option"),
    ],
)
def test_bad_input_is_named_and_makes_no_experiment(lineal, report, tasks, more, message):
    with StandIn(lambda call: "unused") as server:
        words = more.replace("URL", server.url).split()
        said = lineal("eval", *words, "--tasks", tasks, "--name", "unmade", expect=2).stderr
    assert message in said and KEY not in said
    assert "unmade" not in [one.name for one in api.experiments()]


def test_the_help_shows_both_kinds_of_evaluation(lineal):
    shown = lineal("eval", "--help").stdout
    assert "--puzzles" in shown and "--base-url" in shown
