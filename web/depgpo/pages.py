"""DepGPO's side of `lineal.web.method`: trajectories, groups, and what an epoch sampled."""

from pathlib import Path
from typing import get_args

from sqlalchemy import Connection
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from lineal.db.depgpo import listings as epochs
from lineal.db.depgpo import searches, side_by_side
from lineal.db.depgpo.imports import differing_rewards
from lineal.db.depgpo.listings import describe_trajectory
from lineal.db.overview import training_runs_of
from lineal.db.rounds import Round, get_round
from lineal.lineage.depgpo.stored import load_trajectory
from lineal.methods.depgpo.credit import FALLBACKS
from lineal.methods.depgpo.ownership import line_owners
from lineal.methods.errors import InputError
from lineal.methods.policy.agents.protocol import Ending
from lineal.methods.policy.groups import SPLITS
from lineal.web.charts import WIDE, Point, chart
from lineal.web.depgpo.graphs import AXIS, ROW, dependency_arcs
from lineal.web.lists import Filter, list_form, worded
from lineal.web.method import IdKind, SearchList
from lineal.web.rendering import Templates, choice, cursor, history

COLOURS = 8
TEMPLATES = Templates(Path(__file__).with_name("templates"), FALLBACKS=FALLBACKS, ROW=ROW, AXIS=AXIS)
_FILTERS = [
    Filter("task", "Task", "text"),
    Filter("split", "Split", worded([*SPLITS, "imported"])),
    Filter("outcome", "Outcome", worded(epochs.OUTCOMES)),
    Filter("ending", "Ending", worded(get_args(Ending))),
    Filter("fallback", "Fallback", worded(["none", "any", *FALLBACKS])),
    Filter("min_reward", "Reward from", "number"),
    Filter("max_reward", "Reward to", "number"),
    Filter("update", "Update", "count"),
]


def _import_section(request: Request, connection: Connection, stored: Round) -> str:
    selection = choice(request, "show", ("imported", "differing")) or "imported"
    if selection == "differing":
        listed = differing_rewards(connection, stored.id, cursor(request))
    else:
        listed = epochs.groups_of(connection, stored.id, selection, cursor(request))
    return TEMPLATES.part(request, "import.html", round=stored, selection=selection, listed=listed)


def round_section(request: Request, connection: Connection, stored: Round) -> str:
    if stored.of_import:
        return _import_section(request, connection, stored)
    if not (splits := epochs.sampled_splits(connection, stored.id)):
        return ""
    selection = choice(request, "show", epochs.SELECTIONS) or splits[0]
    rewards = epochs.rewards_by_update(connection, stored.id)
    return TEMPLATES.part(
        request,
        "epoch.html",
        round=stored,
        splits=splits,
        selection=selection,
        usage=epochs.credit_usage(connection, stored.id),
        has_advantage=epochs.has_advantage(connection, stored.id),
        rewards=chart([Point(x, y, label=f"Update {x}: {y:.3f}") for x, y in rewards], size=WIDE),
        groups=epochs.groups_of(connection, stored.id, selection, cursor(request)),
    )


def trajectories(request: Request) -> Response:
    form = list_form(request, _FILTERS, worded(epochs.TRAJECTORIES.sorts))
    with history() as connection:
        found = get_round(connection, request.path_params["id"])
        listed = epochs.TRAJECTORIES.page(connection, form.selection, round=found.id)
        matches = epochs.TRAJECTORIES.count(connection, form.selection, round=found.id)
    return TEMPLATES.page(
        request, "trajectories.html", round=found, form=form, listed=listed, matches=matches
    )


def group(request: Request) -> Response:
    """Its trajectories side by side: all, or those that the parameters `with` name."""
    with history() as connection:
        if not (found := side_by_side.find_group(connection, group_id := request.path_params["id"])):
            raise InputError(f"No group has the id {group_id}.")
        members = epochs.members_of(connection, group_id)
        ids = {str(member["id"]): member["id"] for member in members}
        chosen = request.query_params.getlist("with")
        if strangers := [one for one in chosen if one not in ids]:
            raise HTTPException(400, f"Group {group_id} has no trajectory {strangers[0][:40]!r}.")
        columns = side_by_side.verdicts_of(connection, [ids[one] for one in chosen or ids], cursor(request))
        shown = [row.id for row in columns.rows]
        steps = side_by_side.steps_of(connection, shown)
        commands = side_by_side.commands_of(connection, shown)
        made_in = get_round(connection, found.round_id)
    return TEMPLATES.page(
        request,
        "group.html",
        group=found,
        round=made_in,
        members=members,
        chosen=chosen,
        columns=columns,
        steps=steps,
        commands=commands,
        most_characters=side_by_side.MOST_CHARACTERS,
        longest=max((step + 1 for _, step in steps), default=0),
        heaviest=max([1, *(abs(step.advantage or step.weight or 0) for step in steps.values())]),
    )


def trajectory(request: Request) -> Response:
    with history() as connection:
        found = load_trajectory(request.path_params["id"])
        members = epochs.members_of(connection, found.group.id)
        runs = training_runs_of(connection, [found.round.id])
    evidence = found.trajectory.evidence
    credit = found.judged.credit
    writers = [command.command for command in credit.commands if command.kind == "write"]
    weights = [
        Point(step, weight, label=f"Step {step}: weight {weight:.3f}", link=f"#step-{step}")
        for step, weight in enumerate(found.judged.weights)
    ]
    checked = {row.path for row in evidence.checked}
    return TEMPLATES.page(
        request,
        "trajectory.html",
        found=found,
        members=members,
        runs=runs,
        graph=dependency_arcs(evidence, credit),
        colours={command: f"ink{place % COLOURS}" for place, command in enumerate(writers)},
        weights=chart(weights, {"": 1}, size=(400, 190)),
        files=sorted(line_owners(evidence).items(), key=lambda file: file[0] not in checked),
        checked=checked,
        full="full" in request.query_params,
    )


ROUTES = {
    "/rounds/{id:id}/trajectories": trajectories,
    "/groups/{id:id}": group,
    "/trajectories/{id:id}": trajectory,
}
SHARES = ["*pass_at_*", "redistributed_if_rewarded"]
ID_KINDS = [
    IdKind("trajectory", "/trajectories", describe_trajectory),
    IdKind("group", "/groups", side_by_side.describe_group),
]
SEARCH_LISTS = [
    SearchList(name, takes, find, TEMPLATES, f"found_{name}.html", scans=True)
    for name, takes, find in (
        ("tasks", "a task's name, or a phrase from its instruction", searches.tasks_saying),
        ("commands", "a phrase from a command", searches.commands_saying),
        ("transcripts", "a phrase from an output, reply, file or error", searches.transcripts_saying),
    )
]
