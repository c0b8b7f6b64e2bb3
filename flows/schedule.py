"""A schedule is a Prefect deployment. Each of its flow runs, called a tick, adds a round to the head."""

import logging
import re
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from prefect import Flow, State, flow, get_client
from prefect.client.schemas import FlowRun, filters
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.server.schemas import schedules as server_schedules
from prefect.states import Cancelled, Completed, Failed
from prefect.utilities.asyncutils import run_coro_as_sync
from sqlalchemy import Row

from lineal.db.experiments import adopt_recipe, lock_experiment, next_number
from lineal.db.locks import Busy, Writer
from lineal.db.rounds import experiment_names, get_experiment, record_event, refuse_imported
from lineal.db.ticks import fruitless_ticks, last_tick, ticked_since, unanswered_collapse
from lineal.flows.deployments import log_progress, register, run_experiment
from lineal.flows.flow_runs import Cancellation, cause_of, was_asked_for
from lineal.flows.history import remove_flow_runs
from lineal.flows.reports import announcing_failure
from lineal.flows.rounds import advance, holding
from lineal.flows.run import refuse_edited
from lineal.flows.session import prefect_session
from lineal.methods.errors import InputError
from lineal.recipes.loading import revise_recipe
from lineal.workspace.database import database, has_database, reading, reopen_database
from lineal.workspace.services import WORK_POOL, start_worker
from lineal.workspace.settings import current_workspace, masked, masking_errors

log = logging.getLogger(__name__)

_FLOW = "lineal-tick"
_SUFFIX = "-schedule"
_SHARED = ("LINEAL_DATABASE_URL", "PREFECT_API_URL", "MLFLOW_TRACKING_URI", "LINEAL_STORE")
_POOL_NAME = re.compile(r"(?!prefect)[a-z0-9][a-z0-9._-]{0,99}", re.IGNORECASE | re.ASCII)
_COPIED = (
    *("description", "entrypoint", "pull_steps", "parameter_openapi_schema", "paused", "tags"),
    *("work_pool_name", "work_queue_name", "job_variables"),
)


@dataclass(frozen=True)
class Schedule:
    """An experiment's schedule, and what it last did."""

    experiment: str
    cron: str
    timezone: str
    paused: bool
    head: int | None
    """The number of the experiment's current round, or None before round 0."""
    last_round: int
    """The round after which the schedule pauses."""
    last_event: str | None
    last_event_at: datetime | None
    pool: str | None
    """The Prefect work pool whose workers run its rounds."""


def _load(name: str) -> tuple[Row[Any], int]:
    """The experiment, and the number of its next round."""
    with reading() as connection:
        experiment = get_experiment(connection, name)
        return experiment, next_number(connection, experiment)


def _record(name: str, kind: str, detail: object = "") -> None:
    with database().begin() as connection:
        experiment_id = get_experiment(connection, name).id
        record_event(connection, experiment_id, kind, masked(detail), prefect_flow_run_id=flow_run.id)


def _deployment(name: str, run: FlowRun | None = None) -> DeploymentResponse | None:
    """The deployment that scheduled this run, or else the experiment's own schedule."""
    with get_client(sync_client=True) as client:
        try:
            if run and run.auto_scheduled and run.deployment_id:
                return client.read_deployment(run.deployment_id)
            return client.read_deployment_by_name(f"{_FLOW}/{name}{_SUFFIX}")
        except ObjectNotFound:
            return None


def _at_last_round(name: str) -> str | None:
    experiment, number = _load(name)
    last = experiment.recipe["rounds"]
    return f"The head is at round {number - 1}, and the last round is {last}." if number > last else None


def _pause(name: str, deployment: DeploymentResponse | None, reason: str) -> bool:
    if deployment is None or deployment.paused:
        return False
    with get_client(sync_client=True) as client:
        client.pause_deployment(deployment.id)
    _record(name, "schedule_paused", reason)
    return True


def _pause_if_due(name: str, run: FlowRun) -> None:
    experiment, _ = _load(name)
    with reading() as connection:
        fruitless = fruitless_ticks(connection, experiment.id)
        collapse = unanswered_collapse(connection, experiment.id)
    too_many = fruitless >= experiment.recipe["schedule"]["pause_after"]
    reason = (
        _at_last_round(name)
        or (collapse and f"In the last round, {collapse}.")
        or (too_many and f"{fruitless} ticks in a row failed or were gated.")
    )
    if reason:
        _pause(name, _deployment(name, run), reason)


def _reason_to_skip(name: str, run: FlowRun) -> str | None:
    if (reason := _at_last_round(name)) or not run.auto_scheduled:
        return reason
    if (deployment := _deployment(name, run)) is None or deployment.paused:
        return "The schedule was paused or removed."
    with reading() as connection:  # Ticks that piled up while no worker ran make one round between them.
        if ticked_since(connection, get_experiment(connection, name).id, run.expected_start_time):
            return "Another tick has made a round since this one was due."
    return None


def _skip(name: str, reason: object) -> State[Any]:
    _record(name, "tick_skipped", reason)
    return Completed(name="Skipped", message=str(reason))


def _make_round(name: str, writer: Writer, run: FlowRun) -> State[Any]:
    _record(name, "tick_started")  # Before the work, so that a tick whose process is killed counts too.
    experiment, number = _load(name)
    with suppress(Exception), get_client(sync_client=True) as client:  # A name is not worth a round.
        client.set_flow_run_name(run.id, f"{name} tick for round {number}")
    try:
        refuse_edited(experiment)
        made = advance(name, writer)
    except BaseException as error:
        with suppress(Exception):  # The database may be what failed, and the user needs the first error.
            _record(name, "tick_stopped" if was_asked_for(error) else "tick_failed", cause_of(error))
        if isinstance(error, Cancellation | KeyboardInterrupt):
            return Cancelled(message=cause_of(error))
        raise
    if made.state == "gated":
        _record(name, "tick_gated", made.error)
        return Failed(name="Gated", message=made.error)
    _record(name, "tick_done", f"Round {made.number} made {made.label}.")
    return Completed(message=f"Round {made.number} made {made.label}.")


@masking_errors
def _tick(name: str, run: FlowRun) -> State[Any]:
    with ExitStack() as stack:
        try:
            writer = stack.enter_context(holding(name, "a scheduled tick"))
        except Busy as busy:
            return _skip(name, busy)
        _pause_if_due(name, run)
        if reason := _reason_to_skip(name, run):
            return _skip(name, reason)
        stack.callback(_pause_if_due, name, run)
        return _make_round(name, writer, run)


@flow(name=_FLOW, flow_run_name="{experiment} tick", persist_result=False)
def tick(experiment: str) -> State[Any]:
    """Adds one round to the experiment's current head, unless something else holds it."""
    context = FlowRunContext.get()
    assert context and context.flow_run
    log_progress()
    with announcing_failure(experiment):
        return _tick(experiment, context.flow_run)


def _check_pool(pool: str) -> None:
    """Warns if no worker would take the ticks, as after a slip in the pool's name."""
    with get_client(sync_client=True) as client:
        online = filters.WorkerFilter(status=filters.WorkerFilterStatus(any_=["ONLINE"]))
        workers = client.read_workers_for_work_pool(pool, online, limit=1)
    if not workers:
        unshared = ", ".join(name for name in _SHARED if name not in current_workspace().environment())
        log.warning(
            "The work pool %s has no worker, so no round runs until `prefect worker start --pool %s`.%s",
            *(pool, pool, unshared and f" For a worker on another host, first set {unshared} on both."),
        )


def _cron_schedule(cron: str, timezone: str) -> CronSchedule:
    try:
        ZoneInfo(timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InputError(f"There is no time zone {timezone!r}. Give one like Europe/Paris.") from None
    try:
        clock = CronSchedule(cron=cron, timezone=timezone)
    except ValueError:
        raise InputError(
            f"{cron!r} is not a cron expression. Give five fields in quotes, such as '0 3 * * *' for 03:00."
        ) from None
    try:  # Prefect accepts the 31st of February, and fails only when its server looks for the next date.
        run_coro_as_sync(server_schedules.CronSchedule(cron=cron, timezone=timezone).get_dates(1))
    except ValueError:
        raise InputError(f"The cron expression {cron!r} names a date that never comes.") from None
    return clock


def _prepare(name: str, last: int | None) -> str | None:
    """Sets the last round, even during a round. Returns why the schedule must be paused, if it must."""
    reopen_database()
    stored, _ = _load(name)
    refuse_imported(stored, "train")
    refuse_edited(stored)
    if last not in (None, stored.recipe["rounds"]):
        with database().begin() as connection:
            stored = lock_experiment(connection, name)
            recipe = revise_recipe(stored.recipe, {"rounds": last})
            adopt_recipe(connection, stored, recipe, {**stored.overrides, "rounds": last})
    return _at_last_round(name)


def _existing(name: str) -> DeploymentResponse:
    if deployment := _deployment(name):
        return deployment
    raise InputError(f"{name} has no schedule. `lineal schedule` lists those that there are.")


def _described(name: str, deployment: DeploymentResponse) -> Schedule:
    experiment, number = _load(name)
    with reading() as connection:
        event = last_tick(connection, experiment.id)
    clocks = [one.schedule for one in deployment.schedules if isinstance(one.schedule, CronSchedule)]
    return Schedule(
        experiment=name,
        cron=", ".join(clock.cron for clock in clocks),
        timezone=", ".join(clock.timezone or "UTC" for clock in clocks),
        paused=deployment.paused or not any(one.active for one in deployment.schedules),
        head=number - 1 if number else None,
        last_round=experiment.recipe["rounds"],
        last_event=event and f"{event.kind}: {event.detail}".removesuffix(": "),
        last_event_at=event and event.happened_at,
        pool=deployment.work_pool_name,
    )


def schedule(
    experiment: str,
    cron: str,
    *,
    rounds: int | None = None,
    timezone: str = "UTC",
    worker: bool = True,
    pool: str | None = None,
) -> Schedule:
    """Adds a round to the experiment at each tick of `cron`, and pauses at round `rounds`.

    Calling it again replaces or resumes the schedule, even during a round. Set `worker` to False if another
    machine runs the rounds. `pool` is the Prefect work pool: by default the one that the schedule has, or
    else `lineal`. No worker is started for any other.
    """
    clock = _cron_schedule(cron, timezone)
    if pool is not None and not _POOL_NAME.fullmatch(pool):
        raise InputError(
            f"{pool!r} cannot name a work pool. Use up to 100 letters, digits, '.', '_' and '-', and do not "
            "begin with 'prefect'."
        )
    finished = _prepare(experiment, rounds)
    with prefect_session():
        earlier = _deployment(experiment)
        pool = pool or (earlier.work_pool_name if earlier else None) or WORK_POOL
        _record(experiment, "scheduled", f"{cron} ({timezone})")
        made = register(
            tick,
            f"{experiment}{_SUFFIX}",
            {"experiment": experiment},
            clock,
            paused=bool(finished),
            pool=pool,
        )
        if pool != WORK_POOL:
            _check_pool(pool)
    if finished:
        _record(experiment, "schedule_paused", finished)
        log.warning(
            "%s So the schedule is paused from the start. Raise the last round with --rounds.", finished
        )
    elif worker and pool == WORK_POOL:
        start_worker()
    return _described(experiment, made)


def schedules() -> list[Schedule]:
    """Lists the schedules of the workspace's experiments."""
    if not has_database():
        return []
    with reading() as connection:
        names = {f"{name}{_SUFFIX}": name for name in experiment_names(connection)}
    with prefect_session(), get_client(sync_client=True) as client:
        found = client.read_deployments(
            flow_filter=filters.FlowFilter(name=filters.FlowFilterName(any_=[_FLOW])),
            deployment_filter=filters.DeploymentFilter(name=filters.DeploymentFilterName(any_=list(names))),
        )
    return [_described(names[one.name], one) for one in found if one.name in names]


def pause_schedule(experiment: str) -> Schedule:
    """Pauses the experiment's schedule. A round that has begun goes on to its end."""
    _load(experiment)
    with prefect_session():
        _pause(experiment, _existing(experiment), "It was paused by hand.")
        return _described(experiment, _existing(experiment))


def resume_schedule(experiment: str, *, rounds: int | None = None, worker: bool = True) -> Schedule:
    """Lets a paused schedule tick again. `rounds` and `worker` are as in `schedule`."""
    _load(experiment)
    with prefect_session(), get_client(sync_client=True) as client:
        deployment = _existing(experiment)
        if finished := _prepare(experiment, rounds):
            _pause(experiment, deployment, finished)
            log.warning("%s So the schedule is paused. Raise the last round with --rounds.", finished)
        else:
            _record(experiment, "scheduled", "resumed")  # First, so that no tick counts the earlier failures.
            for one in deployment.schedules:  # Prefect's pages switch these off one by one.
                client.update_deployment_schedule(deployment.id, one.id, active=True)
            client.resume_deployment(deployment.id)
        resumed = _described(experiment, _existing(experiment))
    if worker and not finished and resumed.pool == WORK_POOL:
        start_worker()
    return resumed


def unschedule(experiment: str) -> None:
    """Removes the experiment's schedule. A round that has begun goes on to its end."""
    _load(experiment)
    with prefect_session(), get_client(sync_client=True) as client:
        client.delete_deployment(_existing(experiment).id)
    _record(experiment, "unscheduled")


def pause_if_active(name: str, reason: str) -> bool:
    with prefect_session():
        return _pause(name, _deployment(name), reason)


def drop_schedule(name: str) -> None:
    """Removes the schedule of an experiment that is deleted, if there is one, with all its ticks."""
    with prefect_session(), get_client(sync_client=True) as client:
        if deployment := _deployment(name):
            client.pause_deployment(deployment.id)
            its_own = filters.DeploymentFilter(id=filters.DeploymentFilterId(any_=[deployment.id]))
            while ticks := client.read_flow_runs(deployment_filter=its_own):
                remove_flow_runs([one.id for one in ticks])
            client.delete_deployment(deployment.id)


def move_schedule(old: str, new: str) -> None:
    """Prefect cannot rename a deployment, so this makes a copy and deletes the original, if there is one."""
    with prefect_session(), get_client(sync_client=True) as client:
        if (deployment := _deployment(old)) is None:
            return
        client.create_deployment(
            deployment.flow_id,
            f"{new}{_SUFFIX}",
            parameters={"experiment": new},
            schedules=[
                DeploymentScheduleCreate(schedule=one.schedule, active=one.active)
                for one in deployment.schedules
            ],
            **{key: getattr(deployment, key) for key in _COPIED},
        )
        client.delete_deployment(deployment.id)


def deploy() -> list[str]:
    """Creates the deployments that prefect.yaml lists, and returns their names."""
    deployed: dict[str, Flow[..., Any]] = {"experiment": run_experiment, "next-round": tick}
    return [f"{one.name}/{register(one, name).name}" for name, one in deployed.items()]
