"""Alembic revisions of Lineal's database."""

from pathlib import Path

VERSION_TABLE = "lineal_version"
"""Prefect and MLflow both use Alembic's default name."""
VERSIONS = Path(__file__).parent / "versions"


def known_revisions() -> list[str]:
    """Oldest first. Read from the files' names, so that a current database needs no Alembic import."""
    return sorted(path.name.partition("_")[0] for path in VERSIONS.glob("[0-9]*.py"))
