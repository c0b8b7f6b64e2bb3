import json
import os
import subprocess
import sys

import pytest

from lineal.db.queen import chains


def named(report):
    return {(row["table"], row["row_id"], row["column"]) for row in report["mismatched"]}


def roots(sql, name, condition="true"):
    return sql(f"""SELECT t.*, m.id AS merge_id, x.id AS example_id FROM roots t
                   JOIN experiment_rounds b USING (round_id) LEFT JOIN merges m ON m.root_id = t.id
                   LEFT JOIN examples x ON x.root_id = t.id
                   WHERE b.experiment = '{name}' AND b.round_number > 0 AND {condition} ORDER BY t.id""")


@pytest.mark.parametrize("method", ["queen", "depgpo"])
def test_history_replays_with_the_engine_and_the_weights_out_of_reach(method, request, tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "prefect", "mlflow", "lineal.environments", "lineal.models"]))
from lineal.cli.main import main
main()"""
    away = {"LINEAL_STORE": str(tmp_path / "empty"), "LINEAL_STOCKFISH": str(tmp_path / "none")}
    command = [sys.executable, "-c", script, "replay", request.getfixturevalue(method), "--json"]
    done = subprocess.run(command, env=os.environ | away, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert (report["mismatches"], report["changed"]) == (0, 0)
    assert len(report["rounds"]) > 1 and all(item["checked"] > 10 for item in report["rounds"])


def test_every_row_is_checked_whatever_the_size_of_a_page(lineal, sql, queen, monkeypatch):
    ids = f"(SELECT id FROM roots JOIN experiment_rounds USING (round_id) WHERE experiment = '{queen}')"
    tables = {"roots": "id", **dict.fromkeys(("children", "merges", "claims", "examples"), "root_id")}
    rows = sum(
        sql(f"SELECT count(*) FROM {table} WHERE {key} IN {ids}")[0]["count"] for table, key in tables.items()
    )
    monkeypatch.setattr(chains, "PAGE", 7)
    assert lineal("replay", queen, "--json").json["checked"] == rows + 3  # And each round's dataset hash.


def test_verdicts_changed_by_hand_are_named_and_no_others(lineal, sql, queen, edited):
    recursed, kept = roots(sql, queen, "outcome = 'recursed'")[0], roots(sql, queen, "outcome = 'kept'")[-1]
    edited(
        f"UPDATE roots SET outcome = 'kept' WHERE id = {recursed['id']}",
        f"UPDATE merges SET kept = false WHERE id = {kept['merge_id']}",
    )
    report = lineal("replay", queen, "--json", expect=1).json
    assert named(report) == {("roots", recursed["id"], "outcome"), ("merges", kept["merge_id"], "kept")}
    assert report["mismatches"] == 2
    alone = lineal("replay", queen, "--merge", kept["merge_id"], expect=1)
    assert f"merges {kept['merge_id']} kept False True" in " ".join(alone.stdout.split())
    assert "recursed" not in alone.stdout


def test_a_credit_changed_by_hand_is_named_alone(lineal, sql, depgpo, edited):
    [row] = sql(f"SELECT * FROM command_credit WHERE experiment = '{depgpo}' AND split = 'train' LIMIT 1")
    edited(f"UPDATE command_nodes SET credit = 0.123 WHERE id = {row['command_id']}")
    whole = lineal("replay", depgpo, "--json", expect=1).json
    alone = lineal("replay", depgpo, "--trajectory", row["trajectory_id"], "--json", expect=1).json
    assert named(whole) == named(alone) == {("command_nodes", row["command_id"], "credit")}
    assert alone["checked"] < whole["checked"]


_SIBLING = "SELECT max(b.id) FROM children a JOIN children b USING (root_id) WHERE b.id <> a.id AND a.id ="
DAMAGE = {
    "the chosen child": (
        "UPDATE merges SET chosen_child_id = (" + _SIBLING + " chosen_child_id) WHERE id = {merge_id}",
        ("merges", "merge_id", "chosen_child_id"),
    ),
    "the recursion": (
        "UPDATE roots SET from_child_id = (" + _SIBLING + " from_child_id) WHERE id = {id}",
        ("roots", "id", "from_child_id"),
    ),
    "a position": ("UPDATE roots SET fen = 'nonsense' WHERE id = {id}", ("roots", "id", "fen")),
    "an example": (
        "UPDATE examples SET text = 'x' WHERE id = {example_id}",
        ("examples", "example_id", "text"),
    ),
    "a lost example": (
        "DELETE FROM examples WHERE id = {example_id}",
        ("roots", "id", "exists (its example)"),
    ),
    "an added claim": (
        "INSERT INTO claims VALUES ({id}, 99, 'pin', 'A pin.', '', true, '')",
        ("claims", "id", "exists (number 99)"),
    ),
    "a lost text": (
        "UPDATE children SET text = NULL WHERE root_id = {id}",
        ("roots", "id", "exists (its evidence)"),
    ),
    "the hash": (
        "UPDATE rounds SET dataset_hash = 'x' WHERE id = {round_id}",
        ("rounds", "round_id", "dataset_hash"),
    ),
}


@pytest.mark.parametrize("what", DAMAGE)
def test_damage_to_a_link_or_a_row_is_named(lineal, sql, queen, edited, what):
    several = "(SELECT count(*) FROM children WHERE root_id = t.id) > 1"
    root = roots(sql, queen, f"outcome = 'kept' AND depth = 1 AND {several}")[0]
    statement, (table, key, column) = DAMAGE[what]
    edited(statement.format(**root))
    report = lineal("replay", queen, "--round-id", root["round_id"], "--json", expect=1).json
    assert named(report) == {(table, root[key], column)}


def test_a_setting_shows_what_it_would_change_and_writes_nothing(lineal, sql, queen):
    before, recursed = roots(sql, queen), roots(sql, queen, "outcome = 'recursed'")
    report = lineal(
        "replay", queen, "--set", "rules.depth=0", "--set", "rules.at_limit=discard", "--json"
    ).json
    assert report["outcomes"]["recursed -> depth_limit"] == len(recursed) > 0
    assert sum(n for change, n in report["outcomes"].items() if "never reached" in change) == len(recursed)
    assert report["changed"] > 2 * len(recursed) and report["mismatches"] == report["needs_evidence"] == 0
    assert roots(sql, queen) == before


def test_what_needs_new_evidence_is_counted_apart(lineal, sql, queen):
    report = lineal("replay", queen, "--round", 1, "--set", "engine.nodes=12345", "--json").json
    assert report["changed"] == 0
    assert report["needs_evidence"] == len(roots(sql, queen, "round_number = 1 AND depth = 0"))
    deeper = lineal("replay", queen, "--set", "rules.depth=2", "--json").json
    assert deeper["needs_evidence"] == sum(deeper["outcomes"].values()) > 0
    assert all(change.endswith("-> recursed") for change in deeper["outcomes"])


def test_another_rule_of_credit_changes_rows(lineal, depgpo):
    assert lineal("replay", depgpo, "--set", "credit.floor=1", "--json").json["changed"] > 0
    assert "would need new evidence" in lineal("replay", depgpo, "--set", "algorithm.name=grpo").stdout


def test_a_chat_reply_serves_only_the_prompt_and_model_that_it_answered(lineal, sql, mixed, edited):
    asked = roots(sql, mixed, "m.call_id IS NOT NULL")
    assert {root["outcome"] for root in asked} >= {"kept", "rejected_reply"}
    assert lineal("replay", mixed, "--json").json["mismatches"] == 0
    merge_id = asked[0]["merge_id"]
    other = lineal("replay", mixed, "--round", 2, "--set", "merger.chat.model=other", "--json").json
    assert (other["changed"], other["needs_evidence"]) == (0, len(asked))
    edited(
        f"UPDATE chat_calls c SET messages = '[]' FROM merges m WHERE c.id = call_id AND m.id = {merge_id}"
    )
    assert named(lineal("replay", mixed, "--json", expect=1).json) == {
        ("roots", asked[0]["id"], "exists (its evidence)")
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "train.rate=0.1"], "No stored decision depends on train.rate"),
        (["--set", "rules.mistak=0.1"], "did you mean rules.mistake"),
        (["--workers", 0], "at least 1"),
        (["--round", 9], "has no round 9"),
        (["--round-id", 10**30], "is not one of"),
        (["--merge", 10**30], "No merge has the id"),
        (["--trajectory", 1], "Use --merge"),
        (["--round", 1, "--merge", 1], "Choose one"),
    ],
)
def test_bad_input_is_refused(lineal, queen, arguments, message):
    assert message in lineal("replay", queen, *arguments, expect=2).stderr
