import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs/how-to/sql.md").read_text(encoding="utf-8")
QUESTIONS = dict(re.findall(r"^### (.+?)\n.*?```sql\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))


def total(sql, words, column):
    [query] = [query for question, query in QUESTIONS.items() if words in question]
    return sum(row[column] for row in sql(query))


def test_no_query_on_the_page_is_left_out():
    assert len(QUESTIONS) == PAGE.count("```sql") >= 10


@pytest.mark.parametrize("question", QUESTIONS)
def test_each_question_has_an_answer(lineal, queen, depgpo, question):
    assert lineal("sql", "-", "--json", input=QUESTIONS[question]).json


def test_the_answers_agree_with_the_rounds_metrics_although_a_fork_shares_their_rows(
    lineal, sql, queen, mixed, depgpo
):
    figures = [item["metrics"] for item in lineal("status", queen, "--json").json["rounds"]]

    def summed(name, first=0):
        return sum(item.get(name, {"value": 0})["value"] for item in figures[first:])

    assert total(sql, "each round's roots", "roots") == summed("roots")
    assert total(sql, "Which sources", "examples") == summed("examples")
    assert total(sql, "or is the engine", "examples") == summed("examples", 1)
    assert total(sql, "false claims", "claims") == summed("example_claims")
    assert total(sql, "no learning signal", "groups") == total(sql, "plain GRPO", "groups")
    gained = total(sql, "gain or lose", "better") - total(sql, "gain or lose", "worse")
    assert gained / 12 == pytest.approx(
        figures[-1]["no_mistake"]["value"] - figures[0]["no_mistake"]["value"]
    )


def test_the_views_of_metrics_and_dropped_roots_agree_with_status_and_the_funnel(lineal, sql, mixed):
    own = f"experiment = '{mixed}' AND on_head_branch"
    viewed = sql(f"SELECT * FROM round_metrics WHERE {own} AND latest")
    assert {(row["round_id"], row["metric"]): row["value"] for row in viewed} == {
        (item["id"], name): figure["value"]
        for item in lineal("status", mixed, "--json").json["rounds"][2:]
        for name, figure in item["metrics"].items()
    }
    dropped = sql(
        f"SELECT round_id, outcome, count(*) roots FROM dropped_roots WHERE {own} GROUP BY 1, 2 ORDER BY 1, 2"
    )
    assert dropped and dropped == sql(f"""SELECT round_id, outcome, roots FROM round_funnel
        WHERE {own} AND outcome NOT IN ('kept', 'recursed') ORDER BY 1, 2""")
