"""Reads a list's filters and order from a page's address. `templates/lists.html` shows them as a form."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request

from lineal.db.bulk import storable
from lineal.db.paging import Selection
from lineal.web.rendering import choice, cursor

LONGEST = 500


class Filter(NamedTuple):
    name: str
    """Its parameter, and its key in `Listing.conditions`."""
    label: str
    takes: Mapping[str, str] | Literal["text", "number", "count"]
    """A mapping has each value that can be chosen, with its wording."""


@dataclass(frozen=True)
class ListForm:
    filters: Sequence[Filter]
    sorts: Mapping[str, str]
    """The wording of each key in `Listing.sorts`."""
    selection: Selection


def worded(values: Iterable[str]) -> dict[str, str]:
    return {value: value.replace("_", " ") for value in values}


def _value(request: Request, one: Filter) -> object:
    given = storable(request.query_params[one.name]).strip()
    if isinstance(one.takes, Mapping):
        return choice(request, one.name, one.takes)
    if one.takes == "text":
        if len(given) > LONGEST:
            raise HTTPException(400, f"The parameter '{one.name}' takes {LONGEST} characters at most.")
        return given
    if one.takes == "count":
        if not re.fullmatch("[0-9]{1,9}", given):
            raise HTTPException(400, f"The parameter '{one.name}' must be a whole number, 0 or more.")
        return int(given)
    if not re.fullmatch(r"[-+]?([0-9]{1,18}\.?[0-9]{0,20}|\.[0-9]{1,20})([eE][-+]?[0-9]{1,2})?", given):
        raise HTTPException(400, f"The parameter '{one.name}' must be a number, such as 0.5.")
    return float(given)


def list_form(request: Request, filters: Sequence[Filter], sorts: Mapping[str, str]) -> ListForm:
    """`sort=NAME` ascends and `sort=-NAME` descends. An empty parameter, as a form sends, is no filter."""
    given = {name for name, value in request.query_params.items() if value.strip()}
    values = {one.name: _value(request, one) for one in filters if one.name in given}
    orders = [*sorts, *(f"-{name}" for name in sorts)]
    order = (choice(request, "sort", orders) if "sort" in given else None) or "id"
    return ListForm(filters, sorts, Selection(values, order.lstrip("-"), order[0] == "-", cursor(request)))
