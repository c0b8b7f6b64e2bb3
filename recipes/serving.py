"""What a method says about a checkpoint so that it can predict far from its workspace, as through MLflow."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from lineal.methods.settings import Settings

Columns = dict[str, Any]
"""Types by name. Each is "string", "long", "double", "boolean", or `[COLUMNS]` for a list of records.

A name that ends in `?` is optional.
"""


class Serving(Settings):
    """It is published with the checkpoint, so it must hold no secret."""

    inputs: Columns
    outputs: Columns
    params: dict[str, bool | int | float | str]
    """The options of a prediction, with their defaults."""
    settings: dict[str, Any]
    """What the predictor needs from the recipe."""


class Predictor(Protocol):
    """The class that a recipe class names in `PREDICTOR`. It may use no database and no server."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        """Loads a checkpoint's weight files, with any adapter merged in."""

    def predict(self, rows: Sequence[Mapping[str, Any]], params: Mapping[str, Any]) -> list[dict[str, Any]]:
        """One row of outputs for each row of inputs. A missing value has no key."""
