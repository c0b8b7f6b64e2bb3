import os
import sys
import time

import psutil
import pytest
from prefect import get_client, tags
from prefect.client.schemas.filters import TaskRunFilter

from lineal.flows import shards
from lineal.methods.errors import InputError, Outage, RunError
from tests.flows.toy_shards import stored, toy_round, toy_stage


def test_a_shard_that_runs_twice_is_no_fault_and_is_stored_once(sql, tmp_path):
    with toy_round(retries=0) as (claim, in_flow):
        in_flow(lambda: toy_stage(claim, "a", 3, tmp_path, {1: ["twice"]}))
    assert stored(sql, claim, "a") == ([0, 1, 2], {os.getpid()})


def test_prefect_tries_outages_again_within_the_budget(sql, tmp_path):
    with toy_round(retries=1) as (claim, in_flow):
        with tags(f"{claim.round_id}-a"):
            in_flow(lambda: toy_stage(claim, "a", 3, tmp_path, {1: ["outage"]}))
        assert sorted(run.run_count for run in completed_in_prefect(claim, "a", 3)) == [1, 1, 2]
        with pytest.raises(InputError, match="has changed"):
            in_flow(lambda: toy_stage(claim, "c", 1, tmp_path, {0: ["bad input"]}))
        with pytest.raises(Outage, match="engine is away"):
            in_flow(lambda: toy_stage(claim, "b", 3, tmp_path, {1: ["outage"] * 2}))
    assert stored(sql, claim, "a")[0] == [0, 1, 2]
    assert stored(sql, claim, "b")[0] == [0]
    assert len(list(tmp_path.glob("a-0-*"))) == 1


def completed_in_prefect(claim, stage, expected):
    """Task runs reach the server as events, a little late."""
    tagged = TaskRunFilter(
        tags={"all_": [f"{claim.round_id}-{stage}"]}, state={"type": {"any_": ["COMPLETED"]}}
    )
    with get_client(sync_client=True) as client:
        for _ in range(300):
            if len(found := client.read_task_runs(task_run_filter=tagged)) >= expected:
                break
            time.sleep(0.1)
    return found


def test_local_processes_last_across_stages_and_survive_a_death(sql, tmp_path, monkeypatch):
    def stages():
        toy_stage(claim, "a", 4, tmp_path, {1: ["dies"]})
        assert len(list(tmp_path.glob("a-*"))) == 5  # Only the shard whose worker died ran again.
        toy_stage(claim, "b", 6, tmp_path, {0: ["outage"], 2: ["twice"]})
        with tags(f"{claim.round_id}-c"):
            toy_stage(claim, "c", 6, tmp_path)
        with pytest.raises(InputError, match="has changed"):
            toy_stage(claim, "d", 1, tmp_path, {0: ["bad input"]})
        monkeypatch.setattr(shards, "MOST_LOSSES", 1)
        with pytest.raises(RunError, match="Shard 0 of 'e' was lost"):
            toy_stage(claim, "e", 1, tmp_path, {0: ["dies"]})

    with toy_round(workers=2) as (claim, in_flow):
        in_flow(stages)
        assert len(completed_in_prefect(claim, "c", 6)) == 6
    assert not any("create_app" in " ".join(child.cmdline()) for child in psutil.Process().children())
    (first, _), (second, before), (third, after) = (stored(sql, claim, stage) for stage in "abc")
    assert (first, second, third) == ([*range(4)], [*range(6)], [*range(6)])
    assert len(before | after) <= 2 and os.getpid() not in before | after
    assert not any(map(psutil.pid_exists, before | after))
    retried = sql(f"SELECT detail FROM events WHERE kind = 'retried' AND round_id = {claim.round_id}")
    assert retried == [{"detail": "toy-shard: The engine is away."}]


def test_ray_without_its_extra_is_refused_before_anything_is_stored(lineal, sql, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    refused = lineal("run", "queen-smoke", "--name", "no-ray", "--set", "runner.kind=ray", expect=2)
    assert "lineal[ray]" in refused.stderr
    assert not sql("SELECT FROM experiments WHERE name = 'no-ray'")
