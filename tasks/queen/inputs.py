"""Checks and pins a Queen recipe's inputs before any work starts."""

import functools
import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lineal.environments.chess.endgames import check_signature
from lineal.environments.chess.files import check_file
from lineal.environments.chess.records import Kind
from lineal.environments.chess.stockfish import EnginePool, find_stockfish
from lineal.methods.errors import InputError
from lineal.methods.hashing import content_hash, file_hash
from lineal.methods.queen import curriculum, facts, teacher
from lineal.methods.queen.explanation import CANDIDATES
from lineal.methods.queen.prompts import PROMPT_HASHES
from lineal.models.chat.client import open_chat
from lineal.recipes.components import component_identity
from lineal.recipes.models import EncoderSettings
from lineal.recipes.queen import MergerSettings, QueenRecipe, TeacherSettings

Pin = tuple[str, str, str]
FILE_KINDS: tuple[Kind, ...] = ("games", "puzzles", "positions")


@functools.cache
def _hash(path: Path, *_: int) -> str:
    return file_hash(path)


def content_of(path: Path) -> str:
    """The hash of a file or a folder. A monthly dump is read again only if it has been touched."""
    try:
        if path.is_dir():
            files = sorted(item for item in path.rglob("*") if item.is_file())
            return content_hash([(item.relative_to(path).as_posix(), content_of(item)) for item in files])
        status = path.stat()
        return _hash(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _sources(recipe: QueenRecipe) -> Iterator[Pin]:
    sources = recipe.sources
    for kind in FILE_KINDS:
        for path in getattr(sources, kind):
            check_file(path, kind)
            yield kind, content_of(path), str(path)
    for signature in sources.endgames:
        try:
            check_signature(signature)
        except ValueError as error:
            raise InputError(f"sources.endgames: {error}") from None
    if sources.sampler:
        yield "sampler", component_identity(sources.sampler, "sampler"), sources.sampler
    if not any(given and getattr(sources.shares, kind) for kind, given in source_kinds(recipe).items()):
        raise InputError(
            "The recipe has nothing to draw positions from. Give --games, --puzzles or --positions, or set "
            "sources.endgames; and leave its share in sources.shares above 0."
        )


def source_kinds(recipe: QueenRecipe) -> dict[str, bool]:
    """Whether the recipe has each kind of source that needs no checkpoint, by its name in the shares."""
    sources = recipe.sources
    return {kind: bool(getattr(sources, kind)) for kind in (*FILE_KINDS, "endgames")} | {
        "custom": bool(sources.sampler)
    }


def _role(role: str, settings: TeacherSettings | MergerSettings, version: int) -> Iterator[Pin]:
    if settings.kind == "chat":
        assert settings.chat is not None
        (chat := open_chat(settings.chat)).check()
        yield role, chat.identity, settings.chat.model
        yield f"{role} prompt", PROMPT_HASHES[role], "built in"
    else:
        yield role, f"{component_identity(settings.kind, role)} {version}", settings.kind


def _encoder(recipe: QueenRecipe) -> EncoderSettings:
    """With the sizes of an Lc0 network, as its file gives them."""
    if recipe.encoder.kind != "lc0":
        return recipe.encoder
    from lineal.models.lc0.reader import read_config

    assert recipe.encoder.path is not None
    config = read_config(recipe.encoder.path)
    return recipe.encoder.model_copy(
        update={"layers": config.layers, "width": config.width, "heads": config.heads}
    )


def _memory(recipe: QueenRecipe) -> dict[str, int]:
    from lineal.models.memory import estimate_memory

    sizes: dict[str, Any] = {"encoder": _encoder(recipe), "bridge": recipe.bridge}
    return asdict(
        estimate_memory(
            recipe.decoder, recipe.train, recipe.sampling, tokens=recipe.sampling.max_tokens + 128, **sizes
        )
    )


def _first_model(recipe: QueenRecipe) -> Iterator[Pin]:
    from lineal.models.decoders import decoder_identity
    from lineal.models.queen.released import is_release, verify_release

    if recipe.start:
        if not is_release(recipe.start) and not (recipe.start / "queen.json").is_file():
            raise InputError(
                f"start: {recipe.start} is neither a released Queen folder nor a checkpoint exported by Lineal."
            )
        yield (
            "start",
            (verify_release if is_release(recipe.start) else content_of)(recipe.start),
            str(recipe.start),
        )
        return
    recipe.teacher_function()
    yield from _role("teacher", recipe.teacher, teacher.VERSION)
    yield "curriculum", str(curriculum.VERSION), "built in"
    yield "encoder", component_identity(recipe.encoder.kind, "encoder"), recipe.encoder.kind
    if recipe.encoder.path:
        yield "encoder weights", content_of(recipe.encoder.path), str(recipe.encoder.path)
    yield "decoder", decoder_identity(recipe.decoder), recipe.decoder.name or "new"
    _memory(recipe)  # Refuses a bridge that does not fit its decoder.


def pinned_inputs(recipe: QueenRecipe, number: int) -> list[Pin]:
    """Cheap checks come first, and torch is imported only for round 0."""
    pins = list(_sources(recipe))
    with EnginePool(find_stockfish(recipe.engine.path and str(recipe.engine.path)), 1) as pool:
        pins.append(("engine", pool.identity, pool.name))
    recipe.context()
    pins.append(("fact check", str(facts.VERSION), "built in"))
    pins += _role("merger", recipe.merger, recipe.RULES_VERSION) if number else _first_model(recipe)
    return pins


def estimates(recipe: QueenRecipe) -> dict[str, Any]:
    """Counts assume that nothing is cached; `most` also that every position recurses to the limit."""
    rules, positions = recipe.rules, recipe.round.roots
    searches = 2 + CANDIDATES * 2 + 2 + (rules.line_plies if rules.child_lines == "cut" else 0)
    texts = {"least": positions * (1 + CANDIDATES), "most": positions * (1 + CANDIDATES * (rules.depth + 1))}
    each_round: dict[str, Any] = {
        "explanations": texts,
        "generated_tokens_at_most": texts["most"] * recipe.sampling.max_tokens,
        "engine_searches_at_most": positions * searches * (rules.depth + 1),
        "engine_nodes_a_search": recipe.engine.nodes,
        "training_steps_at_most": recipe.train.total_steps(positions),
    }
    if recipe.merger.kind == "chat" and recipe.merger.chat:
        each_round |= {
            "merger_calls": positions,
            "merger_reply_tokens_at_most": positions * recipe.merger.chat.max_tokens,
        }
    if recipe.start:
        return {"each_round": each_round}
    taught = recipe.seeding.positions
    first: dict[str, Any] = {
        "engine_searches_at_most": taught * (2 + recipe.teacher.template.line_plies)
        + recipe.expert.positions * trains_expert(recipe),
        "curriculum_steps_at_most": sum(
            recipe.curriculum.steps[stage - 1] for stage in recipe.curriculum.stages
        ),
        "seeding_steps_at_most": recipe.seeding.train.total_steps(taught),
    }
    if recipe.teacher.kind == "chat" and recipe.teacher.chat:
        first |= {
            "teacher_calls": taught,
            "teacher_reply_tokens_at_most": taught * recipe.teacher.chat.max_tokens,
        }
    return {"model": _memory(recipe), "round_0": first, "each_round": each_round}


def trains_expert(recipe: QueenRecipe) -> bool:
    return recipe.encoder.kind == "expert" and recipe.encoder.path is None


def shard_count(items: int, size: int) -> int:
    return math.ceil(items / size)
