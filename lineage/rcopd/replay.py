"""Derives endings, diagnoses and spans again from stored segments and raw replies, with no model."""

from collections.abc import Sequence
from itertools import groupby, zip_longest
from typing import Any

from sqlalchemy import Connection

from lineal.db.metrics import read_measurements
from lineal.db.rcopd.chains import (
    StoredChain,
    accuracies,
    batch_of,
    chain_pages,
    read_page,
    reading_columns,
    span_columns,
)
from lineal.db.rounds import Round
from lineal.db.training_runs import marked_shards
from lineal.lineage.method import Part, Replayed
from lineal.methods.needs import Answered, Provider, settle
from lineal.methods.rcopd.chains import (
    Continue,
    Diagnose,
    Repair,
    RepairChain,
    Segment,
    Stretch,
    Tokenise,
    run_chain,
)
from lineal.methods.rcopd.problems import last_box
from lineal.methods.rcopd.settings import DistillationSettings
from lineal.methods.rcopd.spans import Span, weigh
from lineal.recipes.rcopd import RCOPDRecipe


def weigh_stored(
    batch: Sequence[StoredChain], chains: Sequence[RepairChain], settings: DistillationSettings
) -> dict[int, list[Span]]:
    """The spans of `chains`, which stand for the stored ones of a batch, by chain id."""
    pairs = zip(batch, chains, strict=True)
    groups = [[chain for _, chain in group] for _, group in groupby(pairs, lambda pair: pair[0].row.slot)]
    return dict(zip((one.row.id for one in batch), weigh(groups, settings), strict=True))


def _derive(stored: StoredChain, recipe: RCOPDRecipe) -> RepairChain | None:
    """None if the rule asks for evidence that the run never gathered."""
    stretches = dict(enumerate(stored.chain.stretches))
    held_out = stored.row.split != "train"
    if not held_out and (recipe.algorithm.name == "references") != (stored.chain.ending == "given"):
        return None

    def segment(need: Continue) -> Segment | None:
        if need.place not in stretches or (found := stretches[need.place].segment).kept_ids != need.kept_ids:
            return None
        return found._replace(answer=last_box(need.kept + "".join(step.text for step in found.steps)))

    def reply(need: Diagnose) -> Answered | None:
        return stretches[need.place].reply

    def repair(need: Tokenise) -> Repair | None:
        stretch = stretches[need.place]
        return stretch.repair if stretch.diagnosis == need.diagnosis else None

    rule = run_chain(stored.chain.opening, recipe.algorithm, recipe.diagnoser.break_text, held_out=held_out)
    providers: dict[type, Provider] = {
        Continue: lambda needs: [segment(need) for _, need in needs],
        Diagnose: lambda needs: [reply(need) for _, need in needs],
        Tokenise: lambda needs: [repair(need) for _, need in needs],
    }
    return settle([rule], providers)[0]


def _answer(stretch: Stretch | None) -> dict[str, Any] | None:
    return {"answer": stretch.segment.answer} if stretch else None


def _reading(stretch: Stretch | None) -> dict[str, Any] | None:
    return reading_columns(stretch) if stretch and stretch.reply else None


def _compare_chain(stored: StoredChain, chain: RepairChain, report: Replayed) -> None:
    chain_id = stored.row.id
    report.compare("chains", chain_id, {"ending": stored.chain.ending}, {"ending": chain.ending})
    if chain.ending != stored.chain.ending:
        report.outcomes[f"{stored.chain.ending} -> {chain.ending}"] += 1
    for place, (old, new) in enumerate(zip_longest(stored.chain.stretches, chain.stretches)):
        report.compare_row("segments", chain_id, _answer(old), _answer(new), f"segment {place}")
        report.compare_row("diagnoses", chain_id, _reading(old), _reading(new), f"segment {place}")


def _compare_spans(stored: StoredChain, spans: Sequence[Span], report: Replayed) -> None:
    old, new = ({(one.place, one.role): span_columns(one) for one in some} for some in (stored.spans, spans))
    for key in sorted(old.keys() | new.keys()):
        report.compare_row(
            "spans", stored.row.id, old.get(key), new.get(key), f"{key[1]} of segment {key[0]}"
        )


def _replay_batch(
    batch: Sequence[StoredChain],
    recipe: RCOPDRecipe,
    own: bool,
    report: Replayed,
    only: int | None,
    weighed: bool,
) -> None:
    """A weight depends on every chain of the batch, so spans are compared only if all can be derived."""
    derived = [_derive(one, recipe) for one in batch]
    known = [chain for chain in derived if chain]
    spans = weigh_stored(batch, known, recipe.algorithm) if weighed and len(known) == len(batch) else None
    for stored, chain in zip(batch, derived, strict=True):
        if only not in (None, stored.row.id):
            continue
        if chain is not None:
            _compare_chain(stored, chain, report)
        elif own:
            report.compare("chains", stored.row.id, {"ending": stored.chain.ending}, {"ending": None})
        else:
            report.needs_evidence += 1
        if spans is not None:
            _compare_spans(stored, spans[stored.row.id], report)


def _compare_accuracies(connection: Connection, stored: Round, report: Replayed) -> None:
    measured = {name: items for (name, _), items in read_measurements(connection, stored.id).items()}
    for split, metric in (("validation", "accuracy"), ("test", "test_accuracy")):
        if metric in measured:
            found = accuracies(connection, stored.id, split)
            derived = {item: found.get(item) for item in sorted(found.keys() | measured[metric].keys())}
            report.compare("measurements", stored.id, measured[metric], derived)


class RCOPDReplayer:
    """Under the round's own recipe, missing evidence is a mismatch."""

    counted = "Batches"

    def __init__(self, connection: Connection, stored: Round, recipe: RCOPDRecipe) -> None:
        self.connection = connection
        self.round = stored
        self.recipe = recipe
        self.own = recipe == stored.recipe
        self.weighed = marked_shards(connection, stored.id, "spans")

    def parts(self) -> list[Part]:
        """First the round's accuracies, then its chains."""
        return [Part(None, 0), *map(Part, chain_pages(self.connection, self.round.id))]

    def replay(self, key: int | Sequence[int] | None, report: Replayed) -> None:
        if key is not None:
            self.replay_batch(read_page(self.connection, self.round.id, key), report)
        elif self.own:
            _compare_accuracies(self.connection, self.round, report)

    def replay_batch(self, batch: Sequence[StoredChain], report: Replayed, only: int | None = None) -> None:
        first = batch[0].row
        weighed = first.split == "train" and first.batch in self.weighed
        if self.own and weighed:
            wanted = {"chains": self.recipe.chains_per_update}
            report.compare("updates", first.update_id, {"chains": len(batch)}, wanted)
        _replay_batch(batch, self.recipe, self.own, report, only, weighed)


def replay_round(
    connection: Connection, stored: Round, recipe: RCOPDRecipe, report: Replayed, only: int | None = None
) -> None:
    replayer = RCOPDReplayer(connection, stored, recipe)
    if only is None:
        for part in replayer.parts():
            replayer.replay(part.key, report)
    else:
        replayer.replay_batch(batch_of(connection, only), report, only)
