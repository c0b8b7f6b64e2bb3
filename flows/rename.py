"""Gives an experiment another name: in the database, in MLflow and in its schedule."""

from lineal.db.experiments import check_name, rename_experiment
from lineal.db.locks import writing
from lineal.db.mirror import mirroring
from lineal.db.rounds import get_experiment, unfinished_round
from lineal.db.ticks import schedule_state
from lineal.lineage.status import ExperimentStatus, experiment_status
from lineal.workspace.database import database, reading
from lineal.workspace.mirror import try_mirror
from lineal.workspace.mirror_changes import rename_in_mlflow


def close_dead_flows(experiment: str) -> None:
    """Marks a killed round's flow runs as crashed, while their tag can still be found. Hold the lock."""
    with reading() as connection:
        stored = get_experiment(connection, experiment)
        unfinished = unfinished_round(connection, stored.id)
    if unfinished and unfinished.state == "running" and unfinished.prefect_flow_run_id:
        from lineal.flows.session import mark_crashed, prefect_connection  # Prefect is slow to import.

        with prefect_connection():
            mark_crashed(stored)


def rename(experiment: str, name: str) -> ExperimentStatus:
    """Renames the experiment, its MLflow experiment and registered model, and its schedule.

    The database changes last. So after an interruption the old name stands, and the same call finishes.
    """
    check_name(name)
    with reading() as connection:
        stored = get_experiment(connection, experiment)
    with writing(database(), stored.id, "a rename"):
        close_dead_flows(experiment)
        with mirroring(database(), stored.id), database().begin() as connection:
            rename_experiment(connection, stored, name)
            if not stored.imported:
                rename_in_mlflow(experiment, name, f"{stored.id} {stored.created_at.timestamp()}")
            if schedule_state(connection, stored.id):
                from lineal.flows.schedule import move_schedule

                move_schedule(experiment, name)
        try_mirror(name)
    return experiment_status(name)
