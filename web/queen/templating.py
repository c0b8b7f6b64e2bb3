"""Queen's templates, with the filters and names that they use."""

import re
from pathlib import Path

from lineal.lineage.queen.readings import ORIGINS, mover, san
from lineal.methods.queen.decisions import OUTCOMES
from lineal.methods.queen.explanation import FIELDS
from lineal.methods.queen.scores import Score
from lineal.web.queen.boards import PIECES, corner_of, picture
from lineal.web.rendering import Templates

_FIELD = re.compile(rf"^({'|'.join(FIELDS)}): ?", re.MULTILINE)


def _fields(readable: str) -> list[tuple[str, str]]:
    """An explanation's fields with their names; one nameless field if it has none."""
    first, *parts = _FIELD.split(readable)
    named = [
        (name.replace("_", " ").lower(), value.strip())
        for name, value in zip(*[iter(parts)] * 2, strict=True)
    ]
    return [("", first), *named] if first or not named else named


TEMPLATES = Templates(
    Path(__file__).with_name("templates"),
    filters={"corner": corner_of, "fields": _fields, "mover": mover, "san": san},
    PIECES=PIECES,
    OUTCOMES=OUTCOMES,
    ORIGINS=ORIGINS,
    Score=Score,
    picture=picture,
)
