"""Reads the small text files of tasks and steps, however an editor saved them."""

import codecs
from pathlib import Path

from lineal.methods.errors import InputError

LARGEST_MB = 64
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a byte order mark. Every line comes back ending in a plain newline."""
    try:
        with path.open("rb") as file:
            data = file.read((LARGEST_MB << 20) + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > LARGEST_MB << 20:
        raise InputError(f"{path} is larger than {LARGEST_MB} MB, the limit for such a file.")
    encoding = next((name for mark, name in MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} is not UTF-8 text (line {line}). Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is binary or unmarked UTF-16. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
