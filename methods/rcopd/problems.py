"""A problem with a checkable answer, and the box in which a text gives its answer."""

import re
from collections.abc import Collection
from typing import NamedTuple

from lineal.methods.hashing import content_hash

NAMING_DIGITS = 12
"""How many digits of its key name a generated problem."""
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|\\.|[{}]", re.DOTALL)


class Problem(NamedTuple):
    statement: str
    solution: str
    """The reference solution. A held-out problem needs none, and may leave it empty."""
    answer: str

    @property
    def sha256(self) -> str:
        return content_hash(*self)

    @property
    def key(self) -> str:
        """Equal for copies of a problem, whatever their solutions, letter case and spacing."""
        return content_hash("".join(self.statement.casefold().split()))


def last_box(text: str) -> str | None:
    """What the `\\boxed{}` that closes last holds. A box that is never closed does not count."""
    found = None
    opened: list[int | None] = []
    for mark in _BOX_OR_BRACE.finditer(text):
        if mark[0] == "}":
            if opened and (start := opened.pop()) is not None:
                found = text[start : mark.start()].strip()
        elif mark[0] == "{":
            opened.append(None)
        elif mark[0] != "\\{" and mark[0].endswith("{"):
            opened.append(mark.end())
    return found


def generated_name(key: str) -> str:
    return f"dial-{key[:NAMING_DIGITS]}"


def choose_held_out(
    keys: Collection[str], most: int, held: Collection[str], seen: Collection[str]
) -> set[str]:
    """The keys of the training problems to hold out: up to `most` and a fifth, and none that was `seen`.

    Those that earlier rounds `held` out come first, so that rounds can be compared.
    """
    unseen = sorted((key for key in keys if key not in seen), key=lambda key: (key not in held, key))
    return set(unseen[: min(most, len(keys) // 5)])
