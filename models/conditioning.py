"""How something other than text, such as a board, reaches a decoder."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from lineal.models.decoders import decoder_layers

Block = Callable[..., Tensor]
"""Maps hidden states [rows, tokens, width], followed by its memory's tensors, to new hidden states."""


@dataclass
class Condition:
    """What is computed once for each sequence. Every tensor has one row for each."""

    prefix: Tensor | None = None
    """Embeddings that go before the prompt."""
    memory: dict[int, tuple[Tensor, ...]] = field(default_factory=dict)
    """For each decoder layer that has a block before it, what that block reads."""

    def select(self, rows: Tensor | slice) -> "Condition":
        return Condition(
            None, {layer: tuple(part[rows] for part in parts) for layer, parts in self.memory.items()}
        )


class Conditioner(Protocol):
    @property
    def prefix_length(self) -> int: ...

    def blocks(self) -> Mapping[int, Block]:
        """By the decoder layer that they precede."""

    def condition(self, contexts: Sequence[Any]) -> Condition: ...


@contextmanager
def attached(model: nn.Module, blocks: Mapping[int, Block], condition: Condition) -> Iterator[None]:
    """Inside, the decoder's own forward pass runs the blocks. So it works with any architecture."""

    def hook(layer: int) -> Callable[..., tuple[Any, ...]]:
        return lambda _, inputs: (blocks[layer](inputs[0], *condition.memory[layer]), *inputs[1:])

    with ExitStack() as stack:
        layers = decoder_layers(model)
        for layer in blocks:
            stack.enter_context(layers[layer].register_forward_pre_hook(hook(layer), prepend=True))
        yield
