"""Queen's side of `lineal.web.method`: roots, examples, a round's funnel and `/try`."""

import re

import chess
from markupsafe import Markup
from sqlalchemy import Connection
from starlette.requests import Request
from starlette.responses import Response

from lineal.db.overview import training_runs_of
from lineal.db.paging import Page
from lineal.db.queen.listings import (
    describe_example,
    describe_merge,
    describe_root,
    examples_saying,
    funnel,
    root_sources,
    roots_at,
    roots_from,
    roots_of,
    roots_saying,
)
from lineal.db.queen.provenance import root_of
from lineal.db.rounds import Round, get_experiment, get_round
from lineal.lineage.queen.why import derivation
from lineal.methods.errors import InputError
from lineal.methods.queen.decisions import OUTCOMES
from lineal.methods.queen.positions import read_fen
from lineal.web.lists import Filter, list_form, worded
from lineal.web.method import IdKind, SearchList
from lineal.web.queen.templating import TEMPLATES
from lineal.web.queen.trying import invitation, try_page
from lineal.web.rendering import history

_PLACEMENT = re.compile(r"(?:[1-8pnbrqkPNBRQK]+/){7}[1-8pnbrqkPNBRQK]+")


def experiment_section(request: Request, connection: Connection, name: str) -> str:
    head_id = get_experiment(connection, name).head_id
    return invitation(request, connection, name, get_round(connection, head_id)) if head_id else ""


def round_section(request: Request, connection: Connection, stored: Round) -> str:
    outcomes = funnel(connection, stored.id)
    parts = [invitation(request, connection, stored.experiment, stored)] if stored.checkpoint_id else []
    parts += [TEMPLATES.part(request, "funnel.html", round=stored, funnel=outcomes)] if outcomes else []
    return Markup().join(parts)


def roots(request: Request) -> Response:
    with history() as connection:
        found = get_round(connection, request.path_params["id"])
        filters = [
            Filter("outcome", "Outcome", worded(OUTCOMES)),
            Filter("source", "Source", root_sources(connection, found.id)),
            Filter("depth", "Depth", "count"),
            Filter("min_score", "Score from", "number"),
            Filter("max_score", "Score to", "number"),
        ]
        form = list_form(request, filters, worded(["id", "score", "depth", "outcome"]))
        listed = roots_of(connection, found.id, form.selection)
        runs = training_runs_of(connection, [found.id])
    return TEMPLATES.page(request, "roots.html", round=found, form=form, roots=listed, runs=runs)


def _derivation(request: Request, connection: Connection, root_id: int) -> Response:
    found = derivation(connection, root_id)
    return TEMPLATES.page(
        request, "root.html", found=found, runs=training_runs_of(connection, [found.round_id])
    )


def root(request: Request) -> Response:
    with history() as connection:
        return _derivation(request, connection, request.path_params["id"])


def example(request: Request) -> Response:
    with history() as connection:
        return _derivation(request, connection, root_of(connection, request.path_params["id"]))


def _is_fen(query: str) -> bool:
    return bool(_PLACEMENT.fullmatch(query.split()[0]))


def _find_roots(connection: Connection, query: str, after: int, seconds: float) -> Page:
    """By a FEN, its first field alone, or the id of a puzzle or game."""
    if not _is_fen(query):
        return roots_from(connection, query, after)
    if len(fields := query.split()) > 1:
        return roots_at(connection, read_fen(" ".join(fields[:4])), after)
    try:
        board = chess.Board(f"{query} w - -")
    except ValueError as error:
        raise InputError(f"Not a FEN: {error}.") from None
    return roots_at(connection, board, after, any_turn=True)


ROUTES = {
    "/rounds/{id:id}/roots": roots,
    "/roots/{id:id}": root,
    "/examples/{id:id}": example,
    "/try": try_page,
}
SHARES = ["legal", "*no_mistake", "true_*", "two_sentences", "fallbacks"]
ID_KINDS = [
    IdKind("example", "/examples", describe_example),
    IdKind("root", "/roots", describe_root),
    IdKind("merge", "/roots", describe_merge),
]
SEARCH_LISTS = [
    SearchList(
        "roots", "a FEN; a puzzle's or game's id", _find_roots, TEMPLATES, "found_roots.html", owns=_is_fen
    ),
    SearchList(
        "examples", "a phrase from an example", examples_saying, TEMPLATES, "found_examples.html", scans=True
    ),
    SearchList(
        "texts of roots",
        "a root's outcome, reason, players or file; words from its texts, its children's or a chat reply",
        roots_saying,
        TEMPLATES,
        "found_roots.html",
        scans=True,
    ),
]
