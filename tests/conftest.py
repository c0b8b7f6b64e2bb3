"""One real workspace for the whole session: Postgres, a Prefect server and MLflow, started on first need."""

import gc
import json
import os
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from lineal.methods.garbage import collect_less
from tests import tiny

SWITCHES = ("LINEAL_DATABASE_URL", "PREFECT_API_URL", "MLFLOW_TRACKING_URI", "LINEAL_STORE")
MEMORY = "/dev/shm"
EXPERIMENTS = {"queen", "depgpo"}
"""The fixtures that a worker takes long to build."""
SLOW_FILES = ("test_faults.py", "test_prefect.py", "test_release.py", "test_schedule.py", "test_wheel.py")
"""They start early, since one that came last would leave the other worker idle for a minute."""


def keep_files_in_memory(config):
    """Otherwise the tests wait for the disk at every commit and every stored file. They write about 2 GB.

    A container's /dev/shm is often too small, or may not hold programs. Set TMPDIR to use another place.
    """
    if "TMPDIR" in os.environ or not os.access(MEMORY, os.W_OK):
        return
    if shutil.disk_usage(MEMORY).free < 6e9 or os.statvfs(MEMORY).f_flag & os.ST_NOEXEC:
        return
    folder = tempfile.mkdtemp(prefix="lineal-", dir=MEMORY)
    os.chmod(folder, 0o1777)  # As /tmp is, since some tests run as another user.
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_configure(config):
    collect_less()
    keep_files_in_memory(config)
    for name in SWITCHES:  # Tests must never write to a developer's shared services.
        os.environ.pop(name, None)
    os.environ["CONTAINERS_REGISTRIES_CONF"] = str(Path(__file__).with_name("registries.conf"))
    os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"
    os.environ["DO_NOT_TRACK"] = os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    # A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    """Gives a worker whole files, and one worker all the files that need the session's experiments."""
    if not config.getoption("loadgroup", False):
        return
    sharing = {item.path for item in items if EXPERIMENTS.intersection(item.fixturenames)}
    sizes = Counter(item.path for item in items)
    for item in items:
        group = "experiments" if item.path in sharing else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(
        key=lambda item: (item.path not in sharing, item.path.name not in SLOW_FILES, -sizes[item.path])
    )


def pytest_collection_finish():
    gc.freeze()  # All that the tests import has been loaded, and stays.


@pytest.fixture(scope="session", autouse=True)
def workspace():
    """Its path is long, has spaces and lies under a private folder."""
    from lineal.workspace.services import down
    from lineal.workspace.settings import current_workspace

    private = Path(tempfile.mkdtemp(prefix="lineal-tests-"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LINEAL_HOME", str(private / ("a long name " * 9).strip() / "workspace"))
        yield current_workspace()
        if "prefect" in sys.modules:
            from prefect.events.worker import EventsWorker
            from prefect.logging.handlers import APILogWorker

            EventsWorker.drain_all(timeout=10)
            APILogWorker.drain_all(timeout=10)
        down()
    shutil.rmtree(private, ignore_errors=True)


@pytest.fixture(scope="session")
def lineal(workspace):
    """Runs the command line in this process. It must exit with `expect`; pass None to allow any status."""
    from lineal.cli.main import lineal as command

    def invoke(*arguments, expect=0, input=None):
        result = CliRunner().invoke(command, [*map(str, arguments)], input=input, catch_exceptions=False)
        assert expect in (None, result.exit_code), result.output
        parsed = json.loads(result.stdout) if "--json" in arguments and result.stdout else None
        return SimpleNamespace(
            exit_code=result.exit_code, stdout=result.stdout, stderr=result.stderr, json=parsed
        )

    return invoke


@pytest.fixture(scope="session")
def sql(workspace):
    """Runs a read-only query, and gives its rows as dicts."""
    from lineal.lineage.queries import query

    return lambda statement: query(statement).records()


@pytest.fixture(scope="session")
def queen(lineal):
    """The name of a Queen experiment whose head is round 2. Tests that change it must fork it."""
    lineal("run", "queen-smoke", "--name", "queen", "--rounds", 2, *tiny.flags(tiny.QUEEN))
    return "queen"


@pytest.fixture(scope="session")
def depgpo(lineal):
    """The name of a DepGPO experiment whose head is round 1. Tests that change it must fork it."""
    lineal("run", "depgpo-smoke", "--name", "depgpo", "--rounds", 1)
    return "depgpo"
