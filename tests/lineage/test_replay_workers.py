import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest
from sqlalchemy import text

from lineal.db.depgpo import listings
from lineal.db.queen import chains
from lineal.db.rounds import round_on_branch
from lineal.lineage import replay_workers
from lineal.lineage.method import LISTED, Replayed
from lineal.lineage.queen.replay import QueenReplayer
from lineal.lineage.replay import replay
from lineal.methods.queen.merger import template_merger
from lineal.workspace.database import database, reading

SCRIPT = """
import sys, time, lineal
from lineal.db.queen import chains
from lineal.lineage import replay_workers
print("The script runs.", flush=True)
chains.PAGE = 3
replay_workers.ALONE_SECONDS = 0
lineal.replay(sys.argv[1], round_number=1, overrides={"merger.kind": "stuck:merge"}, workers=2)
"""
ADJUSTABLE = """
from lineal.methods.queen.merger import template_merger
CHANGES = {}
def merge(board, children, settings):
    return template_merger(board, children, settings.model_copy(update=CHANGES))
"""
STUCK = """
import os, sys, time
from lineal.methods.queen.merger import template_merger
def merge(*given):
    if sys.argv == ["-c"]:
        os.write(1, b"%d\\n" % os.getpid())
        time.sleep(400)
    return template_merger(*given)
"""


@pytest.fixture
def answered(monkeypatch):
    """Makes a small replay start workers. It lists the process that answered each part."""
    monkeypatch.setattr(replay_workers, "ALONE_SECONDS", 0)
    monkeypatch.setattr(chains, "PAGE", 3)
    monkeypatch.setattr(listings, "GROUPS_AT_ONCE", 1)
    pids = []
    take = replay_workers._Worker.take

    def noted(worker):
        report = take(worker)
        pids.append(worker._process.pid)
        return report

    monkeypatch.setattr(replay_workers._Worker, "take", noted)
    return pids


@pytest.mark.parametrize(
    ("method", "overrides"), [("queen", {"rules.depth": 0}), ("depgpo", {"credit.floor": 1})]
)
def test_workers_give_the_same_report_in_the_same_order(method, overrides, request, answered):
    name = request.getfixturevalue(method)
    alone = replay(name, overrides=overrides, workers=1)
    assert alone.changed > 1
    assert not answered
    assert replay(name, overrides=overrides, workers=2) == alone
    assert len(set(answered)) == 2
    assert not any(map(psutil.pid_exists, answered))


def test_workers_do_not_see_what_was_committed_after_the_replay_began(queen, answered, monkeypatch):
    change = """UPDATE roots SET reason = {} WHERE round_id IN
                (SELECT round_id FROM experiment_rounds WHERE experiment = :name AND round_number = 1)"""
    export = replay_workers.export_snapshot

    def commit(reason):
        with database().begin() as connection:
            assert connection.execute(text(change.format(reason)), {"name": queen}).rowcount

    def edit_and_export(connection):
        commit("'x' || reason")
        return export(connection)

    monkeypatch.setattr(replay_workers, "export_snapshot", edit_and_export)
    try:
        assert replay(queen, round_number=1, workers=2).mismatches == 0
        assert answered
        assert replay(queen, round_number=1, workers=1).mismatches > 0
    finally:
        commit("regexp_replace(reason, '^x', '')")


def test_a_rule_that_no_worker_can_import_is_replayed_all_the_same(queen, answered, monkeypatch, caplog):
    def terse(board, children, settings):
        return template_merger(board, children, settings.model_copy(update={"sentences": 0}))

    monkeypatch.setattr(sys.modules["__main__"], "terse", terse, raising=False)  # As in a notebook.
    overrides = {"merger.kind": "__main__:terse"}
    alone = replay(queen, round_number=1, overrides=overrides, workers=1)
    assert replay(queen, round_number=1, overrides=overrides, workers=2) == alone
    assert alone.changed > 0
    assert "goes on in one process" in caplog.text
    assert "'__main__:terse' cannot be loaded" in caplog.text


def test_a_rule_that_was_changed_in_memory_is_not_left_to_workers(queen, answered, monkeypatch, tmp_path):
    (tmp_path / "adjustable.py").write_text(ADJUSTABLE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(replay_workers, "usable_cores", lambda: 2)
    overrides = {"merger.kind": "adjustable:merge"}
    as_in_the_file = replay(queen, round_number=1, overrides=overrides, workers=1)
    monkeypatch.setattr("adjustable.CHANGES", {"sentences": 0})
    alone = replay(queen, round_number=1, overrides=overrides, workers=1)
    assert alone != as_in_the_file
    assert replay(queen, round_number=1, overrides=overrides) == alone
    assert answered  # The round's own recipe names no such rule.


def test_a_larger_round_gets_more_workers_than_the_one_that_started_them(queen, answered):
    with reading() as connection, closing(replay_workers.ReplayWorkers(connection, 3)) as workers:
        stored = round_on_branch(connection, queen, 1)
        replayer = QueenReplayer(connection, stored, stored.recipe)
        for parts, processes in ((3, 2), (4, 3)):
            assert len([*workers.reports(replayer, replayer.parts()[:parts], stored, {})]) == parts
            assert len(set(answered)) == processes


@pytest.mark.parametrize(("quota", "cores"), [("250000 100000\n", 3), ("max 100000\n", 64), (None, 64)])
def test_a_containers_quota_limits_the_workers(quota, cores, monkeypatch, tmp_path):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(replay_workers, "CPU_QUOTA", tmp_path / "cpu.max")
    if quota:
        (tmp_path / "cpu.max").write_text(quota)
    assert replay_workers.usable_cores() == cores


def test_no_part_is_lost_with_a_worker(queen, answered, monkeypatch):
    give = replay_workers._Worker.give

    def kill_and_give(worker, *job):
        if len(answered) == 2:
            worker._process.kill()
            worker._process.wait()
        give(worker, *job)

    monkeypatch.setattr(replay_workers._Worker, "give", kill_and_give)
    monkeypatch.setattr(replay_workers, "_AHEAD", 1)
    assert replay(queen, workers=2) == replay(queen, workers=1)
    assert len(answered) in (2, 3)


def test_a_script_needs_no_main_guard_and_its_busy_workers_end_with_it(queen, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "stuck.py").write_text(STUCK)
    command = [sys.executable, tmp_path / "script.py", queen]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
        try:
            assert script.stdout.readline() == "The script runs.\n"
            assert int(script.stdout.readline()) in [one.pid for one in psutil.Process(script.pid).children()]
        finally:
            script.kill()
        began = time.monotonic()
        assert "script" not in script.stdout.read()  # This returns once the workers have ended too.
        assert time.monotonic() - began < 100


def test_a_small_replay_starts_no_worker(queen, monkeypatch):
    monkeypatch.setattr(replay_workers, "ALONE_SECONDS", 300)
    monkeypatch.setattr(chains, "PAGE", 3)
    monkeypatch.delattr(replay_workers, "_Worker")
    assert replay(queen, round_number=1, workers=2).checked > 10


def test_the_reports_of_parts_add_up_to_that_of_the_whole():
    whole = Replayed()
    summed = Replayed()
    for first in range(0, 1500, 300):
        part = Replayed()
        for report in (whole, part):
            for row in range(first, first + 300):
                report.compare("t", row, {"a": 0, "b": 0.1}, {"a": row % 7, "b": 0.1 + 1e-12})
                report.outcomes[f"case {row // 400}"] += 1
            report.needs_evidence += 2
        summed.add(part)
    assert summed == whole
    assert whole.differing > len(whole.differences) == LISTED
