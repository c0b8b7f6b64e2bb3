"""An RC-OPD checkpoint as a predictor: it attempts each problem as it does the held-out ones."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lineal.methods.hashing import derive_seed
from lineal.methods.rcopd.problems import last_box
from lineal.methods.rcopd.settings import fill
from lineal.models.policy.renderer import Renderer
from lineal.models.policy.replies import sample_replies
from lineal.models.policy.versions import Version, load_version


class StudentPredictor:
    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self.decoder = load_version(Version(folder), settings["precision"])
        if settings["thinking"]:
            self.decoder.start_thinking()
        self._renderer = Renderer(self.decoder)
        self._template = settings["prompt"]

    def predict(self, rows: Sequence[Mapping[str, Any]], params: Mapping[str, Any]) -> list[dict[str, Any]]:
        asked = [fill(self._template, problem=row["problem"]) for row in rows]
        prompts = [self._renderer.opening([{"role": "user", "content": content}]) for content in asked]
        seeds = [derive_seed(params["seed"], 0)] * len(rows)
        found = []
        for completion in sample_replies(self._renderer, prompts, seeds, params):
            reply = self._renderer.text(completion.tokens)
            found.append(
                {"reply": reply, "answer": last_box(reply) or "", "cut_off": completion.stop != "stop"}
            )
        return found
