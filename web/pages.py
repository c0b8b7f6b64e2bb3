"""The pages that every method has: all experiments, one experiment and one round."""

from contextlib import suppress

from sqlalchemy import Connection
from starlette.requests import Request
from starlette.responses import Response

from lineal.db import overview as summaries
from lineal.db.metrics import read_metrics
from lineal.db.paging import PAGE, Page
from lineal.db.rounds import UNFINISHED, Round, rounds_of
from lineal.lineage.status import ExperimentStatus, experiment_status
from lineal.methods.errors import InputError
from lineal.web.charts import NARROW, WIDE, Chart, Point, chart
from lineal.web.formats import MetricFormats
from lineal.web.lists import Filter, list_form, worded
from lineal.web.method import pages_of
from lineal.web.rendering import SHARE, TEMPLATES, choice, cursor, figure, history
from lineal.web.trees import checkpoint_tree
from lineal.workspace.database import has_database
from lineal.workspace.settings import masked

_SORTS = {"id": "created", "name": "name", "method": "method", "state": "state", "rounds": "rounds made"}


def home(request: Request) -> Response:
    if not has_database():
        return TEMPLATES.page(request, "home.html", experiments=Page([], None), form=None)
    with history() as connection:
        methods = summaries.methods_in_use(connection)
        filters = [
            Filter("text", "Name or note", "text"),
            Filter("method", "Method", {method: method for method in methods}),
            Filter("tag", "Tag", {tag: tag for tag in summaries.tags_in_use(connection)}),
            Filter("state", "State", worded(summaries.STATES)),
        ]
        form = list_form(request, filters, _SORTS)
        experiments = summaries.EXPERIMENTS.page(connection, form.selection)
        matches = summaries.EXPERIMENTS.count(connection, form.selection)
        metrics = read_metrics(connection, [row.head_id for row in experiments.rows if row.head_id])
    return TEMPLATES.page(
        request,
        "home.html",
        experiments=experiments,
        form=form if methods else None,
        matches=matches,
        metrics=metrics,
        formats={method: MetricFormats([method]) for method in methods},
    )


def _refreshes(request: Request, *, running: bool) -> bool:
    return choice(request, "refresh", ["off"]) is None and running


def _metric_chart(status: ExperimentStatus, name: str, form: str) -> Chart | None:
    points = []
    baselines = {}
    for item in (*status.other_rounds, *status.rounds):
        if (found := item.metrics.get(name)) and found.value is not None:
            label = f"{item.label or 'Unfinished'}: {figure(found, form)}"
            aside = item in status.other_rounds
            points.append(
                Point(item.number, found.value, found.low, found.high, label, f"/rounds/{item.id}", aside)
            )
        for key, estimate in item.metrics.items():
            if key.startswith("baseline/") and key.split("/", 2)[-1] == name and estimate.value is not None:
                baselines[key.split("/")[1].replace("_", " ")] = estimate.value
    return chart(points, baselines, percent=form == SHARE)


def _experiment_section(request: Request, connection: Connection, status: ExperimentStatus) -> str:
    with suppress(InputError):  # The pages of the method's rounds show the reason.
        pages = pages_of(status.method)
        if pages and hasattr(pages, "experiment_section"):
            return pages.experiment_section(request, connection, status.name)
    return ""


def experiment(request: Request) -> Response:
    with history() as connection:
        status = experiment_status(name := request.path_params["name"])
        every = sorted([*status.rounds, *status.other_rounds], key=lambda item: item.id)
        parents = {item.id: item.parent_id for item in rounds_of(connection, name)}
        ids = [item.id for item in every]
        runs = summaries.training_runs_of(connection, ids)
        forks = summaries.forks_of(connection, name, ids)
        origin = summaries.fork_origin(connection, name)
        fork_names = summaries.fork_names(connection, name)
        section = _experiment_section(request, connection, status)
    known = MetricFormats([status.method])
    measured = dict.fromkeys(key for item in every for key in item.metrics if not key.startswith("baseline/"))
    formats = {key: known.of(key) for key in known.shown or measured if key in measured}
    after = cursor(request)
    listed = [item for item in every if item.id > after]
    return TEMPLATES.page(
        request,
        "experiment.html",
        experiment=status,
        origin=origin,
        fork_names=fork_names,
        refresh=_refreshes(request, running=status.held_by is not None),
        section=section,
        tree=checkpoint_tree(status, dict.fromkeys(ids) | parents, runs, forks),
        formats=formats,
        charts={key: _metric_chart(status, key, form) for key, form in formats.items()},
        rounds=listed[:PAGE],
        next_after=listed[PAGE - 1].id if len(listed) > PAGE else None,
        runs={run.round_id: run for run in runs},
    )


def _method_section(request: Request, connection: Connection, stored: Round) -> tuple[str, str | None]:
    """The method's part of a round's page, and the reason if its pages cannot be loaded."""
    try:
        pages = pages_of(stored.stored_recipe["method"])
    except InputError as error:
        return "", masked(error)
    if pages and hasattr(pages, "round_section"):
        return pages.round_section(request, connection, stored), None
    return "", None


def one_round(request: Request) -> Response:
    with history() as connection:
        overview = summaries.round_overview(connection, request.path_params["id"])
        this = overview.round
        section, problem = _method_section(request, connection, this)
        log = summaries.last_log_lines(connection, this.id) if this.state in UNFINISHED else []
    status = experiment_status(this.experiment) if this.state in (*UNFINISHED, "gated") else None
    state = this.state
    if status and state == "running" and not status.held_by:
        # Its run may have ended well since the snapshot above.
        state = next(item.state for item in (*status.rounds, *status.other_rounds) if item.id == this.id)
    size = WIDE if len(overview.runs) == 1 else NARROW
    return TEMPLATES.page(
        request,
        "round.html",
        overview=overview,
        section=section,
        problem=problem,
        state=state,
        experiment=status,
        log=log,
        refresh=_refreshes(request, running=this.state == "running" and state != "interrupted"),
        formats=MetricFormats([this.stored_recipe["method"]]),
        losses={run: chart([Point(*p) for p in curve], size=size) for run, curve in overview.losses.items()},
    )
