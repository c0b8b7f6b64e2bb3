import os
import pwd
import shutil
import socket
import stat
import subprocess
import sys
import tempfile

import httpx
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lineal.workspace.daemons import Daemon
from lineal.workspace.database import reopen_database
from lineal.workspace.postgres import socket_folder
from lineal.workspace.prefect_server import prefect_environment
from lineal.workspace.settings import masked
from tests.toy import wait_for
from tests.workspaces import another_workspace, switched

WHERE = "SELECT current_setting('unix_socket_directories') AS folder"


@pytest.fixture
def closed_port():
    """Bound by us and not listening, so that nothing answers there."""
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        yield taken.getsockname()[1]


def test_two_workspaces_are_up_at_once(workspace, tmp_path, lineal, sql):
    first = sql(WHERE)
    with another_workspace(tmp_path / "second") as second:
        assert sql(WHERE) == [{"folder": str(socket_folder(second))}] != first
        assert stat.S_IMODE(socket_folder(second).stat().st_mode) == 0o700
        assert sql("SHOW listen_addresses") == [{"listen_addresses": ""}]
        assert lineal("down", "--json").json == {"stopped": ["postgres"]}
        assert lineal("down").stdout.strip() == "Nothing was running."
    assert Daemon(workspace, "postgres").process() and sql(WHERE) == first


def test_a_killed_cluster_and_a_copy_of_a_running_one_both_start(tmp_path, sql):
    with another_workspace(tmp_path / "original") as original:
        sql(WHERE)
        shutil.copytree(original.home, tmp_path / "copy")
        with another_workspace(tmp_path / "copy") as copy:
            assert sql(WHERE) == [{"folder": str(socket_folder(copy))}]
        server = Daemon(original, "postgres").process()
        for process in (server, *server.children()):
            process.kill()
        wait_for(lambda: not Daemon(original, "postgres").process())
        reopen_database()
        assert sql("SELECT count(*) FROM experiments") == [{"count": 0}]


def test_a_cluster_of_another_major_version_is_refused(tmp_path, lineal):
    (tmp_path / "postgres").mkdir()
    (tmp_path / "postgres" / "PG_VERSION").write_text("10\n")
    with switched(LINEAL_HOME=tmp_path):
        message = lineal("status", expect=2).stderr
    assert "made by Postgres 10" in message and "lineal workspace backup" in message


@pytest.mark.skipif(os.geteuid() != 0, reason="Every other test is running as an ordinary user.")
def test_an_ordinary_user_has_a_workspace():
    # The interpreter may lie in root's home, so the process loads what it needs and then changes user.
    script = """
import os, sys
import alembic.command, alembic.ddl.postgresql, psycopg, sqlalchemy.dialects.postgresql.psycopg
import encodings.ascii, encodings.idna, encodings.latin_1
import lineal.migrations.upgrade
from lineal.lineage.queries import query
from lineal.workspace.daemons import Daemon
from lineal.workspace.services import down
from lineal.workspace.settings import current_workspace
from lineal import migrations
import pathlib, shutil
copy = pathlib.Path(shutil.copytree(migrations.VERSIONS.parent, sys.argv[3]))
migrations.VERSIONS, lineal.migrations.upgrade.__file__ = copy / "versions", str(copy / "upgrade.py")
os.setgroups([]); os.setgid(int(sys.argv[2])); os.setuid(int(sys.argv[1]))
try:
    print(query("SELECT count(*) FROM rounds").rows, end=" ")
    print(Daemon(current_workspace(), "postgres").process().uids().real)
finally:
    down()
"""
    user = pwd.getpwnam("nobody")
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, user.pw_uid, user.pw_gid)
        command = [sys.executable, "-c", script, str(user.pw_uid), str(user.pw_gid), f"{folder}/migrations"]
        environment = {**os.environ, "LINEAL_HOME": f"{folder}/my workspace", "HOME": folder}
        environment["PATH"] = os.defpath
        done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert done.stdout.strip() == f"[(0,)] {user.pw_uid}", done.stderr


@pytest.mark.parametrize("command", [("status",), ("run", "depgpo-smoke"), ("workspace", "verify")])
def test_an_unreachable_database_gives_one_message_without_its_password(command, closed_port, lineal):
    with switched(LINEAL_DATABASE_URL=f"postgresql://me:hunter2@127.0.0.1:{closed_port}/db"):
        [message] = lineal(*command, expect=2).stderr.splitlines()
    assert "me:***@127.0.0.1" in message and "LINEAL_DATABASE_URL" in message and "hunter2" not in message


@settings(derandomize=True)
@given(st.text("xyz:@/?#%!", min_size=1))
def test_passwords_are_masked(password):
    assert masked(f"At postgresql://me:{password}@host/db it") == "At postgresql://me:***@host/db it"
    assert masked(f"postgresql:///db?password={password}&port=1") == "postgresql:///db?password=***&port=1"


def test_prefect_listens_on_loopback_and_refuses_a_client_without_the_secret(workspace, lineal):
    found = prefect_environment(workspace)

    def status(auth):
        return httpx.post(f"{found['PREFECT_API_URL']}/flows/filter", auth=auth, trust_env=False).status_code

    assert status(None) == status(("lineal", "wrong")) == 401
    assert status(tuple(found["PREFECT_API_AUTH_STRING"].split(":"))) == 200
    assert stat.S_IMODE((workspace.home / "prefect" / "secret").stat().st_mode) == 0o600
    with switched(PREFECT_API_URL=found["PREFECT_API_URL"]):
        assert "401 Unauthorized" in lineal("workspace", "deploy", expect=2).stderr
    sockets = Daemon(workspace, "prefect").process().net_connections()
    assert {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_doctor_names_each_part_that_is_missing(tmp_path, closed_port, lineal):
    assert all(finding["ok"] for finding in lineal("doctor", "--json", expect=None).json[:4])
    address = f"me:hunter2@127.0.0.1:{closed_port}"
    with switched(
        LINEAL_HOME=tmp_path / "unmade",
        LINEAL_DATABASE_URL=f"postgresql://{address}/db",
        PREFECT_API_URL=f"http://{address}/api",
        MLFLOW_TRACKING_URI=f"http://{address}",
        LINEAL_STORE="nosuchscheme://bucket",
    ):
        result = lineal("doctor", "--json", expect=1)
    switches = ("LINEAL_DATABASE_URL", "PREFECT_API_URL", "MLFLOW_TRACKING_URI", "LINEAL_STORE")
    for finding, switch in zip(result.json[:4], switches, strict=True):
        assert not finding["ok"] and switch in finding["detail"]
    assert "hunter2" not in result.stdout and not (tmp_path / "unmade").exists()
