import random
from pathlib import Path

import chess
import pytest

from benchmarks.facts import measure
from lineal.environments.chess.sampling import sample_positions
from lineal.environments.chess.stockfish import EnginePool, find_stockfish
from lineal.methods.queen.facts import KINDS, check_claims
from lineal.methods.queen.notation import tokenised
from lineal.methods.queen.scores import Search
from lineal.methods.queen.tokens import TOKENS, turn_round
from tests.methods.queen.boards import garbage, searched

PUZZLES = Path(__file__).parents[4] / "shared/data/chess/puzzles/lichess_1992_official.csv"
OPENING = "r1bqk2r/ppp2ppp/2np1n2/1Bb1p3/4P3/3P1N2/PPP2PPP/RNBQK2R w KQkq - 0 6"
MIDDLE = "q3k2r/1p3ppp/1p6/3N4/2P5/8/P4PPP/3R2K1 w k - 0 1"
BACK_RANK = "6k1/5ppp/8/8/8/8/8/R3K3 b - - 0 1"
ENDING = "8/8/4k3/8/8/3KP3/8/8 w - - 0 1"
RACE = "8/8/8/6k1/1P6/8/8/K7 {} - - 0 1"
CHECK = "4k3/1P6/8/3pP3/8/2N5/8/r3K3 w - - 0 1"

# A position, a sentence with "{true|false}" for its two versions, and the kind that tells them apart.
PAIRS = [
    (OPENING, "The {knight|bishop} on f3 is happy.", "piece"),
    (OPENING, "{White|Black}'s active knight on f3 is happy.", "piece"),
    (OPENING, "The {c5|b4} bishop is happy.", "piece"),
    (OPENING, "{White|Black} has a bishop on b5.", "piece"),
    (OPENING, "There is no knight on {d4|c6}.", "piece"),
    (OPENING, "The white queen is still on {d1|e2}.", "piece"),
    (OPENING, "The white pawns on a2, b2 and {c2|c3} wait.", "piece"),
    (OPENING, "After Bxc6+ bxc6, the black {pawn|knight} on c6 is weak.", "piece"),
    (OPENING, "After O-O, all is calm. The king on {g1|h1} is safe.", "piece"),
    (OPENING, "The knight on f3 attacks {e5|e4}.", "attack"),
    (OPENING, "The bishop on c5 eyes the king and attacks the {f2|b2} pawn.", "attack"),
    (OPENING, "The pawn on {e5|d6} is under attack.", "attack"),
    (OPENING, "The pawn on e5 {is not|is} hanging.", "attack"),
    (OPENING, "White plays {d4|c3}, hitting the bishop on c5 and the pawn on e5.", "attack"),
    (OPENING, "White plays {b4|b3}. This move attacks the bishop.", "attack"),
    (OPENING, "b4 attacks the bishop on c5 and the knight on {c6|f6} is pinned.", "pin"),
    (OPENING, "The pawn on e5 is attacked, but it {is|isn't} defended by the pawn on d6.", "defence"),
    (OPENING, "The {undefended white bishop on b5|undefended white knight on f3} waits.", "defence"),
    (OPENING, "The bishop on b5 pins the knight to the {king|queen}.", "pin"),
    (OPENING, "The knight on c6, pinned by the {bishop|queen}, is stuck.", "pin"),
    (OPENING, "{Bg5|Be3} pins the knight on f6 against Black's queen.", "pin"),
    (OPENING, "The {pinned knight on c6|pinned knight on f6} is a target.", "pin"),
    (OPENING, "Bxc6+ takes the {knight|bishop} with check.", "capture"),
    (OPENING, "The knight on f3 {can|cannot} capture on e5.", "capture"),
    (OPENING, "{Bxc6|Nxe5} not only wins time but also gives check.", "check"),
    (OPENING, "{Nc3|Ng5} develops the knight.", "placement"),
    (OPENING, "{O-O|Ke2} takes the king out of the centre.", "placement"),
    (OPENING, "{Nc3|Nxe5} is a quiet move.", "placement"),
    (OPENING, "{d4|h3} opens a diagonal for the bishop on b5.", "mobility"),
    (MIDDLE, "{Nc7+|Nxb6} forks the king and queen.", "fork"),
    (MIDDLE, "The pawns on b7 and {b6|f7} are doubled.", "structure"),
    (MIDDLE, "The pawn on {a2|g2} is isolated.", "structure"),
    (MIDDLE, "{Black|White} has doubled pawns.", "structure"),
    (MIDDLE, "The pawn on c4 {is not|is} a passed pawn.", "passed_pawn"),
    (MIDDLE, "The rook on d1 sits on the {open|half-open} d-file.", "placement"),
    (MIDDLE, "{The knight on d5|The rook on d1} occupies an outpost.", "placement"),
    (MIDDLE, "Black is {6|7} points ahead in material.", "material"),
    (MIDDLE, "{White|Black} is behind in material.", "material"),
    (MIDDLE, "{White|Black} has more space.", "space"),
    (MIDDLE, "{White|Black} has greater mobility.", "mobility"),
    (MIDDLE, "White has {1 pieces|2 pieces} aimed at the squares around the black king.", "king_safety"),
    (OPENING, "After {O-O|Bxc6+ bxc6}: White has the bishop pair.", "material"),
    (OPENING, "After {O-O|Bxc6+}: Material is level.", "material"),
    (BACK_RANK, "White threatens mate on {a8|a7}.", "mate"),
    (BACK_RANK, "{h6|Kh8} stops the mate threat.", "mate"),
    (BACK_RANK, "{Kh8|h6} Ra8 is checkmate.", "mate"),
    (BACK_RANK, "After Kh8 Ra8: The {black|white} king is checkmated.", "mate"),
    (BACK_RANK, "The {white|black} king has no pawn shield.", "king_safety"),
    (CHECK, "{White|Black} is in check.", "check"),
    (CHECK, "{Nd1|Ke2} blocks the check.", "check"),
    (CHECK, "{Kd2|Nb1} escapes from the rook on a1.", "attack"),
    (CHECK, "After Ke2 Ra2+ Ke3 Ra3: b8=Q+ promotes to a {queen|rook}.", "promotion"),
    (CHECK, "After Ke2 Ra2+ Ke3 Ra3: b8=Q+ gives {|double }check.", "check"),
    (CHECK, "After Ke2 Kd7: {Nxd5|Nb5} captures the passed pawn on d5.", "capture"),
    (CHECK, "The pawn on b7 is a {|protected }passed pawn.", "passed_pawn"),
    ("4k3/8/1p6/P7/8/8/8/4K3 w - -", "{a6|Kd1} creates a passed pawn.", "passed_pawn"),
    (ENDING, "{Ke4|Kd4} takes the opposition.", "ending"),
    (ENDING, "After Ke4: {White|Black} has the opposition.", "ending"),
    (ENDING, "The key squares of the pawn on e3 are d5, e5 and {f5|f4}.", "ending"),
    (ENDING, "After Kd4 Kf7: {Kd5|Ke4} reaches a key square.", "ending"),
    (ENDING, "The {black|white} king stands in front of the pawn on e3.", "ending"),
    (RACE.format("b"), "The black king is {outside|inside} the square of the pawn on b4.", "ending"),
    (RACE.format("b"), "{Kf5|Kg6} steps into the square of the pawn on b4.", "ending"),
    (RACE.format("b"), "{Kf5|Kg6} approaches the pawn on b4.", "placement"),
    (RACE.format("w"), "{b5|Kb1} outruns the black king.", "ending"),
]


def claims(fen, ordinary):
    board = chess.Board(fen)
    return check_claims(board, tokenised(ordinary, board))


@pytest.mark.parametrize(("fen", "sentence", "kind"), PAIRS, ids=[pair[1] for pair in PAIRS])
def test_a_true_claim_holds_and_its_false_twin_does_not(fen, sentence, kind):
    start, versions, end = sentence.replace("}", "{").split("{")
    true, false = (claims(fen, start + version + end) for version in versions.split("|"))
    assert kind in {claim.kind for claim in true}
    assert [claim.reason for claim in true if not claim.holds] == []
    assert kind in {claim.kind for claim in false if not claim.holds}


@pytest.mark.parametrize(
    "sentence",
    [
        "A knight on d5 would be strong.",
        "If the queen on h5 attacks the king, Black is lost.",
        "White hopes that the rook on e1 pins the pawn.",
        "The knight on f3 could fork the king and the queen.",
        "The knight on f3 can attack the queen.",
        "O-O stops the knight on f6 from attacking the king.",
        "The pawn in front of the black queen is defended.",
        "The piece behind the pawn on d6 attacks h4.",
        "O-O protects the white king.",
        "O-O avoids trouble, and checkmate is far away.",
        "White wants a passed pawn.",
        "The bishop on b5 indirectly attacks the pawn on e5.",
        "Nc3 defends the pawn on e4, which is attacked by the knight on f6.",
    ],
)
def test_hopes_and_loose_talk_raise_no_alarm(sentence):
    assert [claim.reason for claim in claims(OPENING, sentence) if not claim.holds] == []


def test_a_claim_says_where_and_what_was_checked():
    found = claims(OPENING, "After O-O O-O: The knight on c6 is pinned.")
    assert [(claim.kind, claim.moves, claim.holds, claim.reason) for claim in found] == [
        ("move", ("e1g1", "e8g8"), True, "True: O-O O-O is legal"),
        ("piece", ("e1g1", "e8g8"), True, "True: there is the black knight on c6"),
        ("pin", ("e1g1", "e8g8"), False, "False: the black knight on c6 is pinned"),
    ]


def test_an_illegal_move_is_one_false_claim_and_what_rests_on_it_is_not_read():
    board = chess.Board(OPENING)
    for ordinary in ("Ba4 attacks the king.", "After Ba4: White is in check."):
        found = check_claims(board, turn_round(tokenised(ordinary, board)))
        assert [(claim.kind, claim.holds) for claim in found] == [("move", False)]


def test_garbage_is_checked_without_an_error():
    words = [
        " attacks ",
        " is pinned to ",
        " forks ",
        " and ",
        ", which ",
        "the <PIECE_MP> on ",
        "s on ",
        " has ",
    ]
    words += [
        " takes the opposition",
        " is not ",
        "passed",
        " develops ",
        "the king",
        "after ",
        ", ",
        "this",
        "P7",
    ]
    rng = random.Random(0)
    texts = [*garbage(600, words), *("".join(rng.choices(words * 9 + [*TOKENS], k=30)) for _ in range(300))]
    found = [claim for text in texts for claim in check_claims(chess.Board(), text)]
    assert {"move", "piece", "attack"} <= {claim.kind for claim in found} <= set(KINDS)


def check_measurement(counts):
    assert counts["passed"] == counts["explanations"]
    assert counts["read"] == counts["sentences"]
    assert counts["caught"] >= 0.95 * counts["false"] > 100
    assert counts["false_alarms"] == 0


def test_templates_pass_and_planted_claims_are_caught():
    check_measurement(measure(searched()))


@pytest.mark.skipif(not PUZZLES.exists(), reason="needs a file of Lichess puzzles")
def test_the_same_on_real_puzzles():
    fens = [one.fen for one in sample_positions(PUZZLES, None, 50, 0).positions]
    with EnginePool(find_stockfish()) as pool:
        results = pool.search([Search(fen, 300, 3) for fen in fens])
    check_measurement(measure(list(zip(map(chess.Board, fens), results, strict=True))))
