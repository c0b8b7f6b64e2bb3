"""What the rollout loop asks of a sampler. One sampler serves one version of the policy."""

from typing import Protocol

from lineal.models.decoding import Completion, Request


class Sampler(Protocol):
    """Completes token ids, for many conversations at once."""

    repeats: bool
    """Whether the same calls in the same order give the same bits. The loop then never lets timing decide."""

    @property
    def busy(self) -> int:
        """How many requests are being worked on. Those that wait for room are not counted."""

    def submit(self, conversation: int, request: Request) -> None:
        """Asks for a conversation's next reply. The prompt is its whole history."""

    def advance(self) -> dict[int, Completion]:
        """Works or waits for a moment, and returns the replies that ended, by conversation.

        It raises `Outage` rather than return a reply that other weights may have written.
        """

    def forget(self, conversation: int) -> None:
        """Frees what is kept for a conversation that has ended."""
