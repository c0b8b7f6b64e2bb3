"""The recipe of a terminal agent trained by reinforcement learning."""

from typing import Literal

from pydantic import Field

from lineal.methods.settings import Settings
from lineal.recipes.models import Precision


class GeneratorSettings(Settings):
    """Generated tasks. A task's instruction alone decides its split, so no seed or size can mix them."""

    families: tuple[str, ...] = Field(
        ("find_and_transform", "edit_config", "staged_pipeline", "start_service"), min_length=1
    )
    """Task families, which take turns: built in, or `module:object`."""
    seed: int = Field(0, ge=0)
    """Apart from the recipe's seed, so that runs with several seeds share their tasks."""
    train: int = Field(64, ge=1)
    """Tasks to train on."""
    validation: int = Field(16, ge=0)
    """Held-out tasks for tuning."""
    test: int = Field(0, ge=0)
    """Held-out tasks for final figures."""
    demonstrations: int = Field(2000, ge=0)
    """Scripted conversations for the warm start, each on a task of the training split."""
    mistakes: float = Field(0.5, ge=0, le=1)
    """The share of demonstrations that fail their task."""
    detours: float = Field(0.2, ge=0, lt=1)
    """The chance of a needless step before each step of a demonstration."""


class LoraSettings(Settings):
    """Train low-rank adapters, and leave the model's own weights as they are."""

    rank: int = Field(16, ge=1, le=1024)
    """The rank of each adapter."""
    alpha: float = Field(32.0, gt=0)
    """An adapter's output is multiplied by `alpha` / `rank`."""
    modules: tuple[str, ...] | None = Field(None, min_length=1)
    """Names of the layers to adapt; by default every linear layer but the output head."""


class UpdateSettings(Settings):
    """The policy update: AdamW at a constant rate, on fp32 weights."""

    rate: float = Field(1e-6, gt=0)
    """The learning rate."""
    decay: float = Field(0.0, ge=0)
    """Weight decay."""
    clip: float = Field(1.0, gt=0)
    """The greatest norm of the gradient."""
    passes: int = Field(1, ge=1, le=64)
    """Optimizer steps on each batch. The ratio is 1 in the first, so clipping acts only in later ones."""
    micro_batch_tokens: int = Field(4096, ge=1)
    """The most tokens in one forward pass, unless one trajectory has more. It does not change the
    gradient."""
    precision: Precision = "fp32"
    """`bf16` computes in bfloat16; weights and optimizer state stay in fp32."""
    activation_checkpointing: bool = False
    """Recompute each layer's activations in the backward pass, to save memory."""
    processes: int = Field(1, ge=1, le=1024)
    """Training processes on this host, one for each GPU."""
    sharding: Literal["ddp", "fsdp"] = "ddp"
    """With several processes: `ddp` copies the model to each, `fsdp` shards weights and optimizer state."""
