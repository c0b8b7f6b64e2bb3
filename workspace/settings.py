"""Where a workspace is, and which of its parts are switched to shared services."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec, TypeVar

from lineal.methods.errors import InputError

P = ParamSpec("P")
R = TypeVar("R")

QUIET = {
    "DO_NOT_TRACK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
}
"""Turns third-party telemetry off."""

_PASSWORDS = re.compile(r"(?<=://)([^:/@\s]*:)\S*(?=@)|((?:password|secret|token)=)[^&\s]*", re.IGNORECASE)


def masked(text: object) -> str:
    """The text with the passwords in its URLs hidden."""
    return _PASSWORDS.sub(lambda match: f"{match[1] or match[2]}***", str(text))


def _mask(error: BaseException) -> None:
    """Hides the passwords in the message of an error, and of those that led to it."""
    chain = [error]
    for one in chain:
        one.args = tuple(masked(part) if isinstance(part, str) else part for part in one.args)
        chain += [cause for cause in (one.__cause__, one.__context__) if cause and cause not in chain]


def masking_errors(function: Callable[P, R]) -> Callable[P, R]:
    """For a flow or a task, whose errors Prefect copies into its states, events and logs."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            _mask(error)
            raise

    return call


@dataclass(frozen=True)
class Workspace:
    """A workspace's folder and services. A service whose URL is None is embedded under `home`."""

    home: Path
    database_url: str | None = None
    prefect_url: str | None = None
    mlflow_url: str | None = None
    store_url: str | None = None

    def folder(self, name: str) -> Path:
        """A folder of the workspace, made on first use. It is private, even if the user's `home` is not."""
        folder = self.home / name
        try:
            if not self.home.is_dir():
                self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
                (self.home / ".gitignore").write_text("*\n")
            folder.mkdir(mode=0o700, exist_ok=True)
            if folder.stat().st_mode & 0o077:
                folder.chmod(0o700)
        except OSError as error:
            raise InputError(
                f"The workspace {self.home} cannot be written: {error.strerror}. "
                "Set LINEAL_HOME to a folder of yours."
            ) from None
        return folder

    def environment(self) -> dict[str, str]:
        """The variables under which another process finds this same workspace."""
        switches = {
            "LINEAL_DATABASE_URL": self.database_url,
            "PREFECT_API_URL": self.prefect_url,
            "MLFLOW_TRACKING_URI": self.mlflow_url,
            "LINEAL_STORE": self.store_url,
        }
        return {
            "LINEAL_HOME": str(self.home),
            **QUIET,
            **{name: url for name, url in switches.items() if url},
        }


def current_workspace() -> Workspace:
    """The workspace that the environment names."""
    home = Path(os.path.expanduser(os.environ.get("LINEAL_HOME") or ".lineal")).resolve()

    def switch(name: str) -> str | None:
        # `lineal env` exports the embedded services' own addresses, and marks them as such.
        value = os.environ.get(name) or None
        return None if value == os.environ.get(f"LINEAL_EMBEDDED_{name}") else value

    return Workspace(
        home, *map(switch, ("LINEAL_DATABASE_URL", "PREFECT_API_URL", "MLFLOW_TRACKING_URI", "LINEAL_STORE"))
    )
