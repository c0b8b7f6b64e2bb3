"""Lineal's Python API: what the `lineal` command does, as functions.

They work on the workspace in $LINEAL_HOME, or in ./.lineal. Each name is imported on its first use, so
`import lineal` loads no other package.
"""

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

# A public name is listed three times: here for type checkers, in __all__, and in _HOMES for Python itself.
if TYPE_CHECKING:
    from lineal.flows.delete import delete
    from lineal.flows.depgpo_audit import audit, audit_solutions
    from lineal.flows.depgpo_checks import check_tasks
    from lineal.flows.depgpo_evaluation import evaluate_policy
    from lineal.flows.depgpo_import import import_trajectories
    from lineal.flows.depgpo_recording import record
    from lineal.flows.doctor import diagnose as doctor
    from lineal.flows.queen_evaluation import evaluate
    from lineal.flows.rename import rename
    from lineal.flows.run import plan, run
    from lineal.flows.schedule import deploy, pause_schedule, resume_schedule, schedule, schedules, unschedule
    from lineal.flows.stop import stop
    from lineal.flows.sweep import sweep
    from lineal.lineage.compare import compare
    from lineal.lineage.depgpo.stored import load_trajectory as credit
    from lineal.lineage.export import export
    from lineal.lineage.fork import fork
    from lineal.lineage.impact import check_leaks, impact
    from lineal.lineage.logs import logs
    from lineal.lineage.notes import note, tag
    from lineal.lineage.queen.why import why
    from lineal.lineage.queries import query
    from lineal.lineage.rcopd.why import load_chain as chain
    from lineal.lineage.replay import replay
    from lineal.lineage.rollback import rollback
    from lineal.lineage.status import all_experiments as experiments
    from lineal.lineage.status import experiment_status as status
    from lineal.methods.errors import InputError, LinealError, Outage, RunError
    from lineal.recipes.starter import init
    from lineal.tasks.queen.players import explain, find_checkpoint
    from lineal.workspace.backups import backup, restore
    from lineal.workspace.database import migrate_on_request as migrate
    from lineal.workspace.mirror import rebuild_mirror as mirror
    from lineal.workspace.pruning import prune
    from lineal.workspace.reader import reader_url
    from lineal.workspace.services import down, up
    from lineal.workspace.verifying import verify

    __version__: str

__all__ = [
    "InputError",
    "LinealError",
    "Outage",
    "RunError",
    "audit",
    "audit_solutions",
    "backup",
    "chain",
    "check_leaks",
    "check_tasks",
    "compare",
    "credit",
    "delete",
    "deploy",
    "doctor",
    "down",
    "evaluate",
    "evaluate_policy",
    "experiments",
    "explain",
    "export",
    "find_checkpoint",
    "fork",
    "impact",
    "import_trajectories",
    "init",
    "logs",
    "migrate",
    "mirror",
    "note",
    "pause_schedule",
    "plan",
    "prune",
    "query",
    "reader_url",
    "record",
    "rename",
    "replay",
    "restore",
    "resume_schedule",
    "rollback",
    "run",
    "schedule",
    "schedules",
    "status",
    "stop",
    "sweep",
    "tag",
    "unschedule",
    "up",
    "verify",
    "why",
]

_HOMES = {
    "InputError": "lineal.methods.errors.InputError",
    "LinealError": "lineal.methods.errors.LinealError",
    "Outage": "lineal.methods.errors.Outage",
    "RunError": "lineal.methods.errors.RunError",
    "audit": "lineal.flows.depgpo_audit.audit",
    "audit_solutions": "lineal.flows.depgpo_audit.audit_solutions",
    "backup": "lineal.workspace.backups.backup",
    "chain": "lineal.lineage.rcopd.why.load_chain",
    "check_leaks": "lineal.lineage.impact.check_leaks",
    "check_tasks": "lineal.flows.depgpo_checks.check_tasks",
    "compare": "lineal.lineage.compare.compare",
    "credit": "lineal.lineage.depgpo.stored.load_trajectory",
    "delete": "lineal.flows.delete.delete",
    "deploy": "lineal.flows.schedule.deploy",
    "doctor": "lineal.flows.doctor.diagnose",
    "down": "lineal.workspace.services.down",
    "evaluate": "lineal.flows.queen_evaluation.evaluate",
    "evaluate_policy": "lineal.flows.depgpo_evaluation.evaluate_policy",
    "experiments": "lineal.lineage.status.all_experiments",
    "explain": "lineal.tasks.queen.players.explain",
    "export": "lineal.lineage.export.export",
    "find_checkpoint": "lineal.tasks.queen.players.find_checkpoint",
    "fork": "lineal.lineage.fork.fork",
    "impact": "lineal.lineage.impact.impact",
    "import_trajectories": "lineal.flows.depgpo_import.import_trajectories",
    "init": "lineal.recipes.starter.init",
    "logs": "lineal.lineage.logs.logs",
    "migrate": "lineal.workspace.database.migrate_on_request",
    "mirror": "lineal.workspace.mirror.rebuild_mirror",
    "note": "lineal.lineage.notes.note",
    "pause_schedule": "lineal.flows.schedule.pause_schedule",
    "plan": "lineal.flows.run.plan",
    "prune": "lineal.workspace.pruning.prune",
    "query": "lineal.lineage.queries.query",
    "reader_url": "lineal.workspace.reader.reader_url",
    "record": "lineal.flows.depgpo_recording.record",
    "rename": "lineal.flows.rename.rename",
    "replay": "lineal.lineage.replay.replay",
    "restore": "lineal.workspace.backups.restore",
    "resume_schedule": "lineal.flows.schedule.resume_schedule",
    "rollback": "lineal.lineage.rollback.rollback",
    "run": "lineal.flows.run.run",
    "schedule": "lineal.flows.schedule.schedule",
    "schedules": "lineal.flows.schedule.schedules",
    "status": "lineal.lineage.status.experiment_status",
    "stop": "lineal.flows.stop.stop",
    "sweep": "lineal.flows.sweep.sweep",
    "tag": "lineal.lineage.notes.tag",
    "unschedule": "lineal.flows.schedule.unschedule",
    "up": "lineal.workspace.services.up",
    "verify": "lineal.workspace.verifying.verify",
    "why": "lineal.lineage.queen.why.why",
}


def _as_command(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Makes a function print its notes and start a stopped database, as its command does."""
    from lineal.workspace.console import console_notes
    from lineal.workspace.database import forget_stopped_database

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        forget_stopped_database()
        with console_notes():
            return function(*arguments, **keywords)

    call.__module__ = __name__  # So that help() lists it, and pickle finds it.
    call.__name__ = call.__qualname__ = name
    return call


def _load(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("lineal")
    if name not in _HOMES:
        raise AttributeError(f"module 'lineal' has no attribute {name!r}")
    from lineal.workspace.console import console_notes

    module, _, attribute = _HOMES[name].rpartition(".")
    with console_notes():  # The module may import Prefect, which would take over the root logger.
        found = getattr(importlib.import_module(module), attribute)
    globals()[name] = found if isinstance(found, type) else _as_command(found, name)
    return globals()[name]


if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.
    __getattr__ = _load


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
