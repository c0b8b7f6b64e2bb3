import chess
import pytest

from lineal.methods.queen.explanation import Explanation, parse_evaluation, parse_explanation
from lineal.methods.queen.scores import Score
from lineal.methods.queen.tokens import TOKEN, write_line
from tests.methods.queen.boards import boards, garbage

E4, E5, NF3 = write_line(chess.Board(), map(chess.Move.from_uci, ("e2e4", "e7e5", "g1f3")), chess.WHITE)


@pytest.mark.parametrize("score", [None, Score(cp=0), Score(cp=-29), Score(mate=3), Score(mate=0)])
def test_an_explanation_is_parsed_as_it_was_written(score):
    for explanation in (Explanation(evaluation=score), Explanation("So.", E4, (E4, E5), (E4, NF3), score)):
        assert parse_explanation(explanation.text()) == explanation


def test_a_repeated_field_counts_the_first_time_and_markdown_is_ignored():
    text = f"**BEST_MOVE:** {E4} or {NF3} **EVALUATION**: 1 BEST_MOVE: {NF3}"
    assert parse_explanation(text) == Explanation(best_move=E4, evaluation=Score(cp=100))


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("+0.35 pawns", Score(cp=35)),
        ("−1.1.", Score(cp=-110)),
        ("Mate in 2", Score(mate=2)),
        ("mated in 2", Score(mate=-2)),
        ("mate in 0", None),
        ("1.2.3", None),
        ("12345", None),
        ("nan", None),
        ("", None),
    ],
)
def test_evaluations(text, score):
    assert parse_evaluation(text) == score


def test_people_see_san_with_illegal_moves_marked():
    explanation = Explanation(f"Calm. After {E4}: {E5} holds.", E5, (E4, NF3, E5), (NF3, E4), Score(cp=30))
    assert explanation.readable(chess.Board()).splitlines() == [
        "ANALYSIS: Calm.",
        "After e4: e5 holds.",
        "BEST_MOVE: e7-e5 (illegal)",
        "CRITICAL_LINE: e4 Ng1-f3 (illegal) e7-e5",
        "PROMISING_MOVES: Nf3, e4",
        "EVALUATION: +0.30",
    ]


def test_garbage_is_parsed_and_shown_without_an_error_or_a_token():
    positions = [chess.Board(), chess.Board().mirror(), *boards(0)]
    for index, text in enumerate(garbage(1000)):
        explanation = parse_explanation(text)
        assert parse_explanation(explanation.text()).line == explanation.line
        assert not TOKEN.search(explanation.readable(positions[index % len(positions)]))
