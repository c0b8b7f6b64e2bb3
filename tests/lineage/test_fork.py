import pytest

from tests.tiny import flags


def ids(status):
    return [item["id"] for item in status["rounds"]]


def test_a_fork_shares_its_ancestors_and_goes_its_own_way(lineal, sql, queen, mixed):
    parent, child = (lineal("status", name, "--json").json for name in (queen, mixed))
    assert ids(child)[:2] == ids(parent)[:2] and ids(child)[2] != ids(parent)[2]
    assert [item["inherited"] for item in child["rounds"]] == [True, True, False]
    [made] = sql(f"SELECT * FROM checkpoint_lineage WHERE experiment = '{mixed}'")
    assert made["parent_id"] == parent["rounds"][1]["checkpoint_id"]
    [event] = sql(f"""SELECT v.* FROM events v JOIN experiments e ON e.id = experiment_id
                      WHERE e.name = '{mixed}' AND kind = 'forked'""")
    assert event["round_id"] == ids(parent)[1] and "merger.kind: 'template' -> 'chat'" in event["detail"]


def test_a_forks_settings_outlast_a_run_that_names_the_recipe_again(lineal, queen):
    lineal("fork", queen, "strict", "--at", 0, "--set", "rules.mistake=0.05")
    planned = lineal("run", "queen-smoke", "--name", "strict", "--dry-run", "--json").json
    assert planned["rounds"] == [1]
    assert (planned["recipe"]["rules"]["mistake"], planned["recipe"]["round"]["roots"]) == (0.05, 24)
    compared = lineal("compare", f"{queen}@0", "strict", "--json").json
    assert compared["recipe"] == [{"key": "rules.mistake", "a": 0.1, "b": 0.05}]
    assert compared["metrics"][0]["verdict"] == "identical"


def test_a_comparison_names_what_differs_and_pairs_the_results(lineal, sql, queen, mixed):
    found = lineal("compare", queen, mixed, "--json").json
    assert found["shared_round"] == 1
    assert {"key": "merger.kind", "a": "template", "b": "chat"} in found["recipe"]
    assert "games" in [item["key"] for item in found["components"]]
    headline, by_name = found["metrics"][0], {metric["name"]: metric for metric in found["metrics"]}
    assert (headline["name"], headline["difference"]["count"]) == ("no_mistake", 12)
    assert headline["difference"]["value"] == pytest.approx(headline["b"]["value"] - headline["a"]["value"])
    assert by_name["examples"]["verdict"] == "not paired"
    assert "They part after round 1" in lineal("compare", queen, mixed).stdout


def test_what_cannot_be_compared_is_refused(lineal, queen, depgpo):
    assert "share no metric" in lineal("compare", queen, depgpo, expect=2).stderr
    assert "No round ended with Expert" in lineal("compare", f"{queen}@Expert", queen, expect=2).stderr
    assert "confidence" in lineal("compare", queen, queen, "--confidence", 95, expect=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["refused", *flags({"decoder.width": 64})], "settled decoder.width"),
        (["refused", *flags({"method": "depgpo"})], "settled method"),
        (["refused", "--set", "rules.mistake=7"], "rules.mistake"),
        (["refused", "--at", 9], "has no round 9"),
        (["refused", "--at", 0, "--at-id", 1], "not both"),
        (["refused", "--exclude-game", "unheard-of"], "Nothing that rounds 0 to 2 trained on matches"),
        (["refused", "--exclude-source", "generated KPvK", "--at", 1], "would inherit it"),
        (["../refused"], "cannot name an experiment"),
        (["queen"], "already"),
    ],
)
def test_a_bad_fork_is_refused_and_leaves_nothing(lineal, sql, queen, arguments, message):
    before = sql("SELECT * FROM experiments ORDER BY id")
    assert message in lineal("fork", queen, *arguments, expect=2).stderr
    assert sql("SELECT * FROM experiments ORDER BY id") == before
