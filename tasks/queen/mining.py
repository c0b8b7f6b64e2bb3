"""Turns sampled positions into training examples: by the teacher in round 0, and by mining afterwards."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import torch
from sqlalchemy import Row

from lineal.db.bulk import storable
from lineal.db.chat_calls import tokens_used
from lineal.db.locks import Claim
from lineal.db.metrics import record_metrics
from lineal.db.queen.datasets import claim_counts, dataset_hash, funnel, vacuum_roots
from lineal.db.queen.decisions import write_decisions
from lineal.db.queen.exclusions import off_limits
from lineal.db.queen.samples import count_samples, read_samples
from lineal.db.rounds import Round
from lineal.methods.errors import RunError
from lineal.methods.hashing import derive_seed
from lineal.methods.needs import Ask, Provider, settle
from lineal.methods.queen.decisions import Decision
from lineal.methods.queen.needs import ExpertMoves, Text
from lineal.methods.queen.rules import mine
from lineal.methods.queen.scores import Search
from lineal.models.queen.model import QueenModel
from lineal.recipes.models import Precision
from lineal.recipes.queen import MergerSettings, QueenRecipe, TeacherSettings
from lineal.tasks.chat_calls import chat_provider, release_chats
from lineal.tasks.queen.expert_lines import candidates
from lineal.tasks.queen.searches import stored_engine
from lineal.tasks.rounds import commit, commit_shard, round_and_recipe, round_task
from lineal.tasks.training_runs import checkout
from lineal.workspace.database import database, reading
from lineal.workspace.settings import Workspace, current_workspace

log = logging.getLogger(__name__)

_LARGE_ROUND = 20_000
"""From this many roots on, counting their outcomes is slow unless the table is vacuumed first."""


@functools.lru_cache(maxsize=1)
def _model(_: Workspace, checkpoint_id: int, precision: Precision) -> QueenModel:
    with checkout(checkpoint_id) as folder:
        return QueenModel.load(folder, precision)


def loaded_model(checkpoint_id: int, recipe: QueenRecipe) -> QueenModel:
    """A worker loads a checkpoint once, not once for each shard."""
    torch.set_num_threads(recipe.threads)
    return _model(current_workspace(), checkpoint_id, recipe.sampling.precision)


def release_models() -> None:
    """Frees the memory of loaded checkpoints and chat models, for training."""
    _model.cache_clear()
    release_chats()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


def _shard_roots(this: Round, recipe: QueenRecipe, number: int) -> list[Row[Any]]:
    size = recipe.round.shard
    with reading() as connection:
        return read_samples(connection, this.id, "roots", range(number * size, (number + 1) * size))


def _chat(this: Round, role: str, settings: TeacherSettings | MergerSettings) -> dict[type, Provider]:
    return {Ask: chat_provider(settings.chat, role, this.id, this.seed)} if settings.chat else {}


def _store(
    claim: Claim, number: int, drawn: Sequence[Row[Any]], chains: Sequence[list[Decision] | None]
) -> None:
    assert None not in chains, "live evidence is never missing"
    by_sample = [(row.id, chain or []) for row, chain in zip(drawn, chains, strict=True)]
    with commit_shard(claim, "roots", number) as connection:
        write_decisions(connection, claim.round_id, by_sample)


@round_task
def teach_shard(claim: Claim, number: int, encoder_id: int | None) -> None:
    this, recipe = round_and_recipe(claim, QueenRecipe)
    drawn = _shard_roots(this, recipe, number)
    rule = recipe.seeding_rule(this.seed, recipe.context(version=this.rules_version))

    def expert(needs: Sequence[tuple[int, ExpertMoves]]) -> list[tuple[str, ...]]:
        assert encoder_id is not None
        return candidates(encoder_id, [need.fen for _, need in needs], recipe)

    with stored_engine(recipe.engine) as engine, engine.deferring():
        providers: dict[type, Provider] = {Search: engine.provide, ExpertMoves: expert}
        providers |= _chat(this, "teacher", recipe.teacher)
        decisions = settle([rule(row.fen) for row in drawn], providers)
    _store(claim, number, drawn, [[decision] if decision else None for decision in decisions])


@round_task
def mine_shard(claim: Claim, number: int) -> None:
    """Generates, recurses, merges and filters, by the rules in `lineal.methods.queen.rules`."""
    this, recipe = round_and_recipe(claim, QueenRecipe)
    assert this.start_id is not None
    drawn = _shard_roots(this, recipe, number)
    with reading() as connection:
        context = recipe.context(off_limits(connection, this.id), this.rules_version)
    model = loaded_model(this.start_id, recipe)

    def explain(needs: Sequence[tuple[int, Text]]) -> list[str]:
        # A seed depends on its own sample and position only, so no text depends on its neighbours.
        seeds = [
            derive_seed(derive_seed(this.seed, "text", drawn[index].number), need.fen)
            for index, need in needs
        ]
        replies = model.explain([need.fen for _, need in needs], seeds, recipe.sampling)
        return [storable(reply.text) for reply in replies]

    with stored_engine(recipe.engine) as engine, engine.deferring():
        providers: dict[type, Provider] = {Search: engine.provide, Text: explain}
        providers |= _chat(this, "merger", recipe.merger)
        chains = settle([mine(row.fen, context) for row in drawn], providers)
    _store(claim, number, drawn, chains)


@round_task
def close_dataset(claim: Claim) -> str:
    """Records how many roots became examples, stops the round if too few did, and returns their hash."""
    this, recipe = round_and_recipe(claim, QueenRecipe)
    if recipe.round.roots >= _LARGE_ROUND:
        vacuum_roots(database())
    with commit(claim) as connection:
        outcomes = funnel(connection, this.id)
        positions = count_samples(connection, this.id, "roots")
        figures: dict[str, float] = {
            "positions": positions,
            "roots": sum(outcomes.values()),
            "examples": outcomes.get("kept", 0),
        }
        made, true = claim_counts(connection, this.id)
        if made:
            figures |= {"example_claims": made, "true_example_claims": true / made}
        figures |= tokens_used(connection, this.id)
        record_metrics(connection, this.id, figures)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
    if figures["examples"] < max(1, recipe.round.least_yield * positions):
        raise RunError(
            f"Round {this.number} kept {figures['examples']} examples from {positions} positions "
            f"({summary}), which is too few, so the head stays. To change the recipe, first run "
            f"`lineal rollback {this.experiment} --discard`."
        )
    log.info("  Roots: %s", summary)
    with reading() as connection:
        return dataset_hash(connection, this.id)
