"""What must be true of an experiment that faults have hit, beside one that ran undisturbed."""

from prefect import get_client
from prefect.client.schemas import filters
from sqlalchemy import func, select, text

from lineal.db.rounds import get_experiment
from lineal.db.schema import lineal_tables, metadata
from lineal.flows.session import experiment_tag, prefect_session
from lineal.lineage.status import experiment_status
from lineal.workspace.database import reading
from lineal.workspace.mirror import mlflow_client
from lineal.workspace.store import Store
from lineal.workspace.verifying import verify

_CHECKPOINTS = """SELECT label, content_hash FROM checkpoint_lineage WHERE experiment = :name
                  ORDER BY checkpoint_id"""
_RUNS = """SELECT key::text FROM training_runs JOIN experiment_rounds USING (round_id)
           WHERE experiment = :name"""


def _rows(query, name):
    with reading() as connection:
        return connection.execute(text(query), {"name": name}).all()


def row_counts(name):
    """The experiment's rows in every table that a chain of foreign keys ties to a round. Events aside."""
    tables = lineal_tables()
    rounds = metadata.tables["rounds"]
    with reading() as connection:
        reached = {rounds: rounds.c.experiment_id == get_experiment(connection, name).id}
        for table in metadata.sorted_tables:
            keys = [
                key for key in table.foreign_keys if key.column.table in reached and not key.parent.nullable
            ]
            if keys and table in tables and table not in reached:
                key = min(keys, key=lambda key: (key.column.table is not rounds, key.parent.name))
                reached[table] = key.parent.in_(select(key.column).where(reached[key.column.table]))
        curves = metadata.tables["training_metrics"]
        reached[curves] &= ~curves.c.name.startswith("system/")  # They are taken by the clock.
        return {
            table.name: connection.scalar(select(func.count()).select_from(table).where(own))
            for table, own in reached.items()
            if table.name != "shards"  # Their key allows no duplicate, and cached work needs fewer.
        }


def _unfinished_in_prefect(name):
    with reading() as connection:
        tags = filters.FlowRunFilterTags(all_=[experiment_tag(get_experiment(connection, name))])
    with prefect_session(), get_client(sync_client=True) as client:
        found = client.read_flow_runs(flow_run_filter=filters.FlowRunFilter(tags=tags))
    return [run.name for run in found if not run.state.is_final()] if found else ["no flow run at all"]


def audit(name, undisturbed):
    """Each problem in words."""
    status, expected = experiment_status(name), experiment_status(undisturbed)
    counts, expected_counts = row_counts(name), row_counts(undisturbed)
    checkpoints = _rows(_CHECKPOINTS, name)
    versions = mlflow_client().search_model_versions(f"name = '{name}'")
    found = {
        "other dataset hashes": [r.dataset_hash for r in status.rounds]
        != [r.dataset_hash for r in expected.rounds],
        "other weights": checkpoints != _rows(_CHECKPOINTS, undisturbed),
        "other numbers of rows": {
            t: (n, expected_counts[t]) for t, n in counts.items() if n != expected_counts[t]
        },
        "a stale lock": status.held_by,
        "damaged checkpoints": verify(name).problems,
        "leftovers in the store": Store().run_sizes({key for (key,) in _rows(_RUNS, name)}),
        "flow runs left running": _unfinished_in_prefect(name),
        "MLflow's versions are not the checkpoints": len(versions) != len(checkpoints),
    }
    return [f"{name}: {problem} ({detail})" for problem, detail in found.items() if detail]
