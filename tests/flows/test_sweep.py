import subprocess
from types import SimpleNamespace
from uuid import uuid4

import pytest
from prefect import get_client
from prefect.client.schemas import filters
from prefect.states import Cancelling

from lineal.flows.session import prefect_connection
from tests import tiny
from tests.toy import LINEAL, ROOT, wait_for

GAINS = ("--grid", "gain=0.0,0.1", "--seeds", 2)


def new_toy(folder):
    (folder / "data").write_text("first")
    recipe = folder / f"luck-{uuid4().hex[:8]}.toml"
    recipe.write_text(
        'method = "tests.flows.toy_sweep:LuckRecipe"\nsignals = "."\nretention.free_gigabytes = 0\n'
        'gate.enabled = true\ndata = "data"'
    )
    return SimpleNamespace(recipe=recipe, signals=folder, name=f"{recipe.stem}-sweep")


@pytest.fixture
def toy(tmp_path):
    return new_toy(tmp_path)


@pytest.fixture(scope="module")
def calm(lineal, tmp_path_factory):
    made = new_toy(tmp_path_factory.mktemp("calm"))
    made.found = lineal("sweep", made.recipe, *GAINS, "--json").json
    return made


def flow_states(name):
    named = filters.FlowRunFilter(name=filters.FlowRunFilterName(any_=[f"sweep {name}"]))
    with prefect_connection(), get_client(sync_client=True) as client:
        return sorted(one.state_type.value for one in client.read_flow_runs(flow_run_filter=named))


def figures(found):
    return [{**row, "start": None} for row in found["results"]]


def test_arms_share_round_0_and_are_compared_over_seeds_and_items(calm, lineal, sql):
    rows = sql(f"""SELECT round_number, round_id, avg(value) AS score FROM experiment_rounds
                   JOIN measurements USING (round_id) WHERE experiment LIKE '{calm.name}-%-seed_'
                   GROUP BY experiment, round_number, round_id ORDER BY experiment""")
    assert len({row["round_id"] for row in rows if not row["round_number"]}) == 1
    scores = [row["score"] for row in rows if row["round_number"]]
    base, other = calm.found["results"]
    assert [*base["by_seed"], *other["by_seed"]] == pytest.approx(scores) and len(set(scores)) == 4
    change = other["difference"]
    assert change["value"] == pytest.approx((sum(scores[2:]) - sum(scores[:2])) / 2)
    assert 0 < change["low"] < 0.1 < change["high"] and change["count"] == 20
    assert (base["verdict"], other["verdict"]) == ("baseline", "higher")
    with open(calm.found["plot"], "rb") as plot:
        assert plot.read(4) == b"\x89PNG"
    assert len(lineal("status", "--tag", f"sweep:{calm.name}", "--json").json) == 5


def test_a_finished_sweep_runs_nothing_even_with_another_baseline(calm, lineal):
    shown = lineal("sweep", calm.recipe, "--grid", "gain=0.1,0.0", "--seeds", 2).stdout
    assert "lower" in shown and "neither round 0 nor the held-out items" in shown
    assert flow_states(calm.name) == ["COMPLETED"]
    lone = lineal("sweep", calm.recipe, "--grid", "gain=0.0,0.1", "--seeds", 1, "--json").json
    assert lone["results"][1]["verdict"] == "too few seeds"
    assert "one of these: score" in lineal("sweep", calm.recipe, *GAINS, "--metric", "scor", expect=2).stderr


def test_a_killed_sweep_resumes_in_workers_to_the_same_table(calm, toy, lineal):
    (hold := toy.signals / "hold-0.0-1").touch()
    command = [*LINEAL, "sweep", toy.recipe, *map(str, GAINS)]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: (toy.signals / "holding").exists() or process.poll() is not None)
            assert "running in another process" in lineal("sweep", toy.recipe, *GAINS, expect=1).stderr
        finally:
            process.kill()
    hold.unlink()
    listed = lineal("sweep", toy.recipe, *GAINS, "--dry-run", "--json").json["arms"]
    assert [arm["state"] for arm in listed] == ["done", "done", "unfinished", "done", "new"]
    resumed = lineal("sweep", toy.recipe, *GAINS, "--jobs", 2, "--json").json
    assert figures(resumed) == figures(calm.found)
    assert flow_states(toy.name) == ["COMPLETED", "CRASHED"]
    assert "Resuming" in lineal("logs", listed[2]["name"]).stdout


def test_a_fork_of_a_finished_arm_has_the_recipes_own_gate(calm, lineal, sql):
    lineal("fork", f"{calm.name}-0.1-seed0", f"best-{calm.name}")
    [row] = sql(f"SELECT recipe, overrides FROM experiments WHERE name = 'best-{calm.name}'")
    assert row["recipe"]["gate"]["enabled"] and row["recipe"]["gate"]["collapse"]
    assert not [key for key in row["overrides"] if key.startswith("gate")]


def test_a_sweep_stops_when_it_is_cancelled_and_reports_an_arm_that_was_rolled_back_meanwhile(toy, lineal):
    (hold := toy.signals / "hold-0.1-0").touch()
    command = [*LINEAL, "sweep", toy.recipe, *map(str, GAINS), "--json"]

    def held(meanwhile):
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            try:
                wait_for(lambda: (toy.signals / "holding").exists() or process.poll() is not None)
                (toy.signals / "holding").unlink()
                meanwhile()
                printed = b"".join(process.communicate(timeout=120)).decode()
            finally:
                process.kill()
        assert process.returncode == 1, printed
        return printed

    def cancel():
        named = filters.FlowRunFilter(name=filters.FlowRunFilterName(any_=[f"sweep {toy.name}"]))
        with prefect_connection(), get_client(sync_client=True) as client:
            [run] = client.read_flow_runs(flow_run_filter=named)
            assert run.deployment_id  # Prefect's pages offer Cancel only then.
            client.set_flow_run_state(run.id, Cancelling())

    def roll_back():
        lineal("rollback", f"{toy.name}-0.0-seed0", "--to", 0)
        hold.unlink()

    assert "Cancelled in Prefect" in held(cancel) and flow_states(toy.name) == ["CANCELLED"]
    listed = lineal("sweep", toy.recipe, *GAINS, "--dry-run", "--json").json["arms"]
    assert [arm["state"] for arm in listed] == ["done", "done", "new", "unfinished", "new"]
    printed = held(roll_back)
    assert "rolled back while the sweep ran" in printed and '"incomplete"' in printed


def test_arms_that_were_made_otherwise_are_refused(calm, lineal):
    def refusal(*words):
        return lineal("sweep", calm.recipe, *words, expect=2).stderr

    assert "made otherwise (size: 1 -> 2)" in refusal(*GAINS, "--set", "size=2")
    assert "made otherwise (suite: 'first' -> 'other')" in refusal(*GAINS, "--set", "suite=other")
    lineal("fork", f"{calm.name}-start", f"{calm.name}-0.3-seed0", "--set", "gain=0.4")
    assert "made otherwise (gain: 0.4 -> 0.3)" in refusal("--grid", "gain=0.0,0.3")
    (calm.signals / "data").write_text("second")
    try:
        assert "made otherwise (data: " in refusal(*GAINS)
    finally:
        (calm.signals / "data").write_text("first")


def test_inputs_are_checked_where_they_are_now(calm, lineal, tmp_path):
    (data := calm.signals / "data").rename(moved := tmp_path / "data")
    try:
        found = lineal("sweep", calm.recipe, *GAINS, "--set", f"data={moved}", "--json").json
    finally:
        moved.rename(data)
    assert found["results"] == calm.found["results"]


def test_a_failed_arm_is_reported_and_a_collapsed_one_is_measured(calm, lineal):
    grid = ("--grid", "gain=0.0,0.2,-0.4", "--seeds", 2)
    (fail := calm.signals / "fail-0.2-0").touch()
    shown = lineal("sweep", calm.recipe, *grid, "--json", expect=1)
    _, failed, collapsed = shown.json["results"]
    assert (failed["verdict"], failed["difference"], failed["by_seed"][0]) == ("incomplete", None, None)
    assert [arm["error"] for arm in shown.json["arms"] if arm["error"]] == ["ValueError: it was told to fail"]
    assert collapsed["verdict"] == "lower" and len(collapsed["collapsed"]) == 2
    assert "FAILED" in flow_states(calm.name)
    fail.unlink()
    assert "lower, 2 collapsed" in lineal("sweep", calm.recipe, *grid).stdout


def test_a_key_that_round_0_reads_gets_starts_and_other_suites_are_not_paired(toy, lineal):
    (toy.signals / "fail-3").touch()
    grid = ("--grid", "size=1,3", "--grid", "suite=first,second", "--seeds", 1)
    found = lineal("sweep", toy.recipe, *grid, "--json", expect=1).json
    assert [(row["start"].removeprefix(toy.name), row["verdict"]) for row in found["results"]] == [
        ("-1-start", "baseline"),
        ("-1-start", "not paired"),
        ("-3-start", "incomplete"),
        ("-3-start", "incomplete"),
    ]
    assert "has no round 0" in found["arms"][-1]["error"] and "2 starts" in found["notes"][1]
    unfinished = ("--grid", "size=3,4", "--set", "gain=0.1")
    assert "3-start was made otherwise (gain" in lineal("sweep", toy.recipe, *unfinished, expect=2).stderr


def test_a_held_out_set_that_the_grid_changes_is_refused_before_anything_runs(lineal, sql):
    refused = lineal("sweep", "rcopd-smoke", "--grid", "generator.seed=1,2", "--name", "unpaired", expect=2)
    assert "different held-out sets" in refused.stderr
    assert not sql("SELECT name FROM experiments WHERE name LIKE 'unpaired%'")


def test_arms_cannot_share_a_vllm_server(lineal):
    server = tiny.flags({"rollouts.sampler": "vllm", "rollouts.vllm.url": "http://127.0.0.1:1"})
    refused = lineal("sweep", "rcopd-smoke", "--grid", "update.rate=1,2", "--jobs", 2, *server, expect=2)
    assert "Use --jobs 1" in refused.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--jobs", 0), "1 to 256 jobs"),
        (("--plot", "plot.pdf"), "ends in .png"),
        (("--plot", "nowhere/plot.png"), "is no folder"),
        (("--name", "a b"), "cannot name an experiment"),
        (("--grid", "sise=1,2"), "did you mean size?"),
        (("--grid", "size=1,big"), "size: Input should be a valid integer"),
    ],
)
def test_bad_options_are_refused(toy, lineal, words, message):
    assert message in lineal("sweep", toy.recipe, *GAINS, *words, expect=2).stderr
