"""What the default rules make of real commands."""

import pytest

from lineal.methods.depgpo.credit import assign_credit
from lineal.recipes.loading import load_recipe, revise_recipe
from tests.environments.terminal.making import play

NOTES = "; ".join(f"echo '# note {number}' >> out.txt" for number in range(4))


def sql(statement):
    return f"""python3 -c 'import sqlite3; sqlite3.connect("out.txt").executescript("{statement}")'"""


def add_key(key):
    edit = f'data = json.load(open("out.txt")) | dict({key}=1); json.dump(data, open("out.txt", "w"))'
    return f"python3 -c 'import json; {edit}'"


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([sql("CREATE TABLE t (a)"), sql("INSERT INTO t VALUES (1)"), "pwd"], [1, 1, 0]),
        (["tar cf out.txt /data", "tar rf out.txt /data/x7", "chmod 600 out.txt"], [1, 1, 1]),
        (["echo a | gzip > out.txt", "echo b | gzip >> out.txt", "echo c | gzip >> out.txt"], [1, 1, 1]),
        (["echo a > out.txt", "seq 1000 >> out.txt", "echo b >> out.txt", "sed -i 2,999d out.txt"], [1] * 4),
        (["seq 1000 > out.txt", "printf x | dd of=out.txt conv=notrunc"], [1, 1]),
        (["echo a | gzip > out.txt", "echo b | gzip >> out.txt", "echo c | gzip > out.txt"], [0, 0, 1]),
        (["echo a | gzip > out.txt", "truncate -s 0 out.txt", "echo b | gzip >> out.txt"], [0, 1, 1]),
        (["echo a | gzip > out.txt", "echo b | gzip > t", "mv t out.txt"], [0, 1, 1]),
        (["echo {} > out.txt", add_key("a"), add_key("b"), add_key("c")], [0, 1, 1, 1]),
        (["echo n=1 > out.txt", "sed -i s/1/4/ out.txt", "sed -i s/4/5/ out.txt"], [1, 0, 1]),
        (["printf 'a ' > out.txt", "printf b >> out.txt"], [1, 1]),
        (["echo n=1 > out.txt", "echo n=2 > out.txt"], [0, 1]),
    ],
)
def test_work_that_a_later_edit_builds_on_keeps_its_credit(tmp_path, steps, expected):
    evidence = play(tmp_path, steps, text_file_kb=1)[1].evidence
    assert list(assign_credit(evidence).step_credits) == expected


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (["echo fix > out.txt", NOTES, "pwd"], [1, 1, 0]),
        (["echo a > out.txt; echo fix > out.txt; seq 9 > /tmp/scratch", NOTES], [1, 1]),
        (["touch out.txt; ls", "echo fix >> out.txt", NOTES], [1, 1, 1]),
        (["cd /data", "; ".join(["cat x7/in.csv >> /app/out.txt"] * 4)], [0.5, 1]),
    ],
)
def test_more_commands_buy_no_credit(tmp_path, steps, expected):
    evidence = play(tmp_path, steps, instruction="Go.")[1].evidence
    assert list(assign_credit(evidence).step_credits) == expected


def test_a_needed_step_keeps_weight_where_it_has_the_least_credit(tmp_path):
    evidence = play(tmp_path, ["cd /data/x7", "cp in.csv /app/out.txt"])[1].evidence
    assert assign_credit(evidence).factors == pytest.approx([2 / 3, 4 / 3])


def test_only_the_papers_recipe_keeps_the_papers_rules():
    names = ("depgpo-smoke", "depgpo-quick", "depgpo-study", "depgpo-paper")
    assert [load_recipe(name).credit.rules for name in names] == ["extended"] * 3 + ["paper"]
    assert [load_recipe(name).algorithm.blame for name in names] == ["even"] * 3 + ["weighted"]


def test_a_recipe_that_was_stored_without_the_key_keeps_weighted_blame():
    stored = load_recipe("depgpo-smoke").model_dump(mode="json")
    del stored["algorithm"]["blame"]
    assert revise_recipe(stored).algorithm.blame == "weighted"
