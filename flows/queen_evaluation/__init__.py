"""The paper's evaluation of one checkpoint: what `lineal eval` does.

It moves no head, and the experiment may train meanwhile. Answers, searches, the judge's calls and games are
stored as they come, so it goes on where it stopped, and a second run measures nothing again.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lineal.db.checkpoints import get_checkpoint
from lineal.db.rounds import Round, get_round
from lineal.environments.chess.files import check_file
from lineal.flows.markdown import document, literal
from lineal.flows.queen_evaluation.position_sets import PositionSet, file_sets, held_out_sets
from lineal.methods.errors import InputError
from lineal.methods.statistics import Estimate
from lineal.recipes.keys import flatten, within
from lineal.recipes.queen import FILE_KINDS
from lineal.tasks.queen.players import Checkpoint, stored_checkpoint
from lineal.workspace.database import reading

if TYPE_CHECKING:
    from lineal.flows.queen_evaluation.strength import Strength
    from lineal.flows.queen_evaluation.substantiation import Coherence, Rates

PARTS = ("substantiation", "coherence", "strength")
READ_KEYS = (
    "ladder",
    "judge",
    "held_out.nodes",
    "held_out.temperature",
    "rules.line_plies",
    "round.shard",
    "threads",
    "engine.path",
    "engine.workers",
    *(f"sampling.{key}" for key in ("top_k", "top_p", "max_tokens", "batch", "precision")),
)


@dataclass(frozen=True)
class Positions:
    name: str
    origin: str
    graded: int
    left_out: int
    """How many positions were left out because the checkpoint or an ancestor trained on them."""


@dataclass
class Evaluation:
    """The results of `evaluate`. A part that did not run has an empty list."""

    checkpoint: str
    round_id: int
    nodes: int
    """The node limit of each search that grades a move."""
    sets: list[Positions] = field(default_factory=list)
    substantiation: "list[Rates]" = field(default_factory=list)
    coherence: "list[Coherence]" = field(default_factory=list)
    strength: "list[Strength]" = field(default_factory=list)


def _round_of(checkpoint: Checkpoint) -> Round:
    assert isinstance(checkpoint.place, int)
    with reading() as connection:
        this = get_round(connection, get_checkpoint(connection, checkpoint.place).round_id)
    if this.checkpoint_id != checkpoint.place:
        raise InputError(
            f"No finished round ends with {checkpoint.name}, and results are stored by round. "
            "Choose a checkpoint such as Pawn-1."
        )
    return this


def _checked_files(files: Mapping[str, Sequence[str | Path]]) -> dict[str, list[Path]]:
    if unknown := files.keys() - set(FILE_KINDS):
        raise InputError(f"Positions come from {', '.join(FILE_KINDS)}, not from {min(unknown)}.")
    paths: dict[str, list[Path]] = {}
    for kind in FILE_KINDS:
        for given in files.get(kind, ()):
            check_file(path := Path(os.path.expanduser(given)), kind)
            paths.setdefault(kind, []).append(path)
    return paths


def _checked_parts(only: Collection[str], checkpoint: Checkpoint, pgn: Path | None) -> set[str]:
    if unknown := set(only) - set(PARTS):
        raise InputError(f"There is no part {min(unknown)!r}. Choose from {', '.join(PARTS)}.")
    parts = set(only or PARTS)
    if checkpoint.recipe.judge is None:
        if "coherence" in only:
            raise InputError(
                "Coherence needs a judge. Add --set judge.model=NAME, and judge.base_url for an endpoint."
            )
        parts.discard("coherence")
    if pgn and "strength" not in parts:
        raise InputError("The PGN holds the rating's games. Add --only strength, or leave out --pgn.")
    if pgn and (pgn.is_dir() or not pgn.parent.is_dir()):
        raise InputError(f"The games cannot be written to {pgn}. Name a file in a folder that exists.")
    if pgn and os.path.lexists(pgn):
        raise InputError(f"{pgn} exists, and --pgn would replace it. Name a new file.")
    return parts


def _write_pgn(path: Path, games: str) -> None:
    try:
        path.write_text(games, encoding="utf-8")
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. The games are stored: run again."
        ) from None


def evaluate(
    reference: str,
    *,
    only: Collection[str] = (),
    files: Mapping[str, Sequence[str | Path]] | None = None,
    count: int = 1000,
    judged: int = 100,
    raw: bool = False,
    legal: bool = False,
    references: bool = False,
    pgn: Path | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Evaluates the Queen checkpoint `EXP[@LABEL]` as the paper does.

    `only` chooses among the parts `substantiation`, `coherence` and `strength`. By default all run, though
    coherence needs the recipe's `judge`. `files` maps `games`, `puzzles` and `positions` to paths, from which
    each set draws `count` positions. Without files the held-out positions are used. The judge reads the first
    `judged` of each set. The rates are those of the model unaided, with legal decoding, and checked as
    `explain` gives it; with `raw`, only the first. `legal` adds legal decoding to every part, and
    `references` adds the rates of Stockfish and a random mover. `pgn` is a new file for the rating's games.
    `overrides` are recipe keys that apply to this evaluation only.
    """
    if min(count, judged) < 1:
        raise InputError("An evaluation needs at least one position.")
    paths = _checked_files(files or {})
    checkpoint = stored_checkpoint(reference, overrides)
    if idle := [key for key in flatten(overrides or {}) if not within(key, READ_KEYS)]:
        raise InputError(f"{idle[0]} has no effect on an evaluation, which reads {', '.join(READ_KEYS)}.")
    parts = _checked_parts(only, checkpoint, pgn)
    this = _round_of(checkpoint)
    report = Evaluation(checkpoint.name, this.id, checkpoint.recipe.held_out.nodes)
    decodings = (False, True) if legal else (False,)

    # These import torch and Prefect, which bad input should not wait for.
    from lineal.flows.measurements import measure_in_flow
    from lineal.flows.queen_evaluation.strength import opponent_identities, strength
    from lineal.flows.queen_evaluation.substantiation import check_judge
    from lineal.workspace.mirror import try_mirror

    if "strength" in parts:
        opponent_identities(checkpoint.recipe)
    if checkpoint.recipe.judge and "coherence" in parts:
        check_judge(this.id, checkpoint.recipe.judge)

    def measure() -> Evaluation:
        if parts - {"strength"}:
            sets = file_sets(this.id, paths, count) if paths else held_out_sets(this.id)
            report.sets = [Positions(item.name, item.origin, len(item.fens), item.left_out) for item in sets]
            if not any(item.fens for item in sets):
                raise InputError(
                    f"{checkpoint.name} has trained on every one of those positions. Give others."
                )
            for chosen in (item for item in sets if item.fens):
                _measure_set(report, checkpoint, chosen, parts, decodings, judged, references, raw=raw)
        if "strength" in parts:
            played = [strength(this, checkpoint, legal=held) for held in decodings]
            report.strength = [found for found, _ in played]
            if pgn:
                named = ((game, found.player) for found, games in played for game in games)
                _write_pgn(pgn, "".join(game.pgn(f"{checkpoint.name} ({player})") for game, player in named))
        try_mirror(this.experiment)
        return report

    return measure_in_flow("evaluation", reference.partition("@")[0], this, measure, _described)


def _described(report: Evaluation) -> str:
    from lineal.flows.reports import metrics_table

    sections = [
        *((f"{one.player} on {one.positions}", one.metrics) for one in report.substantiation),
        *(
            (f"Model-labelled coherence of {one.player} on {one.positions}", one.scores)
            for one in report.coherence
        ),
    ]
    for one in report.strength:
        rating = Estimate(one.rating.rating, one.rating.low, one.rating.high, one.rating.games)
        sections.append((f"Strength of {one.player}", {"rating": rating}))
    return document(*(document(f"### {literal(title)}", metrics_table(found)) for title, found in sections))


def _measure_set(
    report: Evaluation,
    checkpoint: Checkpoint,
    chosen: PositionSet,
    parts: set[str],
    decodings: Sequence[bool],
    judged: int,
    references: bool,
    *,
    raw: bool,
) -> None:
    """Adds the substantiation and coherence on one set of positions to the report."""
    from lineal.flows.queen_evaluation import substantiation as measure
    from lineal.flows.queen_evaluation.expert import expert_rates
    from lineal.tasks.queen.evaluation import Suite
    from lineal.tasks.queen.searches import stored_engine

    recipe = checkpoint.recipe
    round_id = report.round_id
    grading = "substantiation" in parts
    fens = chosen.fens if grading else chosen.fens[:judged]
    with stored_engine(recipe.engine) as engine:
        for legal, checked in ((False, False), (True, False), (True, True)):
            in_every_part = legal in decodings and not checked
            if not in_every_part and (raw or not grading):
                continue
            suite = Suite(
                chosen.drawn, engine.pool.identity, report.nodes, checkpoint.sampling, legal, checked
            )
            texts = measure.explained(round_id, checkpoint, suite, fens)
            if grading:
                report.substantiation.append(measure.checkpoint_rates(round_id, suite, chosen, texts, engine))
            if recipe.judge and "coherence" in parts and in_every_part:
                read = dict(islice(texts.items(), judged))
                report.coherence.append(measure.coherence(round_id, suite, chosen.name, read, recipe.judge))
        if grading:
            report.substantiation += expert_rates(round_id, checkpoint, chosen, engine)
        if grading and references:
            report.substantiation += measure.reference_rates(round_id, chosen, recipe, engine)
