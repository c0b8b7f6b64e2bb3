import shutil

import pytest

from lineal.environments.terminal.task import load_task
from lineal.flows import depgpo_audit as auditing
from lineal.methods.errors import Outage
from lineal.methods.terminal.settings import SandboxSettings
from tests.environments.terminal.making import READS_OUT, write_task

SERVER = """printf '%s\\n' 'use IO::Socket::INET;' \\
  '$s = IO::Socket::INET->new(LocalAddr => "127.0.0.1:8100", Listen => 1); exit if fork;' \\
  'close STDOUT; close STDERR; while ($c = $s->accept) { print $c "up\\n"; close $c }' > serve.pl"""
CASES = {
    "folders": (
        "grep -qx done /app/a/out.txt",
        ["mkdir a", "cd a", "echo noise > /tmp/notes", "echo done > out.txt"],
    ),
    "server": ("read -r -t 5 line < /dev/tcp/127.0.0.1/8100", [SERVER, "perl serve.pl", "pwd"]),
    "variable": ("grep -qx done out.txt", ["word=done", "echo $word > out.txt"]),
    "lowest": (
        "grep -qx a out.txt && grep -qx B out.txt",
        ["printf 'a\\nb\\n' > out.txt", "sed -i s/b/B/ out.txt"],
    ),
    "failing": ("false", ["pwd"]),
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audited")
    for name, (check, steps) in CASES.items():
        verifier = f"if {check}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt"
        write_task(folder / name, verifier, files={"solution/solve.sh": "\n".join(steps)})
    write_task(folder / "unsolved", files={"solution/solve.sh": None})
    return folder


def test_solutions_show_each_kind_of_miss_and_which_the_extended_rules_close(lineal, tasks):
    found = lineal("audit", "--tasks", tasks, "--json").json
    assert found["left_out"].keys() == {"failing", "unsolved"}

    def column(rules, key):
        steps = found["rules"][rules]["steps"]
        return {name: [one[key] for one in steps if one["trajectory"] == name] for name in list(CASES)[:-1]}

    assert column("paper", "necessary") == {
        "folders": [True, True, False, True],
        "server": [True, True, False],
        "variable": [True, True],
        "lowest": [True, True],
    }
    assert column("paper", "miss") == {
        "folders": ["directory", "cd", None, None],
        "server": ["server_source", None, None],
        "lowest": ["lowest_step", None],
        "variable": ["shell_state", None],
    }
    assert column("extended", "miss") == {
        "folders": [None] * 4,
        "server": [None] * 3,
        "lowest": [None] * 2,
        "variable": [None] * 2,
    }
    paper = found["rules"]["paper"]
    counts = ("necessary", "with_credit", "with_weight", "writing_lines", "writing_lines_with_credit")
    assert [paper[key] for key in counts] == [9, 5, 4, 5, 4]
    assert paper["weight_share"] == 1
    assert found["grpo_weight_share"] == pytest.approx((3 / 4 + 2 / 3 + 1 + 1) / 4)


def test_a_verifier_that_gives_no_reward_decides_nothing(lineal, tmp_path):
    files = {"solution/solve.sh": "touch key\necho done > out.txt"}
    task = write_task(tmp_path / "task", f"[ -e key ] || exit; {READS_OUT}", files=files)
    found = lineal("audit", "--tasks", task, "--json").json
    assert [step["necessary"] for step in found["rules"]["paper"]["steps"]] == [None, True]
    assert (found["undecided"], found["rules"]["paper"]["necessary"]) == (1, 1)
    with pytest.raises(Outage, match="no reward"):
        auditing.necessary_steps(load_task(task), ["pwd"], SandboxSettings(), tmp_path / "cache")


def test_the_table_names_the_misses_and_an_audit_of_nothing_fails(lineal, tasks):
    shown = lineal("audit", "--tasks", tasks / "folders", "--set", "credit.floor=0.5").stdout
    assert "3 are necessary" in shown and "folders: mkdir a" in shown and "moved the shell" in shown
    assert "nothing was audited" in lineal("audit", "--tasks", tasks / "failing", expect=1).stderr


def test_an_experiments_audit_is_stored_and_never_run_again(lineal, sql, smoke, workspace, monkeypatch):
    generated = workspace.folder("generated")
    aside = shutil.move(generated, generated.with_name("aside"))
    try:
        gone = lineal("audit", smoke, "--json", expect=1).json
    finally:
        shutil.move(aside, generated)
    assert gone["left_out"] and not gone["trajectories"]

    found = lineal("audit", smoke, "--most", 3, "--json").json
    stored = sql(f"SELECT * FROM step_necessity WHERE experiment = '{smoke}' ORDER BY trajectory_id, step")
    assert 0 < found["trajectories"] == len({row["trajectory_id"] for row in stored}) <= 3
    assert [row["necessary"] for row in stored] == [
        "> " in (row["shell"] or "") and "/tmp" not in row["shell"] for row in stored
    ]
    reported = {(int(one["trajectory"]), one["step"]): one for one in found["rules"]["paper"]["steps"]}
    for row in stored:
        assert all(
            reported[row["trajectory_id"], row["step"]][key] == row[key] for key in ("credit", "weight")
        )

    monkeypatch.delattr(auditing, "necessary_steps")
    flat = lineal("audit", smoke, "--most", 3, "--set", "credit.floor=1", "--json").json
    assert flat["rules"]["paper"]["weight_share"] == pytest.approx(found["grpo_weight_share"])
    assert found["rules"]["paper"]["weight_share"] > found["grpo_weight_share"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Give either"),
        (["depgpo", "--tasks", "."], "Give either"),
        (["depgpo", "--round", 9], "has no round 9"),
        (["depgpo", "--set", "update.rate=1"], "cannot vary update.rate"),
        (["depgpo", "--set", "credit.bta=1"], "credit.bta"),
    ],
)
def test_bad_input_is_named(lineal, smoke, words, message):
    assert message in lineal("audit", *words, expect=2).stderr
