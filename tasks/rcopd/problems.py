"""Gathers a round's problems from their sources, holds some out, and stores them and the demonstrations."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection

from lineal.db.experiments import pinned_components
from lineal.db.locks import Claim
from lineal.db.metrics import record_metrics
from lineal.db.policy.tasks import write_demonstrations
from lineal.db.rcopd.problems import (
    excluded_keys,
    seen_keys,
    split_keys,
    store_source,
    write_round_problems,
)
from lineal.db.rounds import Round, branch, record_once
from lineal.db.sources import register_source
from lineal.environments.problems.dials import dial_demonstrations, dial_problems
from lineal.environments.problems.files import (
    ProblemRecord,
    ProblemSet,
    dataset_name,
    read_dataset,
    read_problems,
)
from lineal.lineage.rcopd.impact import DemonstrationFilter
from lineal.methods.errors import InputError
from lineal.methods.hashing import content_hash, content_of
from lineal.methods.policy.agents import Message
from lineal.methods.policy.groups import SPLITS, Split
from lineal.methods.rcopd.problems import Problem, choose_held_out, generated_name
from lineal.recipes.rcopd import RCOPDRecipe
from lineal.tasks.rounds import commit_shard, done_shards, round_and_recipe, round_task

log = logging.getLogger(__name__)

GENERATED_DEMONSTRATIONS = "generated demonstrations"


class ProblemSource(NamedTuple):
    split: Split
    identity: str
    origin: Path | str
    found: ProblemSet

    @property
    def role(self) -> str:
        return f"{self.split} problems"


class _Given(NamedTuple):
    problem_id: int
    source_id: int
    name: str
    key: str


def problem_sources(recipe: RCOPDRecipe) -> Iterator[ProblemSource]:
    """Generated problems fill a split only if neither it nor the training split has the user's own."""
    own = recipe.problems
    generator = recipe.generator
    for split in SPLITS:
        solved = split == "train"
        for path in getattr(own, split):
            found = read_problems(path, own.columns, solved=solved)
            yield ProblemSource(split, content_of(path), path, found)
        if own.dataset and (part := getattr(own.dataset, split)):
            found = read_dataset(own.dataset, part, own.columns, solved=solved)
            yield ProblemSource(split, content_hash(found.records), dataset_name(own.dataset, part), found)
        if not own.gives("train") and not own.gives(split) and (count := getattr(generator, split)):
            drawn = dial_problems(split, count, generator.steps, generator.seed)
            found = ProblemSet([ProblemRecord(generated_name(one.key), one) for one in drawn])
            yield ProblemSource(split, content_hash(drawn), f"generated {split} problems", found)


def generated_demonstrations(recipe: RCOPDRecipe) -> list[tuple[Problem, list[Message]]]:
    own = recipe.generator
    return list(dial_demonstrations(own.demonstrations, own.steps, own.mistakes, own.seed, recipe.prompts))


def _store_sources(
    connection: Connection, this: Round, sources: Sequence[ProblemSource]
) -> dict[Split, list[_Given]]:
    """Returns each split's problems. Of several copies, the first counts."""
    pinned = {(role, identity) for role, identity, _ in pinned_components(connection, this.id)}
    given: dict[Split, dict[str, _Given]] = {split: {} for split in SPLITS}
    for source in sources:
        if (source.role, source.identity) not in pinned:
            raise InputError(f"{source.origin} has changed since this round began. Put it back as it was.")
        skipped = source.found.skipped
        if skipped and record_once(
            connection, this.experiment_id, "records_skipped", f"in the file {source.identity}"
        ):
            log.warning(
                "Records of problems that are skipped: %d. The first is %s.", len(skipped), skipped[0]
            )
        source_id, ids = store_source(connection, source.identity, source.origin, source.found.records)
        for own, (name, problem) in zip(ids, source.found.records, strict=True):
            key = problem.key
            given[source.split].setdefault(key, _Given(own, source_id, name, key))
    return {split: list(found.values()) for split, found in given.items()}


def _own_validation(connection: Connection, this: Round, most: int, pool: Sequence[_Given]) -> list[_Given]:
    """It is the parent round's set while `most` is unchanged, so that rounds can be compared."""
    earlier = branch(connection, this.parent_id)
    keys = [one.key for one in pool]
    held = split_keys(connection, [item.id for item in earlier[-1:]], "validation")
    chosen = held.intersection(keys)
    if not chosen or earlier[-1].stored_recipe["problems"]["held_out"] != most:
        chosen = choose_held_out(keys, most, held, seen_keys(connection, [item.id for item in earlier]))
    return [one for one in pool if one.key in chosen]


@round_task
def register_problems(claim: Claim) -> None:
    if done_shards(claim, "problems"):
        return
    this, recipe = round_and_recipe(claim, RCOPDRecipe)
    sources = list(problem_sources(recipe))
    with commit_shard(claim, "problems") as connection:
        given = _store_sources(connection, this, sources)
        states = dict.fromkeys(excluded_keys(connection, recipe.exclude), "excluded")
        states |= {one.key: "held_out" for one in given["test"]}
        if recipe.problems.gives("train") and not given["validation"]:
            pool = [one for one in given["train"] if one.key not in states]
            given["validation"] = _own_validation(connection, this, recipe.problems.held_out, pool)
        states |= {one.key: "held_out" for one in given["validation"]}
        usable = sum(one.key not in states for one in given["train"])
        if not usable:
            raise InputError("Every training problem is excluded or held out. Give others in problems.train.")
        rows = (
            (this.id, split, *one[:3], states.get(one.key, "usable") if split == "train" else "usable")
            for split, found in given.items()
            for one in found
        )
        write_round_problems(connection, rows)
        record_metrics(connection, this.id, {"training_problems": usable})
    if not given["validation"]:
        log.warning(
            "No problem is held out for validation, so there is no accuracy. Set problems.validation."
        )


@round_task
def store_dial_demonstrations(claim: Claim) -> None:
    this, recipe = round_and_recipe(claim, RCOPDRecipe)
    if done_shards(claim, "demonstrations") or not recipe.generator.demonstrations:
        return
    shown = generated_demonstrations(recipe)
    identity = content_hash(shown)
    with commit_shard(claim, "demonstrations") as connection:
        source_id = register_source(connection, "demonstrations", identity, GENERATED_DEMONSTRATIONS)
        held = split_keys(connection, [this.id], "validation") | split_keys(connection, [this.id], "test")
        excluded = DemonstrationFilter(recipe.exclude, excluded_keys(connection, recipe.exclude))
        rows = []
        for problem, messages in shown:
            name = generated_name(problem.key)
            state = "held_out" if problem.key in held else "kept"
            state = "excluded" if excluded.covers(identity, name, messages) else state
            rows.append((source_id, name, messages, state, None))
        kept = sum(state == "kept" for *_, state, _ in rows)
        if not kept:
            raise InputError("Every demonstration is excluded or shows a held-out problem.")
        write_demonstrations(connection, this.id, rows)
        record_metrics(connection, this.id, {"demonstrations": kept})
