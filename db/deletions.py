"""Deletes an experiment's rows. What its forks inherit passes to them, and is not deleted."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, delete, exc, insert, select, text, update

from lineal.db.ownership import Ownership
from lineal.db.retention import blob_sizes
from lineal.db.rounds import record_event
from lineal.db.sessions import turn_off_jit
from lineal.db.tables import (
    checkpoint_files,
    checkpoints,
    deletions,
    events,
    experiments,
    rounds,
    training_runs,
)
from lineal.db.ticks import schedule_state
from lineal.db.unused_inputs import delete_unused, used_inputs
from lineal.methods.errors import InputError, RunError

# Of several forks that inherit a round, the oldest whose head is built on it takes it over.
_HEIRS = """
SELECT DISTINCT ON (r.number, r.id) r.id, r.number, heir.id AS heir_id, heir.name
FROM rounds r JOIN experiment_rounds er ON er.round_id = r.id AND er.inherited
JOIN experiments heir ON heir.name = er.experiment
WHERE r.experiment_id = :experiment ORDER BY r.number, r.id, er.on_head_branch DESC, heir.id"""
_CHECKPOINTS = """SELECT c.id || ':' || c.content_hash FROM checkpoints c
                  JOIN experiment_rounds USING (round_id) WHERE experiment = :name"""
# Otherwise a later namesake would pass for the parent of its forks.
_MARK_FORKS = """UPDATE events SET detail = :old || ' (deleted)' || substr(detail, length(:old) + 1)
                 WHERE kind = 'forked' AND split_part(detail, ';', 1) = :old"""


class InUse(InputError):
    """Other experiments have rows that refer to what would be deleted."""

    def __init__(self, name: str, uses: dict[str, list[str]]) -> None:
        self.users = sorted(uses)
        listed = "; ".join(f"{user} refers to its {' and '.join(uses[user])}" for user in self.users)
        super().__init__(
            f"{name} cannot be deleted, since others could no longer say where their results came from: "
            f"{listed}. Delete {', '.join(self.users)} first, or free the weights of {name} with "
            "`lineal workspace prune`."
        )


class DeletedRows(NamedTuple):
    counts: dict[str, int]
    """By table."""
    kept: dict[str, list[int]]
    """The numbers of the rounds that each fork has taken over."""


def _pass_on_rounds(connection: Connection, owners: Ownership, experiment: Row[Any]) -> dict[str, list[int]]:
    """Makes each inherited round, with all that is about it, the own round of a fork."""
    heirs = defaultdict(list)
    for row in connection.execute(text(_HEIRS), {"experiment": experiment.id}):
        heirs[row.heir_id, row.name].append(row)
    for (heir_id, _), taken in heirs.items():
        ids = [row.id for row in taken]
        connection.execute(update(rounds).where(rounds.c.id.in_(ids)).values(experiment_id=heir_id))
        connection.execute(
            update(training_runs).where(training_runs.c.round_id.in_(ids)).values(mirrored_at=None)
        )
        for link in owners.links:
            if link.target == "experiments" and (its_round := owners.round_of(link.table, "t")):
                # These two are the history of the experiment, and not of the round that they name.
                only = "AND t.kind NOT IN ('rolled_back', 'forked')" if link.table == events.name else ""
                moving = f"""
                    UPDATE {link.table} t SET ({", ".join(link.columns)}) = (
                        SELECT {", ".join(link.target_columns)} FROM experiments WHERE id = :heir)
                    FROM experiments e
                    WHERE {link.joins("t", "e")} AND e.id = :experiment
                      AND {its_round} = ANY(:rounds) {only}"""
                connection.execute(
                    text(moving), {"heir": heir_id, "experiment": experiment.id, "rounds": ids}
                )
        for round_id in ids:
            record_event(
                connection,
                heir_id,
                "took_over",
                f"from {experiment.name}, which is deleted",
                round_id=round_id,
            )
    return {name: [row.number for row in taken] for (_, name), taken in heirs.items()}


def _pass_on_calls(connection: Connection, owners: Ownership, going: dict[str, Any]) -> None:
    """A stored chat call answers any round that asks the same, so it passes to a round that has used it."""
    for link in owners.links:
        if link.target == "chat_calls" and (its_round := owners.round_of(link.table, "t")):
            moving = f"""
                UPDATE chat_calls c SET round_id = {its_round} FROM {link.table} t
                WHERE {link.joins("t", "c")} AND c.round_id = ANY(:rounds)
                  AND {its_round} <> ALL(:rounds) AND NOT {owners.chosen(link.table, "t")}"""
            connection.execute(text(moving), going)


def _refuse_used(connection: Connection, owners: Ownership, name: str, going: dict[str, Any]) -> None:
    uses = defaultdict(set)
    for link in filter(owners.is_reference, owners.links):
        query = f"""
            SELECT (SELECT name FROM experiments WHERE id = owner_id) FROM (
                SELECT DISTINCT {owners.experiment_of(link.table, "t")} AS owner_id
                FROM {link.table} t JOIN {link.target} used ON {link.joins("t", "used")}
                WHERE {owners.chosen(link.target, "used")} AND NOT {owners.chosen(link.table, "t")}
            ) users"""
        for user in connection.scalars(text(query), going):
            uses[user or f"the rows of {link.table}"].add(link.target)
    if uses:
        raise InUse(name, {user: sorted(tables) for user, tables in uses.items()})


def _delete_chosen(connection: Connection, owners: Ownership, going: dict[str, Any]) -> dict[str, int]:
    """It is one statement, since foreign keys are checked at its end, and so the order does not matter."""
    parts = [
        f"gone_{place} AS (DELETE FROM {table} t WHERE {owners.chosen(table, 't')} RETURNING 1)"
        for place, table in enumerate(owners.tables)
    ]
    totals = [f"(SELECT count(*) FROM gone_{place})" for place in range(len(parts))]
    counts = connection.execute(text(f"WITH {', '.join(parts)} SELECT {', '.join(totals)}"), going).one()
    connection.execute(text("SET CONSTRAINTS ALL IMMEDIATE"))
    return {table: count for table, count in zip(owners.tables, counts, strict=True) if count}


def delete_rows(
    connection: Connection,
    experiment: Row[Any],
    weakened: Callable[[], list[str]] = list,
    *,
    keep_inputs: bool = False,
) -> DeletedRows:
    """Also lists in `deletions` what is left to remove outside the database. After an error, roll back.

    An exclusion may rest on rows that no key refers to: those of the rounds that read what it names. So
    `weakened` is asked for the experiments whose exclusions stand for less than they did.
    """
    turn_off_jit(connection)
    connection.execute(select(experiments.c.id).filter_by(id=experiment.id).with_for_update())
    owners = Ownership(connection)
    try:
        had = list(connection.scalars(text(_CHECKPOINTS), {"name": experiment.name}))
        kept = _pass_on_rounds(connection, owners, experiment)
        ids = list(
            connection.scalars(select(rounds.c.id).filter_by(experiment_id=experiment.id).with_for_update())
        )
        going = {"experiment": experiment.id, "rounds": ids}
        _pass_on_calls(connection, owners, going)
        _refuse_used(connection, owners, experiment.name, going)
        _note_remains(connection, experiment, ids, had)
        connection.execute(text(_MARK_FORKS), {"old": f"from {experiment.name}"})
        used = used_inputs(connection, owners, going)
        counts = _delete_chosen(connection, owners, going)
        if names := weakened():
            raise InputError(
                f"{experiment.name} cannot be deleted, since only its rounds tell what {', '.join(names)} "
                "must not train on. If that fork has not run a round yet, run one and try again. Otherwise "
                f"delete it first, or free the weights of {experiment.name} with `lineal workspace prune`."
            )
        with connection.begin_nested() as trial:
            inputs = {} if keep_inputs else delete_unused(connection, owners, used)
            if inputs and weakened():
                trial.rollback()
                inputs.clear()
        return DeletedRows(dict(sorted((counts | inputs).items())), kept)
    except exc.DBAPIError as error:
        cause = str(error.orig).partition("\n")[0]
        raise RunError(f"{experiment.name} could not be deleted, and is unchanged: {cause}.") from error


def _note_remains(connection: Connection, experiment: Row[Any], round_ids: list[int], had: list[str]) -> None:
    runs = connection.execute(select(training_runs).where(training_runs.c.round_id.in_(round_ids))).all()
    files = select(checkpoint_files.c.sha256).join(checkpoints).where(checkpoints.c.round_id.in_(round_ids))
    # A flow of the user's own, from which a schedule was set, is not the experiment's.
    flow_runs = select(events.c.prefect_flow_run_id).where(
        events.c.experiment_id == experiment.id,
        events.c.prefect_flow_run_id.is_not(None),
        events.c.kind.in_(("started", "measured", "deployed_run")) | events.c.kind.startswith("tick_"),
    )
    row = insert(deletions).values(
        name=experiment.name,
        blobs=list(connection.scalars(files.distinct())),
        run_keys=[run.key for run in runs],
        mlflow_run_ids=[run.mlflow_run_id for run in runs if run.mlflow_run_id],
        checkpoints=had,
        mirrored=not experiment.imported,
        scheduled=schedule_state(connection, experiment.id) is not None,
        flow_run_ids=list(connection.scalars(flow_runs.distinct())),
    )
    connection.execute(row)


def lost_checkpoints(connection: Connection, listed: Sequence[str]) -> list[str]:
    """Those of these, each ID:HASH, that no fork has taken over."""
    ids = {one: int(one.partition(":")[0]) for one in listed}
    kept = set(connection.scalars(select(checkpoints.c.id).where(checkpoints.c.id.in_(ids.values()))))
    return [one for one in listed if ids[one] not in kept]


def unheld_blobs(connection: Connection, hashes: Sequence[str]) -> list[str]:
    """Those of these files that no checkpoint holds."""
    return sorted(set(hashes) - blob_sizes(connection, freed=False).keys())


def unfinished_deletion(connection: Connection, name: str) -> Row[Any] | None:
    return connection.execute(select(deletions).filter_by(name=name)).first()


def finish_deletion(connection: Connection, name: str) -> None:
    connection.execute(delete(deletions).filter_by(name=name))


def excluding_experiments(connection: Connection) -> Sequence[Row[Any]]:
    """The experiments whose recipes exclude sources or records."""
    query = """SELECT * FROM experiments
               WHERE recipe #> '{exclude,sources}' <> '[]' OR recipe #> '{exclude,records}' <> '[]'
               ORDER BY id"""
    return connection.execute(text(query)).all()
