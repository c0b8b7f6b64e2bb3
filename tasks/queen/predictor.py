"""A Queen checkpoint as a predictor: it gives for each position what `lineal explain` gives."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lineal.tasks.queen.players import find_checkpoint, read_position


class QueenPredictor:
    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self.checkpoint = find_checkpoint(folder, settings)
        self.model = self.checkpoint.model  # Loads the weights now, while the folder is sure to be there.

    def predict(self, rows: Sequence[Mapping[str, Any]], params: Mapping[str, Any]) -> list[dict[str, Any]]:
        boards = [read_position(row["fen"]) for row in rows]
        keys = {"held_out.temperature": params["temperature"], "sampling.max_tokens": params["max_tokens"]}
        checkpoint = self.checkpoint.revised(keys)
        options = {name: params[name] for name in ("raw", "legal", "seed")}
        return [asdict(checkpoint.explain(board, **options)) for board in boards]
