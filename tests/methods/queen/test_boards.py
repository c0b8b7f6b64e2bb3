"""The quick ways of `boards`, and of what is built on it, against python-chess and the plain ways."""

import itertools
import random
import re

import chess
import pytest

from lineal.methods.queen import tokens
from lineal.methods.queen.boards import Position, parse_fen
from lineal.methods.queen.explanation import _HEADING, FIELDS, _read_worded_score, parse_evaluation
from lineal.methods.queen.facts import _read, strategy, tactics
from lineal.methods.queen.facts.loose import LooseReader
from lineal.methods.queen.facts.mentions import Mention
from lineal.methods.queen.facts.strict import read_whole
from lineal.methods.queen.facts.wordings import OF_A_MOVE, OF_THE_POSITION
from lineal.methods.queen.passages import HEADING, Passage, _sentences, parse_passages
from lineal.methods.queen.positions import after, final_score, position_key
from lineal.methods.queen.scores import Score
from lineal.methods.queen.teacher import TemplateSettings, teach
from tests.methods.queen.boards import boards, garbage, searched

RARE = (
    "8/8/8/K2pP2r/8/8/8/7k w - d6 0 2",  # En passant would uncover a check.
    "r3k2r/8/8/8/8/5b2/8/R3K2R w KQkq - 0 1",  # Castling through a check.
    "5k2/8/8/8/8/8/8/4K2R w K - 0 1",  # Castling gives check.
    "1r2k1r1/8/8/8/8/8/8/R4K1R w KQkq - 0 1",  # Rights that cannot be used.
    "4k3/8/8/8/Q6Q/8/8/K6Q w - - 0 1",  # A move that needs both its file and its rank.
    "4k3/4r3/8/8/8/8/4N3/1N2K3 w - - 0 1",  # The other knight is pinned.
    "7k/5K2/6Q1/8/8/8/8/8 b - - 0 1",  # Stalemate.
    "k7/8/8/8/8/6p1/r5PK/5q2 w - - 0 1",
    "k7/8/8/8/8/1p6/r5PK/5q2 w - - 99 80",  # The only pawn is pinned along its rank.
    "8/8/8/8/8/8/8/8 w - - 0 1",
)


def scattered(rng):
    """Pieces anywhere, so that most positions are impossible. A stored FEN may have been edited."""
    board = chess.Board.empty()
    symbols = rng.choice(["Kk", "Kk", "Kk", "k", "KKk"]) + "".join(
        rng.choices("PPNBRQppnbrq", k=rng.randrange(14))
    )
    board.set_piece_map(
        dict(zip(rng.sample(chess.SQUARES, 64), map(chess.Piece.from_symbol, symbols), strict=False))
    )
    board.turn = rng.random() < 0.5
    return board


@pytest.fixture(scope="module")
def many():
    rng = random.Random(0)
    rare = [chess.Board(fen) for fen in RARE]
    return [*boards(60), *rare, *(board.mirror() for board in rare), *(scattered(rng) for _ in range(80))]


def state(board):
    return board.fen(en_passant="fen"), board.castling_rights, board.occupied, board.occupied_co


def test_a_fen_is_read_or_refused_as_python_chess_does(many):
    rng = random.Random(0)
    fens = [*RARE, *(board.fen(en_passant="fen") for board in many)]
    for fen in fens * 6:
        at = rng.randrange(len(fen))
        fens.append(fen[:at] + rng.choice(["", *"/18 0Kqa-~x٣\n"]) + fen[at + rng.randrange(2) :])
    refused = 0
    for fen in fens:
        try:
            expected = chess.Board(fen)
        except ValueError as error:
            refused += 1
            with pytest.raises(ValueError, match=re.escape(str(error))):
                parse_fen(fen)
        else:
            assert state(parse_fen(fen)) == state(expected)
    assert 100 < refused < len(fens) - 300


def test_a_position_plays_exactly_the_legal_moves(many):
    for board in many:
        position = Position(board)
        legal = {move.uci(): move for move in board.legal_moves}
        for start, end in itertools.product(chess.SquareSet(board.occupied_co[board.turn]), chess.SQUARES):
            uci = chess.Move(start, end).uci()
            assert start == end or uci in legal or position.play(uci) is None, (board.fen(), uci)
        for uci, move in legal.items():
            child = position.play(uci)
            expected = after(board, move)
            assert state(child) == state(expected)
            assert child.known_fen() == expected.fen()
            assert position.known_san(uci) == board.san(move)
        assert state(position) == state(board)


def test_a_line_keeps_its_moves_and_a_copy_is_an_ordinary_board():
    rng = random.Random(0)
    for _ in range(6):
        board = chess.Board()
        position = Position(board)
        while board.ply() < 150 and (moves := list(board.legal_moves)):
            move = chess.Move.null() if rng.random() < 0.05 and not board.is_check() else rng.choice(moves)
            board.push(move)
            position = position.after(move.uci())
            assert position.known_fen() == board.fen()
        assert position.move_stack == position.copy().move_stack == board.move_stack
        assert position.first().move_stack == []
        copy = position.copy()
        copy.push(chess.Move.null())
        assert type(copy) is chess.Board
        assert position.move_stack == board.move_stack
        assert state(position) == state(board)


def test_keys_and_endings_are_those_that_python_chess_gives(many):
    for board in (after(one, *moves) for one in many for moves in [(), *zip(list(one.legal_moves)[-6:])]):
        white = board if board.turn == chess.WHITE else board.mirror()
        forms = [white] if white.castling_rights else [white, white.transform(chess.flip_horizontal)]
        assert position_key(board) == min(form.epd() for form in forms)
        drawn = board.is_stalemate() or board.is_insufficient_material() or board.halfmove_clock >= 100
        assert final_score(board) == (
            Score(mate=0) if board.is_checkmate() else Score(cp=0) if drawn else None
        )


def test_a_written_move_is_read_only_if_a_legal_move_is_written_so(many):
    rng = random.Random(0)
    for board in many:
        pov = rng.choice(chess.COLORS)
        legal = {tokens.write_move(board, move, pov): move for move in board.legal_moves}
        for written in legal:
            parts = tokens.TOKEN.findall(written)
            at = rng.randrange(len(parts) + 1)
            parts[at : at + rng.randrange(2)] = rng.choice(
                [[], [rng.choice(tokens.PIECE_TOKENS)], [rng.choice(tokens.TOKENS)]]
            )
            for text in filter(tokens.MOVE.fullmatch, (written, "".join(parts))):
                assert tokens.read_move(board, text, pov) == legal.get(text)


def test_texts_are_split_and_shown_as_by_the_plain_patterns():
    words = ["the <PIECE_MK> side", "The <PIECE_OK> side", ">", "x", "the player", "<OPPONENT>", "**", "é"]
    shown = re.compile(f"{tokens.SIDE_PATTERN}|{tokens.MOVE_PATTERN}|{tokens.TOKEN.pattern}")
    empty = chess.Board.empty()
    for text in garbage(400, words):
        assert _HEADING.split(text) == re.split(rf"\b({'|'.join(FIELDS)})\**[ \t]*:\**", text)
        assert HEADING.split(text) == re.split(rf"\bAfter((?: ?{tokens.MOVE_PATTERN})+) ?:", text)
        body = " ".join(text.split())
        pieces = [piece for piece in re.split(r"(?<=\.) ", body) if piece.strip(".")]
        assert _sentences(body) == tuple(piece if piece.endswith(".") else f"{piece}." for piece in pieces)
        swapped = tokens._ROLE.sub(lambda role: tokens._OTHER_ROLE[role[0]], text)
        assert tokens.turn_round(text) == tokens.TOKEN.sub(lambda token: tokens._TURNED[token[0]], swapped)
        spaced = shown.sub(
            lambda m: " " * m.string.endswith(">", 0, m.start()) + tokens.readable(m[0], empty), text
        )
        assert tokens.readable(text, empty) == spaced
    for text in ("0.00", "+0.00", "-0.0", "+1.25", "-12", "3.5"):
        assert parse_evaluation(text) == (_read_worded_score(text) or Score(cp=round(float(text) * 100)))


def test_the_fact_checks_counts_are_those_made_square_by_square(many):
    rng = random.Random(0)
    for before in many:
        for move in rng.sample(moves := list(before.legal_moves), min(len(moves), 2)):
            board = after(before, move)
            square = move.to_square
            colour = before.turn
            scene = tactics.Scene(board, square, Mention("M", "", boards=(before, board)), [], "")
            pieces = board.piece_map()
            own = [at for at, piece in pieces.items() if piece.color == colour]
            uncovered = {target for at in own for target in board.attacks(at) - before.attacks(at)}
            assert set(scene.reach()) == {*board.attacks(square), *uncovered}
            worth = {at: tactics.WORTH[piece.piece_type] for at, piece in pieces.items()}
            assert strategy._lead(scene) == sum(worth[at] if at in own else -worth[at] for at in pieces)
            assert strategy._scope(board, square) == len(set(board.attacks(square)) - set(own))
            ours = {target for at in own for target in board.attacks(at) if (target >= 32) == colour}
            theirs = {t for at in pieces if at not in own for t in board.attacks(at) if (t >= 32) != colour}
            assert strategy.more_space(scene) == (len(ours) > len(theirs))
            officers = [
                at for at, piece in pieces.items() if piece.piece_type not in (chess.PAWN, chess.KING)
            ]
            lead = sum(strategy._scope(board, at) * (1 if at in own else -1) for at in officers)
            assert strategy.more_mobile(scene) == (lead > 0)
            file, rank = strategy._file_rank(square, colour)
            pawns = [strategy._file_rank(at, colour) for at in board.pieces(chess.PAWN, not colour)]
            near = [(abs(aside - file), ahead - rank) for aside, ahead in pawns if abs(aside - file) <= 1]
            assert strategy._pawn_offsets(board, square, own=False) == near
            assert set(tactics._pins(board, colour)) == set(pins_by_lifting(board, colour))
            named = Mention(
                "P", "", colour, rng.choice(chess.PIECE_TYPES), tuple(rng.sample(own, rng.randrange(2)))
            )
            assert named.on(board) == board.pieces(named.kind, colour) & (named.squares or chess.BB_ALL)


def pins_by_lifting(board, victim):
    for front in chess.SquareSet(board.occupied_co[victim]):
        lifted = board.copy()
        lifted.remove_piece_at(front)
        for pinner in board.attackers(not victim, front):
            for back in (lifted.attacks(pinner) - board.attacks(pinner)) & board.occupied_co[victim]:
                if tactics._worth(board, back) > tactics._worth(board, front):
                    yield pinner, front, back


def test_the_loose_reader_finds_the_same_as_if_it_had_read_every_sentence():
    assert not any(
        re.search("after|following|once", one.pattern.pattern) for one in OF_A_MOVE + OF_THE_POSITION
    )
    rng = random.Random(0)
    loosely = 0
    for board, lines in searched()[:50]:
        taught = teach(board, lines, TemplateSettings(), 0)
        free = ["This gives check.", "It is a quiet move.", f"After {taught.best_move}, material is level."]
        free += [f"Then comes {move}." for move in taught.line[1:2]]
        texts = [*parse_passages(taught.analysis)[0].sentences, *rng.sample(free, 3)]
        rng.shuffle(texts)
        reader = LooseReader(board, board.turn)
        expected = []
        for text in texts:
            whole = None if reader.moved_on else read_whole(Position(board), board.turn, text)
            found = tuple(reader.claims(text))
            expected.append(whole or found)
            loosely += bool(found and not whole)
        read = _read(Position(board), board.turn, Passage((), tuple(texts)), strict=True)
        assert [sentence.claims for sentence in read] == expected
    assert loosely > 50
