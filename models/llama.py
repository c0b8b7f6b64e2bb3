"""A lean runner for the Llama family, on the weights of the Hugging Face model.

Each row of its cache has a length of its own, so a sequence can take the place of one that has finished. A
step writes into the cache in place, where the library's cache copies itself.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from lineal.models.conditioning import Block, Condition
from lineal.models.supervised import padded

_FAMILY = {"llama", "mistral", "qwen2", "qwen3", "smollm3"}
_FIXED_ROTATIONS = {"default", "linear", "llama3", "yarn"}
_CACHE_GROWTH = 64

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""From a layer's number and its queries, keys and values, [rows, tokens, heads, size], to [rows, tokens,
width]."""


def is_llama(model: Any) -> bool:
    config = model.config
    return (
        config.model_type in _FAMILY
        and getattr(config, "sliding_window", None) is None
        and config.rope_parameters["rope_type"] in _FIXED_ROTATIONS
    )


def _norm(module: Any, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, hidden.shape[-1:], module.weight, module.variance_epsilon)


class LlamaRunner:
    refills = True

    def __init__(self, model: Any, blocks: Mapping[int, Block], rows: int) -> None:
        self.body, self.head, self.blocks = model.get_decoder(), model.get_output_embeddings(), blocks
        self.layers = list(self.body.layers)
        weight = self.body.embed_tokens.weight
        self.device, self.size = weight.device, self.layers[0].self_attn.head_dim
        shape = (2, rows, model.config.num_key_value_heads, 0, self.size)
        self.cache = [weight.new_zeros(shape) for _ in self.layers]
        self.memory: dict[int, tuple[Tensor, ...]] = {}
        self.lengths: list[int] = []
        self.rows, self.capacity = rows, 0
        self.cos = self.sin = weight.new_zeros(0)

    def admit(self, prompts: Sequence[Sequence[int]], condition: Condition) -> Tensor:
        hidden = self.body.embed_tokens(padded(prompts, self.device))
        lengths = [len(prompt) for prompt in prompts]
        if condition.prefix is not None:
            hidden = torch.cat([condition.prefix, hidden], dim=1)
            lengths = [length + condition.prefix.shape[1] for length in lengths]
        rows, longest = slice(len(self.lengths), len(self.lengths) + len(prompts)), max(lengths)
        self._reserve(longest)
        self._remember(rows, condition)
        self.lengths += lengths

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
            self.cache[layer][0, rows, :, :longest] = key
            self.cache[layer][1, rows, :, :longest] = value
            mixed = scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
            return mixed.transpose(1, 2).flatten(2)

        hidden = self._through_layers(hidden, torch.arange(longest, device=self.device)[None], rows, attend)
        return self._logits(hidden[list(range(len(lengths))), [length - 1 for length in lengths]])

    def step(self, tokens: Tensor) -> Tensor:
        count, longest = len(self.lengths), max(self.lengths) + 1
        self._reserve(longest)
        positions, rows = (
            torch.tensor(self.lengths, device=self.device),
            torch.arange(count, device=self.device),
        )
        self.lengths = [length + 1 for length in self.lengths]
        hidden = self.body.embed_tokens(tokens[:, None])
        unseen = torch.arange(longest, device=self.device) > positions[:, None, None, None]
        mask = hidden.new_zeros(unseen.shape).masked_fill_(unseen, -torch.inf)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = self.cache[layer][:, :count, :, :longest]
            keys[rows, :, positions] = key[:, 0]
            values[rows, :, positions] = value[:, 0]
            # The heads that share a key head become its queries, so the cache is read only once.
            grouped = query.reshape(count, keys.shape[1], -1, self.size)
            return scaled_dot_product_attention(grouped, keys, values, mask).reshape(count, 1, -1)

        return self._logits(self._through_layers(hidden, positions[:, None], slice(count), attend)[:, 0])

    def keep(self, rows: Sequence[int]) -> None:
        moves = [(new, old) for new, old in enumerate(rows) if new != old]
        if moves:
            new, old = torch.tensor(moves, device=self.device).T
            longest = max(self.lengths[row] for _, row in moves)
            for cache in self.cache:
                cache[:, new, :, :longest] = cache[:, old, :, :longest]
            for parts in self.memory.values():
                for part in parts:
                    part[new] = part[old]
        self.lengths = [self.lengths[row] for row in rows]

    def _reserve(self, length: int) -> None:
        """The cache grows as it is needed, since most replies end far below their limit."""
        if length <= self.capacity:
            return
        capacity = length + max(_CACHE_GROWTH, length // 4)
        for layer, cache in enumerate(self.cache):
            self.cache[layer] = nn.functional.pad(cache, (0, 0, 0, capacity - self.capacity))
        self.capacity = capacity
        cos, sin = self.body.rotary_emb(self.cache[0], torch.arange(capacity, device=self.device)[None])
        sin[..., : self.size // 2] *= -1  # With this sign, rotating is a roll by half a head.
        self.cos, self.sin = cos[0, :, None], sin[0, :, None]

    def _remember(self, rows: slice, condition: Condition) -> None:
        for layer, parts in condition.memory.items():
            if layer not in self.memory:
                self.memory[layer] = tuple(part.new_empty(self.rows, *part.shape[1:]) for part in parts)
            for stored, part in zip(self.memory[layer], parts, strict=True):
                stored[rows] = part

    def _through_layers(self, hidden: Tensor, positions: Tensor, rows: slice, attend: Attend) -> Tensor:
        cos, sin = self.cos[positions], self.sin[positions]
        heads = (*hidden.shape[:2], -1, self.size)
        for index, layer in enumerate(self.layers):
            if index in self.blocks:
                hidden = self.blocks[index](hidden, *(part[rows] for part in self.memory[index]))
            attention, normed = layer.self_attn, _norm(layer.input_layernorm, hidden)
            query, key = attention.q_proj(normed).view(heads), attention.k_proj(normed).view(heads)
            if "q_norm" in attention._modules:
                query, key = _norm(attention.q_norm, query), _norm(attention.k_norm, key)
            if vars(attention).get("use_rope", True):
                query = torch.addcmul(query * cos, query.roll(self.size // 2, -1), sin)
                key = torch.addcmul(key * cos, key.roll(self.size // 2, -1), sin)
            hidden = hidden + attention.o_proj(
                attend(index, query, key, attention.v_proj(normed).view(heads))
            )
            hidden = hidden + layer.mlp(_norm(layer.post_attention_layernorm, hidden))
        return hidden

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.head(_norm(self.body.norm, hidden))
        return logits
