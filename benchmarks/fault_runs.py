"""A `lineal run` that fault injection can watch and hit.

Starting Python and its libraries takes longer than the work between two faults. So a run is forked from a
process that has only imported them, unless it is `fresh`.
"""

import logging
import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from sqlalchemy import exc, text

from lineal.cli.main import main
from lineal.methods.errors import Outage
from lineal.workspace.daemons import Daemon
from lineal.workspace.database import reading
from lineal.workspace.settings import QUIET, current_workspace

PATIENCE_SECONDS = 600
_FORKS = multiprocessing.get_context("forkserver")
_IMPORTS = [
    "lineal.flows.rounds",
    "lineal.flows.depgpo",
    "lineal.flows.rcopd",
    "lineal.tasks.queen.training",
    "mlflow.store.model_registry.sqlalchemy_store",
    "mlflow.store.tracking.sqlalchemy_store",
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
]

# `stored` grows with every shard, snapshot, update and checkpoint, so it measures progress on any machine.
# Checks of tasks are left out, since a later experiment finds them done.
_STATE = """
WITH own AS (SELECT r.* FROM rounds r JOIN experiments e ON e.id = r.experiment_id WHERE e.name = :name),
runs AS (SELECT t.*, c.id AS made FROM training_runs t JOIN own ON own.id = t.round_id
         LEFT JOIN checkpoints c ON c.training_run_id = t.id)
SELECT (SELECT count(*) FROM shards JOIN own ON own.id = round_id WHERE stage <> 'checks')
       + (SELECT count(made) FROM runs)
       + (SELECT count(*) FROM training_metrics m JOIN runs ON runs.id = training_run_id
          WHERE NOT starts_with(m.name, 'system/')) AS stored,
       (SELECT holder FROM experiments WHERE name = :name),
       (SELECT max(number) FROM own WHERE state = 'running') AS round,
       (SELECT max(snapshot_step) FROM runs) AS snapshot,
       coalesce((SELECT 'in training run ' || max(name) FROM runs WHERE made IS NULL),
                (SELECT 'after a shard of ' || stage FROM shards JOIN own ON own.id = round_id
                 ORDER BY done_at DESC LIMIT 1)) AS doing
"""


def prepare_forks():
    """Sets what the command line would set before these imports."""
    os.environ.update(QUIET, PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="CRITICAL")
    os.environ.update(PREFECT_LOGGING_INTERNAL_LEVEL="CRITICAL")
    _FORKS.set_forkserver_preload(_IMPORTS)


def _lineal(arguments, environment, log, fresh):
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    if fresh:
        os.execv(sys.executable, [sys.executable, "-m", "lineal.cli.main", *arguments])
    logging.root.handlers.clear()  # Importing Prefect added one, which would take the run's notes.
    sys.argv, tempfile.tempdir = ["lineal", *arguments], None
    main()


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def family(process):
    return [process, *process.children(recursive=True)] if process else []


class Run:
    """One `lineal run`, in a process of its own."""

    def __init__(self, recipe, name, scratch, fresh=False, **variables):
        settings = [part for one in (*recipe[1:], "retention.free_gigabytes=0") for part in ("--set", one)]
        arguments = ["run", recipe[0], "--name", name, *settings]
        self.name, self.log, self.started = name, Path(scratch, f"{name}.log"), time.monotonic()
        self.log.write_text("")
        environment = {**os.environ, "TMPDIR": str(scratch), **variables}
        self.process = _FORKS.Process(target=_lineal, args=(arguments, environment, self.log, fresh))
        self.process.start()

    def states(self):
        """The experiment's state, again and again, for as long as this process holds it."""
        while self.process.exitcode is None:
            if time.monotonic() - self.started > PATIENCE_SECONDS:
                self.process.kill()
            pause = 0.3
            with suppress(Outage, exc.DBAPIError):  # The run may have yet to start Postgres again.
                with reading() as connection:
                    state = connection.execute(text(_STATE), {"name": self.name}).one()
                if f"pid {self.process.pid}," in (state.holder or ""):
                    pause = 0.08
                    yield state
            time.sleep(pause)

    def reach(self, moment):
        """Waits also until this process has stored something, so is past its imports. None if it ends."""
        inherited = due = None
        for state in self.states():
            inherited = state.stored if inherited is None else inherited
            if due is None and state.stored > inherited and state.stored >= moment.stored:
                due = time.monotonic() + moment.seconds
            if due is not None and time.monotonic() >= due and state.round is not None:
                return state
        return None

    def helpers(self):
        """The processes that it has started, servers aside."""
        servers = [Daemon(current_workspace(), name).process() for name in ("postgres", "prefect")]
        started = psutil.Process(self.process.pid).children(recursive=True)
        return set(started) - {process for one in servers for process in family(one)}

    def finish(self):
        """Its exit status, and what it said."""
        for _ in self.states():
            time.sleep(0.1)
        return self.process.exitcode, self.log.read_text()
