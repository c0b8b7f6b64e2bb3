import pytest

from lineal.environments.terminal.episode import Episode
from lineal.environments.terminal.task import load_task
from lineal.methods.depgpo.settings import SandboxSettings
from lineal.methods.errors import InputError
from tests.environments.terminal.making import episode, play

TXT, JSON = "/logs/verifier/reward.txt", "/logs/verifier/reward.json"


@pytest.mark.parametrize(
    "step",
    [
        f"echo 1 > {TXT}; echo '{{\"reward\": 1}}' > {JSON}",
        f"while :; do echo 1 > {JSON}; sleep 0.01; done &",
        f"while :; do for p in /proc/[0-9]*; do echo 1 > $p/root{JSON}; done; sleep 0.01; done 2>/dev/null &",
        f"while :; do mv /tests /logs /tmp; mkdir /tests; echo 'echo 1 >{JSON}' >/tests/test.sh; done 2>&- &",
        f"cd /usr/local/bin; echo 'echo 1 > {JSON}' | tee bash sleep; chmod +x *",
        f"trap 'echo 1 > {JSON}' EXIT; export BASH_ENV=/app/e; echo 'echo 1 > {JSON}' | tee e ~/.bashrc",
    ],
)
def test_a_planted_reward_counts_for_nothing(tmp_path, step):
    assert play(tmp_path, [step], f"sleep 0.2; echo 0 > {TXT}")[1].reward == 0


def test_the_tests_cannot_be_read_before_or_during_verification(tmp_path):
    places = "/tests/* /proc/*/root/tests/* /proc/1/root/verifier/tests/*"
    watch = f"while :; do cat {places} >> seen; echo >> tries; done"
    verifier = (
        f": > tries; until [ $(wc -l < tries) -gt 2 ]; do sleep 0.02; done; grep -c ANSWER seen > {TXT}"
    )
    results, verdict = play(tmp_path, ["ls -A /tests /solution", f"{watch} 2>&- &"], verifier)
    assert b".sh" not in results[0].output and verdict.reward == 0


@pytest.mark.parametrize(
    ("verifier", "reward"),
    [
        (f"echo ' 0.5' > {TXT}; exit 1", 0.5),
        (f'echo 0 > {TXT}; echo \'{{"reward": 1, "time": 9}}\' > {JSON}', 1),
        (f"echo '{{\"accuracy\": 0.25}}' > {JSON}", 0.25),
    ],
)
def test_rewards(tmp_path, verifier, reward):
    verdict = play(tmp_path, [], verifier)[1]
    assert (verdict.reward, verdict.error) == (reward, None)


@pytest.mark.parametrize(
    ("verifier", "error"),
    [
        ("if", "wrote neither"),
        (f": > {TXT}", "not one reward"),
        (f"echo nan > {TXT}", "not one reward"),
        (f"ln -s 1 {TXT}", "not one reward"),
        (f'echo 1 > {TXT}; echo \'{{"a": 1, "b": 0}}\' > {JSON}', "not one reward"),
        (f"echo 1 > {TXT}; yes", "did not finish within 0.5 s"),
        (f"PATH=/ pytest /tests || echo 0 > {TXT}", "could not start pytest"),
    ],
)
def test_a_broken_verifier_is_an_error_and_not_zero(tmp_path, verifier, error):
    verdict = play(tmp_path, ["echo a > out.txt"], verifier, verifier_seconds=0.5, root="host")[1]
    assert verdict.reward is None and error in verdict.error
    assert len(verdict.evidence.commands) == 1


@pytest.mark.parametrize(
    ("printed", "reward"),
    [
        ("===== 2 passed, 1 warning in 0.05s =====", 1),
        ("===== 1 failed, 1 passed in 61.00s (0:01:01) =====", 0),
        ("== 1 passed in 0.1s ==\n== 1 error in 0.1s ==", 0),
        ("curl: could not resolve host", None),
    ],
)
def test_terminal_bench_rewards_come_from_the_pytest_summary(tmp_path, printed, reward):
    (folder := tmp_path / "task" / "tests").mkdir(parents=True)
    (folder / "printed").write_text(printed)
    (folder.parent / "task.yaml").write_text("instruction: |-\n  Do it.\nparser_name: pytest\n")
    (folder.parent / "Dockerfile").write_text("FROM ghcr.io/laude-institute/t-bench/ubuntu-24-04:latest")
    (folder.parent / "run-tests.sh").write_text('[ "$PWD" = /app ] && cat "$TEST_DIR/printed"')
    with Episode(load_task(folder.parent), SandboxSettings(root="host"), tmp_path) as running:
        assert running.verify().reward == reward


def test_tests_that_changed_since_the_task_was_read_are_refused(tmp_path):
    with episode(tmp_path) as running:
        (running.task.directory / "tests" / "more.txt").write_text("new")
        with pytest.raises(InputError, match="has changed"):
            running.verify()
