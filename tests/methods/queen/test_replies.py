from dataclasses import replace

import chess
import pytest

from lineal.methods.queen.explanation import Explanation
from lineal.methods.queen.passages import nested, write_passages
from lineal.methods.queen.positions import after
from lineal.methods.queen.replies import (
    MAX_REPLY,
    Judgement,
    Rejection,
    read_judgement,
    read_merge,
    read_reply,
)
from lineal.methods.queen.scores import Line, Score
from lineal.methods.queen.teacher import TemplateSettings, teach
from lineal.methods.queen.tokens import read_line, write_line, write_move
from tests.methods.queen.boards import garbage, searched

START = chess.Board()
E4, D4 = map(chess.Move.from_uci, ("e2e4", "d2d4"))


def reply(analysis="Open.", best="e4", line="e4 e5", promising="e4, d4", evaluation="+0.30"):
    return (
        f"ANALYSIS: {analysis}\nBEST_MOVE: {best}\nCRITICAL_LINE: {line}\n"
        f"PROMISING_MOVES: {promising}\nEVALUATION: {evaluation}"
    )


def children():
    return {
        E4: read_reply(
            after(START, E4), reply("After c5: Nf3 follows.", "e5", "e5 Nf3 Nc6", "e5, e6", "-0.4")
        ),
        D4: read_reply(after(START, D4), reply("Nf6 is flexible.", "d5", "d5 c4", "d5", "-0.2")),
    }


@pytest.mark.parametrize("settings", [TemplateSettings(sentences=40), TemplateSettings(sentences=0)])
def test_a_template_explanation_made_readable_is_read_back_the_same(settings):
    for seed, (board, lines) in enumerate(searched()):
        explanation = teach(board, lines, settings, seed)
        assert read_reply(board, explanation.readable(board)) == explanation


def test_a_faithful_merge_of_template_children_is_accepted_as_it_is():
    for seed, (board, lines) in enumerate(searched()[::2]):
        kids = {}
        for score, moves in lines:
            move = chess.Move.from_uci(moves[0])
            kids[move] = teach(after(board, move), (Line(score, moves[1:]),), TemplateSettings(), seed)
        best, written = next(iter(kids)), {move: write_move(board, move, board.turn) for move in kids}
        rest = read_line(after(board, best), kids[best].line, not board.turn)
        merged = Explanation(
            write_passages(
                passage for move in kids for passage in nested(written[move], kids[move].analysis)
            ),
            written[best],
            write_line(board, [best, *rest], board.turn),
            tuple(written.values()),
            kids[best].evaluation.backed_up(),
        )
        assert read_merge(board, kids, best, merged.readable(board)) == merged


def test_markdown_numbers_and_chatter_are_passed_over():
    chatty = """<think>BEST_MOVE: h4</think>Sure!

## 1. Analysis
- **White's** `knight` on g1 is _idle_
- Black is\0 solid.

**Best move:** 1. ♘f3!
**CRITICAL\\_LINE**: 1.Nf3 d5 (1...c5) 2. g3, 2… Nf6
3. Bg2 e6 4. 0-0 with a calm game on d4
### Promising Moves
1. **Nf3** - eyes e5, d4
2. e2e4 (direct)
3) d4
4. c4
Evaluation: ≈ +0.3 (White is a little better)"""
    assert read_reply(START, chatty).readable(START) == reply(
        "The white knight on g1 is idle. Black is solid.", "Nf3", "Nf3 d5 g3 Nf6 Bg2 e6 O-O", "Nf3, e4, d4"
    )


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("#3", Score(mate=3)),
        ("-M2", Score(mate=-2)),
        ("35 cp", Score(cp=35)),
        ("+1.5 for White", Score(cp=150)),
        ("+1.5 for Black", Score(cp=-150)),
        ("-1.5, good for Black", Score(cp=-150)),
        ("mate in 2 for Black", Score(mate=-2)),
    ],
)
def test_evaluations_are_for_the_side_to_move(text, score):
    assert read_reply(START, reply(evaluation=text)).evaluation == score


@pytest.mark.parametrize(
    ("text", "reason", "detail"),
    [
        ("", "unreadable", "no ANALYSIS"),
        (reply().rpartition("\n")[0], "unreadable", "no EVALUATION"),
        (reply(evaluation="good"), "unreadable", "EVALUATION"),
        (reply(best="--"), "unreadable", "BEST_MOVE"),
        (reply("<PIECE_MP><SQUARE_9><SQUARE_25> wins."), "unreadable", "tokens"),
        (reply("So. " * MAX_REPLY), "unreadable", "longer"),
        (reply(best="e5"), "illegal_move", "BEST_MOVE has e5"),
        (reply(line="e4 e5 Nxf3"), "illegal_move", "CRITICAL_LINE has Nxf3"),
        (reply(promising="e4, Bc4"), "illegal_move", "PROMISING_MOVES has Bc4"),
        (reply("Qh5 wins."), "illegal_move", "ANALYSIS has Qh5"),
        (reply(line="d4 d5"), "wrong_best_move", "does not start"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_reply_is_refused_with_its_reason(text, reason, detail):
    rejection = read_reply(START, text)
    assert rejection.reason == reason
    assert detail in rejection.detail


def test_a_merge_may_use_every_move_of_its_children_and_takes_their_evaluation():
    text = reply(
        "e4 e6 is solid, as is d4 Nf6.\nAfter e4 c5: Nf3 follows.", line="e4 e5 Nf3", evaluation="-0.40"
    )
    assert read_merge(START, children(), E4, text) == replace(
        read_reply(START, text), evaluation=Score(cp=40)
    )


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"analysis": "Nf3 is good too."}, "invented_move"),  # A child gave it, but in another position.
        ({"analysis": "c4 is good too."}, "invented_move"),
        ({"analysis": "After e4 d5: Open."}, "invented_move"),
        ({"analysis": "After e4: e5 Bc4 follows."}, "invented_move"),
        ({"promising": "e4, c4"}, "invented_move"),
        ({"line": "e4 e5 Nf3 Nc6 Bb5"}, "invented_move"),
        ({"line": "e4 c5 Nf3"}, "invented_move"),
        ({"line": "e4 e4"}, "illegal_move"),
        ({"best": "d4", "line": "d4 d5"}, "wrong_best_move"),
    ],
)
def test_a_merge_that_adds_or_overrules_is_refused(changes, reason):
    assert read_merge(START, children(), E4, reply(**changes)).reason == reason


def test_garbage_is_read_or_refused_without_an_error():
    words = [
        "e4",
        "e5",
        " Nf3",
        " 1.",
        "...",
        "White",
        "'s ",
        "knight",
        " on ",
        "After e4:",
        "a1-h8",
        "e8=Q",
        "\n\n",
        " ",
    ]
    kids, outcomes = {**children(), chess.Move.from_uci("g1f3"): Explanation("After", "x", ("y",))}, set()
    for text in garbage(150, words):
        prose = text.replace("<", "").replace(":", ";", 1)
        for candidate in (text, reply(prose), reply(line=prose), reply(evaluation=prose)):
            outcomes |= {type(read_reply(START, candidate)), type(read_merge(START, kids, E4, candidate))}
        assert isinstance(read_judgement(f"structure: {text}"), Rejection)
    assert outcomes == {Explanation, Rejection}


@pytest.mark.parametrize(
    "text",
    [
        "Structure: 1 gap only.\n\nSTRUCTURE: 4\nCONCEPTS: 2\nFLUENCY: 5",
        "- **Structure:** 4/5\n- **Concepts**: 2 out of 5\n- Fluency score = 5.",
        '{"structure": 4, "concepts": "2", "fluency": 5.0}',
    ],
)
def test_a_judges_scores_are_read(text):
    assert read_judgement(text) == Judgement(structure=4, concepts=2, fluency=5)


@pytest.mark.parametrize("score", ["0", "6", "45", "3.5", "3-4", "-2", "4/10", "good", ""])
def test_a_score_off_the_scale_is_refused(score):
    rejection = read_judgement(f"STRUCTURE: 4\nCONCEPTS: {score}\nFLUENCY: 5")
    assert rejection == Rejection("unreadable", "The reply has no whole score from 1 to 5 for concepts.")
