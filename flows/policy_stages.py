"""The stages of an on-policy method that load a model, with what each takes and what lowers that."""

from lineal.flows.devices import Change, Demand, Devices, Stage, halvings, training_cures, worker_cures
from lineal.models.policy import footprints
from lineal.recipes.policy import EpochRecipe

_LEAST_CONTEXT = 1024
_LEAST_TOKENS = 256


def _with_lora(recipe: EpochRecipe) -> list[Change]:
    return [] if recipe.lora else [{"lora.rank": 16}]


def _shorter(recipe: EpochRecipe) -> list[Change]:
    return halvings(recipe.CONTEXT_KEY, recipe.workload.context, _LEAST_CONTEXT)


def _warm_start(recipe: EpochRecipe) -> Demand:
    return Demand(footprints.warm_start_bytes(recipe), recipe.warm_start.training.processes)


def _warm_start_cures(recipe: EpochRecipe, devices: Devices) -> list[Change]:
    return [*training_cures(recipe, "warm_start.training", devices), *_with_lora(recipe), *_shorter(recipe)]


def _update(recipe: EpochRecipe) -> Demand:
    return Demand(footprints.update_bytes(recipe), recipe.update.processes)


def _update_cures(recipe: EpochRecipe, devices: Devices) -> list[Change]:
    return [*training_cures(recipe, "update", devices, _LEAST_TOKENS), *_with_lora(recipe), *_shorter(recipe)]


def _sampling(recipe: EpochRecipe) -> Demand:
    resident = footprints.resident_bytes(recipe)
    return Demand(footprints.sampler_bytes(recipe), recipe.runner.workers, trains=False, beside=resident)


def _sampling_cures(recipe: EpochRecipe, devices: Devices) -> list[Change]:
    """The learner stays on the devices, so spreading it over them makes room too."""
    spreading = [cure for cure in training_cures(recipe, "update", devices) if "update.processes" in cure]
    return [
        *worker_cures(recipe, devices),
        *halvings("rollouts.cache_gigabytes", recipe.rollouts.cache_gigabytes),
        *spreading,
        *[{"rollouts.precision": "bf16"}] * (recipe.rollouts.precision != "bf16"),
        *_with_lora(recipe),
        *_shorter(recipe),
    ]


WARM_START = Stage("warm_start", _warm_start, _warm_start_cures)
UPDATE = Stage("update", _update, _update_cures)
SAMPLING = Stage("sampling", _sampling, _sampling_cures)
