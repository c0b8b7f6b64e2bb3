"""The sampler that sends token ids to a vLLM server, whose prefix cache spares it from reading them again."""

import math
from collections.abc import Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from lineal.methods.errors import LinealError, Outage
from lineal.models.decoders import Decoder, model_from_config
from lineal.models.decoding import Completion, Request
from lineal.models.policy.versions import ServedPolicy
from lineal.models.samplers.vllm_server import PLAIN_SAMPLING, REPORTS, Loaded, VllmServer
from lineal.recipes.models import SamplingSettings

_WAIT_SECONDS = 0.01  # How long a conversation whose commands have ended may go unnoticed.


def without_weights(folder: Path) -> Decoder:
    """All that the rollout loop needs of a stored policy that a server runs."""
    with torch.device("meta"):
        model = model_from_config(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    if (folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return Decoder(model, AutoTokenizer.from_pretrained(folder, trust_remote_code=False))


class VllmSampler:
    repeats = False

    def __init__(
        self,
        server: VllmServer,
        loaded: Loaded,
        settings: SamplingSettings,
        stop_ids: Collection[int],
        pool: Executor,
    ) -> None:
        self._server = server
        self._loaded = loaded
        self._settings = settings
        self._stop_ids = stop_ids
        self._pool = pool
        self._asked: dict[Future[Completion], int] = {}

    @property
    def busy(self) -> int:
        return len(self._asked)

    def submit(self, conversation: int, request: Request) -> None:
        self._asked[self._pool.submit(self._complete, request)] = conversation

    def advance(self) -> dict[int, Completion]:
        ended, _ = wait(self._asked, _WAIT_SECONDS, FIRST_COMPLETED)
        return {self._asked.pop(reply): reply.result() for reply in ended}

    def forget(self, conversation: int) -> None:
        """The server evicts its cache by itself."""

    def _complete(self, request: Request) -> Completion:
        limit = self._settings.max_tokens if request.max_tokens is None else request.max_tokens
        if limit <= 0:
            return Completion(stop="length")
        body = {
            "model": self._loaded.model,
            "prompt": list(request.prompt),
            "max_tokens": limit,
            "temperature": self._settings.temperature,
            "seed": request.seed % 2**63,
            "stop_token_ids": sorted(self._stop_ids),
        }
        cuts = {"top_k": self._settings.top_k, "top_p": self._settings.top_p}
        answer = self._server.call("/v1/completions", body | PLAIN_SAMPLING | cuts | REPORTS)
        try:
            [choice] = answer["choices"]
            completion = self._read(choice, request, limit)
            self._check_version(answer["model"], choice.get("weight_versions"))
        except (KeyError, TypeError, ValueError):
            raise Outage("A reply from vLLM lacks its token ids or their log-probabilities.") from None
        return completion

    def _read(self, choice: Any, request: Request, limit: int) -> Completion:
        tokens = [int(token) for token in choice["token_ids"]]
        log_probs = [float(value) for value in choice["logprobs"]["token_logprobs"]]
        if len(log_probs) != len(tokens) or not math.isfinite(sum(log_probs)):
            raise ValueError
        if choice["prompt_token_ids"] != list(request.prompt):
            raise Outage("vLLM answered another prompt than the one that it was sent.")
        stopped = bool(tokens) and tokens[-1] in self._stop_ids
        if not stopped and len(tokens) != limit:  # That is not the policy's doing, so it must not be scored.
            raise Outage(f"vLLM broke off a reply after {len(tokens)} tokens ({choice['finish_reason']}).")
        if self._settings.temperature == 0:
            log_probs = [0.0] * len(tokens)
        return Completion(tokens, log_probs, "stop" if stopped else "length")

    def _check_version(self, model: str, spans: Any) -> None:
        # Before 0.33 a reply has no labels. Ours was set before the request, and is never set twice.
        labels = {span["version"] for span in spans} if spans else {self._server.label()}
        if model != self._loaded.model or labels != {self._loaded.label}:
            raise Outage(
                f"vLLM answered from other weights: {model} on {', '.join(sorted(labels))}, "
                f"where {self._loaded.model} on {self._loaded.label} was loaded."
            )


@contextmanager
def vllm_sampler(
    server: VllmServer, policy: ServedPolicy, settings: SamplingSettings, stop_ids: Collection[int]
) -> Iterator[VllmSampler]:
    """After a failure nothing on the server is trusted: the next sampler restarts or reloads it."""
    pool = ThreadPoolExecutor(settings.batch)
    try:
        yield VllmSampler(server, server.load(policy), settings, stop_ids, pool)
    except LinealError:
        server.close()
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
