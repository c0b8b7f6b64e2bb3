"""One run of rcopd-smoke, and forks of it, through every command that works on them."""

import json
import re

import mlflow
import pytest
from pyarrow import parquet
from sqlalchemy import text

from lineal.db.deletions import delete_rows
from lineal.db.rcopd.chains import read_chains
from lineal.db.rounds import branch, get_experiment
from lineal.environments.problems.dials import diagnose_exactly, dial_problems
from lineal.flows import rcopd as flow
from lineal.flows.run import run
from lineal.lineage import replay_workers
from lineal.lineage.method import Replayed
from lineal.lineage.rcopd.replay import replay_round
from lineal.lineage.replay import replay
from lineal.methods.errors import InputError
from lineal.methods.hashing import derive_seed
from lineal.methods.rcopd.problems import last_box
from lineal.recipes.loading import load_recipe
from lineal.workspace.database import database
from lineal.workspace.mirror import mlflow_client
from tests import tiny
from tests.prefect_runs import artifacts
from tests.standin import Fault, StandIn

NAME = "repairs"
HOSTILE = "<script>alert(1)</script>"
UNMEASURED = {"evaluation.splits": []}


@pytest.fixture(scope="module")
def smoke(lineal):
    lineal("run", "rcopd-smoke", "--name", NAME)


@pytest.fixture(scope="module")
def repaired(smoke, sql):
    """The id of a chain that has a valid prefix."""
    return sql(f"""SELECT min(chain_id) AS id FROM chain_provenance JOIN spans USING (chain_id)
                   WHERE experiment = '{NAME}' AND role = 'prefix' AND place = 0""")[0]["id"]


def chains(sql, name, condition="split = 'train'"):
    return sql(
        f"SELECT * FROM chain_provenance WHERE experiment = '{name}' AND {condition} ORDER BY chain_id"
    )


def forked(lineal, name, settings):
    lineal("fork", NAME, name, "--at", 0, *tiny.flags(settings))


def test_an_epoch_repairs_attempts_and_reports_its_fallbacks(smoke, lineal, sql):
    trained = chains(sql, NAME)
    assert len(trained) == 48 and {"correct", "repaired", "budget_spent"} <= {
        row["ending"] for row in trained
    }
    assert "leaked_answer" not in {row["ending"] for row in trained}
    assert all((row["trained_into"] is None) == (row["ending"] == "correct") for row in trained)
    assert {(row["repairs"], row["taught_tokens"]) for row in chains(sql, NAME, "split <> 'train'")} == {
        (0, 0)
    }
    share = sum(row["fell_back"] for row in trained) / sum(row["ending"] != "correct" for row in trained)
    first, second = lineal("status", NAME, "--json").json["rounds"]
    assert second["metrics"]["fallback_share"]["value"] == pytest.approx(share)
    assert second["metrics"]["accuracy"]["count"] == first["metrics"]["accuracy"]["count"] == 16
    updates = sql(f"SELECT * FROM distillation_updates WHERE experiment = '{NAME}' ORDER BY batch")
    assert [row["version_id"] for row in updates] == [None, *(row["update_id"] for row in updates[:2])]
    assert all(row["teacher_id"] == row["student_id"] and row["tokenizer_hash"] for row in updates)
    assert sum(row["tokens"] for row in updates) == sum(row["taught_tokens"] for row in trained)


def test_the_report_in_prefect_counts_the_chains(smoke, sql):
    rows = sql(f"""SELECT prefect_flow_run_id AS run, split, ending, count(*) FROM experiment_rounds
                   JOIN chains USING (round_id) WHERE experiment = '{NAME}' AND round_number = 1
                   GROUP BY 1, 2, 3""")
    report = artifacts(rows[0]["run"])["markdown"].data
    assert all(f"| {one['split']} chains | {one['ending']} | {one['count']} |" in report for one in rows)


def test_it_replays_and_shows_what_other_settings_would_change(repaired, lineal, sql):
    report = lineal("replay", NAME, "--json").json
    assert report["mismatches"] == 0 and report["checked"] > 300
    assert 3 < lineal("replay", NAME, "--unit", repaired, "--json").json["checked"] < 12
    mended = len(chains(sql, NAME, "ending = 'repaired'"))
    none = lineal("replay", NAME, "--set", "algorithm.repairs=0", "--json").json
    assert none["outcomes"]["repaired -> budget_spent"] == mended and none["needs_evidence"] == 0
    more = lineal("replay", NAME, "--set", "algorithm.repairs=3", "--json").json
    assert more["needs_evidence"] == len(chains(sql, NAME, "ending = 'budget_spent'"))
    lineal("replay", NAME, "--set", "algorithm.cap=0.05", expect=2)


@pytest.mark.parametrize(
    ("change", "table"),
    [
        ("UPDATE spans SET weight = 2 * weight WHERE chain_id = :id", "spans"),
        ("DELETE FROM spans WHERE chain_id = :id AND role = 'prefix'", "spans"),
        (
            "UPDATE diagnoses SET fault_start = fault_start - 1 WHERE chain_id = :id AND place = 0",
            "diagnoses",
        ),
        ("UPDATE diagnoses SET reply = '{}' WHERE chain_id = :id", "chains"),
        ("UPDATE segments SET kept_ids = kept_ids[2:] WHERE chain_id = :id", "chains"),
        ("UPDATE segments SET answer = 'other' WHERE chain_id = :id", "segments"),
    ],
)
def test_a_replay_finds_a_changed_row(repaired, change, table):
    report = Replayed()
    with database().connect() as connection:  # Nothing is committed.
        connection.execute(text(change), {"id": repaired})
        head = branch(connection, get_experiment(connection, NAME).head_id)[-1]
        replay_round(connection, head, head.recipe, report, repaired)
    assert (table, repaired) in {(one.table, one.row_id) for one in report.differences}


@pytest.mark.parametrize(("split", "table"), [("train", "updates"), ("validation", "measurements")])
def test_a_replay_finds_missing_chains(smoke, split, table):
    report = Replayed()
    with database().connect() as connection:  # Nothing is committed.
        head = branch(connection, get_experiment(connection, NAME).head_id)[-1]
        gone = f"SELECT id FROM chains WHERE (round_id, split, ending) = ({head.id}, '{split}', 'correct')"
        connection.execute(text(f"DELETE FROM segments WHERE chain_id IN ({gone})"))
        connection.execute(text(f"DELETE FROM chains WHERE id IN ({gone})"))
        replay_round(connection, head, head.recipe, report)
    assert {one.table for one in report.differences} == {table}


def test_workers_replay_it_as_one_process_does(smoke, monkeypatch, caplog):
    monkeypatch.setattr(replay_workers, "ALONE_SECONDS", 0)
    alone = replay(NAME, overrides={"algorithm.prefix_weight": 0.123}, workers=1)
    assert alone.changed > 0
    assert replay(NAME, overrides={"algorithm.prefix_weight": 0.123}, workers=2) == alone
    assert "worker failed" not in caplog.text


def test_why_and_the_page_mark_the_prefix_the_fault_and_the_repair(repaired, lineal, client):
    story = lineal("why", "--chain", repaired, "--json").json
    first = story["segments"][0]
    kept = [*first["valid"].split(), first["repair"]]
    assert story["solution"].split()[: len(kept)] == kept and first["fault"].strip() != first["repair"]
    assert [span["role"] for span in first["spans"]] == ["prefix", "fault"]
    assert (story["student"], story["trained_into"], story["diagnoser"]) == ("Policy-0", "Policy-1", "exact")
    assert re.search("Valid prefix.*Fault.*Repair", lineal("why", "--chain", repaired).stdout, re.DOTALL)
    page = client.get(f"/chains/{repaired}").text
    for name, part in (("Valid prefix", "valid"), ("Fault", "fault"), ("Repair", "repair")):
        assert f"<small>{name}</small><pre>{first[part].strip()}</pre>" in page
    link = f'href="/chains/{repaired}"'
    assert link in client.get(f"/rounds/{story['round_id']}", params={"ending": "repaired"}).text
    assert link in client.get("/search", params={"q": story["statement"]}).text
    assert client.get(f"/chains/{2**40}").status_code == 404
    lineal("why", "--chain", 2**70, expect=2)


def test_an_export_has_the_taught_chains(smoke, lineal, sql, tmp_path):
    lineal("export", NAME, tmp_path / "chains.jsonl")
    lineal("export", NAME, tmp_path / "chains.parquet")
    rows = [json.loads(line) for line in (tmp_path / "chains.jsonl").read_text().splitlines()]
    assert rows == parquet.read_table(tmp_path / "chains.parquet").to_pylist()
    assert [row["chain_id"] for row in rows] == [
        row["chain_id"] for row in chains(sql, NAME, "taught_tokens > 0")
    ]
    assert lineal("export", f"{NAME}@0", tmp_path / "shown.parquet", "--json").json["count"] == 600


def test_its_head_in_mlflow_gives_the_held_out_replies_again(smoke, sql, tmp_path, monkeypatch):
    tracking = mlflow_client()
    for name in ("MLFLOW_TRACKING_URI", "LINEAL_EMBEDDED_MLFLOW_TRACKING_URI"):  # As `lineal env` sets them.
        monkeypatch.setenv(name, tracking.tracking_uri)
    model = mlflow.pyfunc.load_model(f"models:/{NAME}@head", dst_path=str(tmp_path))
    with database().connect() as connection:
        head = branch(connection, get_experiment(connection, NAME).head_id)[-1]
        held_out = read_chains(connection, round_id=head.id, split="validation", sample=0)
    assert len(held_out) == 16
    for stored in held_out:
        problem = stored.chain.opening.problem
        segment = stored.chain.stretches[0].segment
        seed = derive_seed(head.recipe.seed, problem.sha256, 0)
        found = model.predict({"problem": [problem.statement]}, {"seed": seed}).iloc[0]
        assert (found.reply, found.answer) == (segment.steps[0].text, segment.answer or "")
    made = tracking.get_run(tracking.get_model_version_by_alias(NAME, "head").run_id).info
    assert tracking.get_metric_history(made.run_id, "system/cpu_utilization_percentage")
    table = tracking.load_table(made.experiment_id, "samples.json", [made.run_id])
    taught = [row["chain_id"] for row in chains(sql, NAME, "split = 'train' AND trained_into IS NOT NULL")]
    assert len(table) == min(20, len(taught)) and set(table.chain_id) <= set(taught) and table.repair.any()


def test_an_interrupted_epoch_ends_as_an_undisturbed_one(smoke, lineal, sql, monkeypatch):
    [spent] = sql(f"""SELECT value FROM metrics JOIN experiment_rounds USING (round_id)
                      WHERE experiment = '{NAME}' AND name = 'token_passes'""")
    # The budget alone ends this epoch, at the update with which the other ended.
    forked(
        lineal,
        "repairs-again",
        UNMEASURED | {"rollouts.updates": 9, "rollouts.token_passes": int(spent["value"])},
    )
    apply_update = flow.apply_update

    def stopping(learner, number, *rest, last):
        if number == 2:
            raise InputError("Stopped.")
        apply_update(learner, number, *rest, last=last)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="Stopped"):
        patch.setattr(flow, "apply_update", stopping)
        run(name="repairs-again")
    assert lineal("replay", "repairs-again", "--json").json["mismatches"] == 0
    run(name="repairs-again")
    one, other = sql(f"""SELECT dataset_hash, content_hash
                         FROM experiment_rounds JOIN checkpoints c ON c.id = checkpoint_id
                         WHERE experiment IN ('{NAME}', 'repairs-again') AND round_number = 1""")
    assert one == other
    lineal("rollback", "repairs-again", "--to", 0)
    assert not any(row["on_head_branch"] for row in chains(sql, "repairs-again"))


def ends_in_the_answer(reply, answer):
    return last_box(reply) == answer


def test_own_problems_and_a_chat_diagnoser(smoke, lineal, sql, client, tmp_path, caplog):
    given = dial_problems("train", 20, 2, 5)
    records = [{"question": one.statement, "solution": one.solution} for one in given]
    (path := tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, records)))
    (copy := tmp_path / "copies").mkdir()
    (copy / "bare.jsonl").write_text(
        "\n".join(json.dumps({"problem": one.statement.upper()}) for one in given)
    )
    refused = []

    def diagnose(call):
        problem = next(one for one in given if one.statement in call.prompt)
        kept, _, steps = call.prompt.partition("KEPT")[2].partition("STEPS")
        refused[:] = refused or [call.prompt]
        if call.prompt in refused:
            return Fault(503)
        found = json.loads(
            diagnose_exactly(problem, kept.replace("(none)", ""), re.split(r"Step \d+: ", steps)[1:])
        )
        return json.dumps(found | {"reason": HOSTILE})

    settings = {
        "problems.train": [str(path)],
        "problems.checker": f"{__name__}:ends_in_the_answer",
        "prompts.diagnoser": "{problem} KEPT{kept}STEPS{steps}",
        "lora.rank": 2,
        "diagnoser.error_budget": 0.5,
        "rollouts.top_k": 20,
        "rollouts.updates": 1,
    }
    forked(lineal, "repairs-own", settings)
    assert "only generated problems" in lineal("run", "--name", "repairs-own", expect=2).stderr
    with StandIn(lambda call: Fault(503)) as server:
        chat = {"model": "judge", "base_url": server.url, "retries": 0, "concurrency": 1}
        flags = tiny.flags(
            {"diagnoser.kind": "chat", "runner.retries": 0}
            | {f"diagnoser.chat.{k}": v for k, v in chat.items()}
        )
        assert "503" in lineal("run", "--name", "repairs-own", *flags, expect=1).stderr
        assert chains(sql, "repairs-own") == []
        server.script = diagnose
        with caplog.at_level("INFO", "lineal"):
            lineal("run", "--name", "repairs-own")
    assert "unreachable: 1." in caplog.text and "of the wrong attempts fell back to OPSD" in caplog.text
    trained = chains(sql, "repairs-own")
    assert [row["taught_tokens"] for row in trained if row["ending"] == "error"] == [0]
    held_out = {row["problem"] for row in chains(sql, "repairs-own", "split = 'validation'")}
    assert len(held_out) == 4 and len(held_out | {row["problem"] for row in trained}) == 20
    assert lineal("replay", "repairs-own", "--json").json["mismatches"] == 0
    assert lineal("impact", "repairs-own", "--leaks", "--json").json["leaks"] == 0
    assert "divergence" not in lineal("status", "repairs-own", "--json").json["rounds"][-1]["metrics"]
    mended = next(row for row in trained if row["ending"] == "repaired")
    assert "STEPS" in lineal("why", "--chain", mended["chain_id"], "--json").json["segments"][0]["request"]
    page = client.get(f"/chains/{mended['chain_id']}").text
    assert "&lt;script&gt;" in page and HOSTILE not in page

    def used(*asked):
        uses = lineal("impact", "repairs-own", *asked, "--json").json["uses"]
        return [key for use in uses if use["table"] == "chains" for key in use["ids"]]

    assert (
        used("--source", path)
        == used("--source", copy)
        == [row["chain_id"] for row in trained if row["taught_tokens"]]
    )
    statement = given[int(mended["problem"].partition(":")[2]) - 1].statement
    assert used("--problem", mended["problem"]) == used("--phrase", statement.upper()) == [mended["chain_id"]]


@pytest.mark.parametrize(
    ("name", "role"), [("opsd", "reference"), ("grpo", "reward"), ("references", "imitation")]
)
def test_a_baseline_trains_and_replays_without_what_is_excluded(repaired, lineal, sql, name, role):
    [left_out] = chains(sql, NAME, f"chain_id = {repaired}")
    rollouts = {
        "rollouts.updates": 1,
        "rollouts.problems_per_update": 48,
        "rollouts.attempts": 1 + (name == "grpo"),
    }
    forked(
        lineal,
        own := f"repairs-{name}",
        UNMEASURED | rollouts | {"algorithm.name": name, "exclude.records": [left_out["problem"]]},
    )
    run(name=own)
    assert sql(
        f"SELECT DISTINCT role FROM spans JOIN chain_provenance USING (chain_id) WHERE experiment = '{own}'"
    ) == [{"role": role}]
    problems = {row["problem"] for row in chains(sql, own)}
    assert len(problems) == 47 and left_out["problem"] not in problems
    assert lineal("replay", own, "--json").json["mismatches"] == 0


def test_the_leak_check_finds_a_trained_problem_that_is_later_held_out(repaired, lineal, tmp_path):
    check = lineal("impact", NAME, "--leaks", "--json").json
    assert (check["evaluated"], check["leaks"]) == (16, 0)
    story = lineal("why", "--chain", repaired, "--json").json
    (path := tmp_path / "late.jsonl").write_text(
        json.dumps({"problem": story["statement"], "answer": story["answer"]})
    )
    lineal(
        "fork", NAME, "repairs-leak", *tiny.flags({"problems.validation": [str(path)], "rollouts.updates": 1})
    )
    run(name="repairs-leak", rounds=2)
    leaked = lineal("impact", "repairs-leak", "--leaks", "--json", expect=1).json["leaked"]
    assert [one["row_id"] for one in leaked if one["table"] == "chains"] == [repaired]


def test_a_dry_run_counts_the_work(lineal):
    found = lineal("run", "rcopd-smoke", "--dry-run", "--json").json["estimate"]
    assert (found["chains_per_epoch"], found["most_diagnoses_per_epoch"]) == (48, 48)
    assert found["devices"]["fits"] and found["devices"]["peak_gb"].keys() == {
        "warm_start",
        "sampling",
        "update",
    }


def test_a_recipe_that_cannot_run_says_what_it_lacks(lineal):
    assert "--problems" in lineal("run", "rcopd-paper", "--dry-run", expect=2).stderr
    with pytest.raises(InputError, match="needs a diagnoser"):
        flow.components(load_recipe("rcopd-smoke", {"diagnoser.kind": "chat"}), 1)
    with pytest.raises(InputError, match=r"rollouts\.attempts"):
        load_recipe("rcopd-smoke", {"algorithm.name": "grpo"})


def test_deleting_its_experiments_leaves_no_chain_and_no_problem(smoke):
    with database().connect() as connection:  # It is never committed.
        gone = set()
        for one in connection.exec_driver_sql(
            "SELECT * FROM experiments WHERE method = 'rcopd' ORDER BY id"
        ).all():
            gone |= delete_rows(connection, one).counts.keys()
        assert {"chains", "segments", "problems", "source_problems"} <= gone
        assert connection.exec_driver_sql("SELECT count(*) FROM problems").scalar() == 0
