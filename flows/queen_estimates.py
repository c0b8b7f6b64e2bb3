"""Estimates the memory, searches and tokens of a Queen recipe, for a dry run. Nothing counts as stored."""

import math
from operator import attrgetter
from typing import Any

from lineal.flows.devices import (
    Change,
    Demand,
    Devices,
    Stage,
    device_report,
    halvings,
    training_cures,
    worker_cures,
)
from lineal.flows.queen_inputs import memory
from lineal.methods.queen.explanation import CANDIDATES
from lineal.recipes.queen import DECISIVE_POOL, MergerSettings, QueenRecipe, TeacherSettings

_INSTRUCTION_TOKENS = 700
"""About what a chat model's instructions and the spelt-out position take."""
_LEGAL_MOVES = 40
"""The legal moves of a middlegame position. A large sample has fewer on average."""


def _screening(recipe: QueenRecipe) -> int:
    """The searches that find one position where a mistake is possible. Each line counts as one."""
    return DECISIVE_POOL * _LEGAL_MOVES if recipe.sources.decisive else 0


def _training_stage(name: str, section: str) -> Stage:
    def demand(recipe: QueenRecipe) -> Demand:
        settings = attrgetter(section)(recipe)
        return Demand(
            memory(recipe, settings, curriculum=name == "curriculum").training_bytes, settings.processes
        )

    return Stage(name, demand, lambda recipe, devices: training_cures(recipe, section, devices))


def _generation(recipe: QueenRecipe) -> Demand:
    return Demand(memory(recipe, recipe.train).generation_bytes, recipe.runner.workers, trains=False)


def _generation_cures(recipe: QueenRecipe, devices: Devices) -> list[Change]:
    narrower = [{"sampling.precision": "bf16"}] * (recipe.sampling.precision != "bf16")
    return [*worker_cures(recipe, devices), *halvings("sampling.batch", recipe.sampling.batch), *narrower]


CURRICULUM = _training_stage("curriculum", "curriculum.train")
SEEDING = _training_stage("seeding", "seeding.train")
ROUNDS = _training_stage("rounds", "train")
GENERATION = Stage("generation", _generation, _generation_cures)


def _model(recipe: QueenRecipe) -> dict[str, Any]:
    training = [*[CURRICULUM] * bool(recipe.curriculum.stages), SEEDING, ROUNDS]
    devices = device_report(recipe, [*training, GENERATION])
    found = memory(recipe, recipe.train)
    parts = ("decoder", "bridge", "encoder", "trained")
    model = {f"{part}_parameters": getattr(found, f"{part}_parameters") for part in parts} | {
        "checkpoint_gb": round(found.checkpoint_bytes / 1e9, 2),
        "training_gb_a_device": {stage.name: devices["peak_gb"][stage.name] for stage in training},
        "generation_gb_a_worker": devices["peak_gb"][GENERATION.name],
    }
    return {"model": model, "devices": devices}


def _calls(role: str, settings: TeacherSettings | MergerSettings, calls: int, quoted: int) -> dict[str, int]:
    if settings.kind != "chat" or settings.chat is None:
        return {}
    return {
        f"{role}_calls": calls,
        f"{role}_prompt_tokens_at_most": calls * (_INSTRUCTION_TOKENS + quoted),
        f"{role}_reply_tokens_at_most": calls * settings.chat.max_tokens,
    }


def _first_round(recipe: QueenRecipe) -> dict[str, Any]:
    taught = recipe.seeding.positions
    stages = recipe.curriculum.stages
    followed = CANDIDATES if recipe.teacher.moves == "expert" else 0
    plies = recipe.rules.line_plies if recipe.teacher.kind == "chat" else recipe.teacher.template.line_plies
    return {
        "engine_searches_at_most": taught * (2 + plies + followed + _screening(recipe))
        + recipe.expert.positions * recipe.trains_expert,
        "curriculum_steps_at_most": sum(recipe.curriculum.steps[stage - 1] for stage in stages),
        "seeding_steps_at_most": recipe.seeding.train.total_steps(taught),
        **_calls("teacher", recipe.teacher, taught, 0),
    }


def _later_round(recipe: QueenRecipe) -> dict[str, Any]:
    """`least` is without recursion or own games, and `most` with both at their limits."""
    rules = recipe.rules
    positions = recipe.round.roots
    tokens = recipe.sampling.max_tokens
    cut_lines = 0 if rules.child_lines == "written" else 1 if recipe.merger.kind == "template" else CANDIDATES
    searches = 2 + CANDIDATES * 2 + 2 + cut_lines * rules.line_plies
    moves = 2 * recipe.openings * math.ceil(recipe.sources.own_game_plies / 2) if recipe.own_roots else 0
    most = positions * (1 + CANDIDATES * (rules.depth + 1)) + moves + recipe.held_out.positions
    merges = positions * (rules.depth + 1 if "no_improvement" in rules.recurse_on else 1)
    return {
        "explanations": {"least": positions * (1 + CANDIDATES) + recipe.held_out.positions, "most": most},
        "generated_tokens_at_most": most * tokens,
        "engine_searches_at_most": positions * (searches * (rules.depth + 1) + _screening(recipe)),
        "engine_nodes_a_search": recipe.engine.nodes,
        "training_steps_at_most": recipe.train.total_steps(positions),
        **_calls("merger", recipe.merger, merges, CANDIDATES * tokens),
    }


def estimate(recipe: QueenRecipe) -> dict[str, Any]:
    """An imported model's sizes are in its weights, not in the recipe, so they are left out."""
    if recipe.start:
        return {"each_round": _later_round(recipe)}
    return {**_model(recipe), "round_0": _first_round(recipe), "each_round": _later_round(recipe)}
