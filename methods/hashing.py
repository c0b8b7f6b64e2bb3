"""Content hashes and derived seeds, which are the same in every process and on every machine."""

import hashlib
import json
from pathlib import Path


def content_hash(*parts: object) -> str:
    """SHA-256, in hex, of JSON-serialisable values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def file_hash(path: Path) -> str:
    """SHA-256, in hex, of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends on the given values alone."""
    return int(content_hash(*parts)[:16], 16) >> 1
