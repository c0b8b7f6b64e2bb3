"""A terminal agent's checkpoint as a predictor: it gives the next step of a task, and runs nothing."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lineal.methods.errors import InputError
from lineal.methods.hashing import derive_seed
from lineal.methods.policy.agents import AGENTS, AgentSettings, Printed, tools_of
from lineal.methods.policy.conversation import Conversation
from lineal.methods.policy.turns import flatten
from lineal.models.policy.renderer import Renderer
from lineal.models.policy.replies import sample_replies
from lineal.models.policy.versions import Version, load_version
from lineal.recipes.components import load_component


class _GivenTerminal:
    """Prints what the caller says that each step has printed."""

    def __init__(self, steps: Sequence[Mapping[str, Any]]) -> None:
        self._printed = iter([Printed(step.get("output", ""), step.get("status", 0)) for step in steps])

    def step(self, shell: str) -> Printed:
        return next(self._printed, Printed(""))

    def finish(self) -> None:
        """There is nothing to verify."""


class AgentPredictor:
    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        # The caller decides when to give up.
        self._settings = AgentSettings(**settings["agent"] | {"max_steps": sys.maxsize})
        self._agent = load_component(self._settings.format, "agent format", AGENTS)(self._settings)
        self.decoder = load_version(Version(folder), settings["precision"])
        self._renderer = Renderer(self.decoder, tools_of(self._agent))

    def _conversation(self, number: int, row: Mapping[str, Any]) -> Conversation:
        steps = row.get("steps", [])
        conversation = Conversation(self._agent, self._settings, row["instruction"], _GivenTerminal(steps))
        for place, step in enumerate(steps):
            conversation.take(step["reply"], whole=not step.get("cut_off"))
            if conversation.ending:
                raise InputError(f"The work of row {number} has ended with its step {place}.")
        return conversation

    def _prompt(self, conversation: Conversation) -> list[int]:
        messages = list(conversation.opening)
        for played in conversation.played:
            messages.append({"role": "assistant", "content": played.reply})
            messages.append({"role": "user", "content": played.shown or ""})
        # The last reply only makes the renderer lay out what comes before it.
        *earlier, last = self._renderer.turns([*messages, {"role": "assistant", "content": "."}])
        return [*flatten(earlier)[0], *last.context]

    def predict(self, rows: Sequence[Mapping[str, Any]], params: Mapping[str, Any]) -> list[dict[str, Any]]:
        conversations = [self._conversation(number, row) for number, row in enumerate(rows)]
        prompts = [self._prompt(one) for one in conversations]
        seeds = [derive_seed(params["seed"], len(one.played)) for one in conversations]
        completions = sample_replies(self._renderer, prompts, seeds, params)
        found = []
        for conversation, completion in zip(conversations, completions, strict=True):
            whole = completion.stop == "stop"
            played = conversation.take(self._renderer.text(completion.tokens), whole=whole)
            found.append(
                {
                    "reply": played.reply,
                    "shell": played.action.shell or "",
                    "done": played.action.done,
                    "cut_off": not whole,
                }
            )
        return found
