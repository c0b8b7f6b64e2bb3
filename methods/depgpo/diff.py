"""Which lines of a file survive a change. difflib is slow on repetitive files, and not minimal."""

from collections.abc import Iterator, Sequence

EXACT_CELLS = 1 << 27
"""The largest table, in bits, of an exact comparison. A larger change is compared in halves."""


def split_lines(content: bytes) -> list[bytes]:
    """Lines as `head` and `sed` count them, without their newlines."""
    lines = content.split(b"\n")
    return lines if lines[-1] else lines[:-1]


def common_ends(old: Sequence[bytes], new: Sequence[bytes]) -> tuple[int, int]:
    """How many lines the two share at the start, and how many more at the end."""
    most = min(len(old), len(new))
    head = _common_start(old, new, most)
    return head, _common_start(old[::-1], new[::-1], most - head)


def _common_start(old: Sequence[bytes], new: Sequence[bytes], most: int) -> int:
    low, high = 0, most
    while low < high:  # Bisection lets slices do the comparing.
        middle = (low + high + 1) // 2
        low, high = (middle, high) if old[low:middle] == new[low:middle] else (low, middle - 1)
    return low


def kept_lines(old: Sequence[bytes], new: Sequence[bytes]) -> dict[int, int]:
    """A longest common subsequence, as each kept line's place in `old` by its place in `new`."""
    shared = set(old).intersection(new)
    left = [place for place, line in enumerate(old) if line in shared]
    right = [place for place, line in enumerate(new) if line in shared]
    pairs = _pairs([old[place] for place in left], [new[place] for place in right])
    return {right[j]: left[i] for i, j in pairs}


def _pairs(old: list[bytes], new: list[bytes]) -> Iterator[tuple[int, int]]:
    if old == new:
        yield from ((i, i) for i in range(len(old)))
    elif len(old) * max(len(old), len(new)) <= EXACT_CELLS:
        yield from _exact_pairs(old, new)
    else:
        i, j = _middle(old, new)
        yield from _pairs(old[:i], new[:j])
        yield from ((i + a, j + b) for a, b in _pairs(old[i:], new[j:]))


def _middle(old: list[bytes], new: list[bytes]) -> tuple[int, int]:
    """Where to cut both: at the middle line of `old` and its nearest copy in `new`."""
    i, j = len(old) // 2, len(new) // 2
    copies = [place for place in range(j // 2, j + j // 2) if new[place] == old[i]]
    return i, min(copies, key=lambda place: abs(place - j), default=j)


def _exact_pairs(old: list[bytes], new: list[bytes]) -> Iterator[tuple[int, int]]:
    """Hyyrö's bit-parallel table: bit i of row j is 0 where old[i] lengthens the match with new[:j]."""
    places: dict[bytes, int] = {}
    for i, line in enumerate(old):
        places[line] = places.get(line, 0) | 1 << i
    full = (1 << len(old)) - 1
    rows = [full]
    for line in new:
        matches = rows[-1] & places.get(line, 0)
        rows.append((rows[-1] + matches | rows[-1] - matches) & full)
    i, j = len(old), len(new)
    while i and j:
        if old[i - 1] == new[j - 1]:
            i, j = i - 1, j - 1
            yield i, j
        elif rows[j] >> (i - 1) & 1:
            i -= 1
        else:
            j -= 1
