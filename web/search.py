"""The search page. Each method adds its own kinds of ids and lists of results."""

import re
import time
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from lineal.db import searches
from lineal.db.bulk import storable
from lineal.db.paging import Page
from lineal.methods.errors import InputError
from lineal.web.lists import LONGEST
from lineal.web.method import IdKind, SearchList, all_pages, pages_in_use
from lineal.web.rendering import TEMPLATES, choice, cursor, history

SECONDS = 0.15
"""How long one search reads texts before it offers to go on."""

_QUOTES = ('""', "''", "“”", "‘’")
_NAME = r"[A-Za-z0-9][\w.-]*"
_ROUND_FORMS = (
    rf"(?:(?P<experiment>{_NAME}),? )?round (?P<name>[0-9]+)",
    rf"round (?P<name>[0-9]+) of (?P<experiment>{_NAME})",
    rf"(?P<experiment>{_NAME})@(?P<name>{_NAME})",
)


def _as_round(query: str) -> re.Match[str] | None:
    """Matches "round 2", "demo, round 2", "round 2 of demo", "demo@2" and "demo@Pawn-3"."""
    return next(filter(None, (re.fullmatch(form, query, re.IGNORECASE) for form in _ROUND_FORMS)), None)


def _find_rounds(connection: Connection, query: str, after: int, seconds: float) -> Page:
    if named := _as_round(query):
        page = searches.rounds_named(connection, named["experiment"] or "", named["name"], after)
        if page.rows or after:
            return page
    return searches.rounds_saying(connection, query, after)


_ID_KINDS = (
    IdKind("round", "/rounds", searches.describe_round),
    IdKind("checkpoint", "/rounds", searches.describe_checkpoint),
)
_LISTS = (
    SearchList(
        "experiments",
        "an experiment's name, tag or note",
        searches.experiments_saying,
        TEMPLATES,
        "found_experiments.html",
    ),
    SearchList(
        "rounds",
        "“round 2” or NAME@2; a checkpoint's label; an error; an input's name; the start of a hash or run id",
        _find_rounds,
        TEMPLATES,
        "found_rounds.html",
    ),
)


class Hit(NamedTuple):
    kind: str
    id: int
    folder: str
    page: int | str
    detail: str
    round_id: int | None


def _as_id(query: str, kinds: Sequence[IdKind]) -> re.Match[str] | None:
    """Matches "12", "#12", "example 12" and "round id 12". In "round 12", that is the round's number."""
    names = "|".join(re.escape(kind.name) for kind in kinds)
    form = rf"(?:(?P<kind>{names}) )?(?:#|id )?(?P<id>[0-9]{{1,18}})"
    return None if _as_round(query) else re.fullmatch(form, query, re.IGNORECASE)


def _hits(connection: Connection, query: str, kinds: Sequence[IdKind]) -> list[Hit]:
    if not (match := _as_id(query, kinds)):
        return []
    row_id = int(match["id"])
    return [
        Hit(kind.name, row_id, kind.folder, row.page, row.detail, row.round_id)
        for kind in kinds
        if (match["kind"] or kind.name).lower() == kind.name.lower()
        and (row := kind.describe(connection, row_id))
    ]


def _phrase(query: str) -> str:
    """The query without any quotes around it."""
    return query[1:-1].strip() if len(query) > 1 and query[0] + query[-1] in _QUOTES else query


def _search(
    connection: Connection,
    query: str,
    kinds: Sequence[IdKind],
    lists: Sequence[SearchList],
    only: str | None,
    after: int,
) -> tuple[list[Hit], list[tuple[SearchList, Page]]]:
    """`only` names the one list whose next page, which starts `after` an id, is wanted.

    A query in quotes is never taken for an id, so texts are searched for it too.
    """
    if len(query) > LONGEST:
        raise InputError(f"A search takes {LONGEST} characters at most.")
    if not (phrase := _phrase(query)):
        return [], []
    hits = []
    if owners := [one for one in lists if one.owns(phrase)]:
        searched = owners
    elif only:
        searched = [one for one in lists if one.name == only]
    else:
        searched = [one for one in lists if not (one.scans and _as_id(query, kinds))]
        hits = _hits(connection, query, kinds)
    deadline = time.monotonic() + SECONDS
    found = []
    for place, one in enumerate(searched):
        sharing = max(1, sum(later.scans for later in searched[place:]))
        found.append((one, one.find(connection, phrase, after, (deadline - time.monotonic()) / sharing)))
    return hits, found


def results(request: Request) -> Response:
    query = storable(request.query_params.get("q", "")).strip()
    with history() as connection:
        methods = all_pages(connection)
        kinds = [*(kind for pages in methods for kind in getattr(pages, "ID_KINDS", ())), *_ID_KINDS]
        lists = [*_LISTS, *(one for pages in methods for one in getattr(pages, "SEARCH_LISTS", ()))]
        only = choice(request, "in", [one.name for one in lists])
        used = [one for pages in pages_in_use(connection) for one in getattr(pages, "SEARCH_LISTS", ())]
        lists = [one for one in lists if one in used or not one.scans]  # The others would only take time.
        try:
            hits, found = _search(connection, query, kinds, lists, only, cursor(request))
        except InputError as error:
            raise HTTPException(400, str(error)) from None
    shown = [
        (one.name, page, one.templates.part(request, one.template, rows=page.rows, query=_phrase(query)))
        for one, page in found
        if page.rows or page.after
    ]
    return TEMPLATES.page(
        request, "search.html", query=query, hits=hits, found=shown, kinds=kinds, lists=lists
    )
