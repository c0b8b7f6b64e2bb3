"""The life of a round, whatever its method: open or resume it, run it as a flow, and move the head."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from prefect.runtime import flow_run
from prefect.states import Completed
from sqlalchemy import Row

from lineal.db.experiments import next_number, open_round
from lineal.db.locks import Claim, Writer, check_owner, writing
from lineal.db.rounds import Round, get_experiment, move_head, record_event, refuse_imported, set_round
from lineal.db.training_runs import finish_round
from lineal.flows.deployments import RUN_FLOW
from lineal.flows.flow_runs import WatchedRun, cause_of
from lineal.flows.method import RoundResult, method_of
from lineal.flows.reports import announce, report_round
from lineal.flows.session import experiment_tag, mark_crashed, naming_outages, prefect_session
from lineal.flows.shards import shard_workers
from lineal.flows.watchdog import watching
from lineal.lineage.gate import check_gate, collapse_verdict, gate_verdict
from lineal.methods.errors import RunError
from lineal.recipes.base import Recipe, RetentionSettings
from lineal.recipes.loading import revise_recipe
from lineal.tasks.rounds import commit, load_round
from lineal.workspace.activity import reporting, stop_if_asked
from lineal.workspace.database import database, reading
from lineal.workspace.mirror import mirror, try_mirror, warm_mirror
from lineal.workspace.prefect_server import launch_prefect
from lineal.workspace.pruning import check_room, in_units, prune
from lineal.workspace.settings import current_workspace, masked

log = logging.getLogger(__name__)


@contextmanager
def holding(name: str, action: str) -> Iterator[Writer]:
    """Locks an experiment for making rounds, starts the servers, and marks a dead run's flows as crashed."""
    with reading() as connection:
        experiment = get_experiment(connection, name)
    refuse_imported(experiment, "train")
    with naming_outages(), writing(database(), experiment.id, action) as writer, reporting(writer):
        launch_prefect(current_workspace())
        warm_mirror()
        if flow_run.flow_name == RUN_FLOW:
            with database().begin() as connection:
                record_event(connection, experiment.id, "deployed_run", prefect_flow_run_id=flow_run.id)
        with prefect_session():
            mark_crashed(experiment)
            try:
                with watching(current_workspace()):
                    yield writer
            except BaseException:
                with suppress(Exception):  # A failure here must not hide the error that stopped the run.
                    mirror(name, artifacts=False)
                raise
            mark_crashed(experiment)  # Again, for tasks whose final state Prefect had not yet stored.
            try_mirror(name)


def _make(claim: Claim, watched: WatchedRun) -> None:
    this = load_round(claim)
    with commit(claim) as connection:
        set_round(connection, this.id, state="running", error=None, prefect_flow_run_id=watched.id)
        record_event(
            connection, this.experiment_id, "started", round_id=this.id, prefect_flow_run_id=watched.id
        )
    method = method_of(this.recipe)
    with shard_workers(this.recipe.runner):
        result = method.next_round(claim) if this.number else method.first_round(claim)
    if verdict := _close(claim, this, result):
        watched.ending = Completed(name="Gated", message=verdict)


def _close(claim: Claim, this: Round, result: RoundResult) -> str | None:
    """Returns the gate's verdict, if it keeps the head from moving."""
    with commit(claim) as connection:
        collapse = collapse_verdict(connection, this)
        verdict = "; ".join(filter(None, (gate_verdict(connection, this), collapse))) or None
        state = "gated" if verdict else "done"
        finish_round(connection, this.id, state=state, error=verdict, **result._asdict())
        if collapse:
            record_event(connection, this.experiment_id, "collapsed", collapse, round_id=this.id)
        if verdict:
            record_event(connection, this.experiment_id, "gated", verdict, round_id=this.id)
        else:
            move_head(connection, this.experiment_id, this.parent_id, this.id, "advanced")
    return verdict


def _note_stop(claim: Claim, error: BaseException) -> None:
    cause = cause_of(error)
    # This fails if the database is down or another run owns the round. The user needs the first error.
    with suppress(Exception), commit(claim) as connection:
        if (this := load_round(claim)).state == "running":
            set_round(connection, this.id, state="stopped", error=cause)
            record_event(connection, this.experiment_id, "stopped", cause, round_id=this.id)


def _apply_retention(name: str, retention: RetentionSettings) -> None:
    if not (retention.weights or retention.optimizer_states):
        return
    try:
        if freed := prune(name).bytes:
            log.info("Retention freed %s", in_units(freed))
    except (RunError, OSError) as error:  # The round stands, and the next one prunes for both.
        log.warning("Nothing was freed after this round: %s", masked(error))


def _open(experiment: Row[Any], number: int, writer: Writer) -> tuple[Round, Recipe]:
    recipe = revise_recipe(experiment.recipe)
    pinned = method_of(recipe).components(recipe, number)
    check_room(experiment, recipe.retention)
    with database().begin() as connection:
        check_owner(connection, writer)
        check_gate(connection, recipe, experiment.head_id)
        this, change = open_round(connection, experiment, recipe, pinned)
    if change:
        log.info("Changed since round %d, and recorded: %s", number - 1, change)
    return this, recipe


def advance(name: str, writer: Writer) -> Round:
    """Runs or resumes the round after the head, until it is done or gated. Call it inside `holding`."""
    stop_if_asked()
    with reading() as connection:
        experiment = get_experiment(connection, name)
        number = next_number(connection, experiment)
    try:
        this, recipe = _open(experiment, number, writer)
    except Exception as error:
        announce(name, number, error)
        raise
    title = f"{name} round {number}" + (f" (attempt {this.attempt})" if this.attempt > 1 else "")
    log.info("%s %s", "Resuming" if this.prefect_flow_run_id else "Starting", title)
    claim = Claim(this.id, writer)
    started = time.monotonic()
    flow_name = f"{recipe.method.rpartition(':')[2]}-round"
    watched = WatchedRun(flow_name, title, experiment_tag(experiment), name, number)
    funnel = getattr(method_of(recipe), "funnel", None)
    try:
        watched.run(lambda: _make(claim, watched))
    except BaseException as error:
        _note_stop(claim, error)
        announce(name, number, error, this.id, watched)
        report_round(watched, experiment, this.id, funnel, finished=False)
        raise
    try:
        this = load_round(claim)
        log.info("Round %d made %s in %.0f s", number, this.label, time.monotonic() - started)
        try_mirror(name)
    finally:  # After the mirror, so that an automation finds the new head in MLflow.
        announce(name, number, None, this.id, watched)
    report_round(watched, experiment, this.id, funnel, finished=True)
    _apply_retention(name, recipe.retention)
    return this
