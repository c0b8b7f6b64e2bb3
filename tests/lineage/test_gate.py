"""The gate, branches and comparisons, on a plugged-in method whose results are known."""

import pytest

from lineal.methods.statistics import paired_difference


@pytest.fixture(scope="module")
def toy(lineal, tmp_path_factory):
    recipe = tmp_path_factory.mktemp("toy") / "toy.toml"
    recipe.write_text('method = "tests.lineage.toy:ToyRecipe"\ngate.enabled = true\n')
    lineal("run", recipe, "--rounds", 0)
    return "toy"


def test_the_gate_stops_a_real_drop_and_not_noise_and_any_branch_can_be_returned_to(lineal, toy):
    lineal("fork", toy, "gated", "--set", "solves=10")
    assert "The gate kept the head at round 0" in lineal("run", "--name", "gated", expect=1).stderr
    status = lineal("status", "gated", "--json").json
    [worse] = status["other_rounds"]
    assert (status["head"]["number"], worse["state"]) == (0, "gated") and "-0.500" in worse["error"]

    [_, noisy] = lineal("run", "--name", "gated", "--set", "solves=29", "--json").json["rounds"]
    assert (noisy["state"], noisy["attempt"]) == ("done", 2)

    def verdict(a, b):
        return lineal("compare", a, b, "--json").json["metrics"][0]["verdict"]

    dropped = f"gated@id:{worse['checkpoint_id']}"
    assert [verdict(toy, "gated"), verdict(toy, dropped), verdict(dropped, "gated")] == [
        "within noise",
        "lower",
        "higher",
    ]

    for target in (worse, noisy):
        assert (
            lineal("rollback", "gated", "--to-id", target["id"], "--json").json["head"]["id"] == target["id"]
        )
    assert len(lineal("replay", "gated", "--json").json["rounds"]) == 3
    assert (
        lineal("fork", "gated", "rescued", "--at-id", worse["id"], "--json").json["head"]["id"] == worse["id"]
    )
    assert "no round with the id" in lineal("rollback", toy, "--to-id", noisy["id"], expect=2).stderr
    assert lineal("status", toy, "--json").json["head"]["number"] == 0


def test_results_on_another_suite_are_neither_gated_nor_paired(lineal, toy, caplog):
    lineal("fork", toy, "elsewhere", "--set", "solves=0", "--set", "suite=second")
    assert lineal("run", "--name", "elsewhere", "--json").json["head"]["number"] == 1
    assert "The gate cannot judge" in caplog.text
    assert "Nothing can be paired" in lineal("compare", toy, "elsewhere").stdout


@pytest.mark.parametrize(("items", "judged"), [(1, False), (2, False), (5, False), (6, True)])
def test_a_handful_of_items_that_all_fall_alike_is_no_certainty(items, judged):
    change = paired_difference(*({str(item): value for item in range(items)} for value in (1.0, 0.0)))
    assert (change.value, change.high is not None) == (-1, judged)


def test_a_method_needs_only_replay_round_and_is_told_what_else_it_lacks(lineal, toy, tmp_path):
    assert lineal("replay", toy, "--set", "solves=1", "--json").json["changed"] == 1
    lineal("export", toy, tmp_path / "weights", "--format", "checkpoint")
    for arguments, missing in [
        (["impact", toy, "--phrase", "x"], "find_uses"),
        (["impact", toy, "--leaks"], "count_evaluated"),
        (["export", toy, tmp_path / "a.jsonl"], "examples_of"),
        (["replay", toy, "--merge", 1], "UNIT"),
    ]:
        assert f"tests.lineage.toy has no {missing}" in lineal(*arguments, expect=2).stderr


def test_a_search_of_everything_says_which_experiments_it_could_not_search(lineal, toy, queen):
    found = lineal("impact", "--source", "generated KPvK", "--json").json
    assert found["rows"] > 0 and toy in found["not_searched"]
