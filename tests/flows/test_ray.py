"""Real Ray nodes, on this machine's loopback."""

import logging
import os
import secrets
import socket
import threading
from contextlib import contextmanager, suppress
from ipaddress import ip_address

import psutil
import pytest

pytest.importorskip("ray")

import ray
from ray._raylet import AuthenticationMode, get_authentication_mode
from ray.cluster_utils import Cluster

from lineal.flows.runners_ray import check_shared, on_loopback
from lineal.flows.shards import free_gpus
from lineal.methods.errors import InputError
from tests.flows.toy_shards import stored, toy_round, toy_stage

NODE = {"num_cpus": 1, "object_store_memory": 2**27}


@pytest.fixture(scope="module", autouse=True)
def ray_variables():
    """Or Ray would put a token in the home folder, and its workers would starve on a busy machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        patch.setenv("RAY_worker_niceness", "0")
        yield


@pytest.fixture(scope="module")
def cluster():
    """A head with room for one worker. It knows nothing of the workspace, so the runner must pass that on."""
    with pytest.MonkeyPatch.context() as patch, on_loopback():
        patch.setenv("LINEAL_HOME", os.devnull)
        made = Cluster(
            initialize_head=True, head_node_args={**NODE, "num_gpus": 1, "include_dashboard": False}
        )
    yield made
    made.shutdown()


@contextmanager
def doomed_node(cluster, program):
    """A second node, which is killed without warning as soon as a shard on it has started `program`."""
    with on_loopback():
        node = cluster.add_node(**NODE)
    raylet, ended = psutil.Process(node.all_processes["raylet"][0].process.pid), threading.Event()

    def kill_in_a_shard():
        while not ended.wait(0.02):
            with suppress(psutil.NoSuchProcess):
                if any(program in child.name() for child in raylet.children(recursive=True)):
                    break
        for process in [raylet, *raylet.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    killer = threading.Thread(target=kill_in_a_shard)
    killer.start()
    try:
        yield
    finally:
        ended.set()
        killer.join()
        cluster.worker_nodes.remove(node)
        node.kill_all_processes(check_alive=False)


@pytest.mark.usefixtures("queen", "depgpo")
@pytest.mark.parametrize(("method", "number", "program"), [("queen", 2, "stockfish"), ("depgpo", 1, "bwrap")])
def test_two_nodes_give_the_local_dataset_although_one_is_killed(
    request, lineal, cluster, caplog, method, number, program
):
    local = request.getfixturevalue(method)
    runner = ("runner.kind=ray", f"runner.address={cluster.address}", "runner.workers=2", "runner.retries=0")
    lineal("fork", local, f"{method}-on-ray", "--at", number - 1)
    with doomed_node(cluster, program), caplog.at_level(logging.WARNING, "lineal"):
        settings = [part for setting in runner for part in ("--set", setting)]
        lineal("run", "--name", f"{method}-on-ray", "--rounds", number, *settings)
    ours, theirs = (
        lineal("status", name, "--json").json["rounds"][number] for name in (f"{method}-on-ray", local)
    )
    assert "runs again: its Ray worker or node died" in caplog.text
    assert ours["id"] != theirs["id"] and ours["dataset_hash"] == theirs["dataset_hash"]


def test_a_worker_keeps_its_gpu_across_stages_until_training_needs_it(cluster, sql, tmp_path):
    """The GPU is only a number in Ray's books."""

    def stages():
        toy_stage(claim, "a", 2, tmp_path)
        toy_stage(claim, "b", 2, tmp_path)
        assert "GPU" not in ray.available_resources()
        free_gpus()
        toy_stage(claim, "c", 1, tmp_path)

    with toy_round(kind="ray", address=cluster.address, gpus=1, workers=2) as (claim, in_flow):
        in_flow(stages)
    first, second, third = (stored(sql, claim, stage)[1] for stage in "abc")
    assert len(first) == 1 and first == second != third


def test_a_cluster_of_its_own_stays_on_loopback_and_keeps_its_worker(sql, tmp_path):
    before, listening = set(psutil.Process().children(recursive=True)), []

    def stages():
        toy_stage(claim, "a", 3, tmp_path, {1: ["outage"], 2: ["twice"]})
        for process in {psutil.Process(), *psutil.Process().children(recursive=True)} - before:
            with suppress(psutil.NoSuchProcess):
                assert not any(part.endswith("dashboard.py") for part in process.cmdline())
                listening.extend(one.laddr.ip for one in process.net_connections() if one.status == "LISTEN")
        assert get_authentication_mode() == AuthenticationMode.TOKEN
        toy_stage(claim, "b", 2, tmp_path, {1: ["dies after its commit"]})

    with toy_round(kind="ray") as (claim, in_flow):
        in_flow(stages)
    (first, worker), second = stored(sql, claim, "a"), stored(sql, claim, "b")
    assert first == [0, 1, 2] and second == ([0, 1], worker) and len(worker) == 1
    assert len(list(tmp_path.glob("b-1-*"))) == 1
    assert listening and all(ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)


def test_a_cluster_that_is_not_there_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        wrong = {
            f"127.0.0.1:{closed.getsockname()[1]}": "No Ray cluster answers",
            "head": "not the HOST:PORT",
        }
        for address, message in wrong.items():
            with (
                toy_round(kind="ray", address=address) as (_, in_flow),
                pytest.raises(InputError, match=message),
            ):
                in_flow(lambda: None)


def test_another_host_needs_shared_services():
    check_shared({}, "laptop", "laptop")
    with pytest.raises(InputError, match="Set PREFECT_API_URL, LINEAL_STORE to shared"):
        check_shared({"LINEAL_DATABASE_URL": "postgresql:///lineal"}, "laptop", "node-1")
