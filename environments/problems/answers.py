"""Checks a reply's last box against the right answer, with math-verify.

That library limits its time with a signal, which only a main thread gets, and a policy can write an answer
that takes for ever to compute. So it runs in a process of its own, which is this module.
"""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version

from lineal.methods.errors import Outage
from lineal.methods.rcopd.problems import last_box

MOST_ANSWER_CHARS = 2000
_SECONDS = 5
"""The limit on reading one answer, and on comparing two."""
_START_SECONDS = 120
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,100}")


def checker_version() -> str:
    return f"math-verify {version('math-verify')}"


def _plainly(given: str | None, right: str) -> bool | None:
    """The verdict, where it needs no mathematics."""
    if given == right:
        return True
    if not given or len(given) > MOST_ANSWER_CHARS:
        return False
    if _WHOLE_NUMBER.fullmatch(given) and _WHOLE_NUMBER.fullmatch(right):
        return int(given) == int(right)
    return None


def check_boxes(pairs: Sequence[tuple[str, str]]) -> list[bool]:
    """Takes pairs of a whole reply and the right answer. A reply without a box is wrong."""
    boxed = [(last_box(reply), right) for reply, right in pairs]
    verdicts = {pair: _plainly(*pair) for pair in boxed}
    if hard := [pair for pair, verdict in verdicts.items() if verdict is None]:
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", __name__],
                input=json.dumps(hard),
                capture_output=True,
                text=True,
                check=True,
                timeout=_START_SECONDS + 4 * _SECONDS * len(hard),
            )
        except subprocess.SubprocessError as error:
            said = str(getattr(error, "stderr", None) or error).strip().rpartition("\n")[2]
            raise Outage(f"math-verify gave no verdicts: {said}") from None
        verdicts.update(zip(hard, json.loads(done.stdout), strict=True))
    return [bool(verdicts[pair]) for pair in boxed]


def _verify(given: str, right: str) -> bool:
    """An answer that math-verify cannot read or compare in time is right only as the same text."""
    from math_verify import parse, verify

    gold, target = (parse(f"$\\boxed{{{text}}}$", parsing_timeout=_SECONDS) for text in (right, given))
    return bool(verify(gold, target, timeout_seconds=_SECONDS)) or "".join(given.split()) == "".join(
        right.split()
    )


if __name__ == "__main__":
    print(json.dumps([_verify(*pair) for pair in json.load(sys.stdin)]))
