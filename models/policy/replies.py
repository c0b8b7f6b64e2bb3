"""Samples one reply to each of several prompts, outside any round."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from lineal.methods.errors import InputError
from lineal.models.decoders import context_length
from lineal.models.decoding import Completion, Request
from lineal.models.policy.renderer import Renderer
from lineal.models.samplers.local import LocalSampler
from lineal.recipes.models import SamplingSettings
from lineal.recipes.policy import SamplerSettings


def _sampling(params: Mapping[str, Any]) -> SamplingSettings:
    given = {name: params[name] for name in ("temperature", "top_p", "max_tokens")}
    try:
        return SamplingSettings(top_k=0, **given)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{fault['loc'][0]}: {fault['msg']} (not {fault['input']!r}).") from None


def sample_replies(
    renderer: Renderer,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[int],
    params: Mapping[str, Any],
) -> list[Completion]:
    """`params` has `temperature`, `top_p` and `max_tokens`. Only the model's own context limits a prompt."""
    sampling = _sampling(params)
    model = renderer.decoder.model
    context = context_length(model)
    sampler = LocalSampler(model, sampling, renderer.stop_tokens, SamplerSettings().cache_gigabytes * 1e9)
    for number, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
        if len(prompt) >= context:
            raise InputError(f"Row {number} has {len(prompt)} tokens, and the model takes {context} in all.")
        sampler.submit(number, Request(prompt, seed, min(sampling.max_tokens, context - len(prompt))))
    ended: dict[int, Completion] = {}
    while len(ended) < len(prompts):
        for number, completion in sampler.advance().items():
            ended[number] = completion
            sampler.forget(number)
    return [ended[number] for number in range(len(prompts))]
