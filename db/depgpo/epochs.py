"""The queries of an epoch that need DepGPO's credit: its batches, its figures and its dataset hash."""

from sqlalchemy import Connection, select, text

from lineal.db.depgpo.trace_tables import step_credits
from lineal.db.policy.groups import aggregate
from lineal.db.policy.tables import groups, steps, trajectories
from lineal.db.policy.tasks import records_hash
from lineal.methods.policy.turns import Experience, Turn


def read_batch(connection: Connection, update_id: int) -> list[Experience]:
    """What an update trains on: the verified trajectories of those of its groups that were not replaced."""
    rows = connection.execute(
        select(*steps.c["trajectory_id", "context_ids", "reply_ids", "logprobs"], step_credits.c.advantage)
        .select_from(groups.join(trajectories).join(steps).join(step_credits))
        .where(groups.c.update_id == update_id, ~groups.c.replaced, trajectories.c.error.is_(None))
        .order_by(groups.c.draw, groups.c.slot, trajectories.c.sample, steps.c.step)
    )
    found: dict[int, tuple[list[Turn], list[float]]] = {}
    for row in rows:
        turns, advantages = found.setdefault(row.trajectory_id, ([], []))
        turns.append(Turn(row.context_ids, row.reply_ids, row.logprobs))
        advantages.append(row.advantage)
    return [Experience(*lists) for lists in found.values()]


def credit_figures(connection: Connection, round_id: int, batch: int | None) -> dict[str, float]:
    """The share of trajectories whose credit was redistributed, in one batch or in the whole epoch."""
    redistributed = "(SELECT (fallback IS NULL)::int FROM trajectory_credits WHERE trajectory_id = t.id)"
    columns = f"""
        avg({redistributed}) FILTER (WHERE t.error IS NULL) AS redistributed_share,
        avg({redistributed}) FILTER (WHERE t.reward > 0) AS redistributed_if_rewarded"""
    return aggregate(connection, columns, round_id, "train", batch)


def trajectory_fates(connection: Connection, round_id: int) -> dict[str, dict[str, int]]:
    """For each split, counts the trajectories by what became of them, commonest first."""
    query = """
        SELECT g.split, CASE WHEN t.error IS NOT NULL THEN 'error'
                             WHEN g.replaced THEN 'replaced in a flat group'
                             ELSE CASE WHEN t.reward > 0 THEN 'rewarded' ELSE 'unrewarded' END ||
                                  CASE WHEN k.trajectory_id IS NULL THEN ''
                                       ELSE ' with ' || coalesce(k.fallback, 'redistributed credit') END
                        END, count(*)
        FROM groups g JOIN trajectories t ON t.group_id = g.id
        LEFT JOIN trajectory_credits k ON k.trajectory_id = t.id
        WHERE g.round_id = :round GROUP BY 1, 2 ORDER BY 1, 3 DESC, 2"""
    found: dict[str, dict[str, int]] = {}
    for split, fate, count in connection.execute(text(query), {"round": round_id}):
        found.setdefault(f"{split} trajectories", {})[fate] = count
    return found


def epoch_hash(connection: Connection, round_id: int) -> str:
    """Hashes the tasks, tokens, rewards and advantages of each batch. Row ids do not affect it."""
    query = """
        SELECT g.batch, g.replaced, t.content_hash,
               ARRAY(SELECT advantage FROM step_credits WHERE trajectory_id = t.id ORDER BY step)
        FROM groups g JOIN trajectories t ON t.group_id = g.id
        WHERE g.round_id = :round AND g.split = 'train' ORDER BY g.batch, g.draw, g.slot, t.sample"""
    return records_hash(connection.execute(text(query), {"round": round_id}))
