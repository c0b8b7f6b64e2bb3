"""Reads what runs have left in the session's Prefect."""

from contextlib import contextmanager

from prefect import get_client
from prefect.client.schemas.filters import ArtifactFilter

from lineal.flows.session import prefect_session


@contextmanager
def prefect_client():
    with prefect_session(), get_client(sync_client=True) as client:
        yield client


def flow_run(run_id):
    with prefect_client() as client:
        return client.read_flow_run(run_id)


def artifacts(run_id):
    """By type."""
    with prefect_client() as client:
        found = client.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id={"any_": [run_id]}))
    return {one.type: one for one in found}


def last_measurement(sql, experiment):
    """The flow run of the latest chess evaluation or audit."""
    [row] = sql(f"""SELECT prefect_flow_run_id FROM events v JOIN experiments e ON e.id = experiment_id
                    WHERE name = '{experiment}' AND kind = 'measured' ORDER BY v.id DESC LIMIT 1""")
    return row["prefect_flow_run_id"]
