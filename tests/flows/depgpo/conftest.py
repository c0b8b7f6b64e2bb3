import shutil

import pytest

from lineal.tasks.training_runs import checkout
from tests.flows.depgpo.parts import rounds
from tests.web.conftest import client, site  # noqa: F401  Fixtures.


@pytest.fixture(scope="session")
def smoke(depgpo):
    """The session's run of depgpo-smoke, for files in which `depgpo` may name a module."""
    return depgpo


@pytest.fixture(scope="session")
def warm(smoke, tmp_path_factory):
    """Overrides that start from its warm-started policy, and evaluate nothing."""
    folder = tmp_path_factory.mktemp("policy") / "warm"
    with checkout(rounds(smoke)[0].checkpoint_id) as stored:
        shutil.copytree(stored, folder)
    return {
        "decoder.name": str(folder),
        "generator.demonstrations": 0,
        "generator.validation": 0,
        "evaluation.splits": [],
    }
