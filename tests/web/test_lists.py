"""Every filter and order of every list gives what Python makes of the same rows."""

import re
import statistics

import httpx
import pytest

from lineal.db import paging
from lineal.db.queen import listings
from lineal.methods.queen.decisions import OUTCOMES
from lineal.methods.queen.scores import Score
from lineal.methods.rcopd.chains import FALLBACKS
from tests.web.picks import walk
from tests.web.troubles import GAME, LONG_NAME, mining


@pytest.fixture
def check(client, monkeypatch):
    """`filters` pairs parameters with the rows that they keep. `sorts` has a key function for each order."""

    def checking(path, link, rows, filters, sorts):
        monkeypatch.setattr(paging, "PAGE", max(2, len(rows) // 3))

        def listed(**parameters):
            return walk(client, httpx.URL(path, params=parameters), link)[0]

        for name, key in sorts.items():
            ordered = [row["link"] for row in sorted(rows, key=lambda row: (key(row), row["id"]))]
            assert listed(sort=name) == ordered, name
            assert listed(sort=f"-{name}") == ordered[::-1], name
        for parameters, keeps in filters:
            kept = [row["link"] for row in sorted(rows, key=lambda row: -row["id"]) if keeps(row)]
            assert 0 < len(kept) < len(rows), parameters
            assert listed(**parameters, sort="-id") == kept, parameters

    return checking


def test_roots(check, troubled, sql, monkeypatch):
    monkeypatch.setattr(listings, "_AHEAD", 30)
    rows = sql(f"""
        SELECT t.id, coalesce('/examples/' || x.id, '/roots/' || t.id) AS link, outcome, depth, cp, mate,
               source_id, record_id
        FROM roots t JOIN samples s ON s.id = t.sample_id LEFT JOIN examples x ON x.root_id = t.id
        WHERE t.round_id = {troubled.mined}""")
    source = next(row["source_id"] for row in rows if row["record_id"] == GAME)
    commonest = statistics.mode(row["source_id"] for row in rows)

    def score(row):
        if (mate := row["mate"]) is None:
            return 0, row["cp"]
        return 1 if Score(mate=mate).win_rate else -1, -mate

    filters = [
        *(({"outcome": name}, lambda row, name=name: row["outcome"] == name) for name in OUTCOMES),
        ({"source": source}, lambda row: row["record_id"] == GAME),
        ({"source": commonest}, lambda row: row["source_id"] == commonest),
        ({"depth": 0, "outcome": "recursed"}, lambda row: (row["depth"], row["outcome"]) == (0, "recursed")),
        ({"min_score": 0.5}, lambda row: score(row) >= (0, 50)),
        ({"max_score": -0.5}, lambda row: score(row) <= (0, -50)),
    ]
    sorts = {"score": score, "depth": lambda row: row["depth"], "outcome": lambda row: row["outcome"]}
    check(f"/rounds/{troubled.mined}/roots", r'class="card root" href="([^"]+)"', rows, filters, sorts)


def test_trajectories(check, troubled, sql):
    rows = sql(f"""SELECT v.*, trajectory_id AS id, trajectory_id::text AS link, g.batch
                   FROM trajectory_outcomes v JOIN groups g ON g.id = group_id
                   WHERE v.round_id = {troubled.epoch}""")
    scored = [row for row in rows if row["error"] is None]
    task = rows[0]["task"]
    reason = next(row["fallback"] for row in scored if row["fallback"])
    filters = [
        ({"task": task}, lambda row: row["task"] == task),
        ({"task": task[1:].upper()}, lambda row: task[1:] in row["task"]),
        ({"split": "train"}, lambda row: row["split"] == "train"),
        ({"update": 1}, lambda row: (row["split"], row["batch"]) == ("train", 1)),
        ({"outcome": "error"}, lambda row: row["error"]),
        ({"outcome": "flagged"}, lambda row: row["flags"]),
        ({"outcome": "verifier_failed"}, lambda row: row["failure"]),
        ({"outcome": "passed"}, lambda row: row["reward"] == 1),
        ({"outcome": "failed"}, lambda row: row["reward"] in (0, 0.25)),
        ({"min_reward": 0.25, "max_reward": 0.5}, lambda row: row["reward"] == 0.25),
        ({"fallback": "none"}, lambda row: row in scored and not row["fallback"]),
        ({"fallback": "any"}, lambda row: row in scored and row["fallback"]),
        ({"fallback": reason}, lambda row: row in scored and row["fallback"] == reason),
        (
            {"ending": "done", "split": "train"},
            lambda row: (row["ending"], row["split"]) == ("done", "train"),
        ),
    ]
    sorts = {
        "task": lambda row: row["task"],
        "update": lambda row: row["batch"] if row["split"] == "train" else 0,
        "reward": lambda row: -1 if row["error"] else row["reward"],
        "steps": lambda row: row["steps"],
        "ending": lambda row: row["ending"],
        "fallback": lambda row: "" if row["error"] else row["fallback"] or "redistributed",
    }
    check(f"/rounds/{troubled.epoch}/trajectories", r'href="/trajectories/(\d+)"', rows, filters, sorts)


def test_chains(check, troubled, sql):
    query = (
        "SELECT *, chain_id AS id, chain_id::text AS link FROM chain_provenance WHERE experiment = 'dials'"
    )
    filters = [
        ({"problem": "knob-1"}, lambda row: row["problem"] == "knob-1"),
        ({"problem": "NOB-1"}, lambda row: row["problem"] in ("knob-1", "knob-10", "knob-11")),
        ({"problem": "once more, " * 33}, lambda row: row["problem"] == "knob-11"),
        ({"split": "test"}, lambda row: row["split"] == "test"),
        ({"ending": "error"}, lambda row: row["ending"] == "error"),
        ({"fallback": "yes"}, lambda row: row["ending"] in FALLBACKS),
        ({"fallback": "no", "repairs": 2}, lambda row: not row["fell_back"] and row["repairs"] == 2),
        ({"update": 2}, lambda row: (row["split"], row["batch"]) == ("train", 2)),
    ]
    sorts = {
        "problem": lambda row: row["problem"],
        "update": lambda row: row["batch"] if row["split"] == "train" else 0,
        "repairs": lambda row: row["repairs"],
        "taught": lambda row: row["taught_tokens"],
        "ending": lambda row: row["ending"],
    }
    check(f"/rounds/{troubled.chained}/chains", r'href="/chains/(\d+)"', sql(query), filters, sorts)


def test_experiments(check, troubled, sql, client):
    rows = sql("""SELECT id, name AS link, method, tags,
                         (SELECT count(*) FROM rounds WHERE experiment_id = e.id) AS rounds
                  FROM experiments e""")
    filters = [
        ({"text": "GAIN holds"}, lambda row: row["link"] == "wider"),
        ({"text": "goes-on"}, lambda row: row["link"] == LONG_NAME),
        ({"tag": "week-12"}, lambda row: "week-12" in row["tags"]),
        ({"method": "rcopd"}, lambda row: row["method"] == "rcopd"),
        ({"state": "stopped", "tag": "week-12"}, lambda row: row["link"] == "failing"),
        ({"state": "interrupted", "text": "busy"}, lambda row: row["link"] == "busy"),
    ]
    sorts = {"name": lambda row: row["link"].lower(), "rounds": lambda row: row["rounds"]}
    check("/", link := r'name="with" value="([^"]+)"', rows, filters, sorts)
    with mining():
        assert re.findall(link, client.get("/?state=running").text) == ["busy"]
