"""The pieces of a report in Markdown. Text from a user, a file or an error is never read as markup."""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from lineal.workspace.console import plain
from lineal.workspace.settings import masked

MOST_CHARACTERS = 2000
_WORDS = re.compile(r"[A-Za-z0-9]+([ _-][A-Za-z0-9]+)*")


def literal(text: object) -> str:
    """One line that shows as it is, also in a table, where a bar would end the cell.

    It is a code span, since addresses become links even where their punctuation is escaped.
    """
    line = plain(" ".join(masked(text).split()))[:MOST_CHARACTERS].replace("|", "\N{BROKEN BAR}")
    if not line or _WORDS.fullmatch(line):
        return line
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}"


def link(words: str, address: str) -> str:
    return f"[{words}]({quote(address, safe=':/#%[]')})"


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Its cells are Markdown already. Without rows there is no table."""
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"| {' | '.join(columns)} |", "|---" * len(columns) + "|", *lines]) if lines else ""


def document(*blocks: str | None) -> str:
    return "\n\n".join(filter(None, blocks))
