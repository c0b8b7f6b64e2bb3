"""What the bridge needs of an expert encoder, and how a recipe's encoder is made, saved and loaded."""

import importlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import chess
from torch import Tensor, nn

from lineal.methods.errors import InputError
from lineal.models.weights import seeded
from lineal.recipes.components import load_component
from lineal.recipes.models import EncoderSettings

_MARKER = "encoder.json"
_BUILT_IN = {
    "expert": ("lineal.models.queen.expert", "Expert"),
    "lc0": ("lineal.models.lc0.encoder", "Lc0Encoder"),
}


class Encoder(nn.Module, ABC):
    """Encodes boards. Square i is the token `<SQUARE_{i+1}>`: a1 to h8, with ranks mirrored for Black."""

    width: int
    depth: int
    """The number of states: the embedding's output, then each layer's."""

    @abstractmethod
    def forward(self, fens: Sequence[str]) -> list[Tensor]:
        """`depth` states of shape [batch, 64, width], on this module's device."""

    def likeliest_moves(self, fens: Sequence[str]) -> list[list[chess.Move]] | None:
        """Each position's legal moves, in its own policy's order of preference. None if it has no policy."""
        return None

    @classmethod
    @abstractmethod
    def build(cls, settings: EncoderSettings) -> Self:
        """The encoder that a recipe describes."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Writes all that `load` needs into an existing folder. Equal weights must give equal bytes."""

    @classmethod
    @abstractmethod
    def load(cls, folder: Path) -> Self:
        """Reads what `save` wrote."""


def _encoder_class(kind: str) -> type[Encoder]:
    if kind in _BUILT_IN:
        module, name = _BUILT_IN[kind]
        found = getattr(importlib.import_module(module), name)
    else:
        found = load_component(kind, "encoder", _BUILT_IN)
    if not (isinstance(found, type) and issubclass(found, Encoder)):
        raise InputError(f"The encoder {kind!r} must be a subclass of lineal.models.queen.encoder.Encoder.")
    return found


def has_policy(kind: str) -> bool:
    return _encoder_class(kind).likeliest_moves is not Encoder.likeliest_moves


def build_encoder(settings: EncoderSettings, seed: int = 0) -> Encoder | None:
    """The recipe's encoder. An expert without a `path` is still untrained, with weights drawn from `seed`."""
    if settings.kind == "none":
        return None
    with seeded(seed):
        return _encoder_class(settings.kind).build(settings).eval()


def save_encoder(encoder: Encoder, folder: Path) -> None:
    """Writes the encoder's own files, and its kind in `encoder.json`."""
    place = (type(encoder).__module__, type(encoder).__name__)
    kind = next((kind for kind, known in _BUILT_IN.items() if known == place), ":".join(place))
    folder.mkdir(parents=True, exist_ok=True)
    encoder.save(folder)
    (folder / _MARKER).write_text(json.dumps({"kind": kind}) + "\n")


def load_encoder(folder: Path) -> Encoder:
    """Reads what `save_encoder` wrote. A custom encoder's module must be importable."""
    try:
        kind = json.loads((folder / _MARKER).read_text())["kind"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{folder} holds no saved encoder: {error}.") from None
    return _encoder_class(kind).load(folder).eval()
