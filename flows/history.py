"""Removes flow runs from Prefect, with their tasks, logs and artifacts."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from uuid import UUID

from prefect import get_client
from prefect.client.schemas import FlowRun, filters
from prefect.exceptions import ObjectNotFound

from lineal.flows.session import error_folder, prefect_connection

_AT_ONCE = 100


def remove_flow_runs(ids: Sequence[UUID]) -> None:
    """Skips what is gone already. Prefect itself would keep the artifacts of a deleted run."""
    with prefect_connection(), get_client(sync_client=True) as client:
        for start in range(0, len(ids), _AT_ONCE):
            some = list(ids[start : start + _AT_ONCE])
            listed = filters.FlowRunFilter(id=filters.FlowRunFilterId(any_=some))
            runs = client.read_flow_runs(flow_run_filter=listed)
            for found in runs:  # First, since an artifact holds the file's name.
                _remove_error(found)
            theirs = filters.ArtifactFilter(flow_run_id=filters.ArtifactFilterFlowRunId(any_=some))
            while artifacts := client.read_artifacts(artifact_filter=theirs):
                for artifact in artifacts:
                    with suppress(ObjectNotFound):
                        client.delete_artifact(artifact.id)
            for found in runs:
                with suppress(ObjectNotFound):
                    client.delete_flow_run(found.id)


def _remove_error(run: FlowRun) -> None:
    """Prefect keeps a failed run's error in a file. Only this workspace's own folder is touched."""
    if key := run.state and getattr(run.state.data, "storage_key", None):
        (error_folder() / Path(key).name).unlink(missing_ok=True)
