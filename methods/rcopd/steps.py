"""Cuts sampled tokens into the steps that a diagnoser can blame."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

Decode = Callable[[Sequence[int]], str]


class Paragraph(NamedTuple):
    text: str
    end: int
    """The offset of the token after its last."""


def _text(ids: Sequence[int], start: int, end: int, decode: Decode) -> str:
    """Decodes after the token before, since SentencePiece drops the space that opens a text."""
    before = max(0, start - 1)
    return decode(ids[before:end])[len(decode(ids[before:start])) :]


def split_steps(ids: Sequence[int], decode: Decode, step_break: str) -> tuple[Paragraph, ...]:
    """A step ends with the token that completes a break after some text. Every token is in one step.

    If that token goes on into the next step's text, it opens that step instead. Blank tokens at the end, such
    as the one that closes the reply, join the last step.
    """
    steps: list[Paragraph] = []
    start = 0
    for end in range(1, len(ids) + 1):
        token = decode(ids[end - 1 : end])
        if "\n" in token and step_break in _text(ids, start, end, decode).lstrip():
            cut = end - 1 if token.strip() and "\n" not in token.lstrip() else end
            steps.append(Paragraph(_text(ids, start, cut, decode), cut))
            start = cut
    if start < len(ids):
        rest = _text(ids, start, len(ids), decode)
        if steps and not rest.strip():
            rest = steps.pop().text + rest
        steps.append(Paragraph(rest, len(ids)))
    return tuple(steps)
