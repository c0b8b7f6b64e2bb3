"""Puts a version of the policy on a vLLM server, which is Lineal's or the user's.

Whole weights are read from their folder, and then get a random label, which vLLM reports with what they
write. An adapter is loaded under a name that is never used again, since the prefix cache is keyed by it.
"""

import os
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import torch

from lineal.methods.errors import InputError, Outage
from lineal.models.decoders import Decoder
from lineal.models.policy.versions import ServedPolicy
from lineal.models.samplers.vllm_process import VllmProcess
from lineal.recipes.vllm import VllmSettings

# Stated in full, since the server's own defaults would apply to any that is left out.
PLAIN_SAMPLING = {
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "watermarking": False,
    "ignore_eos": True,  # Only `stop_token_ids` end a reply.
}
REPORTS = {"logprobs": 0, "return_token_ids": True, "return_weight_versions": True}
_TRIAL = list(range(10, 22))
_MOST_GAP = 0.25  # Between mean log-probabilities. It leaves room for the rounding of bf16.
_OURS = "lineal-"
_NEEDS = (
    "Lineal needs vLLM 0.32 or later, started with VLLM_SERVER_DEV_MODE=1, and for LoRA with "
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora. It must see the same files as Lineal."
)


@dataclass(frozen=True)
class Loaded:
    """What every reply must say about the weights that wrote it."""

    model: str
    """The adapter's name, or without one the server's name for its model."""
    label: str
    """The label of the whole weights."""


class VllmServer:
    def __init__(self, settings: VllmSettings, options: Sequence[str], context: int) -> None:
        """`options` are for a server that has to be started. It must take `context` tokens."""
        self._settings = settings
        self._options = options
        self._context = context
        self._process: VllmProcess | None = None
        self._client: httpx.Client | None = None
        self._key = ""
        self._base: Path | None = None
        self._label = ""
        self._adapter: tuple[str, str] | None = None
        """The policy's name, and the name under which its adapter was loaded."""
        self._asleep = False

    def load(self, policy: ServedPolicy) -> Loaded:
        """Starts or wakes the server if need be, and loads whatever of the policy it does not hold."""
        if self._process and not self._process.on_gpu and policy.base != self._base:
            self.close()  # vLLM's CPU backend reports success for a reload that it gets wrong.
        if self._client is None:
            self._connect(policy.base)
        if self._asleep:
            self.call("/wake_up", {})
            self._asleep = False
        served = [card["id"] for card in self.call("/v1/models")["data"]]
        if policy.base != self._base or self.label() != self._label:
            self._replace_weights(policy.base, served[0])
        wanted = self._adapter[1] if self._adapter and self._adapter[0] == policy.name else None
        for name in served[1:]:
            if name.startswith(_OURS) and name != wanted:
                self.call("/v1/unload_lora_adapter", {"lora_name": name})
        if policy.adapter is None:
            return Loaded(served[0], self._label)
        if wanted is None or wanted not in served:
            wanted = f"{_OURS}{policy.name.removeprefix(_OURS)}-{secrets.token_hex(4)}"
            self.call("/v1/load_lora_adapter", {"lora_name": wanted, "lora_path": str(policy.adapter)})
            self._adapter = (policy.name, wanted)
        return Loaded(wanted, self._label)

    def label(self) -> str:
        return str(self.call("/weight_info")["weight_version"])

    def sleep(self) -> None:
        """Frees the GPU for an update, if the server is Lineal's."""
        if self._process and self._process.on_gpu and not self._asleep:
            try:
                self.call("/sleep?level=1", {})
                self._asleep = True
            except Outage:
                self.close()

    def close(self) -> None:
        """Stops Lineal's server, or leaves the user's. The next `load` begins anew."""
        if self._client:
            self._client.close()
        if self._process:
            self._process.stop()
        self._client = self._process = self._base = self._adapter = None
        self._asleep = False

    def call(self, route: str, body: Any = None) -> Any:
        """Posts `body`, or without one gets the route. Any thread may call it."""
        client = self._client
        process = self._process
        if client is None:
            raise Outage("The connection to vLLM was closed.")
        try:
            response = client.request("GET" if body is None else "POST", route, json=body)
        except httpx.HTTPError as error:
            said = f" Its log ends:\n{process.last_words()}\n" if process and not process.running else ""
            raise Outage(f"vLLM did not answer {route} ({type(error).__name__}).{said}") from None
        if response.is_success:
            try:
                return response.json() if "json" in response.headers.get("content-type", "") else None
            except ValueError:
                raise Outage(f"vLLM's answer to {route} is not JSON.") from None
        text = response.text.replace(self._key, "***") if self._key else response.text
        said = f"vLLM answered {route} with {response.status_code}: {text[:400].strip()}"
        forgot_adapter = response.status_code == 404 and route == "/v1/completions"
        if response.is_server_error or response.status_code in (408, 429) or forgot_adapter:
            raise Outage(said)
        if response.status_code in (401, 403):
            raise InputError(f"{said} Set rollouts.vllm.key_variable to the variable that holds its key.")
        raise InputError(f"{said} {_NEEDS}")

    def _connect(self, base: Path) -> None:
        settings = self._settings
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        timeout = httpx.Timeout(settings.timeout, connect=10)
        if settings.url is None:
            self._process = VllmProcess(settings, base, self._options)
            transport = httpx.HTTPTransport(uds=str(self._process.socket), limits=limits)
            self._client = httpx.Client(base_url="http://localhost", transport=transport, timeout=timeout)
            self._wait_for(self._process)
            self._relabel(base)
        else:
            self._key = os.environ.get(settings.key_variable or "", "").strip()
            if settings.key_variable and not (self._key and self._key.isascii() and self._key.isprintable()):
                raise InputError(f"Set the variable {settings.key_variable} to the key of your vLLM server.")
            headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
            self._client = httpx.Client(
                base_url=settings.url, headers=headers, limits=limits, timeout=timeout
            )
        self._check_setup()

    def _wait_for(self, process: VllmProcess) -> None:
        deadline = time.monotonic() + self._settings.timeout
        while process.running:
            try:
                self.call("/health")
                return
            except Outage:
                if time.monotonic() > deadline:
                    said = process.last_words()
                    raise Outage(
                        f"vLLM did not start within rollouts.vllm.timeout. It said:\n{said}"
                    ) from None
                time.sleep(0.1)
        raise Outage(f"vLLM ended as it started. It said:\n{process.last_words()}")

    def _check_setup(self) -> None:
        # Not /server_info, which fails where vLLM's environment has no pip.
        forced = {"prompt": [0], "max_tokens": 1, "temperature": 1.0, "allowed_token_ids": [0], "logprobs": 0}
        try:
            card = self.call("/v1/models")["data"][0]
            longest = int(card["max_model_len"])
            [choice] = self.call("/v1/completions", {"model": card["id"], **forced})["choices"]
            log_prob = float(choice["logprobs"]["token_logprobs"][0])
        except (LookupError, TypeError, ValueError):
            raise InputError(f"The server does not answer as vLLM does. {_NEEDS}") from None
        if abs(log_prob) > 1e-4:  # In the distribution that it was drawn from, the token was certain.
            raise InputError(
                "vLLM's log-probabilities would ignore the temperature. "
                "Start it with --logprobs-mode processed_logprobs."
            )
        if longest < self._context:
            raise InputError(
                f"vLLM takes {longest} tokens, and a trajectory may have {self._context}. "
                "Raise its --max-model-len, or lower the recipe's context_tokens."
            )

    def _replace_weights(self, base: Path, model: str) -> None:
        self._base = self._adapter = None
        self.call("/update_weight_version", {"new_version": "loading"})
        self.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(base)}})
        if not self.call("/reset_prefix_cache?reset_running_requests=true", {})["success"]:
            raise Outage("vLLM could not drop what it had cached under the previous weights.")
        self._check_weights(base, model)
        self._relabel(base)

    @torch.no_grad()
    def _check_weights(self, base: Path, model: str) -> None:
        """Scores a short reply of the server's with the folder's own model, on the CPU."""
        body = {"model": model, "prompt": _TRIAL, "max_tokens": len(_TRIAL), "temperature": 1.0, "seed": 0}
        [choice] = self.call("/v1/completions", body | PLAIN_SAMPLING | REPORTS)["choices"]
        ids = torch.tensor(_TRIAL + choice["token_ids"])
        logits = Decoder.load(base, mapped=True).model(input_ids=ids[None], use_cache=False).logits[0]
        own = logits[:-1].log_softmax(-1).gather(1, ids[1:, None])[len(_TRIAL) - 1 :, 0]
        gap = float((own - torch.tensor(choice["logprobs"]["token_logprobs"])).abs().mean())
        if not gap <= _MOST_GAP:
            raise Outage(
                f"After reloading weights, vLLM's log-probabilities differ from the policy's by {gap:.2g}. "
                "Its CPU backend cannot reload weights: there, leave rollouts.vllm.url unset."
            )

    def _relabel(self, base: Path) -> None:
        self._label = _OURS + secrets.token_hex(8)
        self.call("/update_weight_version", {"new_version": self._label})
        self._base = base
