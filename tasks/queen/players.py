"""Uses a checkpoint outside a round: to explain one position, or to play as a UCI engine.

torch and the database are imported late, so that bad input is refused at once and a folder needs no server.
"""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import chess

from lineal.environments.chess.uci import UciTurn, serve_uci
from lineal.methods.errors import InputError
from lineal.methods.hashing import derive_seed
from lineal.methods.queen.explanation import FIELDS, parse_explanation
from lineal.methods.queen.facts import UNREAD, Sentence, check_claims, write_sentences
from lineal.methods.queen.passages import readable_analysis
from lineal.methods.queen.positions import game_ending, read_fen
from lineal.methods.queen.rating import How, choose_move
from lineal.recipes.loading import revise_recipe
from lineal.recipes.models import SamplingSettings
from lineal.recipes.queen import QueenRecipe

if TYPE_CHECKING:
    from lineal.models.queen.model import QueenModel

FOLDER_TOKENS = 2048
"""The token limit of an explanation when the checkpoint is a folder, which has no recipe to set one."""

_SMALL_DECODER = 10_000_000
_FALLBACKS = {
    "line": "the first move of its line",
    "candidate": "its first legal candidate",
    "random": "a random move",
}


@dataclass(frozen=True)
class Explained:
    """A checkpoint's move in one position, and its explanation."""

    checkpoint: str
    fen: str
    move: str
    """The move in SAN. It is always legal: `how` says whether it is the model's own best move."""
    uci: str
    how: How
    explanation: str
    """The explanation's five fields, in ordinary notation."""
    false_claims: list[str]
    """What the fact check finds wrong with the prose. A checked explanation has nothing here."""
    legal_decoding: bool
    cut_off: bool
    raw: str
    """The explanation as the model first wrote it, in its own move tokens."""
    checked: bool = False
    """Whether the fact check has read every word of the prose, and found it true."""
    left_out: list[str] = field(default_factory=list)
    """The sentences of `raw` that a checked explanation leaves out, each with the reason."""
    redrawn: int = 0
    """How many of a checked explanation's sentences were drawn after `raw`."""

    def notes(self) -> list[str]:
        """Warnings for whoever reads the explanation."""
        notes = [f"Fact check. {reason}." for reason in self.false_claims]
        if self.cut_off:
            notes.append("The explanation was cut off at its limit of tokens or time.")
        if self.how != "best_move":
            notes.append(f"It names no legal best move, so {self.move} is {_FALLBACKS[self.how]}.")
        if self.checked:
            notes.append(
                "Decoding was held to legal moves, and every sentence shown was checked against the board "
                f"({len(self.left_out)} left out, {self.redrawn} drawn again)."
            )
            unread = sum(sentence.endswith(f"({UNREAD}.)") for sentence in self.left_out)
            if unread > self.redrawn:
                notes.append(
                    f"The fact check could not read {unread} of those left out, which may be true: it "
                    "confirms only the template teacher's wording. --raw --legal shows the prose unchecked."
                )
        elif self.legal_decoding:
            notes.append("Decoding was held to legal moves.")
        return notes


@dataclass(frozen=True)
class Checkpoint:
    """A Queen checkpoint, as `find_checkpoint` returns it. Its weights load on first use."""

    name: str
    place: Path | int
    """A folder, or an id in the workspace."""
    recipe: QueenRecipe

    @property
    def sampling(self) -> SamplingSettings:
        return self.recipe.held_out_sampling

    @functools.cached_property
    def model(self) -> "QueenModel":
        import torch

        from lineal.models.queen.model import QueenModel
        from lineal.models.queen.released import is_release, load_released
        from lineal.models.weights import default_device

        precision = self.sampling.precision
        if isinstance(self.place, Path):
            if is_release(self.place):
                return load_released(self.place, precision).to(default_device())
            return QueenModel.load(self.place, precision)
        from lineal.db.checkpoints import manifest
        from lineal.workspace.database import reading
        from lineal.workspace.store import Store

        torch.set_num_threads(self.recipe.threads)
        with reading() as connection:
            files = manifest(connection, self.place)
        with Store().checkout(files) as folder:
            return QueenModel.load(folder, precision)

    def revised(self, overrides: Mapping[str, Any]) -> "Checkpoint":
        """The same loaded weights, with other values for some recipe keys."""
        recipe = _queen_recipe(self.recipe.model_dump(mode="json"), overrides, self.name)
        other = Checkpoint(self.name, self.place, recipe)
        vars(other)["model"] = self.model
        return other

    def explain(
        self,
        board: chess.Board,
        *,
        raw: bool = False,
        legal: bool = False,
        seed: int = 0,
        hurry: Callable[[], bool] = lambda: False,
    ) -> Explained:
        """Explains `board`, with the options of `explain`. A checked one ends its prose once `hurry()`."""
        return self._raw(board, legal, seed) if raw else self._checked(board, seed, hurry)

    def _checked(self, board: chess.Board, seed: int, hurry: Callable[[], bool]) -> Explained:
        from lineal.models.queen.drawing import explain_checked

        fen = board.fen()
        (found,) = explain_checked(self.model, [fen], [derive_seed(seed, fen)], self.sampling, hurry)
        move, how = choose_move(board, found.explanation, seed)
        return Explained(
            checkpoint=self.name,
            fen=fen,
            move=board.san(move),
            uci=move.uci(),
            how=how,
            explanation=found.explanation.readable(board),
            false_claims=[],
            legal_decoding=True,
            cut_off=found.draft.cut_off,
            raw=found.draft.text,
            checked=True,
            left_out=[_with_fault(board, sentence) for sentence in found.left_out],
            redrawn=found.redrawn,
        )

    def _raw(self, board: chess.Board, legal: bool, seed: int) -> Explained:
        fen = board.fen()
        (reply,) = self.model.explain([fen], [derive_seed(seed, fen)], self.sampling, legal=legal)
        explanation = parse_explanation(reply.text)
        move, how = choose_move(board, explanation, seed)
        # Without any heading there are no fields to show, and the text would otherwise be lost.
        has_heading = any(heading in reply.text for heading in FIELDS)
        shown = explanation if has_heading else parse_explanation(f"ANALYSIS: {reply.text}")
        return Explained(
            checkpoint=self.name,
            fen=fen,
            move=board.san(move),
            uci=move.uci(),
            how=how,
            explanation=shown.readable(board),
            false_claims=[claim.reason for claim in check_claims(board, reply.text) if not claim.holds],
            legal_decoding=legal,
            cut_off=reply.stop != "stop",
            raw=reply.text,
        )


def _with_fault(board: chess.Board, sentence: Sentence) -> str:
    return f"{readable_analysis(write_sentences([sentence]), board)} ({sentence.fault}.)"


def _queen_recipe(tree: Mapping[str, Any], overrides: Mapping[str, Any] | None, name: str) -> QueenRecipe:
    if not isinstance(recipe := revise_recipe(tree, overrides, f"The settings for {name}"), QueenRecipe):
        raise InputError(
            f"{name} is a {recipe.method} experiment, and only Queen's checkpoints play chess. "
            "`lineal eval --tasks` measures a terminal agent."
        )
    return recipe


def _in_folder(folder: Path, overrides: Mapping[str, Any] | None) -> Checkpoint:
    sampling: dict[str, Any] = {"max_tokens": FOLDER_TOKENS}
    for config in (folder / "decoder/config.json", folder / "config.json"):
        # A broken config is reported later, when the weights load.
        with contextlib.suppress(OSError, ValueError, AttributeError, RecursionError):
            stored = json.loads(config.read_bytes())
            if stored.get("dtype", stored.get("torch_dtype")) == "bfloat16":
                sampling["precision"] = "bf16"
    name = folder.resolve().name
    return Checkpoint(name, folder, _queen_recipe({"method": "queen", "sampling": sampling}, overrides, name))


def stored_checkpoint(reference: str, overrides: Mapping[str, Any] | None = None) -> Checkpoint:
    """Finds `EXP` or `EXP@LABEL` in the workspace. It gets the experiment's current recipe."""
    from lineal.db.checkpoints import manifest, resolve_checkpoint
    from lineal.db.rounds import get_experiment
    from lineal.workspace.database import has_database, reading
    from lineal.workspace.settings import current_workspace

    name = reference.partition("@")[0]
    if not has_database():
        raise InputError(
            f"There is no experiment {name!r}: {current_workspace().home} is no workspace. "
            "Set LINEAL_HOME to the one that has it."
        )
    with reading() as connection:
        recipe = _queen_recipe(get_experiment(connection, name).recipe, overrides, name)
        found = resolve_checkpoint(connection, reference)
        if not any(file.path == "queen.json" for file in manifest(connection, found.id)):
            raise InputError(
                f"{found.label} writes no chess explanations. Choose another, such as {name}@Pawn-1."
            )
    return Checkpoint(f"{name}@{found.label}", found.id, recipe)


def find_checkpoint(reference: str | Path, overrides: Mapping[str, Any] | None = None) -> Checkpoint:
    """Finds a Queen checkpoint, whose `explain` loads the weights once for many positions.

    `reference` is `EXP[@LABEL]`, or a folder that holds an export or the authors' release. `overrides` are
    recipe keys, of which `sampling.*` and `held_out.temperature` matter.
    """
    folder = Path(os.path.expanduser(reference))
    with contextlib.suppress(OSError):
        if any((folder / name).is_file() for name in ("queen.json", "release.json", "xattn.pt")):
            return _in_folder(folder, overrides)
    if isinstance(reference, Path) or "/" in reference:
        raise InputError(
            f"{folder} is no folder with a Queen checkpoint: it has no queen.json or release.json."
        )
    return stored_checkpoint(reference, overrides)


def read_position(fen: str) -> chess.Board:
    board = read_fen(fen)
    if ending := game_ending(board):
        raise InputError(f"That game is over ({ending}). Give a position with a move to find.")
    return board


def explain(
    fen: str,
    reference: str | Path,
    *,
    raw: bool = False,
    legal: bool = False,
    seed: int = 0,
    overrides: Mapping[str, Any] | None = None,
) -> Explained:
    """Gives a checkpoint's move and explanation for the position `fen`.

    Its moves are legal, and its prose holds only sentences that the fact check confirms. `raw` gives the
    model unaided instead, and `legal` then holds only its moves to the rules.

    Each call loads the weights. For many positions, call `explain` on the result of `find_checkpoint`.
    """
    board = read_position(fen)
    return find_checkpoint(reference, overrides).explain(board, raw=raw, legal=legal, seed=seed)


def _limit_threads(checkpoint: Checkpoint, asked: int) -> None:
    """A small decoder gets one thread, since with more it is many times slower whenever a core is busy."""
    import torch

    if sum(weight.numel() for weight in checkpoint.model.language.parameters()) < _SMALL_DECODER:
        torch.set_num_threads(1)
    elif asked:
        torch.set_num_threads(min(asked, os.cpu_count() or 1))


def play_uci(
    reference: str | Path,
    commands: Iterable[str],
    output: TextIO,
    *,
    raw: bool = False,
    legal: bool = False,
    seed: int = 0,
    overrides: Mapping[str, Any] | None = None,
) -> None:
    """Serves UCI until `quit`. The weights load meanwhile, since a GUI waits only seconds for `uciok`."""
    with contextlib.redirect_stdout(sys.stderr):
        checkpoint = find_checkpoint(reference, overrides)

        def think(board: chess.Board, turn: UciTurn) -> tuple[chess.Move, str]:
            _limit_threads(checkpoint, turn.threads)
            found = checkpoint.explain(board, raw=raw, legal=legal, seed=seed, hurry=turn.hurry)
            return chess.Move.from_uci(found.uci), "\n".join([found.explanation, *found.notes()])

        def prepare() -> None:
            """Loads the weights and finds one move, since the first takes far longer than later ones."""
            _limit_threads(checkpoint, 0)
            checkpoint.explain(chess.Board(), hurry=lambda: True)

        serve_uci(think, commands, output, f"Lineal {checkpoint.name}", prepare)
