"""The pages of the session's experiments, and of two copies: one with hostile texts, and one with trouble."""

import shutil
import threading

import httpx
import psycopg
import pytest
from playwright.sync_api import sync_playwright

from lineal.web.app import listen, server
from lineal.workspace.database import database, database_url
from lineal.workspace.doors import page_token, with_token
from lineal.workspace.dumps import dump_database, run_client
from lineal.workspace.postgres import embedded_url
from tests.web import troubles
from tests.web.hostile import plant
from tests.workspaces import switched


@pytest.fixture(scope="session")
def site(workspace):
    with listen() as listening:
        running = server()
        thread = threading.Thread(target=running.run, args=([listening],))
        thread.start()
        yield "http://{}:{}".format(*listening.getsockname())
        running.should_exit = True
        thread.join()


@pytest.fixture
def client(site, workspace):
    headers = {"authorization": f"Bearer {page_token(workspace)}"}
    with httpx.Client(base_url=site, headers=headers, trust_env=False, timeout=60) as opened:
        yield opened


@pytest.fixture(scope="module")
def chromium():
    """Playwright holds an event loop in this thread while it runs, so it must not outlive its module."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=program, args=quiet)


@pytest.fixture
def page(queen, depgpo, site, chromium, workspace):
    """A request elsewhere fails its test. So does a console error, such as a breach of the policy."""
    opened, faults = chromium.new_page(base_url=site), []
    opened.on("console", lambda message: message.type == "error" and faults.append(message.text))
    opened.on("request", lambda request: request.url.startswith(site) or faults.append(request.url))
    opened.goto(with_token(workspace, site))
    assert opened.url == f"{site}/"
    yield opened
    opened.close()
    assert not faults


@pytest.fixture(scope="session")
def copy_database(workspace, queen, depgpo, tmp_path_factory):
    dump, url = tmp_path_factory.mktemp("copied") / "lineal.dump", database_url(workspace)
    dump_database(workspace, url, dump)

    def copy(name):
        with database().connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.exec_driver_sql(f"CREATE DATABASE {name}")
        run_client(workspace, "pg_restore", url.set(database=name), "--single-transaction", str(dump))
        return embedded_url(workspace, name)

    return copy


@pytest.fixture(scope="session")
def hostile_url(copy_database, queen):
    with psycopg.connect(url := copy_database("hostile")) as connection:
        plant(connection, queen)
    return url


@pytest.fixture(scope="session")
def planted_troubles(copy_database, queen, depgpo):
    with switched(LINEAL_DATABASE_URL=(url := copy_database("troubled"))):
        return url, troubles.plant(queen, depgpo)


@pytest.fixture
def troubled(planted_troubles, monkeypatch):
    """Points the pages and the command line at the troubled copy, and gives the ids of what was planted."""
    url, ids = planted_troubles
    monkeypatch.setenv("LINEAL_DATABASE_URL", url)
    return ids


@pytest.fixture
def hostile(hostile_url, monkeypatch):
    """Points the pages and the command line at the hostile copy."""
    monkeypatch.setenv("LINEAL_DATABASE_URL", hostile_url)
