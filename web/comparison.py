"""The page that draws one metric of several experiments on one chart, along each one's head branch."""

import json
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from lineal.db.overview import branch_metrics, branch_recipes
from lineal.db.rounds import experiment_names, get_experiment
from lineal.methods.errors import InputError
from lineal.methods.statistics import Estimate
from lineal.recipes.keys import flatten, within
from lineal.recipes.loading import revise_recipe
from lineal.web.charts import Point, chart
from lineal.web.formats import MetricFormats
from lineal.web.rendering import SHARE, TEMPLATES, choice, figure, history

MOST_EXPERIMENTS = 32
"""There are eight colours, and four kinds of line."""
LAST_ROUNDS = 12
_LAPTOP = (1000, 340)
_PHONE = (330, 260)


def _chosen(request: Request, connection: Connection) -> list[Row[Any]]:
    names = [name for name in request.query_params.getlist("with") if name]
    if tags := [tag for tag in request.query_params.getlist("tag") if tag]:
        if not (tagged := experiment_names(connection, tags)):
            raise InputError(f"No experiment is tagged {' and '.join(tags)[:200]}.")
        names += tagged
    if not (names := list(dict.fromkeys(names))):
        raise HTTPException(400, "Tick the experiments to compare, or name them as in ?with=A&with=B.")
    if len(names) > MOST_EXPERIMENTS:
        raise HTTPException(
            400, f"One chart takes {MOST_EXPERIMENTS} experiments, and these are {len(names)}."
        )
    return [get_experiment(connection, name) for name in names]


def _keys(stored: dict[str, Any]) -> dict[str, Any]:
    """A recipe's keys with today's defaults filled in, and without those that change no result."""
    try:
        recipe = revise_recipe(stored)
    except InputError:  # A plugged-in method whose module this process cannot import.
        return flatten(stored)
    keys = flatten(recipe.model_dump(mode="json"))
    return {key: value for key, value in keys.items() if not within(key, recipe.OPERATIONAL)}


def _differing_settings(connection: Connection, experiments: Sequence[Row[Any]]) -> dict[str, list[str]]:
    """Each key in which their own rounds differ, with its values in each. Two methods share no other key."""
    used = [[*map(_keys, branch_recipes(connection, one.name) or [one.recipe])] for one in experiments]
    one_method = len({experiment.method for experiment in experiments}) == 1
    keys = {key for recipes in used for recipe in recipes for key in recipe} if one_method else {"method"}

    def values(recipes: list[dict[str, Any]], key: str) -> str:
        return ", then ".join(dict.fromkeys(json.dumps(one.get(key), ensure_ascii=False) for one in recipes))

    settings = {key: [values(recipes, key) for recipes in used] for key in sorted(keys)}
    return {key: found for key, found in settings.items() if len(set(found)) > 1}


def comparison(request: Request) -> Response:
    with history() as connection:
        experiments = _chosen(request, connection)
        names = [experiment.name for experiment in experiments]
        rows = [row for row in branch_metrics(connection, names) if not row.name.startswith("baseline/")]
        settings = _differing_settings(connection, experiments)
    formats = MetricFormats(experiment.method for experiment in experiments)
    measured = sorted({row.name for row in rows})
    main = [name for name in dict.fromkeys([*formats.headlines, *formats.shown]) if name in measured]
    metric = choice(request, "metric", measured) or next(iter(main + measured), "")
    form = formats.of(metric)
    rows = [row for row in rows if row.name == metric]
    figures = {(row.experiment, row.round_number): Estimate(row.value, row.low, row.high) for row in rows}
    points = [
        Point(
            *(row.round_number, row.value, row.low, row.high),
            label=f"{row.experiment}, round {row.round_number}: {figure(Estimate(row.value), form)}",
            link=f"/rounds/{row.round_id}",
            series=names.index(row.experiment),
        )
        for row in rows
    ]
    charts = {
        screen: chart(points, percent=form == SHARE, size=size, from_zero=False)
        for screen, size in (("laptop", _LAPTOP), ("phone", _PHONE))
    }
    return TEMPLATES.page(
        request,
        "comparison.html",
        experiments=experiments,
        metric=metric,
        form=form,
        main=main,
        measured=measured,
        charts=charts,
        figures=figures,
        latest={row.experiment: row.round_number for row in rows},
        numbers=sorted({number for _, number in figures})[-LAST_ROUNDS:],
        suites=len({row.suite for row in rows}),
        settings=settings,
    )
