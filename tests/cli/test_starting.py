"""`lineal init`, and completion in a shell."""

import re

import pytest
from click.shell_completion import ShellComplete

from lineal.cli.main import lineal as command
from lineal.recipes.files import shipped_recipes
from lineal.recipes.loading import load_recipe
from tests.workspaces import switched


@pytest.mark.parametrize("base", shipped_recipes())
def test_a_new_recipe_is_its_base_with_or_without_its_commented_keys(lineal, tmp_path, base):
    path = tmp_path / "mine.toml"
    lineal("init", path, "--extends", base)
    assert load_recipe(path) == load_recipe(base)
    opened, count = re.subn(r"(?m)^# (?=[\w.]+ = )", "", path.read_text())
    path.write_text(opened)
    assert count > 8 and load_recipe(path) == load_recipe(base)


def test_init_replaces_nothing(lineal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "lineal run recipe.toml --dry-run" in lineal("init").stdout
    assert "## The last round: where `run` stops" in (tmp_path / "recipe.toml").read_text()
    assert "exists" in lineal("init", expect=2).stderr
    assert "no shipped recipe" in lineal("init", "new.toml", "--extends", "absent", expect=2).stderr
    assert "cannot be written" in lineal("init", "absent/new.toml", expect=2).stderr


def offered(line):
    *words, incomplete = line.split(" ")
    found = ShellComplete(command, {}, "lineal", "_LINEAL_COMPLETE").get_completions(words, incomplete)
    return [item.value if item.type == "plain" else item.type for item in found]


def test_commands_options_recipes_experiments_and_files_complete(lineal, queen, tmp_path):
    assert "_LINEAL_COMPLETE=bash_complete" in lineal("completion", "bash").stdout
    assert offered("de") == ["delete"] and offered("--ver") == ["--version"]
    assert offered("delete x --d") == ["--dry-run"]
    assert offered("run queen-sm") == ["queen-smoke"]
    assert offered("run ./m") == offered("run --games ") == offered("export queen ") == ["file"]
    for start in ("logs", "run --name", "compare x", "eval", "workspace prune"):
        assert queen in offered(f"{start} que")
    with switched(LINEAL_HOME=tmp_path / "new"):
        assert offered("logs ") == [] and not (tmp_path / "new").exists()
