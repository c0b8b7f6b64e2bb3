"""What a method adds to the browser, and how the browser finds it."""

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from sqlalchemy import Connection, Row
from starlette.requests import Request
from starlette.responses import Response

from lineal.db.overview import methods_in_use
from lineal.db.paging import Page
from lineal.db.rounds import Round
from lineal.methods.errors import InputError
from lineal.methods.registry import built_in_methods
from lineal.recipes.loading import recipe_class
from lineal.web.rendering import Templates


class IdKind(NamedTuple):
    """A kind of row that the search box finds by id, as in "12" or "example 12"."""

    name: str
    folder: str
    """The address of a row's page, up to the last part, such as "/examples"."""
    describe: Callable[[Connection, int], Row[Any] | None]
    """Returns the columns `page` (that last part), `detail` and `round_id`, or None for an unknown id."""


class SearchList(NamedTuple):
    """A list of results on the search page."""

    name: str
    takes: str
    """What to type, such as "a phrase from a command"."""
    find: Callable[[Connection, str, int, float], Page]
    """Takes the query, the id after which the page starts, and the seconds that a scan may take."""
    templates: Templates
    template: str
    """Shows the results. It is given `rows` and `query`."""
    scans: bool = False
    """Whether it reads texts without an index. Such lists share the time, and skip a query that is an id."""
    owns: Callable[[str], bool] = lambda query: False
    """Whether a query has a form that only this list understands, so that nothing else is searched."""


class MethodPages(Protocol):
    """The module that a recipe class names in `PAGES`. It may have any of these."""

    ROUTES: Mapping[str, Callable[[Request], Response]]
    """Its pages by path, such as "/roots/{id:id}". They answer GET and HEAD. If two methods give the same
    path, a built-in one gets it, or else the one that was used first."""
    ID_KINDS: Sequence[IdKind]
    SEARCH_LISTS: Sequence[SearchList]
    SHARES: Sequence[str]
    """Its metrics that are shown as percentages, as in "pass_at_*". Those named "*_share" always are."""

    def experiment_section(self, request: Request, connection: Connection, name: str) -> str:
        """The method's part of an experiment's page, like `round_section`."""

    def round_section(self, request: Request, connection: Connection, stored: Round) -> str:
        """The method's part of a round's page, from `Templates.part`. Any other text is escaped."""


def pages_of(method: str) -> MethodPages | None:
    """None if the recipe class names no module. Raises `InputError` if either cannot be loaded."""
    try:
        name = recipe_class(method).PAGES
        return importlib.import_module(name) if name else None
    except InputError:
        raise
    except Exception as error:  # A fault in one method's module must not take the other pages down.
        raise InputError(f"The pages of the method {method} cannot be loaded: {error}.") from None


def _loadable(methods: Iterable[str]) -> list[MethodPages]:
    found = []
    for method in dict.fromkeys(methods):
        with suppress(InputError):  # The pages of the method's rounds show the reason.
            found.append(pages_of(method))
    return [pages for pages in dict.fromkeys(found) if pages]


def pages_in_use(connection: Connection) -> list[MethodPages]:
    """Those of the methods that have an experiment."""
    return _loadable(methods_in_use(connection))


def all_pages(connection: Connection) -> list[MethodPages]:
    """Those of the built-in methods, then those of every other method in the database that can be loaded."""
    return _loadable([*built_in_methods(), *methods_in_use(connection)])
