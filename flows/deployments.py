"""Lineal's flows as Prefect deployments. They name modules, so a worker needs the package and no checkout."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefect import Flow, State, flow, get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectAlreadyExists
from prefect.runtime import deployment, flow_run
from prefect.states import Cancelled

from lineal.flows.flow_runs import Cancellation, cause_of
from lineal.flows.reports import announcing_failure
from lineal.flows.run import run
from lineal.flows.session import prefect_session
from lineal.workspace.services import WORK_POOL
from lineal.workspace.settings import masking_errors

RUN_FLOW = "lineal-run"


def log_progress() -> None:
    """Under a Prefect worker, turns on Lineal's progress messages so that they reach the flow run's log."""
    if deployment.id:
        logging.getLogger("lineal").setLevel(logging.INFO)


def _experiment_name() -> str:
    return flow_run.parameters.get("name") or Path(flow_run.parameters.get("recipe") or "").stem


def _run_name() -> str:
    name = _experiment_name()
    rounds = flow_run.parameters.get("rounds")
    return f"{name} run" if rounds is None else f"{name} run to round {rounds}"


@flow(name=RUN_FLOW, flow_run_name=_run_name, persist_result=False)
def run_experiment(
    recipe: str | None = None,
    name: str | None = None,
    rounds: int | None = None,
    files: dict[str, list[str]] | None = None,
    overrides: dict[str, Any] | None = None,
) -> State[Any] | None:
    """Creates or continues an experiment, as `lineal run` does."""
    log_progress()
    try:
        with announcing_failure(_experiment_name()):
            masking_errors(run)(recipe, name=name, rounds=rounds, files=files, overrides=overrides)
    except (Cancellation, KeyboardInterrupt) as stop:
        return Cancelled(message=cause_of(stop))
    return None


def create_work_pool(pool: str = WORK_POOL) -> None:
    """Creates a pool of process workers, unless there is one of that name."""
    from prefect.workers.process import ProcessWorker

    template = ProcessWorker.get_default_base_job_template()
    with prefect_session(), get_client(sync_client=True) as client, suppress(ObjectAlreadyExists):
        client.create_work_pool(WorkPoolCreate(name=pool, type="process", base_job_template=template))


def register(
    deployed: Flow[..., Any],
    name: str,
    parameters: dict[str, Any] | None = None,
    clock: CronSchedule | None = None,
    *,
    paused: bool = False,
    pool: str = WORK_POOL,
) -> DeploymentResponse:
    """Creates or replaces a deployment.

    In Lineal's own pool it runs in this directory, where a recipe's own modules are found. The workers of
    another pool need not have that directory.
    """
    create_work_pool(pool)
    here = {"prefect.deployments.steps.set_working_directory": {"directory": os.getcwd()}}
    with prefect_session(), get_client(sync_client=True) as client:
        made = client.create_deployment(
            client.create_flow(deployed),
            name,
            description=deployed.description,
            entrypoint=f"{deployed.fn.__module__}.{deployed.fn.__name__}",
            pull_steps=[here] if pool == WORK_POOL else [],
            work_pool_name=pool,
            parameters=parameters,
            parameter_openapi_schema=deployed.parameters.model_dump_for_openapi(),
            schedules=[DeploymentScheduleCreate(schedule=clock)] if clock else [],
            paused=paused,
        )
        return client.read_deployment(made)
