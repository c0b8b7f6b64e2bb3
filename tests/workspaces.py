"""More workspaces beside the session's own."""

from contextlib import contextmanager

import pytest
from prefect.settings import PREFECT_API_AUTH_STRING, temporary_settings

from lineal.workspace.prefect_server import prefect_environment
from lineal.workspace.services import down
from lineal.workspace.settings import current_workspace


@contextmanager
def switched(**variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, str(value))
        yield current_workspace()


@contextmanager
def another_workspace(home, **variables):
    """It has a cluster of its own, which is stopped at the end."""
    with switched(LINEAL_HOME=home, **variables) as workspace:
        try:
            yield workspace
        finally:
            down()


@contextmanager
def sharing_prefect():
    """Makes the session's Prefect a shared service for workspaces inside this block."""
    found = prefect_environment(current_workspace())
    shared = {name: found[name] for name in ("PREFECT_API_URL", "PREFECT_API_AUTH_STRING")}
    with switched(**shared), temporary_settings({PREFECT_API_AUTH_STRING: shared["PREFECT_API_AUTH_STRING"]}):
        yield
