"""A workspace with trouble in it, in headless Chromium, on a laptop and on a phone."""

import re

import psycopg
import pytest
from playwright.sync_api import expect

from lineal.methods.queen.decisions import OUTCOMES
from lineal.web import rendering
from lineal.workspace.database import database
from lineal.workspace.doors import with_token
from lineal.workspace.postgres import embedded_url
from tests.web.troubles import ERROR, LONG_NAME, NOTE, mining

LAYOUT_FAULTS = """() => {
  const faults = [];
  if (document.documentElement.scrollWidth > innerWidth) faults.push("the page scrolls sideways");
  for (const card of document.querySelectorAll(".card:not(.scroll, .beside)"))
    if (card.scrollWidth > card.clientWidth + 1) faults.push(`${card.innerText.slice(0, 40)} overflows`);
  const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  for (let node; (node = texts.nextNode()); ) {
    if (node.parentElement.closest("svg, select, details")) continue;
    for (const word of node.data.slice(0, 400).matchAll(/(?<=^|\\s)[A-Za-z]{2,14}(?=\\s|$)/g)) {
      const range = new Range();
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      const lines = new Set([...range.getClientRects()].filter(box => box.width).map(box => box.top));
      if (lines.size > 1) faults.push(`the word ${word[0]} is broken`);
    }
  }
  return faults;
}"""


@pytest.fixture(params=[1280, 390], ids=["laptop", "phone"])
def screen(page, request):
    page.set_viewport_size({"width": request.param, "height": 800})
    return page


@pytest.fixture
def quick_refresh(monkeypatch):
    monkeypatch.setattr(rendering, "REFRESH_SECONDS", 1)


def test_every_page_fits_and_breaks_no_word(screen, troubled, sql, queen, depgpo):
    members = sql(f"SELECT id FROM trajectories WHERE group_id = {troubled.group} AND sample < 3")
    roots = sql(f"SELECT min(id) AS id FROM roots WHERE round_id = {troubled.mined} GROUP BY outcome")
    assert len(roots) == len(OUTCOMES)
    paths = [
        "/",
        f"/compare?tag=week-12&with={LONG_NAME}",
        *(f"/experiments/{name}" for name in (queen, depgpo, "wider", "failing", "busy", LONG_NAME)),
        *(
            f"/rounds/{getattr(troubled, name)}"
            for name in ("mined", "failed", "running", "epoch", "chained")
        ),
        f"/rounds/{troubled.mined}/roots?sort=-score",
        f"/rounds/{troubled.epoch}/trajectories?sort=reward",
        f"/rounds/{troubled.chained}/chains",
        f"/groups/{troubled.group}",
        *(f"/trajectories/{row['id']}" for row in members),
        *(f"/roots/{row['id']}" for row in roots),
        *(f"/search?q={query}" for query in ("1", "the", "round 2", "planted", "txt", "nowhere at all")),
    ]
    faults = []
    with mining() as mine:
        mine(1)
        for path in paths:
            assert screen.goto(path).ok, path
            faults += [f"{path}: {fault}" for fault in screen.evaluate(LAYOUT_FAULTS)]
    assert not faults, "\n".join(faults)


def test_the_graph_keeps_its_commands(screen, troubled, sql):
    [row] = sql(f"SELECT max(trajectory_id) AS id FROM command_credit WHERE round_id = {troubled.epoch}")
    screen.goto(f"/trajectories/{row['id']}")
    assert screen.locator("a.command code").first.bounding_box()["width"] > 140
    node, last = (screen.locator(part).last.bounding_box() for part in (".graph .verifier", "a.command"))
    assert abs(node["y"] + node["height"] / 2 - last["y"] - last["height"] / 2) < 1


def test_ticked_experiments_are_drawn_on_one_chart(screen, troubled, sql, queen):
    screen.goto("/experiments/wider")
    screen.get_by_role("link", name="week-12").click()
    for name in (queen, "wider"):
        screen.get_by_label(f"Compare {name}", exact=True).check()
    screen.get_by_role("button", name="Compare those ticked").click()
    screen.get_by_role("link", name="examples", exact=True).click()
    rows = sql(f"""
        SELECT experiment, round_number, value FROM experiment_rounds JOIN metrics USING (round_id)
        WHERE experiment IN ('{queen}', 'wider') AND on_head_branch AND name = 'examples' ORDER BY 1, 2""")
    chart = screen.locator(".chart:visible")
    assert len(rows) == 6 and chart.locator("title").all_text_contents() == [
        f"{row['experiment']}, round {row['round_number']}: {row['value']:.0f}" for row in rows
    ]
    strokes = "lines => lines.map(line => getComputedStyle(line).stroke)"
    colours = chart.locator("polyline").evaluate_all(strokes)
    assert len(set(colours)) == 2 and colours == screen.locator(".keys polyline").evaluate_all(strokes)
    assert screen.locator(".compared code").all_inner_texts() == ["round.roots", "24", "48"]
    assert screen.locator(".notice").count() == 0
    screen.get_by_label("Metric", exact=True).select_option("legal")
    screen.get_by_role("button", name="Show").click()
    assert screen.locator("h2.later").inner_text().startswith("Legal")
    assert [bool(re.search(r": \d+\.\d%$", one)) for one in chart.locator("title").all_text_contents()] == [
        True
    ] * 6


def test_a_comparison_says_when_held_out_sets_differ_and_when_a_setting_changed(client, troubled, queen):
    toggle = """UPDATE metrics SET suite = reverse(suite) WHERE round_id = {0.wider};
                UPDATE rounds SET recipe = jsonb_set(recipe, '{{round,roots}}', '{1}') WHERE id = {0.head}"""
    with database().connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.exec_driver_sql(toggle.format(troubled, 48))
        text = client.get(f"/compare?with={queen}&with=wider").text
        connection.exec_driver_sql(toggle.format(troubled, 24))
    assert "2 different held-out sets" in text and ">24, then 48<" in text


def test_a_filter_leads_to_an_error_and_to_its_group_side_by_side(screen, troubled, sql):
    members = sql(f"SELECT id FROM trajectories WHERE group_id = {troubled.group} ORDER BY sample")
    ids = [row["id"] for row in members]
    screen.goto(f"/rounds/{troubled.epoch}")
    screen.get_by_role("link", name="Filter and sort").click()
    screen.get_by_label("Outcome").select_option("error")
    screen.get_by_role("button", name="Apply").click()
    assert "1 match" in screen.locator(".heading").inner_text()
    screen.get_by_role("link", name=f"Group {troubled.group}").click()

    assert screen.locator("thead b").all_inner_texts() == [f"Trajectory {key}" for key in ids]
    for place, key in enumerate(ids, 2):
        steps = sql(f"SELECT weight FROM step_credits WHERE trajectory_id = {key} ORDER BY step")
        commands = sql(f"SELECT text FROM commands WHERE trajectory_id = {key} ORDER BY number")
        column = screen.locator(f"tbody td:nth-child({place})")
        assert column.locator(".shell").all_text_contents() == [row["text"] for row in commands]
        weights = re.findall(r"weight (\S+)", " ".join(column.all_inner_texts()))
        assert weights == [f"{row['weight']:.2f}" for row in steps]
    assert "The sandbox vanished." in screen.locator("tbody tr").last.inner_text()
    assert len(screen.content()) < 40_000 and screen.locator(".more[href*='#c']").count() >= 1
    assert screen.locator(f".more[href='/trajectories/{ids[2]}#verifier']").count() == 1
    assert screen.locator(f".more[href='/trajectories/{ids[0]}#top']").count() == 1
    for key in (ids[0], ids[2]):
        screen.locator(f"input[value='{key}']").check()
    screen.get_by_role("button", name="Show only those ticked").click()
    first, second = (heading.bounding_box() for heading in screen.locator("thead th:has(b)").all())
    assert first["y"] == second["y"] and second["x"] + second["width"] <= screen.viewport_size["width"]


def test_a_running_round_refreshes_itself_until_it_ends(screen, troubled, quick_refresh):
    with mining() as mine:
        mine(10)
        screen.goto(f"/rounds/{troubled.running}#progress")
        progress = screen.locator("#progress")
        expect(progress).to_contain_text(
            re.compile(r"Shards mined: 10 of 40, [\d,.]+ a second, 0:00:\d\d left")
        )
        mine(20)
        expect(progress).to_contain_text("30 of 40", timeout=20_000)
        screen.set_viewport_size({**screen.viewport_size, "height": 120})
        screen.evaluate("scrollTo(0, 60)")
        mine(5)
        expect(progress).to_contain_text("35 of 40", timeout=20_000)
        screen.wait_for_function("() => scrollY == 60")
        screen.get_by_role("link", name="Stop refreshing").click()
        expect(progress).to_contain_text("Keep refreshing")
        assert screen.locator("meta[http-equiv]").count() == 0
        screen.goto("/experiments/busy")
        expect(progress).to_contain_text("Round 2 is running")
    expect(screen.locator("#next-step")).to_contain_text("Round 2 was interrupted", timeout=20_000)
    screen.goto(f"/rounds/{troubled.running}")
    assert "interrupted" in screen.locator(".heading").inner_text()
    assert screen.locator("meta[http-equiv]").count() == 0


def test_a_failed_round_gives_its_cause_and_the_next_step(page, troubled):
    page.goto("/experiments/failing")
    page.locator("#next-step").get_by_role("link", name="Round 2").click()
    assert page.locator(".notice").inner_text() == ERROR
    assert page.locator("#next-step code").first.inner_text() == "lineal run --name failing --rounds 2"
    assert "The engine is slow to answer." in page.locator(".log").inner_text()


def test_forks_name_their_parents_and_rounds_their_standing(page, troubled, queen):
    page.goto(f"/experiments/{LONG_NAME}")
    assert page.locator("#origin").inner_text() == "Forked from wider at round 0."
    page.locator("#origin").get_by_role("link", name="wider").click()
    assert page.locator("#origin").inner_text() == f"Forked from {queen} at round 1. round.roots: 24 -> 48"
    assert page.locator("#note").inner_text() == NOTE
    page.get_by_role("link", name="Compare with its parent and forks").click()
    assert page.locator(".keys").inner_text().split() == [queen, "wider", LONG_NAME]
    page.goto(f"/rounds/{troubled.wider}")
    assert page.locator(".heading > .tag").all_inner_texts() == ["done", "head"]
    page.goto(f"/rounds/{troubled.mined}")
    marks = page.locator(".heading > .tag").all_inner_texts()
    assert "head" not in marks and "head of failing" in marks


def test_every_share_is_a_percentage_with_one_decimal(page, troubled, queen, depgpo):
    shares = re.compile(r"share$|legal$|no mistake$|true |two sentences|pass at|if rewarded")
    for path in (f"/experiments/{depgpo}", *(f"/rounds/{key}" for key in (troubled.mined, troubled.epoch))):
        page.goto(path)
        cells = page.locator("td, .share small").all_inner_texts()
        percentages = re.findall(r"[\d.]+%", " ".join(cells))
        assert percentages and all(re.fullmatch(r"\d+\.\d%", one) for one in percentages), path
        if path.startswith("/rounds"):
            rows = [
                row.split("\t") for row in page.locator(".card:has(h2:text('Metrics')) tr").all_inner_texts()
            ]
            assert all(value.endswith("%") == bool(shares.search(name)) for name, value, *_ in rows), rows


def test_the_pages_work_without_prefect_and_mlflow(screen, troubled, tmp_path, monkeypatch):
    monkeypatch.setenv("LINEAL_HOME", str(tmp_path))  # No server of this workspace is running.
    for key in (troubled.head, troubled.epoch):
        assert screen.goto(f"/rounds/{key}").ok
        assert screen.locator("a.outside").count() == 0
        assert "lineal up" in screen.locator(".outside", has_text="Prefect").get_attribute("title")


def test_a_page_waits_for_the_database_and_comes_back_with_it(
    chromium, site, workspace, troubled, quick_refresh
):
    page = chromium.new_page(base_url=site, viewport={"width": 390, "height": 800})
    page.goto(with_token(workspace, site))
    with psycopg.connect(embedded_url(workspace, "postgres"), autocommit=True) as connection:
        connection.execute("ALTER DATABASE troubled ALLOW_CONNECTIONS false")
        try:
            connection.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = 'troubled'"
            )
            lists = (
                f"/rounds/{troubled.epoch}/trajectories",
                f"/groups/{troubled.group}",
                "/search?q=a",
                "/",
            )
            for path in (*lists, "/compare?tag=week-12"):
                assert page.goto(path).status == 503, path
            expect(page.locator("main")).to_contain_text("The database is out of reach")
        finally:
            connection.execute("ALTER DATABASE troubled ALLOW_CONNECTIONS true")
    expect(page.locator("h1")).to_have_text("Comparison", timeout=20_000)
    page.close()
