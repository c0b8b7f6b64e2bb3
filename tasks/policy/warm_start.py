"""The warm start, which is round 0: stores the demonstrations, then fine-tunes on the stored ones."""

import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sqlalchemy import Row

from lineal.db.bulk import storable
from lineal.db.locks import Claim
from lineal.db.metrics import record_metrics
from lineal.db.policy.tasks import demonstrations_hash, given_tasks, kept_demonstrations, write_demonstrations
from lineal.db.sources import register_source
from lineal.environments.terminal.demonstration_files import DemonstrationRecord, read_files
from lineal.environments.terminal.generator import splits
from lineal.environments.terminal.task import without_canary
from lineal.environments.terminal.transcripts.conversations import is_learnt
from lineal.lineage.policy.contents import texts_of
from lineal.lineage.policy.exclusions import ExcludedDemonstrations
from lineal.methods.errors import InputError
from lineal.methods.hashing import content_hash, derive_seed, file_hash
from lineal.methods.policy.agents import Agent, Message
from lineal.models.decoders import pin_decoder
from lineal.models.distributed import is_main_process, run_in_processes
from lineal.models.policy.warm_start import WarmStart, warm_start
from lineal.recipes.policy import EpochRecipe, TerminalRecipe
from lineal.tasks.policy.stored_demonstrations import PassedRecord, named_experiment, read_experiment
from lineal.tasks.rounds import commit_shard, done_shards, load_round, recipe_of, round_task
from lineal.tasks.training_runs import TrainingRun
from lineal.workspace.database import reading

log = logging.getLogger(__name__)

_RUN = "warm-start"
_CAUSES_SHOWN = 10


class DemonstrationSource(NamedTuple):
    identity: str
    origin: Path | str
    records: Sequence[DemonstrationRecord]


def demonstration_sources(recipe: TerminalRecipe) -> Iterator[DemonstrationSource]:
    agent = recipe.load_agent()
    if generated := list(splits.demonstrations(recipe.generator, agent)):
        records = [DemonstrationRecord(*named) for named in generated]
        yield DemonstrationSource(content_hash(generated), "generated demonstrations", records)
    for given in recipe.warm_start.files:
        for path, records in read_files(given, agent):
            yield DemonstrationSource(file_hash(path), path, records)
    for name in dict.fromkeys(map(named_experiment, recipe.warm_start.experiments)):
        passed = read_experiment(name, agent)
        yield DemonstrationSource(content_hash([record.messages for record in passed]), name, passed)


def _barred_instructions(given: Sequence[Row[Any]]) -> dict[str, str]:
    """Maps the instructions of held-out and excluded tasks to the state of a demonstration that shows one.

    An instruction that a usable training task also has is allowed, since training shows it anyway.
    """
    # A stored instruction may open with a canary comment, which no agent is shown.
    shown = [(without_canary(row.instruction).strip(), row) for row in given]
    allowed = {"", *(text for text, row in shown if row.split == "train" and row.state == "usable")}
    barred = {text: "held_out" for text, row in shown if row.split != "train"}
    barred |= {text: "excluded" for text, row in shown if row.state == "excluded"}
    return {instruction: state for instruction, state in barred.items() if instruction not in allowed}


def _barred_tasks(given: Sequence[Row[Any]]) -> dict[str, str]:
    """The same by hash. A stored trajectory's task is known, even if others share its instruction."""
    barred = {row.sha256: "held_out" for row in given if row.split != "train"}
    return barred | {row.sha256: "excluded" for row in given if row.state == "excluded"}


def _state(messages: Sequence[Message], barred: dict[str, str]) -> str:
    shown = "\n".join(message["content"] for message in messages if message["role"] != "assistant")
    return next((state for instruction, state in barred.items() if instruction in shown), "kept")


def _warn_of_faults(source: DemonstrationSource, agent: Agent) -> None:
    skipped = [record for record in source.records if record.problem]
    causes: dict[str, DemonstrationRecord] = {}
    for record in skipped:
        causes.setdefault(re.sub(r"\d+", "", record.problem or ""), record)
    if skipped:
        examples = " ".join(f"{one.place}: {one.problem}" for one in list(causes.values())[:_CAUSES_SHOWN])
        log.warning("%s: %d records skipped, such as %s", source.origin, len(skipped), examples)
    replies = [one["content"] for record in source.records for one in record.messages if is_learnt(one)]
    if malformed := sum(agent.read(reply).malformed for reply in replies):
        log.warning(
            "%s: %d of %d replies do not follow agent.format.", source.origin, malformed, len(replies)
        )


@round_task
def store_demonstrations(claim: Claim) -> None:
    if done_shards(claim, "demonstrations"):
        return
    recipe = recipe_of(claim, TerminalRecipe)
    rows: list[tuple[int, str, object, str, int | None]] = []
    with commit_shard(claim, "demonstrations") as connection:
        given = given_tasks(connection, claim.round_id)
        barred = _barred_instructions(given)
        barred_tasks = _barred_tasks(given)
        sources = list(demonstration_sources(recipe))
        from_excluded_sources = [
            texts_of(record.messages, recipe.agent.task)
            for source in sources
            if source.identity in recipe.exclude.sources
            for record in source.records
            if record.messages
        ]
        excluded = ExcludedDemonstrations(
            connection, load_round(claim), recipe.exclude, from_excluded_sources
        )
        for source in sources:
            _warn_of_faults(source, recipe.load_agent())
            source_id = register_source(connection, "demonstrations", source.identity, source.origin)
            for record in (record for record in source.records if record.messages):
                messages = [
                    {**message, "content": storable(message["content"])} for message in record.messages
                ]
                state = "excluded" if excluded.covers(messages) else _state(messages, barred)
                trajectory_id = None
                if isinstance(record, PassedRecord):
                    state = barred_tasks.get(record.task_sha256, state)
                    trajectory_id = record.trajectory_id
                rows.append((source_id, record.place, messages, state, trajectory_id))
        kept = sum(state == "kept" for *_, state, _ in rows)
        if rows and not kept:
            raise InputError("Every demonstration is excluded or shows a held-out task. Give others.")
        if kept < len(rows):
            log.warning(
                "%d demonstrations are left out: they are excluded, or show a held-out task.",
                len(rows) - kept,
            )
        write_demonstrations(connection, claim.round_id, rows)
        record_metrics(connection, claim.round_id, {"demonstrations": kept})


@round_task
def fine_tune(claim: Claim) -> tuple[int, str]:
    """Returns the checkpoint's id, and the hash of what it was trained on."""
    recipe = recipe_of(claim, EpochRecipe)
    made = TrainingRun(claim, _RUN, None).checkpoint_id
    if made is None:
        torch.set_num_threads(recipe.threads)
        made = run_in_processes(recipe.warm_start.training.processes, _train, claim)
    assert made is not None
    with reading() as connection:
        return made, demonstrations_hash(connection, claim.round_id)


def _train(claim: Claim) -> int | None:
    """Runs in every training process. The main one stores the checkpoint."""
    recipe = recipe_of(claim, EpochRecipe)
    run = TrainingRun(claim, _RUN, None)
    with reading() as connection:
        conversations = kept_demonstrations(connection, claim.round_id)
    training = recipe.warm_start.training
    seed = derive_seed(load_round(claim).seed, "warm start")
    plan = WarmStart(
        pin_decoder(recipe.decoder), training, recipe.lora, recipe.workload.context, seed, recipe.tools()
    )
    with tempfile.TemporaryDirectory(prefix="lineal-policy-") as folder:
        with run.hooks(training.total_steps(len(conversations)) if conversations else 0) as hooks:
            warm_start(plan, conversations, Path(folder), hooks)
        return run.finish(Path(folder), "Policy-0") if is_main_process() else None
