"""Checks a Queen recipe's inputs before any work starts, and identifies each by its content."""

import functools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from lineal.environments.chess.endgames import check_signature
from lineal.environments.chess.files import check_file
from lineal.environments.chess.stockfish import EnginePool, find_stockfish
from lineal.flows.method import Component
from lineal.methods.errors import InputError
from lineal.methods.hashing import content_of
from lineal.methods.queen import curriculum, facts, merger, teacher
from lineal.methods.queen.prompts import PROMPT_HASHES
from lineal.models.chat.client import open_chat
from lineal.recipes.components import component_identity
from lineal.recipes.models import EncoderSettings, TrainSettings
from lineal.recipes.queen import FILE_KINDS, MergerSettings, QueenRecipe, TeacherSettings

if TYPE_CHECKING:
    from lineal.models.memory import MemoryEstimate

_PROMPT_TOKENS = 128
_ANSWER_TOKENS = 256
"""Generous lengths of a prompt, and of the answer to a curriculum question."""


def _sources(recipe: QueenRecipe) -> Iterator[Component]:
    sources = recipe.sources
    for kind in FILE_KINDS:
        for path in getattr(sources, kind):
            check_file(path, kind)
            yield Component(kind, content_of(path), str(path))
    for signature in sources.endgames:
        try:
            check_signature(signature)
        except ValueError as error:
            raise InputError(f"sources.endgames: {error}") from None
    if sources.sampler:
        yield Component("sampler", component_identity(sources.sampler, "sampler"), sources.sampler)
    if not sources.static_shares():
        raise InputError(
            "The recipe has nothing to draw positions from. Give --games, --puzzles or --positions, or set "
            "sources.endgames; and leave its share in sources.shares above 0."
        )


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def _role(role: str, settings: TeacherSettings | MergerSettings, version: int) -> Iterator[Component]:
    if settings.kind == "chat":
        assert settings.chat is not None
        try:
            (chat := open_chat(settings.chat)).check()
        except InputError as error:
            raise InputError(f"{role}.chat: {error}") from None
        yield Component(role, chat.identity, settings.chat.model)
        yield Component(f"{role} prompt", PROMPT_HASHES[role], "built in")
    else:
        if settings.chat and settings.kind == "template":
            _warn_once(
                f'{role}.chat is not used, since {role}.kind is "template". Set it to "chat" to use it.'
            )
        yield Component(role, f"{component_identity(settings.kind, role)} {version}", settings.kind)


@functools.cache
def _network_sizes(path: Path, _content: str) -> dict[str, int]:
    from lineal.models.lc0.reader import read_config

    config = read_config(path)
    return {"layers": config.depth - 1, "width": config.width, "heads": 1}


def memory(recipe: QueenRecipe, train: TrainSettings, *, curriculum: bool = False) -> "MemoryEstimate":
    """Estimates memory for the longest explanations. An Lc0 network's sizes are read from its file."""
    from lineal.models.lc0.download import network_file
    from lineal.models.memory import estimate_memory

    encoder = recipe.encoder
    if encoder.kind == "lc0":
        path = network_file(encoder)
        encoder = encoder.model_copy(update=_network_sizes(path, content_of(path)))
    tokens = _PROMPT_TOKENS + (_ANSWER_TOKENS if curriculum else recipe.sampling.max_tokens)
    return estimate_memory(
        recipe.decoder,
        train,
        recipe.sampling,
        tokens=tokens,
        encoder=encoder,
        bridge=recipe.bridge,
        curriculum=curriculum,
    )


def _engine(recipe: QueenRecipe) -> Iterator[Component]:
    with EnginePool(find_stockfish(recipe.engine.program), 1) as pool:
        yield Component("engine", pool.identity, pool.name)


def _encoder(settings: EncoderSettings) -> Iterator[Component]:
    yield Component("encoder", component_identity(settings.kind, "encoder"), settings.kind)
    if settings.kind == "lc0" and settings.url and settings.path is None:
        from lineal.models.lc0.download import network_file

        yield Component("encoder weights", content_of(network_file(settings)), settings.url)
    if settings.kind == "none" or settings.path is None:
        return
    if not settings.path.exists():
        where = " Download the network from lczero.org." if settings.kind == "lc0" else ""
        raise InputError(
            f"The encoder {settings.path} does not exist.{where} Name it with --set encoder.path=PATH."
        )
    yield Component("encoder weights", content_of(settings.path), str(settings.path))


def _start(folder: Path) -> Iterator[Component]:
    from lineal.models.queen.released import is_release, verify_release

    if not is_release(folder) and not (folder / "queen.json").is_file():
        raise InputError(
            f"start: {folder} is neither a released Queen folder nor a checkpoint exported by Lineal."
        )
    yield Component("start", (verify_release if is_release(folder) else content_of)(folder), str(folder))


def _new_model(recipe: QueenRecipe) -> Iterator[Component]:
    from lineal.models.decoders import decoder_identity
    from lineal.models.queen.encoder import has_policy

    recipe.teacher_function()
    if recipe.teacher.moves == "expert" and not has_policy(recipe.encoder.kind):
        raise InputError(
            f"The encoder {recipe.encoder.kind} has no policy for the teacher to follow. Give it "
            '`likeliest_moves`, or set teacher.moves to "engine".'
        )
    yield Component("curriculum", str(curriculum.VERSION), "built in")
    yield Component("decoder", decoder_identity(recipe.decoder), recipe.decoder.name or "new")
    memory(recipe, recipe.train)  # Refuses a bridge that does not fit its decoder.


def _all_of(checks: Iterable[Iterator[Component]]) -> list[Component]:
    """Runs every check and reports all failures in one message, so that a user can fix them together."""
    pins: list[Component] = []
    faults = []
    for check in checks:
        try:
            pins += check
        except InputError as fault:
            faults.append(str(fault))
    if faults:
        listed = "".join(f"\n- {fault}" for fault in faults)
        raise InputError(faults[0] if len(faults) == 1 else f"The recipe lacks {len(faults)} things:{listed}")
    return pins


def components(recipe: QueenRecipe, number: int) -> list[Component]:
    """Cheap checks come first, and torch is imported only for round 0."""
    checks = [_sources(recipe), _engine(recipe)]
    if number:
        checks.append(_role("merger", recipe.merger, merger.VERSION))
    elif recipe.start is None:
        checks += [_encoder(recipe.encoder), _role("teacher", recipe.teacher, teacher.VERSION)]
    pins = [*_all_of(checks), Component("fact check", str(facts.VERSION), "built in")]
    recipe.context()
    if number == 0:
        pins += _start(recipe.start) if recipe.start else _new_model(recipe)
    return pins
