"""Who may write to an experiment, and what a changed recipe or file means."""

import pytest
from sqlalchemy import text

from lineal.db.locks import EXPERIMENT_LOCKS
from lineal.flows.run import run
from lineal.lineage.fork import fork
from lineal.lineage.rollback import rollback
from lineal.methods.errors import InputError, RunError
from lineal.workspace.database import database
from tests.toy import Toy


@pytest.fixture
def toy(tmp_path):
    return Toy(tmp_path)


@pytest.fixture
def events(toy, sql):
    query = """SELECT detail FROM events v JOIN experiments e ON e.id = experiment_id
               WHERE name = '{}' AND kind = '{}'"""
    return lambda kind: [row["detail"] for row in sql(query.format(toy.name, kind))]


def stop_in_round(toy, number, **overrides):
    with toy.signal("fail"), pytest.raises(RunError, match="told to fail"):
        toy.run(number, **overrides)


def test_one_writer_proceeds_and_the_others_are_told_who_it_is(toy, tmp_path, lineal):
    toy.run(0)
    with toy.held(1) as first:
        for command in (("run", toy.recipe), ("rollback", toy.name, "--to", 0)):
            message = lineal(*command, expect=1).stderr
            assert "is held by a run" in message and f"pid {first.pid}," in message
        assert Toy(tmp_path).run(1).head.number == 1
    assert first.returncode == 0
    status = lineal("status", toy.name, "--json").json
    assert [one["state"] for one in status["rounds"]] == ["done", "done"] and status["held_by"] is None


def test_a_run_that_lost_its_lock_stores_nothing_more(toy, lineal):
    toy.run(0)
    with toy.held(1) as first:
        with database().begin() as connection:
            cut = """SELECT pg_terminate_backend(pid) FROM pg_locks JOIN experiments e ON objid = e.id
                     WHERE classid = :key AND e.name = :name"""
            assert connection.scalar(text(cut), {"key": EXPERIMENT_LOCKS, "name": toy.name})
        lineal("rollback", toy.name, "--discard")
        (toy.signals / "hold").unlink()
        assert "lost the experiment" in first.stderr.read()
        (toy.signals / "hold").touch()
    status = lineal("status", toy.name, "--json").json
    assert first.returncode == 1 and status["head"]["number"] == 0
    assert [one["state"] for one in status["other_rounds"]] == ["abandoned"]


def test_a_changed_recipe_is_recorded_between_rounds_and_refused_within_one(toy, events):
    toy.run(0)
    with pytest.raises(InputError, match="Round 0 has settled size"):
        toy.run(1, size=5)
    stop_in_round(toy, 1, score=0.6)
    assert events("recipe_changed") == ["score: 0.5 -> 0.6"]
    with pytest.raises(InputError, match=r"score: 0\.6 -> 0\.7.*--discard"):
        toy.run(1, score=0.7)
    last = toy.run(1, runner__retries=5).rounds[-1]
    assert (last.state, last.attempt) == ("done", 1) and last.metrics["score"].value > 0.6


def test_a_changed_file_is_recorded_or_refused_and_a_moved_one_is_fine(toy, tmp_path, events):
    path = tmp_path / "input.txt"
    path.write_text("first")
    toy.run(0, inputs=[str(path)])
    path.write_text("second")
    stop_in_round(toy, 1)
    [change] = events("components_changed")
    assert "input.txt" in change
    path.write_text("third")
    with pytest.raises(InputError, match="its input has changed"):
        toy.run(1)
    path.write_text("second")
    moved = path.rename(tmp_path / "moved.txt")
    status = run(name=toy.name, rounds=2, files={"positions": [moved]})
    assert [one.attempt for one in status.rounds] == [1, 1, 1] and events("components_changed") == [change]


def test_a_fork_that_is_rolled_back_past_its_fork_point_samples_anew(toy):
    inherited, name = toy.run(1).rounds[-1], f"{toy.name}-fork"
    fork(toy.name, name)
    rollback(name, to=0)
    again = run(name=name, rounds=1).rounds[-1]
    assert again.attempt == 2 and again.dataset_hash != inherited.dataset_hash
