"""Keeps a round from becoming the head if it is worse than its parent, or if its training collapsed.

A held-out set can be small or absent, so a collapse has three signs: a loss that rose, a large divergence
from the parent, and a headline metric that fell by more than half.
"""

import logging

from sqlalchemy import Connection

from lineal.db.metrics import last_run, read_measurements, read_metrics, supervised_losses
from lineal.db.rounds import Round, branch
from lineal.methods.errors import InputError
from lineal.methods.statistics import paired_difference
from lineal.recipes.base import Recipe

log = logging.getLogger(__name__)


def check_gate(connection: Connection, recipe: Recipe, head_id: int | None) -> None:
    """Refuses a gate metric that the head lacks, since a misspelt one would let every round through."""
    if recipe.gate.enabled and recipe.gate.metric and head_id is not None:
        known = sorted({name for name, _ in read_measurements(connection, head_id)})
        if recipe.gate.metric not in known:
            raise InputError(
                f"gate.metric: the head has no held-out results for {recipe.gate.metric!r}. "
                f"It has: {', '.join(known) or 'none'}."
            )


def gate_verdict(connection: Connection, candidate: Round) -> str | None:
    """Returns why the head must stay, or None if it may move."""
    gate = candidate.recipe.gate
    if not gate.enabled or candidate.parent_id is None:
        return None
    metric = gate.metric or candidate.recipe.HEADLINE
    before = read_measurements(connection, candidate.parent_id)
    after = read_measurements(connection, candidate.id)
    shared = sorted(key for key in before.keys() & after.keys() if key[0] == metric)
    change = paired_difference(before[shared[0]], after[shared[0]], gate.confidence) if shared else None
    if change is None or change.high is None:
        log.warning("The gate cannot judge: this round and its parent share too few results for %s.", metric)
        return None
    if change.high >= 0:
        return None
    return (
        f"{metric} changed by {change.value:+.3f} ({gate.confidence:.0%} interval {change.low:+.3f} to "
        f"{change.high:+.3f}, {change.count} paired items)"
    )


MOST_DIVERGENCE = 2.0
"""The limit, in nats per token, on the metric `divergence`, which a method may store with its round."""
LOSS_MARGIN = 2.0
"""How far, in nats, a loss may exceed twice the run's first loss, which is noisy since it is one batch's."""
LAST_STEPS = 5
CONFIDENCE = 0.99


def _risen_loss(connection: Connection, candidate: Round) -> tuple[str, str] | None:
    """Returns the name of a run whose loss rose, and a description of the rise."""
    for run, (first, *later) in supervised_losses(connection, candidate.id).items():
        if later and (last := min(later[-LAST_STEPS:])) > 2 * first + LOSS_MARGIN:
            return run, f"the loss of the run {run} rose from {first:.3g} to {last:.3g}"
    return None


def _divergence(connection: Connection, candidate: Round) -> str | None:
    found = read_metrics(connection, [candidate.id])[candidate.id].get("divergence")
    if found is None or found.value is None or found.value <= MOST_DIVERGENCE:
        return None
    return (
        f"it finds its parent's own replies less likely by {found.value:.1f} nats a token, "
        f"where sound training stays below {MOST_DIVERGENCE:g}"
    )


def _fallen_headline(connection: Connection, candidate: Round) -> str | None:
    """Compares with each ancestor, to catch a slow fall, but stops at a gated one that the user accepted."""
    metric = candidate.recipe.HEADLINE
    after = {
        key: items for key, items in read_measurements(connection, candidate.id).items() if key[0] == metric
    }
    for ancestor in reversed(branch(connection, candidate.parent_id) if after else []):
        before = read_measurements(connection, ancestor.id)
        for key in sorted(before.keys() & after.keys()):
            change = paired_difference(before[key], after[key], CONFIDENCE)
            if change is None or change.value is None:
                continue
            items = before[key].keys() & after[key].keys()
            was = sum(before[key][item] for item in items) / len(items)
            now = sum(after[key][item] for item in items) / len(items)
            if not 0 <= now < was / 2:
                continue
            fall = f"{metric} fell from {was:.3g} in round {ancestor.number} to {now:.3g}"
            if change.high is not None and change.high < 0:
                return f"{fall}, on {change.count} paired items"
            if ancestor.id == candidate.parent_id and candidate.recipe.gate.collapse:
                log.warning("%s, but %d items are too few to tell that from noise.", fall, len(items))
        if ancestor.state == "gated":
            break
    return None


def collapse_sign(connection: Connection, candidate: Round) -> tuple[str, str] | None:
    """The training run that collapsed and the sign of that, whether or not the gate is on."""
    if risen := _risen_loss(connection, candidate):
        return risen
    sign = _divergence(connection, candidate) or _fallen_headline(connection, candidate)
    return (last_run(connection, candidate.id), sign) if sign else None


def collapse_verdict(connection: Connection, candidate: Round) -> str | None:
    """Describes the collapse and the setting to change. Returns None if the round is sound."""
    recipe = candidate.recipe
    if not recipe.gate.collapse or (found := collapse_sign(connection, candidate)) is None:
        return None
    run, sign = found
    return f"training collapsed: {sign}. Lower {recipe.RATES.get(run, 'the learning rate')}"
