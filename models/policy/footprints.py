"""Counts the device memory of a policy's training and sampling, from its settings alone."""

from typing import Any

import torch

from lineal.models.adapters import with_adapters
from lineal.models.decoders import context_length, decoder_config, decoder_layers, model_from_config
from lineal.models.footprints import (
    fake_weights,
    inference_bytes,
    resting_bytes,
    traced_shape,
    training_bytes,
    without_data,
)
from lineal.models.policy.batches import Row, Scorer
from lineal.models.samplers.caches import cache_bytes
from lineal.models.samplers.runners import OwnForward, prompt_tokens_at_once
from lineal.models.weights import DTYPES, count_parameters
from lineal.recipes.models import TrainSettings
from lineal.recipes.policy import EpochRecipe, UpdateSettings


def empty_policy(recipe: EpochRecipe, *, adapted: bool = True) -> Any:
    """The recipe's model on the meta device."""
    with torch.device("meta"):
        model = model_from_config(decoder_config(recipe.decoder))
        return with_adapters(model, recipe.lora if adapted else None, 0)


def longest_context(recipe: EpochRecipe) -> int:
    return min(recipe.workload.context, context_length(empty_policy(recipe, adapted=False)))


def _pass_bytes(
    scorer: Scorer, rows: int, tokens: int, settings: TrainSettings | UpdateSettings, reference: int = 0
) -> int:
    """Every token is taken to be in the loss."""
    rows, tokens = traced_shape(scorer.model, rows, tokens)
    batch = [Row([0] * (tokens + 1), list(range(tokens)), [], [], 1.0)] * rows
    return training_bytes(
        scorer, scorer.units(), lambda: scorer(batch, 0.5).sum(), settings, reference=reference
    )


def warm_start_bytes(recipe: EpochRecipe) -> int:
    settings = recipe.warm_start.training
    share = -(-settings.batch // settings.processes)
    rows = min(share, settings.micro_batch or share)
    return _pass_bytes(Scorer(empty_policy(recipe)), rows, longest_context(recipe), settings)


def _reference_parameters(recipe: EpochRecipe) -> int:
    return count_parameters(empty_policy(recipe, adapted=False)) if recipe.workload.reference else 0


def update_bytes(recipe: EpochRecipe) -> int:
    settings = recipe.update
    longest = longest_context(recipe)
    trajectories = -(-recipe.workload.trained // settings.processes)
    tokens = max(longest, min(settings.micro_batch_tokens, trajectories * longest))
    rows = -(-tokens // longest)
    scorer = Scorer(empty_policy(recipe))
    return _pass_bytes(scorer, rows, -(-tokens // rows), settings, _reference_parameters(recipe))


def resident_bytes(recipe: EpochRecipe) -> int:
    """What the learner keeps on each device while a batch is sampled."""
    return resting_bytes(empty_policy(recipe), recipe.update, _reference_parameters(recipe))


def sampler_bytes(recipe: EpochRecipe) -> int:
    """The local sampler's weights, a chunk of a prompt, and twice its caches, which move as they grow."""
    settings = recipe.rollouts
    dtype = DTYPES[settings.precision]
    model = empty_policy(recipe, adapted=False).to(dtype)
    longest = min(recipe.workload.sampled_context, context_length(model))
    rows = recipe.workload.sampled
    with without_data(), torch.no_grad():
        fake_weights(model)
        conversation = cache_bytes(OwnForward(model).sample, longest)
    caches = max(conversation, min(rows * conversation, settings.cache_gigabytes * 1e9))
    shape = traced_shape(model, 1, min(longest, prompt_tokens_at_once(torch.device("cuda"))))

    def read_chunk() -> None:
        model.base_model(input_ids=torch.zeros(shape, dtype=torch.long), use_cache=False)

    chunk = inference_bytes(model, list(decoder_layers(model)), read_chunk)
    logits = 4 * 4 * rows * model.get_output_embeddings().weight.shape[0]
    return int(dtype.itemsize * count_parameters(model) + 2 * caches + chunk + logits)
