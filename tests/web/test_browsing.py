"""A visitor in headless Chromium."""

import chess

from tests.web.hostile import CONTROLS, MARKUP
from tests.web.picks import recursed_example, writing_trajectory


def test_clicks_lead_from_an_experiment_to_an_example_and_back_along_its_recursion(page, sql, queen):
    wanted = recursed_example(sql, queen)
    children = sql(f"SELECT san, fen FROM children WHERE root_id = {wanted['root_id']} ORDER BY place")
    funnel = sql(f"SELECT outcome, roots FROM round_funnel WHERE round_id = {wanted['round_id']}")
    page.goto("/")
    page.get_by_role("link", name=queen, exact=True).first.click()
    assert page.locator(".tree a.head .name").text_content() == "Pawn-3"
    assert page.locator(".chart .interval").count() >= 3
    page.get_by_role("link", name=f"Round {wanted['round_number']}", exact=True).click()
    shown = zip(*(page.locator(f".share {part}").all_inner_texts() for part in (".tag", "b")), strict=True)
    assert dict(shown) == {row["outcome"].replace("_", " "): str(row["roots"]) for row in funnel}
    page.locator(".share", has_text="kept").click()
    assert set(page.locator(".root .tag").all_inner_texts()) == {"kept"}
    page.locator(f"a[href='/examples/{wanted['example_id']}']").click()

    board = page.locator(".position .board")
    assert board.get_attribute("aria-label") == wanted["fen"]
    assert board.locator("use").count() == 1 + len(chess.Board(wanted["fen"]).piece_map())
    assert board.locator(".arrow").count() == len(children)
    assert [title.split()[0] for title in page.locator(".child h2").all_inner_texts()] == [
        child["san"] for child in children
    ]
    merged_move = chess.Board(wanted["fen"]).san(chess.Move.from_uci(wanted["merged_move"]))
    assert wanted["fork_ply"] > 0 or page.locator(".lines mark").first.inner_text() == merged_move
    assert wanted["source"] in page.locator("#source").inner_text()
    page.locator(".chain a").first.click()
    assert page.locator(".position .board").get_attribute("aria-label") == wanted["sampled_fen"]
    assert page.locator(".heading .tag").inner_text() == "recursed"


def test_clicks_lead_from_an_experiment_to_a_trajectory_and_its_credit(page, sql, depgpo):
    wanted = writing_trajectory(sql, depgpo)
    key = wanted["trajectory_id"]
    credits = sql(f"SELECT credit FROM command_credit WHERE trajectory_id = {key} ORDER BY command_id")
    weights = sql(f"SELECT step, weight FROM step_credits WHERE trajectory_id = {key} ORDER BY step")
    page.goto(f"/experiments/{depgpo}")
    page.locator(".tree a.head circle").last.click()
    page.locator(f".sample[href='/trajectories/{key}']").click()
    assert page.locator("a.command:not(.end) > :nth-child(3)").all_inner_texts() == [
        f"{row['credit']:.2f}" for row in credits
    ]
    assert page.locator(".chart title").all_text_contents() == [
        f"Step {row['step']}: weight {row['weight']:.3f}" for row in weights
    ]
    assert (page.locator(".graph .marked").count() > 0) == (wanted["credit"] > 0)

    # The graph's nodes stand beside their rows, and a line leads to the command that wrote it.
    node, row = (page.locator(part).last.bounding_box() for part in (".graph .verifier", "a.command"))
    assert abs(node["y"] + node["height"] / 2 - row["y"] - row["height"] / 2) < 1
    page.locator(".line a").first.click()
    assert "write" in page.locator(".ran:target").inner_text()


def test_the_search_box_finds_a_position(page, sql, queen):
    wanted = recursed_example(sql, queen)
    page.goto("/")
    page.get_by_role("searchbox").fill(wanted["fen"])
    page.keyboard.press("Enter")
    page.locator(f"a[href='/examples/{wanted['example_id']}']").click()
    assert page.locator("h1").inner_text() == f"Example {wanted['example_id']}"


def test_the_tree_shows_rolled_back_rounds_and_forks(page, hostile, queen):
    page.goto(f"/experiments/{queen}")
    head, aside = (page.locator(f".tree a.{kind}") for kind in ("head", "aside"))
    assert "Pawn-2" in head.text_content() and "Pawn-3, round 2 · rolled back" in aside.text_content()
    assert aside.bounding_box()["y"] > head.bounding_box()["y"] + 50
    page.locator(".tree a.fork", has_text="offshoot").locator("circle").click()
    assert "Pawn-2, round 1 · inherited" in page.locator(".tree").text_content()


def test_markup_and_escape_codes_show_as_text(page, hostile, sql, queen, depgpo):
    example, ran = recursed_example(sql, queen), writing_trajectory(sql, depgpo)
    [group] = sql(f"SELECT group_id FROM trajectories WHERE id = {ran['trajectory_id']}")
    places = {
        f"/examples/{example['example_id']}": (
            ".texts .prose",
            ".child .prose",
            "#source",
            ".claim",
            "details",
        ),
        f"/trajectories/{ran['trajectory_id']}": (".instruction", ".shell", ".output", ".file p", ".line"),
        f"/rounds/{example['round_id']}": (".notice",),
        f"/rounds/{example['round_id']}/roots": (".root",),
        f"/rounds/{ran['round_id']}": ("#groups",),
        f"/rounds/{ran['round_id']}/trajectories?task={MARKUP}": ("table",),
        f"/groups/{group['group_id']}": ("h2", ".instruction", ".shell", ".output", ".passage"),
        f"/experiments/{queen}": ("#note",),
        "/experiments/offshoot": ("#origin",),
        f"/?text={MARKUP}": ("table",),
        f"/compare?with={queen}&with=offshoot": (),
        f"/search?q={MARKUP}": (".root mark", "table mark"),
    }
    for path, parts in places.items():
        source = page.goto(path).text()
        assert not CONTROLS & set(source), path
        assert page.locator("#planted, script").count() == 0, path
        for part in parts:
            assert MARKUP in "".join(page.locator(part).all_text_contents()), (path, part)
