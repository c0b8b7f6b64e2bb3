import chess
import httpx
import pytest

from lineal.db import paging
from lineal.lineage.status import experiment_status
from lineal.web import search
from lineal.workspace.daemons import Daemon
from lineal.workspace.doors import with_token
from lineal.workspace.services import addresses, start_lineage_pages
from tests.web.hostile import CONTROLS, MARKUP, PAYLOAD
from tests.web.picks import recursed_example, walk, writing_trajectory

LINKS = """SELECT coalesce('/examples/' || x.id, '/roots/' || t.id) AS link, outcome
           FROM roots t LEFT JOIN examples x ON x.root_id = t.id"""


def searched(client, query, **more):
    return walk(client, httpx.URL("/search", params={"q": query, **more}))[0]


def test_a_foreign_host_is_refused(client):
    for host in ("example.test", "localhost.example.test", "127.0.0.1.example.test:80"):
        refused = client.get("/", headers={"host": host})
        assert refused.status_code == 400 and "Experiments" not in refused.text
    assert client.get("/", headers={"host": "localhost:8000"}).status_code == 200


def test_nothing_can_be_written_and_no_script_may_run(client):
    for method in ("POST", "PUT", "DELETE"):
        assert client.request(method, "/rounds/1").status_code == 405
    for path in ("/", "/missing", "/style.css", "/icon.svg"):
        policy = client.get(path).headers["content-security-policy"]
        assert "default-src 'none'" in policy and "script" not in policy and "unsafe" not in policy


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/examples/999999999", 404, "No example has the id"),
        ("/roots/0", 404, "No root has the id"),
        ("/trajectories/999999999", 404, "No trajectory has the id"),
        ("/rounds/999999999/roots", 404, "No round has the id"),
        (f"/rounds/{10**30}", 404, "no such page"),
        ("/experiments/qu%00een", 404, "There is no experiment"),
        ("/rounds/HEAD/roots?after=-1", 400, "must be an id"),
        ("/rounds/HEAD/roots?outcome=lost", 400, "cannot be"),
        ("/rounds/HEAD/roots?sort=fen", 400, "It takes: id, score"),
        ("/rounds/HEAD/roots?sort=--id", 400, "cannot be"),
        ("/rounds/HEAD/roots?depth=-1", 400, "must be a whole number"),
        ("/rounds/HEAD/roots?depth=999999999&min_score=-9e99&after=999999999", 200, "There are none"),
        ("/rounds/HEAD/roots?source=999999999", 400, "cannot be"),
        ("/rounds/HEAD/trajectories?min_reward=nan", 400, "must be a number"),
        ("/rounds/HEAD/trajectories?task=%00%25%27%ff&sort=&split=", 200, "There are none"),
        (f"/rounds/HEAD/chains?problem={'x' * 501}", 400, "500 characters"),
        ("/rounds/999999999/chains", 404, "No round has the id"),
        ("/rounds/HEAD?refresh=1", 400, "It takes: off"),
        ("/groups/999999999", 404, "No group has the id"),
        ("/?tag=unheard", 400, "cannot be"),
        ("/compare", 400, "Tick the experiments"),
        ("/compare?with=qu%00een", 404, "There is no experiment"),
        ("/compare?tag=un%00heard", 404, "No experiment is tagged"),
        ("/compare?with=queen&metric=luck", 400, "cannot be"),
        ("/compare?" + "&".join(f"with={n}" for n in range(33)), 400, "takes 32 experiments"),
        ("/search?q=%22%20%22", 200, "Nothing was found"),
        ("/search?q=8/8/8/8/8/8/8/88", 400, "Not a FEN"),
        (f"/search?q={'x' * 501}", 400, "500 characters"),
        ("/search?q=%00%25%27%ff", 200, "Nothing was found"),
        (f"/search?q={10**30}", 200, "Nothing was found"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_address_gets_a_page_that_says_why(client, queen, path, status, message):
    answer = client.get(path.replace("HEAD", str(experiment_status(queen).head.id)))
    assert answer.status_code == status and message in answer.text


def test_an_empty_workspace_is_not_created_by_a_visit(client, tmp_path, monkeypatch):
    monkeypatch.setenv("LINEAL_HOME", str(tmp_path / "none"))
    assert "No experiments yet" in client.get("/").text
    assert client.get("/examples/1").status_code == 404
    assert not (tmp_path / "none").exists()


def test_pages_list_every_root_once(client, sql, queen, monkeypatch):
    monkeypatch.setattr(paging, "PAGE", 7)
    round_id = recursed_example(sql, queen)["round_id"]
    rows = sql(f"{LINKS} WHERE t.round_id = {round_id} ORDER BY t.id")
    assert walk(client, f"/rounds/{round_id}/roots") == ([row["link"] for row in rows], -(-len(rows) // 7))
    recursed = [row["link"] for row in rows if row["outcome"] == "recursed"]
    assert walk(client, f"/rounds/{round_id}/roots?outcome=recursed")[0] == recursed


def test_pages_list_every_trajectory_once(client, sql, depgpo, monkeypatch):
    monkeypatch.setattr(paging, "PAGE", 1)
    round_id, link = writing_trajectory(sql, depgpo)["round_id"], r'href="/trajectories/(\d+)"'
    for show, condition in {"train": "true", "flat": "flat", "errors": "false"}.items():
        rows = sql(f"""
            SELECT t.id::text FROM trajectories t JOIN groups g ON g.id = t.group_id
            WHERE round_id = {round_id} AND split = 'train' AND {condition} ORDER BY g.id, sample""")
        assert walk(client, f"/rounds/{round_id}?show={show}", link)[0] == [row["id"] for row in rows]


def test_a_root_from_an_own_game_shows_where_that_game_began(client, sql, queen):
    [row] = sql(f"""
        SELECT t.id, g.start_fen FROM roots t JOIN samples s ON s.id = t.sample_id
        JOIN games g ON g.id = s.game_id JOIN experiment_rounds r ON r.round_id = t.round_id
        WHERE r.experiment = '{queen}' ORDER BY t.id LIMIT 1""")
    assert row["start_fen"] in client.get(f"/roots/{row['id']}").text.partition("That game began at")[2]


def test_a_fen_finds_its_position_and_its_twins(client, sql, queen):
    wanted = recursed_example(sql, queen)
    board, link = chess.Board(wanted["fen"]), f"/examples/{wanted['example_id']}"
    for fen in (board.epd(), board.board_fen(), board.mirror().transform(chess.flip_horizontal).fen()):
        assert link in searched(client, fen)
    board.turn = not board.turn
    assert link not in client.get("/search", params={"q": board.epd()}).text


def test_a_phrase_search_that_runs_out_of_time_goes_on_where_it_stopped(client, hostile, sql, monkeypatch):
    monkeypatch.setattr(search, "SECONDS", 0)
    monkeypatch.setattr(paging, "_WINDOW", sql("SELECT max(id) / 4 AS n FROM examples")[0]["n"])
    rows = sql(
        "SELECT '/examples/' || id AS link FROM examples WHERE readable LIKE '%BEST_MOVE: Kd%' ORDER BY id"
    )
    assert "have been searched" in client.get("/search?q=nowhere").text
    assert rows and searched(client, "best_move: kD", **{"in": "examples"}) == [row["link"] for row in rows]


def test_ids_find_their_pages(client, hostile, sql, queen):
    wanted = recursed_example(sql, queen)
    [run] = sql(f"SELECT * FROM checkpoint_lineage WHERE checkpoint_id = {wanted['trained_into_id']}")
    for query, link in {
        f"example {wanted['example_id']}": f"/examples/{wanted['example_id']}",
        wanted["root_id"]: f"/roots/{wanted['root_id']}",
        run["prefect_flow_run_id"]: f"/rounds/{wanted['round_id']}",
        run["mlflow_run_id"]: f"/rounds/{wanted['round_id']}",
        queen: f"/experiments/{queen}",
    }.items():
        assert f'href="{link}"' in client.get("/search", params={"q": str(query)}).text
    assert searched(client, f"{PAYLOAD} {wanted['sample_id']}") == [
        row["link"] for row in sql(f"{LINKS} WHERE sample_id = {wanted['sample_id']} ORDER BY t.id")
    ]


def test_pages_link_to_their_runs_without_a_password(client, sql, queen, site, monkeypatch):
    wanted = recursed_example(sql, queen)
    [run] = sql(f"SELECT * FROM checkpoint_lineage WHERE checkpoint_id = {wanted['trained_into_id']}")
    monkeypatch.setenv("PREFECT_API_URL", f"{site}/prefect/api")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", site.replace("//", "//user:hunter2@") + "/mlflow/")
    for path in (f"/experiments/{queen}", f"/rounds/{run['round_id']}", f"/roots/{wanted['root_id']}"):
        text = client.get(path).text
        assert f'href="{site}/prefect/runs/flow-run/{run["prefect_flow_run_id"]}"' in text
        assert f'href="{site}/mlflow/#/runs/{run["mlflow_run_id"]}"' in text and "hunter2" not in text


def test_escape_codes_do_nothing_in_the_terminal(lineal, hostile, sql, queen, depgpo):
    example = recursed_example(sql, queen)["example_id"]
    for command in (
        ("why", example),
        ("credit", writing_trajectory(sql, depgpo)["trajectory_id"], "--full"),
        ("sql", f"SELECT * FROM example_provenance WHERE example_id = {example}"),
        ("sql", "SELECT output FROM commands LIMIT 1"),
    ):
        shown = lineal(*command).stdout
        assert MARKUP in shown and r"\x1b[2J" in shown and not CONTROLS & set(shown), command
        assert not CONTROLS & set(lineal(*command, "--json").stdout), command
    shown = lineal("why", example).stdout
    assert all(f"{part} {MARKUP}" in shown for part in ("Prompt", "Reply", "Claim"))


def test_the_workspace_keeps_the_pages_up(workspace, lineal, queen):
    start_lineage_pages()
    address = addresses()["lineage"]
    try:
        assert queen in httpx.get(with_token(workspace, address), trust_env=False).text
        assert "cannot be used" in lineal("ui", "--port", address.rpartition(":")[2], expect=2).stderr
    finally:
        Daemon(workspace, "ui").stop()
    assert addresses()["lineage"] is None
