"""Draws a round's positions from its sources, never one that is held out or excluded, and none twice."""

import logging
import math
import random
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import cast

import chess
from sqlalchemy import Connection

from lineal.db.experiments import pinned_components
from lineal.db.locks import Claim
from lineal.db.queen.exclusions import (
    ChessFile,
    drawn_from,
    files_beside,
    other_sources,
    write_contents,
    write_drawn_records,
    write_round_exclusions,
)
from lineal.db.queen.samples import Drawn, Purpose, count_samples, held_out, write_samples
from lineal.db.rounds import Round, record_once
from lineal.db.sources import register_source
from lineal.environments.chess.endgames import endgames
from lineal.environments.chess.records import Kind, Position, Record
from lineal.environments.chess.sampling import Sample, sample_positions
from lineal.lineage.queen.contents import WHOLE, Library, keys_of
from lineal.lineage.queen.exclusions import Followed, Lost, follow
from lineal.methods.errors import InputError
from lineal.methods.hashing import content_hash, content_of, derive_seed
from lineal.methods.needs import Rule, settle
from lineal.methods.queen.grading import allows_mistake, seems_to_allow_mistake
from lineal.methods.queen.positions import final_score, position_key, read_fen
from lineal.methods.queen.scores import Search
from lineal.recipes.components import component_identity, load_component
from lineal.recipes.queen import DECISIVE_POOL, FILE_KINDS, QueenRecipe
from lineal.tasks.queen.searches import stored_engine
from lineal.tasks.rounds import commit_shard, done_shards, recipe_of, round_and_recipe, round_task
from lineal.workspace.database import database, reading
from lineal.workspace.progress import progress

log = logging.getLogger(__name__)

_REPEATS = 2000
"""A generator that gives no new position this many times in a row is taken to have no more."""


def source_id(kind: str, sha256: str, origin: Path | str) -> int:
    with database().begin() as connection:
        return register_source(connection, kind, sha256, origin)


class Excluded:
    """What a round must not draw. Raises InputError if it cannot tell which records an exclusion means."""

    def __init__(self, this: Round, recipe: QueenRecipe) -> None:
        self._round = this
        self._ids = set(recipe.exclude.records)
        self._last: tuple[Record | None, bool] = (None, False)
        self.sources = set(recipe.exclude.sources)
        self._files = {
            ChessFile(content_of(path), kind): path
            for kind in FILE_KINDS
            for path in getattr(recipe.sources, kind)
        }
        with database().begin() as connection:
            self._library = Library(connection, self._files)
            for file in sorted(self._files):
                self._library.keep_copy(file)
            self._followed = self._follow(connection, recipe)
            write_contents(connection, self._library.unstored)
            if self.position_keys:
                write_round_exclusions(connection, this.id, self.position_keys)

    @property
    def position_keys(self) -> set[str]:
        return self._followed.position_keys

    def covers(self, record: Record) -> bool:
        """Whether a whole record is excluded. The sampler asks for each of its positions in turn."""
        if self._last[0] is not record:
            self._last = (record, self._covers(record))
        return self._last[1]

    def _covers(self, record: Record) -> bool:
        if record.id in self._ids or record.content_hash in self._followed.record_hashes:
            return True
        keys = keys_of(record) if self._followed.traces else set()
        return any(trace <= keys for trace in self._followed.traces)

    def _follow(self, connection: Connection, recipe: QueenRecipe) -> Followed:
        followed = follow(connection, self._library, self._round, recipe.exclude, ())
        if generators := other_sources(connection, self.sources):
            for row in drawn_from(connection, generators, ()):
                followed.add_drawn(row)
        doubts = []
        for lost in followed.lost:
            trusted = files_beside(connection, lost.sha256, lost.entry) | self.sources
            others = [file for file in self._files if file.sha256 not in trusted]
            doubts += [(lost, file) for file in others if not self._is_copy(followed, lost, file)]
        for lost, file in doubts:
            if file.sha256 not in self.sources:
                raise self._refusal(lost, self._files[file])
        return followed

    def _is_copy(self, followed: Followed, lost: Lost, file: ChessFile) -> bool:
        """Excludes `file` if it has every position drawn from `lost`, an excluded source that is gone."""
        contents = self._library.contents(file, [WHOLE]).get(WHOLE) if lost.drawn else None
        if not contents or not lost.drawn <= contents.position_keys:
            return False
        log.warning(
            "%s is left out whole: it has every position that was drawn from the excluded source %s.",
            self._files[file],
            self._name(lost),
        )
        followed.add(file.kind, contents)
        self.sources.add(file.sha256)
        return True

    def _name(self, lost: Lost) -> str:
        paths = [path for file in self._library.named(lost.sha256) for path in self._library.paths[file]]
        return f"{paths[0]} [{lost.sha256[:12]}]" if paths else lost.sha256

    def _refusal(self, lost: Lost, path: Path) -> InputError:
        cause = (
            f"its file {self._name(lost)} has changed, is gone or is too large to compare"
            if self._library.named(lost.sha256)
            else "this workspace has never seen that file"
        )
        return InputError(
            f"exclude.{lost.key} names {lost.entry}, but {cause}. So Lineal cannot tell whether {path} holds "
            f"what you excluded, and draws nothing. Run `lineal rollback {self._round.experiment} "
            "--discard`. Then give the original file again; or, if you know that your files are free of it, "
            f"take the entry out with --set 'exclude.{lost.key}=[...]'."
        )


class Drawing:
    """Draws positions for one purpose of a round."""

    def __init__(self, this: Round, recipe: QueenRecipe, purpose: Purpose) -> None:
        self.recipe = recipe
        self.purpose = purpose
        self.seed = derive_seed(this.seed, "draw", purpose)
        self.round_seed = this.seed
        self.experiment_id = this.experiment_id
        self.excluded = Excluded(this, recipe)
        with reading() as connection:
            self.taken = set(held_out(connection, this.id)) | self.excluded.position_keys
            self.pinned = {identity for _, identity, _ in pinned_components(connection, this.id)}

    def _new_key(self, board: chess.Board) -> str | None:
        if (key := position_key(board)) in self.taken:
            return None
        self.taken.add(key)
        return key

    def _report_skipped(self, path: Path, sha256: str, sample: Sample) -> None:
        """Every draw of every round reads the file again, but an experiment reports its faults once."""
        with database().begin() as connection:
            if not record_once(connection, self.experiment_id, "records_skipped", f"in the file {sha256}"):
                return
        log.warning(
            "Skipped %d records of %s. The last, at %s: %s. `lineal positions %s` lists all that it skips.",
            *(sample.skipped, path.name, *sample.skips[-1], shlex.quote(str(path))),
        )

    def _from_file(self, kind: Kind, path: Path, count: int) -> Iterator[Drawn]:
        if (sha256 := content_of(path)) not in self.pinned:
            raise InputError(f"{path} has changed since this round began. Put it back to resume.")
        source = source_id(kind, sha256, path)
        if sha256 in self.excluded.sources:
            return
        read = 0

        def accept(record: Record, position: Position) -> bool:
            return (
                not self.excluded.covers(record) and position_key(chess.Board(position.fen)) not in self.taken
            )

        with progress(f"Records read from {path.name}", None) as advance:

            def passed(records: int) -> None:
                nonlocal read
                advance(records - read)
                read = records

            seed = derive_seed(self.seed, sha256)
            sample = sample_positions(path, kind, count, seed, self.recipe.sources.per_game, accept, passed)
            passed(sample.records)
        if sample.skipped:
            self._report_skipped(path, sha256, sample)
        if self.purpose == "held_out" and kind != "games":  # Leaves half of a short list for training.
            del sample.positions[sample.records // 2 :]
        if kind == "games":
            hashes = {one.where: one.record_hash for one in sample.positions}
            with database().begin() as connection:
                write_drawn_records(connection, source, hashes)
        for item in sample.positions:
            if key := self._new_key(board := chess.Board(item.fen)):
                yield Drawn(board.fen(), key, source, item.record_id, item.where, item.title, item.ply)

    def _generated(self, kind: str, identity: str, name: str, fens: Iterable[str]) -> Iterator[Drawn]:
        if identity in self.recipe.exclude.sources:
            return
        source = source_id(kind, identity, name)
        repeats = 0
        for number, fen in enumerate(fens, 1):
            board = read_fen(fen)
            if final_score(board) is None and (key := self._new_key(board)):
                repeats = 0
                yield Drawn(board.fen(), key, source, place=f"position {number}")
            elif (repeats := repeats + 1) > _REPEATS:
                return

    def _from_files(self, kind: Kind, count: int) -> Iterator[Drawn]:
        paths: Sequence[Path] = getattr(self.recipe.sources, kind)
        for done, path in enumerate(paths):
            if count <= 0:
                return
            for item in self._from_file(kind, path, math.ceil(count / (len(paths) - done))):
                count -= 1
                yield item

    def _of_kind(self, kind: str, count: int) -> Iterator[Drawn]:
        sources = self.recipe.sources
        seed = derive_seed(self.seed, kind)
        if kind == "endgames":
            name = f"generated {', '.join(sources.endgames)}"
            fens = endgames(sources.endgames, seed)
            return islice(self._generated(kind, content_hash(name), name, fens), count)
        if kind == "custom" and sources.sampler:
            fens = load_component(sources.sampler, "sampler", {})(seed)
            identity = component_identity(sources.sampler, "sampler")
            return islice(self._generated(kind, identity, sources.sampler, fens), count)
        return self._from_files(cast(Kind, kind), count)

    def draw(self, count: int) -> Iterator[Drawn]:
        """If a source has too few positions, the sources after it make up the rest."""
        shares = self.recipe.sources.static_shares()
        for kind in list(shares):
            wanted = round(count * shares[kind] / sum(shares.values()))
            for item in self._of_kind(kind, wanted):
                count -= 1
                yield item
            del shares[kind]


def _decisive(
    drawing: Drawing, count: int, test: Callable[[str, int], Rule[bool]], nodes: int
) -> list[Drawn]:
    """Draws positions in which at least one legal move is a mistake."""
    drawn = list(drawing.draw(count * DECISIVE_POOL))
    random.Random(drawing.round_seed).shuffle(drawn)
    chosen: list[Drawn] = []
    with (
        stored_engine(drawing.recipe.engine) as engine,
        engine.deferring(),
        progress("Positions where a mistake is possible", count) as advance,
    ):
        for begin in range(0, len(drawn), 64):
            part = drawn[begin : begin + 64]
            verdicts = settle([test(item.fen, nodes) for item in part], {Search: engine.provide})
            decisive = [item for item, verdict in zip(part, verdicts, strict=True) if verdict]
            found = decisive[: count - len(chosen)]
            chosen += found
            advance(len(found))
            if len(chosen) == count:
                break
    return chosen


def _draw_and_store(claim: Claim, purpose: Purpose, count: int) -> None:
    if done_shards(claim, f"draw {purpose}"):
        return
    this, recipe = round_and_recipe(claim, QueenRecipe)
    drawing = Drawing(this, recipe, purpose)
    drawn: Iterable[Drawn]
    if purpose == "held_out" and recipe.held_out.decisive:
        drawn = _decisive(drawing, count, allows_mistake, recipe.held_out.nodes)
    elif purpose == "roots" and recipe.sources.decisive:
        drawn = _decisive(drawing, count, seems_to_allow_mistake, recipe.engine.nodes)
    else:
        drawn = drawing.draw(count)
    with commit_shard(claim, f"draw {purpose}") as connection:
        write_samples(connection, claim.round_id, purpose, drawn)
        if not (found := count_samples(connection, claim.round_id, purpose)):
            raise InputError(
                f"The sources have no position left for '{purpose}', once those that are held out or "
                f"excluded are set aside. Run `lineal rollback {this.experiment} --discard`, "
                "then give more positions, or lower held_out.positions."
            )
    if found < count:
        log.warning("The sources gave %d of the %d positions wanted for '%s'.", found, count, purpose)


@round_task
def hold_out(claim: Claim) -> None:
    """Sets the evaluation positions aside, for this round and all that descend from it."""
    _draw_and_store(claim, "held_out", recipe_of(claim, QueenRecipe).held_out.positions)


@round_task
def draw_positions(claim: Claim, purpose: Purpose, count: int) -> int:
    """Returns how many positions the round then has for that purpose."""
    _draw_and_store(claim, purpose, count)
    with reading() as connection:
        return count_samples(connection, claim.round_id, purpose)
