"""Whatever a page shows can be searched for."""

import re

import pytest

from lineal.web import search
from tests.web.picks import writing_trajectory
from tests.web.troubles import GAME


@pytest.fixture
def found(client, troubled, monkeypatch):
    """The addresses that the first page of results links to."""
    monkeypatch.setattr(search, "SECONDS", 60)

    def searching(query):
        text = client.get("/search", params={"q": query}).raise_for_status().text
        return re.findall(r'<a [^>]*href="([^"]+)"', text.partition("<main>")[2])

    return searching


def test_a_round_is_found_by_its_number_and_by_its_id(found, troubled, sql, queen):
    second = [f"/rounds/{row['id']}" for row in sql("SELECT id FROM rounds WHERE number = 2 ORDER BY id")]
    assert [link for link in found("Round 2") if re.fullmatch(r"/rounds/\d+", link)] == second[:24]
    for query in ("wider, round 1", "round 1 of wider", "wider@1", "wider@pawn-2", f"{queen} round 1"):
        assert found(query) == [f"/rounds/{troubled.mined}"], query
    for query in (f"round id {troubled.failed}", f"round #{troubled.failed}"):
        assert found(query) == [f"/rounds/{troubled.failed}"], query


def test_what_the_pages_of_experiments_and_rounds_show_is_found(found, troubled, sql):
    [run] = sql(f"""SELECT c.*, r.dataset_hash FROM checkpoint_lineage c JOIN rounds r ON r.id = round_id
                    WHERE round_id = {troubled.head}""")
    shown = (run[key] for key in ("prefect_flow_run_id", "mlflow_run_id", "content_hash", "dataset_hash"))
    for query in ("Pawn-3", "pawn-3", *(str(value)[:8] for value in shown)):
        assert f"/rounds/{troubled.head}" in found(query), query
    assert found("engine ended while") == [f"/rounds/{troubled.failed}"]
    assert found("slow to answer") == [f"/rounds/{troubled.failed}"]
    for query in ("wide", "lr=0.1", "gain holds", "roots: 24 -> 48"):
        assert "/experiments/wider" in found(query), query


def test_what_a_roots_page_shows_is_found(found, troubled, sql):
    rows = sql(f"""SELECT coalesce('/examples/' || x.id, '/roots/' || t.id) AS link
                   FROM roots t JOIN samples s ON s.id = t.sample_id LEFT JOIN examples x ON x.root_id = t.id
                   WHERE record_id = '{GAME}' ORDER BY t.id""")
    for query in (GAME, "Xk3pQ9aZ", "capablanca", '"Capablanca - Lasker"'):
        assert rows and found(query) == [row["link"] for row in rows], query
    assert {row["link"] for row in rows} < set(found("club-night.pgn"))
    for outcome, query in {
        "held_out": "planted reason 2",
        "excluded": "Excluded",
        "no_evaluation": "child babbles",
        "rejected_reply": "surely the reply",
        "illegal_line": "merger errs",
        "false_claim": "pins a ghost",
    }.items():
        [row] = sql(f"SELECT id FROM roots WHERE outcome = '{outcome}' AND reason LIKE 'planted%'")
        assert f"/roots/{row['id']}" in found(query), query
    [merge] = sql("SELECT id, root_id FROM merges ORDER BY id LIMIT 1")
    assert found(f"merge {merge['id']}") == [f"/roots/{merge['root_id']}"]


def test_what_a_trajectorys_page_shows_is_found(found, troubled, sql, depgpo):
    ran = writing_trajectory(sql, depgpo)
    [last] = sql(f"SELECT max(round_id) AS id FROM trajectory_outcomes WHERE task = '{ran['task']}'")
    assert f"/rounds/{last['id']}/trajectories?task={ran['task']}" in found(ran["task"])
    assert found(f"“{ran['command']}”") == found(f"'{ran['command']}'") == found(ran["command"]) != []
    assert found(f"group {troubled.group}") == [f"/groups/{troubled.group}"]
    ids = [
        row["id"]
        for row in sql(f"SELECT id FROM trajectories WHERE group_id = {troubled.group} ORDER BY sample")
    ]
    assert found("sandbox vanished") == [f"/trajectories/{ids[0]}"]
    assert f"/trajectories/{ids[1]}" in found("removed the interpreter")
    assert found("failed test_zebra") == [f"/trajectories/{ids[2]}#verifier"]
    assert found('"237wort"') == found("237w") == []  # In octal, the ß ends with 237.
    [link] = found("schlußwort")
    assert re.fullmatch(rf"/trajectories/({'|'.join(map(str, ids))})#c\d+", link)


def test_what_a_chains_page_shows_is_found(found, sql):
    rows = sql("SELECT chain_id FROM chain_provenance WHERE problem = 'knob-7' ORDER BY 1")
    assert rows and found("knob-7") == [f"/chains/{row['chain_id']}" for row in rows]
    assert f"/chains/{rows[-1]['chain_id']}" in found(f"clicks at {rows[-1]['chain_id']}")
