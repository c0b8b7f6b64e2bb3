from tests.web.conftest import client, site  # noqa: F401  Fixtures.
