import pytest

from lineal.methods.queen.explanation import parse_explanation
from lineal.methods.queen.scores import Score
from lineal.methods.queen.tokens import turn_round


def read(sentence):
    return parse_explanation(f"EVALUATION: {sentence}").evaluation


@pytest.mark.parametrize(
    ("sentence", "cp", "mate"),
    [
        ("+0.42 pawns from the {a}'s perspective.", 42, None),
        ("About −1.10 from the {a}’s point of view, as the {b} is winning a pawn.", -110, None),
        ("-M4 from the {a}'s perspective.", None, -4),
        ("the {a} is up roughly 2.15 pawns with the open <SQUARE_4>-<SQUARE_60>.", 215, None),
        ("The {a} is losing by about 6.5 pawns, as the {b}'s advantage is decisive.", -650, None),
        ("the {a} is worse (+0.80), though the {b} is down on time.", -80, None),
        ("the {a} keeps a small edge of 0.25 pawns.", 25, None),
        ("<{A}> is 3 pawns behind.", -300, None),
        ("0.60 pawns in favour of the {a}.", 60, None),
        ("-0.60 pawns for the {a}.", -60, None),
        ("Clearly better for the {a}, at -1.75.", 175, None),
        ("the {a} has a forced mate in 3 (+M3).", None, 3),
        ("the {a} is mated in 2.", None, -2),
        ("the {a} faces mate in 5.", None, -5),
        ("Mate in 2 for the {a}.", None, 2),
    ],
)
def test_the_words_say_whom_an_amount_favours(sentence, cp, mate):
    for sign, a, b in [(1, "player", "opponent"), (-1, "opponent", "player")]:
        expected = Score(cp=sign * cp) if cp else Score(mate=sign * mate)
        assert read(sentence.format(a=a, b=b, A=a.upper())) == expected


@pytest.mark.parametrize(
    ("sentence", "score"),
    [
        ("+0.35, though the opponent has the initiative.", Score(cp=35)),
        ("+M2", Score(mate=2)),
        ("Level at 0.00, with chances for both.", Score(cp=0)),
        ("An edge of 0.5 pawns remains.", None),
        ("the player has no advantage at 0.30.", None),
        ("the player is better on <SQUARE_12>.", None),
    ],
)
def test_without_a_named_side_only_a_leading_amount_or_zero_is_read(sentence, score):
    assert read(sentence) == score


def test_turning_a_text_round_swaps_the_player_and_the_opponent():
    text = "The player takes the opponent's <PIECE_OQ>, so <OPPONENT> resigns, as the players agree."
    turned = "The opponent takes the player's <PIECE_MQ>, so <PLAYER> resigns, as the players agree."
    assert (turn_round(text), turn_round(turned)) == (turned, text)
