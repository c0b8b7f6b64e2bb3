import chess
import pytest

from lineal.methods.queen.positions import after
from lineal.methods.queen.tokens import (
    MOVE,
    TOKENS,
    long_form,
    piece_token,
    read_line,
    read_move,
    readable,
    side_name,
    square_token,
    turn_round,
    write_line,
    write_move,
)
from tests.methods.queen.boards import SPECIAL, boards, garbage


def written(fen, san):
    board = chess.Board(fen)
    return write_move(board, board.parse_san(san), board.turn)


def test_the_77_tokens_are_in_the_papers_order():
    assert len(set(TOKENS)) == 77
    assert [TOKENS[index] for index in (0, 63, 64, 69, 70, 75, 76)] == (
        ["<SQUARE_1>", "<SQUARE_64>", "<PIECE_MP>", "<PIECE_MK>", "<PIECE_OP>", "<PIECE_OK>", "<EMPTY>"]
    )


@pytest.mark.parametrize(
    ("fen", "san", "tokens", "long"),
    [
        (SPECIAL[0], "O-O", "<PIECE_MK><SQUARE_5><SQUARE_7>", "Ke1-g1"),
        (SPECIAL[1], "exd6", "<PIECE_MP><SQUARE_37><PIECE_OP><SQUARE_44>", "e5xd6"),
        (SPECIAL[2], "axb8=N", "<PIECE_MP><SQUARE_49><PIECE_ON><SQUARE_58><PIECE_MN>", "a7xb8=N"),
        (SPECIAL[2].replace(" w ", " b "), "h1=Q", "<PIECE_MP><SQUARE_56><SQUARE_64><PIECE_MQ>", "h2-h1=Q"),
    ],
)
def test_special_moves_have_one_spelling(fen, san, tokens, long):
    assert written(fen, san) == tokens
    assert long_form(tokens, chess.Board(fen).turn) == long


def test_every_legal_move_is_read_back_from_either_side_even_without_spaces():
    for board in boards(30):
        for pov in chess.COLORS:
            moves = list(board.legal_moves)
            found = MOVE.findall("".join(write_move(board, move, pov) for move in moves))
            assert [read_move(board, item, pov) for item in found] == moves


@pytest.mark.parametrize(
    ("fen", "wrong"),
    [
        (chess.STARTING_FEN, None),
        (chess.STARTING_FEN, "e4"),
        (chess.STARTING_FEN, "<PIECE_MN><SQUARE_13><SQUARE_29>"),  # The wrong piece.
        (chess.STARTING_FEN, "<PIECE_MP><SQUARE_13><PIECE_OP><SQUARE_29>"),  # Nothing is captured.
        (chess.STARTING_FEN, "<PIECE_MP><SQUARE_13><SQUARE_37>"),
        (chess.STARTING_FEN, "<PIECE_MK><SQUARE_1><SQUARE_1>"),  # python-chess's null move.
        (SPECIAL[0], "<PIECE_MK><SQUARE_5><PIECE_MR><SQUARE_8>"),  # Castling as Chess960 writes it.
        (SPECIAL[2], "<PIECE_MP><SQUARE_49><SQUARE_57>"),  # No promotion piece.
    ],
)
def test_a_move_with_anything_wrong_is_not_read(fen, wrong):
    assert read_move(chess.Board(fen), wrong, chess.WHITE) is None


def test_a_line_is_read_up_to_its_first_illegal_move():
    board, moves = chess.Board(), [chess.Move.from_uci(uci) for uci in ("e2e4", "e7e5", "g1f3")]
    first, second, third = write_line(board, moves, chess.WHITE)
    assert read_line(board, (first, second, third), chess.WHITE) == moves
    assert read_line(board, (first, third, second), chess.WHITE) == moves[:1]


def test_turning_a_text_round_twice_restores_it():
    assert all(turn_round(token) != token for token in TOKENS[:-1])
    for text in garbage(300):
        assert turn_round(turn_round(text)) == text


def test_a_turned_text_says_the_same_of_the_same_board():
    def prose(board, pov):
        pieces = [f"{piece_token(p, pov)} on {square_token(s, pov)}" for s, p in board.piece_map().items()]
        moves = [write_move(board, move, pov) for move in board.legal_moves]
        return ", ".join([side_name(board.turn, pov), *pieces, *moves])

    for board in boards(20):
        pov, text = board.turn, prose(board, board.turn)
        assert turn_round(text) == prose(board, not pov)
        assert readable(turn_round(text), board, not pov) == readable(text, board)
        assert readable(text, board).endswith(", ".join(map(board.san, board.legal_moves)))


def test_prose_moves_are_shown_as_lines_replies_and_threats():
    board = chess.Board()
    e4, e5, nf3 = write_line(board, map(chess.Move.from_uci, ("e2e4", "e7e5", "g1f3")), chess.WHITE)
    passed = after(after(board, chess.Move.from_uci("e2e4")), chess.Move.null())
    qh5 = write_move(passed, passed.parse_san("Qh5"), chess.WHITE)
    assert readable(f"{e4}{e5} {nf3}", board) == "e4 e5 Nf3"
    assert readable(f"{e4} invites {e5}", board) == "e4 invites e5"
    assert readable(f"{e4} prepares {qh5}", board) == "e4 prepares Qh5"
    assert readable(f"{qh5} {e5} or {e4} {nf3}", board) == "Qd1-h5 e7-e5 or e4 Ng1-f3"


def test_sides_pieces_and_squares_are_shown_in_words():
    text = "The <PIECE_OK> side has <PIECE_OP>s, the <PIECE_MK><SQUARE_5> and <EMPTY>."
    assert readable(text, chess.Board().mirror()) == "White has white pawns, the black king e8 and nothing."
