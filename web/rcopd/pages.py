"""RC-OPD's side of `lineal.web.method`: chains, and how an epoch's chains ended."""

from pathlib import Path

from sqlalchemy import Connection
from starlette.requests import Request
from starlette.responses import Response

from lineal.db.overview import training_runs_of
from lineal.db.paging import Selection
from lineal.db.rcopd import listings
from lineal.db.rounds import Round, get_round
from lineal.lineage.rcopd.why import stored_chain, story_of
from lineal.methods.policy.groups import SPLITS
from lineal.methods.rcopd.chains import ENDINGS, FALLBACKS
from lineal.web.charts import WIDE, Point, chart
from lineal.web.lists import Filter, list_form, worded
from lineal.web.method import IdKind, SearchList
from lineal.web.rendering import SHARE, Templates, choice, cursor, history

TONES = {"correct": "good", "repaired": "good", "error": "bad"} | dict.fromkeys(FALLBACKS, "onward")
TEMPLATES = Templates(Path(__file__).with_name("templates"), ENDINGS=ENDINGS, TONES=TONES)
_FILTERS = [
    Filter("problem", "Problem", "text"),
    Filter("split", "Split", worded(SPLITS)),
    Filter("ending", "Ending", worded(ENDINGS)),
    Filter("fallback", "Fell back to OPSD", worded(["yes", "no"])),
    Filter("repairs", "Repairs", "count"),
    Filter("update", "Update", "count"),
]
_SORTS = worded(listings.CHAINS.sorts) | {"taught": "taught tokens"}


def round_section(request: Request, connection: Connection, stored: Round) -> str:
    if not (counts := listings.count_endings(connection, stored.id)):
        return ""
    splits = [split for split in SPLITS if any(own == split for own, _ in counts)]
    split = choice(request, "split", SPLITS) or splits[0]
    ending = choice(request, "ending", ENDINGS)
    by_update = listings.correct_by_update(connection, stored.id)
    points = [Point(x, y, label=f"Update {x}: {y:{SHARE}}") for x, y in by_update.items()]
    chosen = {"split": split} | ({"ending": ending} if ending else {})
    return TEMPLATES.part(
        request,
        "chains.html",
        round=stored,
        chosen=chosen,
        splits=splits,
        split=split,
        ending=ending,
        counts={name: count for (own, name), count in counts.items() if own == split},
        correct=chart(points, percent=True, size=WIDE),
        chains=listings.CHAINS.page(connection, Selection(chosen, after=cursor(request)), round=stored.id),
    )


def chains(request: Request) -> Response:
    form = list_form(request, _FILTERS, _SORTS)
    with history() as connection:
        found = get_round(connection, request.path_params["id"])
        listed = listings.CHAINS.page(connection, form.selection, round=found.id)
        matches = listings.CHAINS.count(connection, form.selection, round=found.id)
    return TEMPLATES.page(request, "chain_list.html", round=found, form=form, chains=listed, matches=matches)


def chain(request: Request) -> Response:
    with history() as connection:
        found = story_of(connection, stored_chain(connection, request.path_params["id"]))
        made_in = get_round(connection, found.round_id)
        runs = training_runs_of(connection, [made_in.id])
    return TEMPLATES.page(request, "chain.html", found=found, round=made_in, runs=runs)


ROUTES = {"/rounds/{id:id}/chains": chains, "/chains/{id:id}": chain}
SHARES = ["*accuracy"]
ID_KINDS = [IdKind("chain", "/chains", listings.describe_chain)]
SEARCH_LISTS = [
    SearchList(
        "chains",
        "a problem's name; a phrase from a problem, an attempt or a diagnosis",
        listings.chains_saying,
        TEMPLATES,
        "found_chains.html",
        scans=True,
    )
]
