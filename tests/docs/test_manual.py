"""The manual's commands run, its links lead somewhere, and its reference pages are the code's."""

import re
import shlex
from pathlib import Path

import pytest

from lineal.recipes.loading import recipe_keys
from scripts import reference
from tests import tiny

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    lines = [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    return [words[1:] for words in lines if words[:1] == ["lineal"]]


def test_the_readmes_commands_run(queen, lineal, sql):
    lineal("fork", queen, "demo", "--at", 2)
    for words in commands("README.md"):
        assert lineal(*words).stdout.strip()
    rounds = sql(
        "SELECT inherited FROM experiment_rounds WHERE experiment = 'demo' AND round_number = 2 "
        "ORDER BY on_head_branch"
    )
    assert rounds == [{"inherited": True}, {"inherited": False}]
    lineal("schedule", "demo", "--remove")


def test_own_parts_and_an_own_method_run_and_replay(lineal, sql, depgpo, monkeypatch):
    monkeypatch.chdir(ROOT)
    terse, last, *method = commands("docs/how-to/extending.md")
    lineal(*terse, *tiny.flags(tiny.QUEEN))
    rows = sql(
        "SELECT source, readable FROM example_provenance WHERE experiment = 'terse' AND round_number = 1"
    )
    assert "examples.own_parts:random_openings" in {row["source"] for row in rows}
    assert all(row["readable"].startswith("ANALYSIS:\n") for row in rows)
    lineal("fork", depgpo, "last", "--at", 0)  # Saves a warm start.
    lineal(*last)
    for words in method:
        lineal(*words)
    assert [
        item["metrics"]["value"]["value"] for item in lineal("status", "own_method", "--json").json["rounds"]
    ] == [4, 6, 7]
    for name in ("terse", "last", "own_method"):
        report = lineal("replay", name, "--json").json
        assert report["checked"] > 0 and report["mismatches"] == 0
    assert lineal("replay", "last", "--set", "algorithm.advantage=group", "--json").json["changed"] > 0


@pytest.mark.parametrize("page", reference.PAGES)
def test_the_reference_is_current(page):
    assert (reference.DOCS / page).read_text() == reference.PAGES[page](), "run scripts/reference"


@pytest.mark.parametrize("schema", [reference.QueenRecipe, reference.DepGPORecipe, reference.RCOPDRecipe])
def test_every_recipe_key_is_explained(schema):
    keys = recipe_keys(schema)
    assert [
        key for key, field in keys.items() if not field.description and not reference.section_of(field)
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
