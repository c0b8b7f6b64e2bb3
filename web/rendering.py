"""Turns templates into responses. Every value is escaped, and its control characters are spelt out."""

import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

from jinja2 import ChoiceLoader, DictLoader, Environment, FileSystemLoader, PackageLoader, StrictUndefined
from markupsafe import Markup
from sqlalchemy import Connection
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse

from lineal.db.rounds import rounds_left
from lineal.methods.errors import InputError, Outage
from lineal.methods.registry import suggested_recipe
from lineal.methods.statistics import Estimate
from lineal.workspace.console import plain
from lineal.workspace.database import database, has_database, reading
from lineal.workspace.services import addresses

SHARE = ".1%"
"""The format of every share on every page."""
REFRESH_SECONDS = 5


def _displayed(value: object) -> object:
    if value is None:
        return ""
    return plain(value) if isinstance(value, str | bytes) and not isinstance(value, Markup) else value


def _around(text: str, phrase: str) -> tuple[str, str, str]:
    """The first match of a phrase, with some of its line on either side."""
    match = re.search(re.escape(phrase), text, re.IGNORECASE)
    start, end = match.span() if match else (0, 0)
    before = text[:start].rpartition("\n")[2]
    after = text[end:].partition("\n")[0]
    return (
        before if len(before) <= 90 else "…" + before[-90:],
        text[start:end],
        after[:140] + "…" * (len(after) > 140),
    )


def figure(estimate: Estimate | None, form: str = ",.3g") -> str:
    """An estimate's value, or its one bound if it has no value."""
    if estimate is None:
        return ""
    if estimate.value is None:
        sign, bound = ("≥", estimate.low) if estimate.low is not None else ("≤", estimate.high)
        return "" if bound is None else f"{sign} {bound:{form}}"
    return format(estimate.value, ",.0f" if abs(estimate.value) >= 100 and form[-1] == "g" else form)


def _service_pages() -> dict[str, str | None]:
    """The addresses of Prefect's and MLflow's pages, without any user and password."""
    found = {name: urlsplit(url or "") for name, url in addresses().items()}
    return {
        name: f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}" if url.netloc else None
        for name, url in found.items()
    }


_FILTERS: dict[str, Callable[..., Any]] = {
    "around": _around,
    "figure": figure,
    "form": format,
    "share": lambda value: format(value, SHARE),
    "text": lambda data: data.decode(errors="backslashreplace"),
    "words": lambda name: name.replace("_", " "),
}


class Templates:
    """Jinja templates that escape every value. They can extend and import those in `web/templates`.

    `own` is a folder of templates, or maps their names to their text. All of them see `filters` and `names`.
    """

    def __init__(
        self, own: Path | Mapping[str, str], filters: Mapping[str, Any] | None = None, **names: Any
    ) -> None:
        loader = FileSystemLoader(own) if isinstance(own, Path) else DictLoader(own)
        self._environment = Environment(
            loader=ChoiceLoader([loader, PackageLoader("lineal.web")]),
            autoescape=True,
            finalize=_displayed,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        self._environment.filters.update(_FILTERS, **filters or {})
        self._environment.globals.update(names)
        for name in ("base.html", "parts.html", "figures.html", "lists.html", *loader.list_templates()):
            if name.endswith(".html"):
                self._environment.get_template(name)  # Compiled at the start, so that no view waits for it.

    def page(self, request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
        return HTMLResponse(self.part(request, template, **values), status)

    def part(self, request: Request, template: str, **values: Any) -> Markup:
        """HTML that another template can show as it is."""

        def here(**changes: object) -> str:
            """This page's address with other parameters. None removes one."""
            kept = [pair for pair in request.query_params.multi_items() if pair[0] not in changes]
            query = [(name, value) for name, value in (*kept, *changes.items()) if value not in (None, "")]
            return f"{request.url.path}?{urlencode(query)}".rstrip("?")

        @functools.cache
        def left() -> dict[int, str]:
            with reading() as connection:
                return rounds_left(connection)

        shared = {
            "here": here,
            "left": left,
            "parameters": request.query_params,
            "pages": _service_pages(),
            "own_address": str(request.url),
            "REFRESH_SECONDS": REFRESH_SECONDS,
        }
        return Markup(self._environment.get_template(template).render(shared | values))


TEMPLATES = Templates(Path(__file__).with_name("templates"), suggested_recipe=suggested_recipe)


@contextmanager
def history() -> Iterator[Connection]:
    """A read-only connection for a page. Unlike `reading`, it never creates a workspace."""
    if not has_database():
        raise InputError(
            f"This workspace is empty. `lineal run {suggested_recipe()}` makes a first experiment."
        )
    try:
        database()
    except InputError as error:  # It is out of reach, which is no fault of the page's address.
        raise Outage(str(error)) from None
    with reading() as connection:
        yield connection


def cursor(request: Request) -> int:
    """The id after which this page of a list starts."""
    if not re.fullmatch("[0-9]{1,18}", given := request.query_params.get("after", "0")):
        raise HTTPException(400, "The parameter 'after' must be an id.")
    return int(given)


def choice(request: Request, name: str, choices: Collection[str]) -> str | None:
    """The value of an optional parameter, which must be one of `choices`."""
    if (given := request.query_params.get(name)) is not None and given not in choices:
        takes = ", ".join(list(choices)[:30]) or "nothing here"
        raise HTTPException(400, f"The parameter '{name}' cannot be {given[:40]!r}. It takes: {takes}.")
    return given
