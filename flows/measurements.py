"""The flow runs of work other than training: imports, evaluations and audits."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from sqlalchemy import Row

from lineal.db.locks import Claim, Writer, keeping
from lineal.db.rounds import Round, get_experiment, get_round, record_event, set_round
from lineal.flows.flow_runs import WatchedRun, cause_of
from lineal.flows.markdown import document, literal
from lineal.flows.reports import FunnelReader, report_key, report_round, round_link
from lineal.flows.session import experiment_tag, mark_crashed, prefect_session
from lineal.tasks.rounds import commit
from lineal.workspace.database import database, reading

T = TypeVar("T")


def _experiment(name: str) -> Row[Any]:
    with reading() as connection:
        return get_experiment(connection, name)


def _note_stop(claim: Claim, this: Round, error: BaseException) -> None:
    cause = cause_of(error)
    with suppress(Exception), commit(claim) as connection:  # The user needs the first error.
        if get_round(connection, this.id).state == "running":
            set_round(connection, this.id, state="stopped", error=cause)
        record_event(connection, this.experiment_id, "stopped", cause, round_id=this.id)


def fill_in_flow(kind: str, this: Round, writer: Writer, work: Callable[[], T], funnel: FunnelReader) -> T:
    """Runs work that stores another policy's trajectories in a round. `kind` is a noun, such as "import"."""
    experiment = _experiment(this.experiment)
    claim = Claim(this.id, writer)
    title = f"{experiment.name} {kind} round {this.number}"
    watched = WatchedRun(f"lineal-{kind}", title, experiment_tag(experiment), experiment.name, this.number)

    def noted() -> T:
        with commit(claim) as connection:
            ids = {"round_id": this.id, "prefect_flow_run_id": watched.id}
            set_round(connection, this.id, prefect_flow_run_id=watched.id)
            record_event(connection, experiment.id, "started", "", **ids)
        return work()

    with ExitStack() as stack:
        try:
            stack.enter_context(prefect_session())
            mark_crashed(experiment)
            result = watched.run(noted)
        except BaseException as error:
            _note_stop(claim, this, error)
            report_round(watched, experiment, this.id, funnel, finished=False)
            raise
        report_round(watched, experiment, this.id, funnel, finished=True)
    return result


def measure_in_flow(
    kind: str, name: str, this: Round, work: Callable[[], T], describe: Callable[[T], str]
) -> T:
    """Runs work that measures a finished round of the experiment `name`, which may go on training meanwhile.

    The experiment cannot be deleted until the work ends. `describe` gives the result in Markdown.
    """
    experiment = _experiment(name)
    tag = f"{experiment_tag(experiment)}:measuring"  # A run takes all with the plain tag for dead.
    title = f"{name} {kind} of round {this.number}"
    watched = WatchedRun(f"lineal-{kind}", title, tag, name, this.number)

    def noted() -> T:
        with database().begin() as connection:
            detail = f"An {kind} of round {this.number}."
            record_event(connection, experiment.id, "measured", detail, prefect_flow_run_id=watched.id)
        return work()

    with prefect_session(), keeping(database(), experiment.id, lambda: mark_crashed(experiment, tag)):
        result = watched.run(noted)
        watched.report(
            report_key(experiment, f"{kind}s"),
            lambda: document(f"## {literal(title)}", round_link(this.id), describe(result)),
            finished=True,
        )
    return result
