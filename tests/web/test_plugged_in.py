"""Methods from outside the package. The browser is running before any of their experiments exists."""

import json
import subprocess
import sys

import pytest

from tests.migrations.test_release import RELEASE
from tests.toy import ROOT
from tests.web.hostile import CONTROLS, MARKUP, PAYLOAD
from tests.workspaces import own_server

RELEASED_EXTRAS = """
UNIT = "step"

def round_of(connection, unit_id):
    return unit_id

def pgn_games(connection, stored):
    yield from ("1. e4 *", "1. d4 *")

def write_atif(connection, stored, folder):
    (folder / "1.json").write_text("{}")
    return 1
"""
ECHO = """
from types import SimpleNamespace

from lineal.db.searches import describe_round
from lineal.web.method import IdKind, SearchList
from lineal.web.rendering import Templates

TEMPLATES = Templates({"echo.html": "<p>{{ query }}</p>"})
ROUTES = {"/echo": lambda request: TEMPLATES.page(request, "echo.html", query=request.query_params["q"])}
ID_KINDS = [IdKind("halving", "/halvings", describe_round)]
PAGE = SimpleNamespace(rows=[1], after=None, searched=None)
SEARCH_LISTS = [SearchList("echoes", "anything", lambda *asked: PAGE, TEMPLATES, "echo.html")]

def round_section(request, connection, stored):
    return request.query_params["q"]
"""


@pytest.fixture(scope="module")
def halving(site, lineal):
    """The id of round 2 of the example, in a database of its own."""
    with own_server(), pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        yield lineal("run", "examples/own_method.toml", "--name", "halving", "--json").json["head"]["id"]


def test_the_example_has_its_own_table_and_replay(halving, lineal, sql):
    rows = sql("SELECT before, after FROM own_halvings ORDER BY round_id")
    assert [(row["before"], row["after"]) for row in rows] == [(0, 4), (4, 6), (6, 7)]
    report = lineal("replay", "halving", "--set", "target=10", "--json").json
    assert (report["checked"], report["mismatches"]) == (3, 0)
    assert [change["recomputed"] for change in report["changes"]] == [5, 7, 8]


def test_the_example_has_its_own_export(halving, lineal, tmp_path):
    lineal("export", "halving", tmp_path / "rows.jsonl")
    row = json.loads((tmp_path / "rows.jsonl").read_text())
    assert (row["before"], row["after"], row["round_id"]) == (6, 7, halving)
    assert "Wrote 1 sentences" in lineal("export", "halving", tmp_path / "rows.txt").stdout
    assert (tmp_path / "rows.txt").read_text() == "6 became 7.\n"
    assert "has no pgn_games" in lineal("export", "halving", tmp_path / "a.pgn", expect=2).stderr
    assert "atif, txt" in lineal("export", "halving", tmp_path / "a", "--format", "csv", expect=2).stderr


def test_the_example_has_its_own_page(halving, client):
    assert f'href="/halvings/{halving}"' in client.get(f"/rounds/{halving}").text
    page = client.get(f"/halvings/{halving}")
    assert "Halvings of halving" in page.text and "6.0 became 7.0" in page.text
    assert page.headers["content-security-policy"] == client.get("/").headers["content-security-policy"]
    assert client.post(f"/halvings/{halving}").status_code == 405
    assert client.get(f"/halvings/{halving}", headers={"authorization": ""}).status_code == 401
    assert "No round has the id" in client.get("/halvings/999").text
    assert "no such page" in client.get("/halvings/first").text


def test_a_methods_pages_and_searches_escape_their_values(halving, client, tmp_path, monkeypatch):
    (tmp_path / "echo_pages.py").write_text(ECHO)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("examples.own_method.HalvingRecipe.PAGES", "echo_pages")
    for path in ("/echo", f"/rounds/{halving}", "/search"):
        text = client.get(path, params={"q": PAYLOAD}).raise_for_status().text
        assert MARKUP not in text and not CONTROLS & set(text), path
        assert "&lt;" in text and r"\x1b[2J" in text, path
    assert "<p>abc</p>" in client.get("/search?q=abc&in=echoes").text
    assert f'href="/halvings/{halving}"' in client.get(f"/search?q=halving {halving}").text


def test_pages_that_cannot_be_loaded_leave_the_others_up(halving, client, tmp_path, monkeypatch):
    (tmp_path / "broken_pages.py").write_text("raise ValueError('a slip')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("examples.own_method.HalvingRecipe.PAGES", "broken_pages")
    assert "cannot be loaded: a slip" in client.get(f"/rounds/{halving}").raise_for_status().text
    assert 'href="/experiments/halving"' in client.get("/search?q=halving").text
    assert client.get(f"/halvings/{halving}").status_code == 404


def test_the_released_example_and_extras_still_work(halving, lineal, client, tmp_path, monkeypatch):
    command = ["git", "show", f"{RELEASE}:examples/own_method.py"]
    released = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if released.returncode:
        pytest.skip(f"This checkout's history lacks commit {RELEASE}")
    (tmp_path / "released_method.py").write_text(released.stdout)
    (tmp_path / "old.toml").write_text('method = "released_method:HalvingRecipe"\ntarget = 8\n')
    monkeypatch.syspath_prepend(tmp_path)
    head = lineal("run", tmp_path / "old.toml", "--json").json["rounds"][-1]
    assert head["metrics"]["value"]["value"] == 6
    assert lineal("replay", "old", "--json").json["checked"] == 2
    assert "cannot be loaded" not in client.get(f"/rounds/{head['id']}").raise_for_status().text
    assert "has no examples_of" in lineal("export", "old", tmp_path / "a.jsonl", expect=2).stderr

    exec(RELEASED_EXTRAS, vars(sys.modules["released_method"]))
    lineal("export", "old", tmp_path / "a.pgn")
    assert (tmp_path / "a.pgn").read_text() == "1. e4 *\n\n1. d4 *\n\n"
    assert lineal("export", "old", tmp_path / "atif", "--format", "atif", "--json").json["count"] == 1
    assert lineal("replay", "old", "--unit", head["id"], "--json").json["checked"] == 1
    assert "Use --unit" in lineal("replay", "old", "--merge", 1, expect=2).stderr
