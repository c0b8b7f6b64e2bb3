"""A conversation as tokens that only ever grow.

Chat templates may rewrite earlier turns (several drop old reasoning), and text does not always tokenise back
into the tokens that were sampled. So the template is asked only for the markup around a new user message.
"""

import re
import threading
from collections.abc import Sequence
from functools import cached_property

from jinja2 import TemplateError

from lineal.methods.depgpo.agent import Message
from lineal.methods.depgpo.turns import Turn
from lineal.methods.errors import InputError
from lineal.models.decoders import Decoder

_SLOT = re.compile(r"@@slot(\d+)@@")
# Whether special tokens are split is a switch on the tokenizer, which shards in other threads share.
_TOKENIZING = threading.Lock()


class Chat:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.tokenizer = decoder, decoder.tokenizer
        self._markups: dict[tuple[str, ...], list[list[int]]] = {}

    def _markup(self, *roles: str) -> list[list[int]]:
        """The template's tokens before, between and after messages with these roles, up to the next reply."""
        if roles not in self._markups:
            messages = [{"role": role, "content": f"@@slot{index}@@"} for index, role in enumerate(roles)]
            try:
                text = self.decoder.chat_text(messages)
            except TemplateError as error:
                raise InputError(
                    f"The chat template refuses the roles {', '.join(roles)}: {error}. "
                    'For a model without a system role, set agent.system = "".'
                ) from None
            pieces = _SLOT.split(text)
            if pieces[1::2] != [str(index) for index in range(len(roles))]:
                raise InputError(f"The chat template drops or reorders messages of {', '.join(roles)}.")
            with _TOKENIZING:
                self._markups[roles] = self.decoder.encode(pieces[::2])
        return self._markups[roles]

    def _content(self, text: str) -> list[int]:
        # A file that spells out the end-of-turn token must not be able to end a turn.
        with _TOKENIZING:
            return list(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

    @cached_property
    def end_of_turn(self) -> int:
        """The token with which the template closes a reply."""
        after_reply = self._markup("user", "assistant", "user")[2]
        special = {token for token, added in self.tokenizer.added_tokens_decoder.items() if added.special}
        closing = [token for token in after_reply if token in special]
        if not closing:
            raise InputError("The chat template closes a reply with no special token, so a turn cannot end.")
        return closing[0]

    @property
    def stop_tokens(self) -> frozenset[int]:
        return self.decoder.stop_ids | {self.end_of_turn}

    def opening(self, messages: Sequence[Message]) -> list[int]:
        """The context of the first reply."""
        first, *rest = self._markup(*(message["role"] for message in messages))
        tokens = list(first)
        for message, markup in zip(messages, rest, strict=True):
            tokens += self._content(message["content"]) + markup
        return tokens

    def following(self, reply: Sequence[int], observation: str) -> list[int]:
        """What goes between a reply and the next: the rest of its closing, a user message, and a cue."""
        *_, before, after = self._markup("user", "assistant", "user")
        if reply and reply[-1] == self.end_of_turn:
            before = before[before.index(self.end_of_turn) + 1 :]
        return before + self._content(observation) + after

    def text(self, reply: Sequence[int]) -> str:
        return self.decoder.text(reply[:-1] if reply and reply[-1] == self.end_of_turn else reply)

    def turns(self, messages: Sequence[Message]) -> list[Turn]:
        """A demonstration, laid out exactly as a rollout with these replies would be."""
        turns: list[Turn] = []
        waiting: list[Message] = []
        for message in messages:
            if message["role"] != "assistant":
                waiting.append(message)
                continue
            if turns:
                context = self.following(turns[-1].reply, "\n".join(shown["content"] for shown in waiting))
            else:
                context = self.opening(waiting)
            turns.append(Turn(context, [*self._content(message["content"]), self.end_of_turn]))
            waiting = []
        return turns
