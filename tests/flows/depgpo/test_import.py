"""`lineal import`, and every command on what it stored."""

import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

import lineal as api
from lineal.flows import depgpo_import
from lineal.methods.errors import Outage
from lineal.methods.hashing import file_hash
from lineal.tasks.depgpo.importing import Rerunner
from tests.environments.terminal.images.registry import running_registry
from tests.environments.terminal.images.test_pulls import layer
from tests.environments.terminal.making import write_task
from tests.environments.terminal.transcripts.recording import call, keys, step, user, write_json, write_trial
from tests.prefect_runs import artifacts, flow_run, last_measurement
from tests.web.hostile import MARKUP

SORTS = "Sort /data/x7/in.csv into out.txt."
CHECK = 'if [ "$(head -1 out.txt)" = apple ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt'
SORT = "sort /data/x7/in.csv > out.txt"
NOISE = "echo noise > /tmp/notes"


def trajectory(prompt, *steps, **more):
    return {"agent": {"name": "coder", "version": "1"}, "steps": [user(prompt), *steps], **more}


def chat(prompt, command, **columns):
    calls = [{"id": "1", "function": {"name": "bash", "arguments": json.dumps({"command": command})}}]
    messages = [
        {"role": "user", "content": prompt},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "as recorded"},
        {"role": "assistant", "content": "Done \0"},
    ]
    return json.dumps({"messages": messages, **columns}) + "\n"


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("given")
    write_task(folder / "tasks" / "sort", CHECK, SORTS)
    write_task(folder / "tasks" / "write")
    job = folder / "files" / "job"
    thinks = step(call("think", thought="Sort it."))
    solves = step(*keys(f"{SORT}\n"), call("mark_task_complete"))
    write_trial(job / "good", "sort", trajectory(SORTS, step(*keys(f"{NOISE}\n")), thinks, solves), 1)
    write_trial(job / "overrated", "sort", trajectory(SORTS, step(*keys("echo pear > out.txt\n"))), 1)
    write_trial(job / "stray", "absent", trajectory(SORTS, solves), 0)
    counted = [
        step(call("bash", command=command), metrics={"completion_token_ids": ids})
        for command, ids in ((NOISE, [7, 8, 9]), ("echo a > out.txt", [50_000]))
    ]
    write_json(folder / "files" / "counted.json", trajectory("Write out.txt.", *counted))
    lines = [chat("Write out.txt.", "touch out.txt", reward=0, model=MARKUP), "{\n", chat("Sing.", "pwd")]
    (folder / "files" / "<i id=planted>.jsonl").write_text("".join([*lines, lines[0]]))
    return SimpleNamespace(files=folder / "files", tasks=folder / "tasks")


@pytest.fixture(scope="module")
def report(lineal, given):
    return lineal("import", given.files, "--tasks", given.tasks, "--name", "imported", "--json").json


@pytest.fixture(scope="module")
def ids(report):
    names = ("good", "overrated", "chat", "counted")
    return dict(zip(names, (one["trajectory_id"] for one in report["trajectories"]), strict=True))


def credit_of(trajectory_id):
    found = api.credit(trajectory_id)
    return found.trajectory.reward, found.judged.credit, found.judged.weights


def test_it_reports_rewards_origins_and_what_is_left_out(report, given, sql, ids):
    assert (report["stored"], report["repeated"], report["failed"]) == (4, 1, [])
    columns = ("task", "place", "matched_by", "reward", "recorded_reward", "reward_differs")
    assert [tuple(map(one.get, columns)) for one in report["trajectories"]] == [
        ("sort", "record 1", "name_and_instruction", 1, 1, False),
        ("sort", "record 1", "name_and_instruction", 0, 1, True),
        ("write", "line 1", "instruction", 1, 0, True),
        ("write", "record 1", "instruction", 1, None, None),
    ]
    assert [(one["place"], one["reason"][:22]) for one in report["left_out"]] == [
        ("line 2", "It is not valid JSON: "),
        ("line 3", "It neither names nor s"),
        ("record 1", "Its task absent is not"),
    ]
    file = given.files / "job" / "overrated" / "agent" / "trajectory.json"
    query = "SELECT file, file_sha256, agent, model FROM imported_trajectories WHERE trajectory_id = "
    assert sql(f"{query}{ids['overrated']}") == [
        {"file": str(file), "file_sha256": file_hash(file), "agent": "coder", "model": "tiny"}
    ]


def test_credit_goes_to_the_step_that_wrote_and_advantages_compare_a_tasks_attempts(lineal, sql, ids):
    good = lineal("credit", ids["good"], "--json").json
    assert [(one["text"], one["credit"]) for one in good["commands"]] == [(NOISE, 0), (SORT, 1)]
    assert (good["factors"], good["endings"]) == ([0, 1, 2], ["completed", "no_command", "completed"])
    sizes = [len(reply.encode()) for reply in good["replies"]]
    assert good["replies"][1:] == ["Sort it.", f"```bash\n{SORT}\n```"]
    assert good["weights"][2] == pytest.approx(2 * sum(sizes) / (sizes[1] + 2 * sizes[2]))
    assert good["advantages"] == pytest.approx([weight * 0.5**0.5 for weight in good["weights"]], abs=1e-3)
    assert lineal("credit", ids["counted"], "--json").json["weights"] == [0, 4]
    assert [one.shown for one in api.credit(ids["chat"]).trajectory.steps] == ["as recorded", None]
    shown = lineal("credit", ids["overrated"]).stdout
    assert "The recorded reward was 1." in shown and "overrated/agent/trajectory.json, record 1" in shown
    assert "Ending: unfinished." in shown and good["ending"] == "done"
    assert sql("SELECT count(*) FROM command_credit WHERE experiment = 'imported'") == [{"count": 6}]


def test_status_replay_and_audit_work(lineal, sql, report, ids):
    [only] = lineal("status", "imported", "--json").json["rounds"]
    figures = {name: figure["value"] for name, figure in only["metrics"].items()}
    assert (only["state"], only["checkpoint_id"], figures["reward"]) == ("done", None, 0.75)
    assert figures["differing_share"] == pytest.approx(2 / 3)
    assert "differing share" in lineal("status", "imported").stdout
    replayed = lineal("replay", "imported", "--set", "credit.floor=0.5", "--json").json
    assert replayed["checked"] > 20 and replayed["mismatches"] == 0 and replayed["changed"] > 0
    assert lineal("audit", "imported", "--json").json["trajectories"] == 3
    needed = sql(f"SELECT necessary FROM step_necessity WHERE trajectory_id = {ids['good']} ORDER BY step")
    assert [row["necessary"] for row in needed] == [False, False, True]
    assert lineal("impact", "imported", "--task", "sort", "--json").json["rows"] == 0
    assert lineal("workspace", "prune", "imported", "--weights", 1, "--json").json["parts"] == []


def test_an_import_its_audit_and_an_epoch_are_flow_runs_with_reports(report, smoke, sql):
    def counted(run_id):
        rows = re.findall(r"trajectories \| [^|]+ \| (\d+) ", artifacts(run_id)["markdown"].data)
        return sum(map(int, rows))

    for name, title in (("imported", "import round"), (smoke, "round")):
        last = api.status(name).rounds[-1]
        [stored] = sql(f"""SELECT count(*) FROM trajectories t JOIN groups g ON g.id = t.group_id
                           WHERE round_id = {last.id}""")
        assert flow_run(last.prefect_flow_run_id).name == f"{name} {title} {last.number}"
        assert counted(last.prefect_flow_run_id) == stored["count"] > 0
    audited = api.audit("imported", most=1)
    run_id = last_measurement(sql, "imported")
    assert flow_run(run_id).name == "imported audit of round 0" and flow_run(run_id).state.is_completed()
    assert f"Trajectories audited: {audited.trajectories}." in artifacts(run_id)["markdown"].data


def test_the_pages_show_it_and_its_text_stays_text(client, ids):
    place = f"/rounds/{api.status('imported').head.id}"
    paths = ["/", "/experiments/imported", place, f"{place}?show=differing", f"/trajectories/{ids['chat']}"]
    pages = [client.get(path).raise_for_status().text for path in paths]
    assert not any("<i id=planted>" in page for page in pages)
    linked = [{name for name in ids if f'"/trajectories/{ids[name]}"' in page} for page in pages[2:4]]
    assert linked == [set(ids), {"overrated", "chat"}]
    assert "The recorded reward was 0." in pages[4] and "&lt;i id=planted&gt;.jsonl, line 1" in pages[4]


def test_an_export_of_an_import_imports_again_with_the_same_credit(lineal, given, ids, tmp_path):
    lineal("export", "imported", tmp_path / "atif", "--format", "atif")
    assert "metrics" not in json.loads((tmp_path / "atif" / f"{ids['good']}.json").read_text())["steps"][1]
    again = api.import_trajectories(tmp_path / "atif", tasks=given.tasks, name="imported-again")
    assert {one.file: credit_of(one.trajectory_id) for one in again.trajectories} == {
        str(tmp_path / "atif" / f"{key}.json"): credit_of(key) for key in ids.values()
    }
    assert lineal("export", "imported@0", tmp_path / "rows.parquet", "--json").json["count"] == 4


def test_an_epochs_export_imports_with_the_same_credit(lineal, smoke, workspace, tmp_path):
    lineal("export", smoke, tmp_path / "atif", "--format", "atif")
    done = api.import_trajectories(tmp_path / "atif", tasks=workspace.folder("generated"), name="epoch")
    assert (done.stored, done.left_out) == (16, [])
    for one in done.trajectories:
        with open(one.file) as file:
            original = json.load(file)["extra"]["trajectory_id"]
        assert (one.matched_by, one.reward_differs) == ("hash", False)
        assert credit_of(one.trajectory_id) == credit_of(original)
    assert any(one.fallback is None for one in done.trajectories)
    assert "trains a model" in lineal("import", tmp_path, "--tasks", ".", "--name", smoke, expect=2).stderr


def interrupt(files, tasks, name):
    """Stops an import just before it commits its second group."""
    store = depgpo_import.store_imported_group
    stored = []

    def interrupted(*arguments):
        store(*arguments)
        stored.append(arguments)
        if len(stored) == 2:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(depgpo_import, "store_imported_group", interrupted)
        api.import_trajectories(files, tasks=tasks, name=name, workers=1)


def test_it_resumes_and_stores_nothing_twice(lineal, given, report, tmp_path):
    interrupt(given.files, given.tasks, "resumed")
    assert [item.state for item in api.status("resumed").rounds] == ["stopped"]
    assert "the same `lineal import`" in lineal("audit", "resumed", expect=2).stderr
    words = ("--tasks", given.tasks, "--name", "resumed")
    assert "added to resumed: 2. Repeated: 3." in lineal("import", given.files, *words).stdout
    [whole], [resumed] = (api.status(name).rounds for name in ("imported", "resumed"))
    assert (resumed.state, resumed.dataset_hash) == ("done", whole.dataset_hash)

    shown = lineal("import", given.files, *words).stdout
    assert "added to resumed: 0." in shown and "differs from the recorded one in 2 of 3" in shown
    (tmp_path / "more.jsonl").write_text(chat(SORTS, SORT))
    more = lineal("import", given.files, tmp_path, *words, "--set", "algorithm.name=dapo", "--json").json
    assert (more["stored"], len(more["trajectories"]), api.status("resumed").head.number) == (1, 5, 1)
    assert api.replay("resumed").mismatches == 0


def test_it_records_its_images_and_keeps_to_them_when_a_tag_moves(sql, workspace, tmp_path):
    verifier = "[[ $(cat /version) != one ]]; echo $? > /logs/verifier/reward.txt"
    bases = {"a": "ubuntu:imported", "b": "ubuntu:imported", "missing": "alpine"}
    for name, base in bases.items():
        write_task(
            tmp_path / "tasks" / name, verifier, f"Do {name}.", {"environment/Dockerfile": f"FROM {base}"}
        )
    (file := tmp_path / "chats.jsonl").write_text("".join(chat(f"Do {name}.", "pwd") for name in bases))
    with running_registry(tmp_path) as registry:
        first = registry.push("ubuntu:imported", layer(version="one"))
        interrupt(file, tmp_path / "tasks", "imported-images")
        registry.push("ubuntu:imported", layer(version="two"))
        for folder in workspace.folder("sandbox").glob("images-*"):
            shutil.rmtree(folder)
        done = api.import_trajectories(file, tasks=tmp_path / "tasks", name="imported-images")
    assert (done.stored, [one.reward for one in done.trajectories]) == (1, [1, 1])
    assert ["needs the image alpine" in one.reason for one in done.failed] == [True]
    [only] = api.status("imported-images").rounds
    pinned = sql(f"SELECT identity FROM components WHERE round_id = {only.id} AND starts_with(role, 'image')")
    assert pinned == [{"identity": first}]


def test_a_broken_task_stores_nothing_until_it_is_mended_and_no_torch_is_loaded(lineal, tmp_path):
    write_task(tmp_path / "task", "true")
    (tmp_path / "chat.jsonl").write_text(chat("Write out.txt.", "touch out.txt"))
    words = ["import", tmp_path / "chat.jsonl", "--tasks", tmp_path / "task", "--name", "mended"]
    failed = lineal(*words, "--json", expect=1).json
    assert failed["stored"] == 0 and "neither reward.json nor reward.txt" in failed["failed"][0]["reason"]
    write_task(tmp_path / "task")
    program = """import lineal, sys
done = lineal.import_trajectories(sys.argv[1], tasks=sys.argv[3], name=sys.argv[5])
print(done.stored, done.trajectories[0].reward, "torch" in sys.modules)"""
    done = subprocess.run([sys.executable, "-P", "-c", program, *words[1:]], capture_output=True, text=True)
    assert done.stdout == "1 1.0 False\n", done.stderr


@pytest.mark.parametrize(
    "words",
    [
        "run --name imported",
        "run depgpo-smoke --name imported",
        "schedule imported --cron @daily",
        "fork imported offshoot-of-an-import",
        "rollback imported --to 0",
        "compare imported imported@0",
        "export imported weights --format checkpoint",
        "impact imported --leaks",
        "workspace mirror imported",
    ],
)
def test_what_needs_a_checkpoint_is_refused(lineal, report, words):
    assert "holds imported trajectories" in lineal(*words.split(), expect=2).stderr


@pytest.mark.parametrize(
    ("file", "more", "message"),
    [
        ("job/stray", [], "Its task absent is not in"),
        ("gone", [], "is no file or folder"),
        ("job", ["--set", "update.rate=1"], "does not use update.rate"),
        ("job", ["--set", "credit.bta=1"], "did you mean credit.beta"),
    ],
)
def test_bad_input_is_named_and_makes_no_experiment(lineal, given, file, more, message):
    words = ["import", given.files / file, "--tasks", given.tasks, "--name", "never", *more]
    assert message in lineal(*words, expect=2).stderr
    assert "never" not in [one.name for one in api.experiments()]


def test_a_group_that_meets_an_outage_is_stored_whole_by_the_next_import(given, sql, monkeypatch):
    outcome = Rerunner._outcome

    def down_once(rerunner, matched):
        return Outage("Down.") if "overrated" in str(matched.recording.file) else outcome(rerunner, matched)

    with monkeypatch.context() as patch:
        patch.setattr(Rerunner, "_outcome", down_once)
        done = api.import_trajectories([given.files / "job"], tasks=given.tasks, name="outage-import")
    assert (done.stored, len(done.failed)) == (0, 2)
    assert api.import_trajectories([given.files / "job"], tasks=given.tasks, name="outage-import").stored == 2
    assert (
        len(sql("SELECT DISTINCT group_id FROM trajectory_outcomes WHERE experiment = 'outage-import'")) == 1
    )
