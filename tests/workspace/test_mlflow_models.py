"""Versions load and predict for a client that has only MLflow's address, and runs show their data."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import chess
import httpx
import mlflow
import pytest
from mlflow.exceptions import MlflowException
from mlflow.server import constants

from lineal.db.rounds import round_on_branch
from lineal.methods.policy.agents import Printed
from lineal.models.policy.rollouts import Rollout, RolloutLoop
from lineal.models.policy.versions import Version, load_version
from lineal.tasks.queen.players import explain
from lineal.tasks.training_runs import checkout
from lineal.workspace.daemons import Daemon
from lineal.workspace.database import reading
from lineal.workspace.doors import page_token
from lineal.workspace.mirror import mirror, mlflow_client
from lineal.workspace.services import addresses, start_mlflow_pages
from tests.toy import Toy, wait_for
from tests.workspaces import switched

FENS = [chess.STARTING_FEN, "r1bqkbnr/pppp1ppp/2n5/4p3/4P3/5N2/PPPP1PPP/RNBQKB1R b KQkq - 2 3"]


@pytest.fixture(scope="module")
def own_server(workspace):
    start_mlflow_pages()
    yield {"MLFLOW_TRACKING_URI": addresses()["mlflow"], "MLFLOW_TRACKING_TOKEN": page_token(workspace)}
    Daemon(workspace, "mlflow").stop()


@contextmanager
def far_away(folder, **variables):
    """A client without a workspace, which must not make one."""
    with switched(LINEAL_HOME=folder / "no workspace", **variables):
        yield
    assert not (folder / "no workspace").exists()


def load(uri, folder):
    (folder / "model").mkdir()
    return mlflow.pyfunc.load_model(uri, dst_path=str(folder / "model"))


def test_queens_head_explains_as_lineal_does(queen, own_server, tmp_path):
    with far_away(tmp_path, **own_server):
        model = load(f"models:/{queen}@head", tmp_path)
        with pytest.raises(MlflowException, match="Expert makes no predictions"):
            mlflow.pyfunc.load_model(f"models:/{queen}@expert")
    assert model.metadata.get_input_schema().input_names() == ["fen"]
    assert {path.suffix for path in (tmp_path / "model").rglob("*.*")} <= {".json", ".safetensors", ".jinja"}
    columns = model.metadata.get_output_schema().input_names()
    assert list(model.predict([{"fen": FENS[0]}])) == columns
    hot = {"held_out.temperature": 1, "sampling.max_tokens": 30}
    for params, options in (
        ({}, {}),
        (
            {"raw": True, "seed": 3, "temperature": 1, "max_tokens": 30},
            {"raw": True, "seed": 3, "overrides": hot},
        ),
    ):
        expected = [asdict(explain(fen, queen, **options)) for fen in FENS]
        found = model.predict({"fen": FENS}, params).to_dict("records")
        assert found == [{name: one[name] for name in columns} for one in expected]
    for fen, words in (
        ("7k/5Q2/6K1/8/8/8/8/8 b - - 0 1", "game is over"),
        ("nonsense", "FEN"),
        (None, "no text"),
    ):
        with pytest.raises(MlflowException, match=words):
            model.predict([{"fen": FENS[0]}, {"fen": fen}])


class Counting:
    def __init__(self):
        self.printed = []

    def step(self, shell):
        self.printed.append(Printed(f"data/{len(self.printed)}.txt\n", len(self.printed) % 2))
        return self.printed[-1]

    def finish(self):
        pass


def test_an_agents_head_takes_the_steps_of_a_rollout(depgpo, own_server, sql, tmp_path):
    with reading() as connection:
        head = round_on_branch(connection, depgpo)
    with checkout(head.checkpoint_id) as folder:
        decoder = load_version(Version(folder))
    [messages] = sql(f"SELECT messages FROM demonstrations WHERE round_id = {head.parent_id} LIMIT 1")
    instruction = next(one["content"] for one in messages["messages"] if one["role"] == "user")
    rollout = Rollout(instruction, 5, Counting())
    with ThreadPoolExecutor(1) as pool:
        RolloutLoop(decoder, head.recipe.load_agent(), head.recipe.agent, 1.0).roll_out([rollout], pool)
    assert len(rollout.exchanges) > 1

    with far_away(tmp_path, **own_server):
        model = load(f"models:/{depgpo}@head", tmp_path)
    params = {"seed": 5, "temperature": 1.0}
    assert model.predict({"instruction": [instruction]}, params).reply[0] == rollout.exchanges[0].reply
    steps = []
    for exchange, printed in zip(rollout.exchanges, rollout.terminal.printed, strict=True):
        [found] = model.predict([{"instruction": instruction, "steps": steps}], params).to_dict("records")
        action = exchange.action
        assert (found["reply"], found["shell"], found["done"]) == (
            exchange.reply,
            action.shell or "",
            action.done,
        )
        steps.append({"reply": found["reply"], "output": printed.output, "status": printed.status})
    mixed = [{"instruction": instruction, "steps": []}, {"instruction": instruction, "steps": steps[:1]}]
    assert list(model.predict(mixed, params).reply) == [one.reply for one in rollout.exchanges[:2]]
    for row, options, words in (
        ({"instruction": "a b " * 9000}, {}, "the model takes"),
        ({"instruction": "Go."}, {"temperature": -1.0}, "temperature"),
        ({"instruction": "Go.", "steps": [{"reply": head.recipe.agent.done}]}, {}, "has ended"),
    ):
        with pytest.raises(MlflowException, match=words):
            model.predict([row], options)


@pytest.mark.parametrize(("method", "key"), [("queen", "example_id"), ("depgpo", "trajectory_id")])
def test_a_run_has_its_name_its_dataset_system_metrics_and_samples(method, key, request, lineal, tmp_path):
    name = request.getfixturevalue(method)
    with reading() as connection:
        head = round_on_branch(connection, name)
    mirror(name, rebuild=True)  # Nothing may be doubled by it.
    client = mlflow_client()
    run = client.get_run(client.get_model_version_by_alias(name, "head").run_id)
    assert run.info.run_name.startswith(f"{name} round {head.number}: ")
    assert [one.dataset.digest for one in run.inputs.dataset_inputs] == [head.dataset_hash[:32]]
    assert 0 < run.data.metrics["system/cpu_utilization_percentage"] <= 100
    for point in client.get_metric_history(run.info.run_id, "system/process_memory_usage_megabytes"):
        assert run.info.start_time < point.timestamp <= run.info.end_time and point.value > 100
    table = client.load_table(run.info.experiment_id, "samples.json", [run.info.run_id])
    lineal("export", name, tmp_path / "all.jsonl")
    exported = [json.loads(line)[key] for line in (tmp_path / "all.jsonl").read_text().splitlines()]
    assert list(table[key]) == exported[:20] != []


@pytest.fixture
def shared_server(tmp_path):
    """A stock MLflow server, which keeps its artifacts in `tmp_path / "artifacts"`."""
    variables = {
        constants.BACKEND_STORE_URI_ENV_VAR: f"sqlite:///{tmp_path}/mlflow.db",
        constants.ARTIFACT_ROOT_ENV_VAR: "mlflow-artifacts:/",
        constants.ARTIFACTS_DESTINATION_ENV_VAR: str(tmp_path / "artifacts"),
        constants.SERVE_ARTIFACTS_ENV_VAR: "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = ["-m", "uvicorn", "mlflow.server.fastapi_app:app", "--lifespan", "off", "--log-level", "error"]
    server = subprocess.Popen(
        [sys.executable, *command, "--port", str(port)], env=os.environ | variables, cwd=tmp_path
    )
    address = f"http://127.0.0.1:{port}"

    def answers():
        assert server.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"{address}/api/2.0/mlflow/experiments/get?experiment_id=0", timeout=60)

    try:
        wait_for(answers)
        yield address
    finally:
        server.kill()
        server.wait()


def test_a_shared_mlflow_holds_each_file_once_and_for_as_long_as_the_store(
    shared_server, lineal, sql, tmp_path, caplog, monkeypatch
):
    toy = Toy(tmp_path)
    fork = f"{toy.name}-fork"

    def interrupt(*_):
        raise KeyboardInterrupt

    def copies():
        return sorted(path.name for path in (tmp_path / "artifacts").rglob("weights/*"))

    def kept():
        query = f"""SELECT DISTINCT sha256 FROM checkpoint_files JOIN checkpoint_lineage USING (checkpoint_id)
                    WHERE starts_with(experiment, '{toy.name}') AND part = 'weights' AND freed_at IS NULL"""
        return sorted(row["sha256"] for row in sql(query))

    def download(uri):
        with far_away(tmp_path):
            folder = mlflow.artifacts.download_artifacts(uri, dst_path=str(tmp_path / "download"))
        return Path(folder, "own").read_text()

    with switched(MLFLOW_TRACKING_URI=shared_server):
        with switched(LINEAL_MLFLOW_WEIGHTS="0"):
            toy.run(1)
        assert copies() == []
        with pytest.raises(MlflowException, match="has yet to copy them"):
            download(f"models:/{toy.name}@head")
        mirror(toy.name)
        loadable = download(f"models:/{toy.name}@head")
        with monkeypatch.context() as patched:
            patched.setattr("lineal.workspace.mirror.update_copies", interrupt)
            with pytest.raises(KeyboardInterrupt):
                toy.run(2)
        assert download(f"models:/{toy.name}@head") == loadable
        toy.run(2)
        lineal("fork", toy.name, fork, "--at", 0)
        lineal("run", "--name", fork, "--rounds", 1, "--set", "seed=1")
        assert copies() == kept() and len(copies()) == 5
        lineal("export", toy.name, tmp_path / "head", "--format", "checkpoint")
        assert download(f"models:/{toy.name}@head") == (tmp_path / "head/own").read_text()

        for copy in (tmp_path / "artifacts").rglob("weights/*"):
            copy.write_text("Cut short")
        with pytest.raises(MlflowException, match="arrived damaged"):
            download(f"models:/{toy.name}@head")
        mirror(toy.name)
        mirror(fork)
        first = download(f"models:/{toy.name}@toy-0")

        lineal("workspace", "prune", toy.name, "--weights", 1)
        assert copies() == kept() and len(copies()) < 5
        with pytest.raises(MlflowException, match="freed by a prune"):
            download(f"models:/{toy.name}@toy-1")

        lineal("fork", toy.name, f"{fork}-2")
        lineal("run", "--name", f"{fork}-2", "--rounds", 3)
        lineal("delete", f"{fork}-2", "--yes")
        assert copies() == kept()
        lineal("delete", toy.name, "--yes")
        lineal("rename", fork, f"{fork}-renamed")
        assert copies() == kept()
        assert download(f"models:/{fork}-renamed@head") != first
        lineal("delete", f"{fork}-renamed", "--yes")
        assert copies() == []
        assert "MLflow is behind" not in caplog.text

        # An artifact store that this client cannot use holds up nothing else.
        barred = Toy(tmp_path)
        client = mlflow_client()
        client.create_experiment(barred.name, "unknown-store://bucket/artifacts")
        barred.run(0)
        assert "unknown-store://bucket" in caplog.text
        lineal("fork", barred.name, f"{barred.name}-fork")
        assert client.get_model_version_by_alias(f"{barred.name}-fork", "head")
        assert "has the runs and versions" in lineal("workspace", "mirror", barred.name, expect=1).stderr
        for name in (f"{barred.name}-fork", barred.name):
            lineal("delete", name, "--yes")
            assert not client.search_registered_models(f"name = '{name}'")
