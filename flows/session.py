"""Connects this process to the workspace's Prefect, and marks the flow runs of dead processes as crashed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import psycopg
from prefect import State, get_client
from prefect.client.schemas import StateType, filters
from prefect.exceptions import ObjectNotFound
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    PREFECT_CLIENT_MAX_RETRIES,
    PREFECT_LOCAL_STORAGE_PATH,
    temporary_settings,
)
from prefect.states import Crashed
from sqlalchemy import Row, exc

from lineal.methods.errors import InputError, Outage
from lineal.methods.hashing import content_hash
from lineal.workspace.prefect_server import prefect_environment
from lineal.workspace.settings import current_workspace, masked

log = logging.getLogger(__name__)

SWEEP_TAG = "lineal-sweep:"
"""What the tag of a sweep's flow run, and of all runs inside it, starts with."""
_ACTIVE = [StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]
_BROKEN = [StateType.CRASHED, StateType.FAILED, StateType.CANCELLED]


@contextmanager
def naming_outages() -> Iterator[None]:
    """Turns what the libraries raise when a server goes away into an `Outage`."""
    try:
        yield
    except (psycopg.OperationalError, exc.OperationalError) as error:
        cause = masked(str(getattr(error, "orig", error)).strip().partition("\n")[0])
        raise Outage(f"The database failed: {cause}. Run the same command again to resume.") from error
    except (httpx.TransportError, httpx.HTTPStatusError) as error:
        cause = masked(str(error).partition("\n")[0] or type(error).__name__)
        raise Outage(f"Prefect failed: {cause}. Run the same command again to resume.") from error


def _check_shared(url: str) -> None:
    try:
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)  # The health check would pass without a key.
    except httpx.HTTPError as error:
        cause = masked(str(error).partition("\n")[0] or type(error).__name__)
        raise InputError(
            f"Prefect at {masked(url)} cannot be used: {cause}. Check PREFECT_API_URL and the key or "
            "password that goes with it, or unset it to use the workspace's own."
        ) from None


@contextmanager
def prefect_connection() -> Iterator[None]:
    """Clients inside this block use the workspace's Prefect, which is started if need be."""
    workspace = current_workspace()
    found = prefect_environment(workspace)
    settings: dict[Any, object] = {PREFECT_API_URL: found["PREFECT_API_URL"]}
    if secret := found.get("PREFECT_API_AUTH_STRING"):
        settings[PREFECT_API_AUTH_STRING] = secret
        settings[PREFECT_CLIENT_MAX_RETRIES] = 1  # The embedded server does not come back by itself.
    with temporary_settings(settings), naming_outages():
        if workspace.prefect_url:
            _check_shared(workspace.prefect_url)
        yield


def error_folder() -> Path:
    return current_workspace().folder("prefect") / "storage"


@contextmanager
def prefect_session() -> Iterator[None]:
    """A connection for flows, with a folder in the workspace for failed runs' errors."""
    with prefect_connection(), temporary_settings({PREFECT_LOCAL_STORAGE_PATH: error_folder()}):
        yield


def experiment_tag(experiment: Row[Any]) -> str:
    """Marks an experiment's runs, also in a Prefect that several databases share."""
    return f"lineal:{experiment.name}:{content_hash(experiment.created_at.timestamp())[:8]}"


def _in_states(tags: list[str], states: list[StateType]) -> filters.FlowRunFilter:
    return filters.FlowRunFilter(
        tags=filters.FlowRunFilterTags(all_=tags),
        state=filters.FlowRunFilterState(type=filters.FlowRunFilterStateType(any_=states)),
    )


def mark_crashed(experiment: Row[Any], own_tag: str | None = None) -> None:
    """Marks the experiment's active flow runs as crashed. Hold its lock, so that none is really running.

    With `own_tag`, it marks the runs that have this tag instead, under whichever lock guards those.
    """
    tag = [own_tag or experiment_tag(experiment)]
    state: State[Any] = Crashed(message="Its process ended without a word.")
    tasks = filters.TaskRunFilter(
        tags=filters.TaskRunFilterTags(all_=tag),
        state=filters.TaskRunFilterState(type=filters.TaskRunFilterStateType(any_=_ACTIVE)),
    )
    with get_client(sync_client=True) as client:
        for flow_run in client.read_flow_runs(flow_run_filter=_in_states(tag, _ACTIVE)):
            client.set_flow_run_state(flow_run.id, state, force=True)
            log.info("The flow run '%s' had died, and is now marked as crashed", flow_run.name)
            # The tick or deployed run around it was the same process. A sweep may have outlived its worker.
            if flow_run.parent_task_run_id and not any(one.startswith(SWEEP_TAG) for one in flow_run.tags):
                with suppress(ObjectNotFound):
                    parent_id = client.read_task_run(flow_run.parent_task_run_id).flow_run_id
                    if parent_id and client.read_flow_run(parent_id).state_type in _ACTIVE:
                        client.set_flow_run_state(parent_id, state, force=True)
        # Tasks' states arrive late, so those of a flow run that completed may only look alive.
        for task_run in client.read_task_runs(
            task_run_filter=tasks, flow_run_filter=_in_states(tag, _BROKEN)
        ):
            client.set_task_run_state(task_run.id, state, force=True)
