"""Linear layers as decoding wants them: those with one input joined, and laid out for the CPU's kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

Projection = Callable[[Tensor], Tensor]

# Below this many weights oneDNN's call costs more than it saves.
_WORTH_PACKING = 2**17


def projection(modules: Sequence[nn.Module], *, copy: bool) -> Projection:
    """The modules' outputs side by side. With `copy` it may keep its own copy of their weights.

    An ordinary product with a few rows spends much of its time rearranging the weights, so that is done once.
    """
    linear = [module for module in modules if isinstance(module, nn.Linear)]
    plain = [module for module in linear if type(module) is nn.Linear and module.bias is None]
    if not copy or len(plain) < len(modules):  # Adapters and biases keep their own forward pass.
        if len(modules) == 1:
            return modules[0]
        return lambda inputs: torch.cat([module(inputs) for module in modules], dim=-1)
    weight = torch.cat([module.weight for module in plain]) if len(plain) > 1 else plain[0].weight
    if weight.numel() >= _WORTH_PACKING and _can_pack(weight):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed, None, "none", [], "")
    return lambda inputs: nn.functional.linear(inputs, weight)


def _can_pack(weight: Tensor) -> bool:
    """These are the operators that torch's own compiler emits. A build without them takes the ordinary
    path."""
    return (
        weight.is_cpu
        and weight.dtype == torch.float32
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and all(hasattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_linear_pointwise"))
    )
