"""Brings a database to the newest revision."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection

from lineal import migrations


def upgrade(connection: Connection) -> None:
    """Runs inside the caller's transaction, so that a failed upgrade leaves nothing behind."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("path_separator", "newline")
    for option, path in (
        ("script_location", Path(__file__).parent),
        ("version_locations", migrations.VERSIONS),
    ):
        config.set_main_option(option, str(path).replace("%", "%%"))
    command.upgrade(config, "head")
