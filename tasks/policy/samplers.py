"""Gives a shard the sampler that the recipe asks for, with the version of the policy that its groups name."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from lineal.db.locks import Claim
from lineal.models.decoders import Decoder, context_length
from lineal.models.policy.rollouts import OpenSampler
from lineal.models.samplers.vllm import vllm_sampler, without_weights
from lineal.models.samplers.vllm_process import serve_options
from lineal.models.samplers.vllm_server import VllmServer
from lineal.recipes.policy import EpochRecipe
from lineal.tasks.policy.versions import release_sampler, sampling_policy, served_policy

_servers: dict[object, VllmServer] = {}
"""This process's server, by the token of the run that uses it. It lasts from shard to shard."""
_changing = threading.Lock()


def policy_sampler(
    claim: Claim, recipe: EpochRecipe, checkpoint_id: int, version_id: int | None
) -> tuple[Decoder, OpenSampler | None]:
    """The arguments `decoder` and `open_sampler` of a `RolloutLoop`."""
    rollouts = recipe.rollouts
    if rollouts.sampler == "local":
        return sampling_policy(claim, checkpoint_id, version_id, rollouts.precision), None
    policy = served_policy(claim, checkpoint_id, version_id)
    decoder = without_weights(policy.base)
    context = min(recipe.workload.sampled_context, context_length(decoder.model))
    options = serve_options(rollouts.precision, recipe.lora, context)
    with _changing:
        server = _servers.setdefault(claim.writer.token, VllmServer(rollouts.vllm, options, context))
    return decoder, partial(vllm_sampler, server, policy)


def rest_samplers() -> None:
    """Frees the GPU memory of this process's samplers, until the next shard."""
    release_sampler()
    for server in list(_servers.values()):
        server.sleep()


@contextmanager
def closing_samplers() -> Iterator[None]:
    """Stops this process's servers when the block ends. A worker's server ends with the worker."""
    try:
        yield
    finally:
        while _servers:
            _servers.popitem()[1].close()
