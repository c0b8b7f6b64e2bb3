import re
from collections import Counter

import chess
import pytest

from lineal.methods.errors import InputError
from lineal.methods.hashing import content_hash
from lineal.methods.queen.curriculum import (
    DYNAMIC_KINDS,
    KINDS,
    STAGE_MIXES,
    STATIC_KINDS,
    VERSION,
    mixed_question,
    oversampled,
    question,
)
from lineal.methods.queen.positions import after
from lineal.methods.queen.tokens import MOVE, TOKEN, read_line, read_move, read_piece, read_square
from tests.methods.queen.boards import SPECIAL, boards

MATE_IN_ONE = SPECIAL[3]


def asked_board(root, prompt):
    written = MOVE.findall(prompt)
    moves = read_line(root, written, root.turn)
    assert len(moves) == len(written)
    board = root.copy()
    for move in moves:
        board.push(move)
    return board


def check_answer(root, asked):
    """Works each answer out again on the real board, by another route than the generator's."""
    kind, prompt, answer = asked
    pov, board = root.turn, asked_board(root, prompt)
    named, pieces = TOKEN.findall(prompt.split(": ")[-1]), board.piece_map()
    items = [] if answer == "none" else answer.split()
    squares = [read_square(token, pov) for token in named if "SQUARE" in token]
    if kind == "piece_on":
        assert pieces.get(squares[0]) == (None if answer == "<EMPTY>" else read_piece(answer, pov))
    elif kind == "squares_of":
        expected = {square for square, piece in pieces.items() if piece == read_piece(named[0], pov)}
        assert sorted(read_square(item, pov) for item in items) == sorted(expected)
    elif kind == "count":
        assert int(answer) == board.board_fen().count(read_piece(named[0], pov).symbol())
    elif kind == "material":
        letters = board.board_fen() if pov else board.board_fen().swapcase()
        points = [
            sum(map(lambda c, v: letters.count(c) * v, side, (1, 3, 3, 5, 9))) for side in ("PNBRQ", "pnbrq")
        ]
        assert answer == "{} to {}".format(*points)
    elif kind == "mate":
        assert (answer == "yes") == (board.is_check() and not list(board.legal_moves))
    elif kind in ("file", "rank", "diagonal", "attackers", "defenders"):
        first, last = squares[0], squares[-1]
        belongs = {
            "file": lambda s: chess.square_name(s)[0] == chess.square_name(first)[0],
            "rank": lambda s: chess.square_name(s)[1] == chess.square_name(first)[1],
            "diagonal": lambda s: chess.ray(first, last) & chess.BB_SQUARES[s],
            "attackers": lambda s: first in board.attacks(s) and pieces[s].color != pieces[first].color,
            "defenders": lambda s: first in board.attacks(s) and pieces[s].color == pieces[first].color,
        }[kind]
        listed = {read_square(s, pov): read_piece(p, pov) for p, s in map(TOKEN.findall, items)}
        assert listed == {square: piece for square, piece in pieces.items() if belongs(square)}
    else:
        belongs = {
            "legal_moves": lambda move: True,
            "piece_moves": lambda move: move.from_square == squares[0],
            "captures": lambda move: len(after(board, move).piece_map()) < len(pieces),
            "checks": lambda move: after(board, move).is_check(),
            "parries": lambda move: board.is_attacked_by(not board.turn, board.king(board.turn)),
        }[kind]
        listed = Counter(read_move(board, item, pov) for item in items)
        assert listed == Counter(filter(belongs, board.legal_moves))


@pytest.mark.parametrize("stage", STAGE_MIXES)
def test_every_kind_is_answered_rightly_for_both_colours(stage):
    kinds, telling = STATIC_KINDS if stage % 2 else DYNAMIC_KINDS, set()
    for seed, root in enumerate(boards(20)):
        for kind in kinds:
            asked = question(root.fen(), stage, seed, [kind], focus=1)
            assert asked.kind == kind
            check_answer(root, asked)
            if asked.answer not in ("none", "no"):
                telling.add((kind, root.turn))
    assert telling >= {(kind, colour) for kind in kinds if kind != "mate" for colour in chess.COLORS}


def test_a_position_and_its_colour_swapped_twin_get_the_same_question():
    for seed, root in enumerate(boards(20)):
        assert mixed_question(root.fen(), 4, seed) == mixed_question(root.mirror().fen(), 4, seed)


def test_moves_are_listed_in_the_order_of_the_square_tokens():
    answer = question("8/8/8/8/8/8/P7/K6k w - - 0 1", 2, 0, ["legal_moves"]).answer
    assert re.findall(r"\d+", answer) == ["1", "2", "1", "10", "9", "17", "9", "25"]


def test_stored_questions_can_be_made_again_until_the_version_changes():
    asked = [mixed_question(fen, stage, 7) for fen in SPECIAL for stage in STAGE_MIXES]
    assert (VERSION, content_hash(asked)[:12]) == (1, "148c58f9d059")


@pytest.mark.parametrize("most", [2, 8])
def test_future_stages_play_from_one_ply_to_the_limit(most):
    prompts = [question(chess.STARTING_FEN, 3, seed, max_plies=most).prompt for seed in range(60)]
    assert {len(MOVE.findall(prompt)) for prompt in prompts} == set(range(1, most + 1))


def test_the_last_stage_mixes_in_the_earlier_ones():
    asked = [mixed_question("8/8/4k3/8/8/4K3/4P3/8 w - - 0 1", 4, seed, max_plies=1) for seed in range(800)]
    stages = Counter(
        1 + (kind in DYNAMIC_KINDS) + 2 * prompt.startswith("After") for kind, prompt, _ in asked
    )
    assert {stage: count / 8 for stage, count in stages.items()} == pytest.approx(STAGE_MIXES[4], abs=3.5)
    assert {kind for kind, _, _ in asked} == set(KINDS)


def test_kinds_can_be_restricted_and_weighted():
    weights = {"legal_moves": 9, "captures": 1, "checks": 0}
    kinds = Counter(mixed_question(MATE_IN_ONE, 2, seed, weights).kind for seed in range(200))
    assert set(kinds) == {"legal_moves", "captures"}
    assert 165 < kinds["legal_moves"] < 195


def test_focus_and_oversampling_bring_up_mates():
    def mates(stage, share, focus):
        fens = [oversampled(MATE_IN_ONE, seed, share) for seed in range(100)]
        asked = [question(fen, stage, seed, max_plies=2, focus=focus) for seed, fen in enumerate(fens)]
        for fen, one in zip(fens, asked, strict=True):
            check_answer(chess.Board(fen), one)
        return sum(one.answer == "yes" for one in asked)

    assert mates(2, 0, 1) == 0
    assert mates(2, 0.5, 1) > 25
    assert mates(4, 0, 0) < 5
    assert mates(4, 0, 1) > 50


def test_a_finished_game_is_asked_about_as_it_stands():
    assert question(oversampled(MATE_IN_ONE, 0, 1), 4, 0, ["mate"]) == ("mate", "Mate?", "yes")


@pytest.mark.parametrize(
    ("stage", "kinds", "message"),
    [(5, None, "stages are 1 to 4"), (1, ["pins"], "Choose from piece_on"), (1, ["mate"], "Add one of")],
)
def test_bad_requests_name_the_fix(stage, kinds, message):
    with pytest.raises(InputError, match=message):
        mixed_question(chess.STARTING_FEN, stage, 0, kinds)
