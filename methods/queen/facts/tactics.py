"""Whether a claim about attacks, captures, checks, pins or forks is true.

These tests share no code with the template teacher, so that each checks the other.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import chess

from lineal.methods.queen.boards import as_position
from lineal.methods.queen.facts.mentions import Mention
from lineal.methods.queen.positions import after

WORTH = {chess.PAWN: 1, chess.KNIGHT: 3, chess.BISHOP: 3, chess.ROOK: 5, chess.QUEEN: 9, chess.KING: 1000}


@dataclass(frozen=True, slots=True)
class Scene:
    """One reading of a claim: a `subject` on a `board`, with the phrase's `words` and `objects`."""

    board: chess.Board
    square: chess.Square
    """The subject's square. For a move it is the destination, and `board` is the position after the move."""
    subject: Mention
    objects: list[Mention]
    words: str

    @property
    def colour(self) -> chess.Color:
        return bool(self.board.occupied_co[chess.WHITE] >> self.square & 1)

    @property
    def move(self) -> chess.Move | None:
        return self.board.peek() if self.subject.sort == "M" else None

    @property
    def before(self) -> chess.Board:
        return self.subject.boards[-2] if self.move else self.board

    @property
    def origin(self) -> chess.Square:
        return self.move.from_square if self.move else self.square

    def named(self, index: int) -> chess.SquareSet:
        """The squares that the object at `index` can refer to, or all if the claim has no such object."""
        if index < len(self.objects):
            return self.objects[index].on(self.board)
        return chess.SquareSet(chess.BB_ALL)

    def pieces(self, colour: chess.Color) -> chess.SquareSet:
        return chess.SquareSet(self.board.occupied_co[colour])

    def reach(self) -> chess.SquareSet:
        """The squares that the subject attacks. For a move, also those that it uncovers for other pieces."""
        board = self.board
        squares = board.attacks_mask(self.square)
        if self.move:
            before = self.before
            # A pawn, knight or king attacks what it did before, unless it has moved.
            changed = board.bishops | board.rooks | board.queens | ~before.occupied_co[self.colour]
            for other in chess.scan_forward(board.occupied_co[self.colour] & changed):
                squares |= board.attacks_mask(other) & ~before.attacks_mask(other)
        return chess.SquareSet(squares)

    def with_turn(self, colour: chess.Color) -> chess.Board:
        board = self.board.copy(stack=False)
        if board.turn != colour:
            board.turn = colour
            board.ep_square = None
        return board

    def all_within(self, squares: chess.SquareSet, colour: chess.Color | None = None) -> bool:
        """Whether every object is on one of these squares, and every piece among them has this colour."""
        within = squares.mask
        coloured = within if colour is None else within & self.board.occupied_co[colour]
        return all(
            item.mask(self.board) & (within if item.sort == "Q" else coloured) for item in self.objects
        )


def _worth(board: chess.Board, square: chess.Square) -> int:
    return WORTH[board.piece_type_at(square) or chess.PAWN]


def attacks(scene: Scene) -> bool:
    return scene.all_within(scene.reach(), not scene.colour)


def defends(scene: Scene) -> bool | None:
    if any(item.kind == chess.KING for item in scene.objects):
        return None  # Defending a king means sheltering it, which is too vague to test.
    return scene.all_within(scene.reach(), scene.colour)


def attacked(scene: Scene) -> bool:
    attackers = scene.board.attackers(not scene.colour, scene.square)
    return bool(attackers) and scene.all_within(attackers)


def defended(scene: Scene) -> bool | None:
    defenders = scene.board.attackers(scene.colour, scene.square)
    return None if scene.subject.kind == chess.KING else bool(defenders) and scene.all_within(defenders)


def undefended(scene: Scene) -> bool | None:
    return None if scene.subject.kind == chess.KING else not defended(scene)


def hanging(scene: Scene) -> bool:
    board = scene.board
    attackers = scene.board.attackers(not scene.colour, scene.square)
    cheaper = any(_worth(board, attacker) < _worth(board, scene.square) for attacker in attackers)
    return cheaper or len(attackers) > len(board.attackers(scene.colour, scene.square))


def captures(scene: Scene) -> bool:
    """Whether the move captures what is named, or the piece could if its side were to move."""
    board = scene.before if scene.move else scene.with_turn(scene.colour)
    for move in [scene.move] if scene.move else board.generate_legal_moves(chess.BB_SQUARES[scene.square]):
        passing = board.is_en_passant(move)
        taken = move.to_square + (0 if not passing else -8 if board.turn == chess.WHITE else 8)
        named = all({taken, move.to_square} & set(item.on(board)) for item in scene.objects)
        if board.is_capture(move) and named and (passing or "en passant" not in scene.words):
            return True
    return False


def forks(scene: Scene) -> bool:
    reached = scene.board.attacks(scene.square) & scene.pieces(not scene.colour)
    named = {square for item in scene.objects for square in item.on(scene.board) & reached}
    return len(named if len(scene.objects) > 1 else reached) > 1 and scene.all_within(reached)


def _pins(board: chess.Board, victim: chess.Color) -> Iterator[tuple[int, int, int]]:
    """Yields (pinner, pinned piece, more valuable piece behind it), by lifting each piece off the board."""
    sliders = (board.bishops | board.rooks | board.queens) & board.occupied_co[not victim]
    reached = 0
    for slider in chess.scan_forward(sliders):
        reached |= board.attacks_mask(slider)
    for front in chess.scan_forward(board.occupied_co[victim] & reached):
        lifted = board.copy(stack=False)
        lifted.remove_piece_at(front)
        for pinner in board.attackers(not victim, front):
            for back in (lifted.attacks(pinner) - board.attacks(pinner)) & board.occupied_co[victim]:
                if _worth(board, back) > _worth(board, front):
                    yield pinner, front, back


def pins(scene: Scene) -> bool:
    old = set(_pins(scene.before, not scene.colour)) if scene.move else None
    return any(
        (pinner == scene.square or (old is not None and (pinner, front, back) not in old))
        and front in scene.named(0)
        and back in scene.named(1)
        for pinner, front, back in _pins(scene.board, not scene.colour)
    )


def pinned(scene: Scene) -> bool:
    by, to = (0, 1) if scene.words.startswith("pinned by") else (1, 0)
    return any(
        front == scene.square and pinner in scene.named(by) and back in scene.named(to)
        for pinner, front, back in _pins(scene.board, scene.colour)
    )


def gives_check(scene: Scene) -> bool | None:
    checkers = scene.board.checkers() & scene.pieces(scene.colour)
    if not scene.move and scene.subject.sort == "S" and not checkers:
        return None  # "White checks" is about a move still to come.
    if "double" in scene.words:
        return len(checkers) > 1
    if "discovered" in scene.words:
        return bool(checkers - [scene.square])
    return bool(checkers) if scene.move else scene.square in checkers


def in_check(scene: Scene) -> bool:
    checkers = scene.board.checkers() & scene.pieces(not scene.colour)
    return bool(checkers) and scene.subject.kind in (None, chess.KING) and scene.all_within(checkers)


def ends_game(scene: Scene) -> bool | None:
    suffers = scene.words.endswith("mated")
    if not suffers and not scene.move:
        return None
    over = scene.board.is_stalemate() if "stale" in scene.words else scene.board.is_checkmate()
    return over and (scene.board.turn == scene.colour) == suffers


def _mating_squares(board: chess.Board) -> set[chess.Square]:
    position = as_position(board)
    moves = [] if board.was_into_check() else list(board.legal_moves)
    return {move.to_square for move in moves if position.after(move.uci()).is_checkmate()}


def threatens_mate(scene: Scene) -> bool:
    return bool(scene.named(0) & _mating_squares(scene.with_turn(scene.colour)))


def stops_mate(scene: Scene) -> bool | None:
    if not scene.move:
        return None
    passed = after(scene.before, chess.Move.null())
    return bool(_mating_squares(passed)) and not _mating_squares(scene.board)


def answers_check(scene: Scene) -> bool | None:
    if not scene.move:
        return None
    by_king = scene.board.king(scene.colour) == scene.square
    blocks = not by_king and not scene.before.is_capture(scene.move)
    return scene.before.is_check() and (blocks if scene.words.startswith("block") else by_king)


def escapes(scene: Scene) -> bool | None:
    if not scene.move:
        return None
    enemy = not scene.colour
    left = scene.before.attackers(enemy, scene.origin) - scene.board.attackers(enemy, scene.square)
    return scene.all_within(left)


def quiet(scene: Scene) -> bool | None:
    if not scene.move:
        return None
    return not (scene.before.is_capture(scene.move) or scene.move.promotion or scene.board.is_check())


def promotes(scene: Scene) -> bool | None:
    if not scene.move:
        return None
    new = scene.move.promotion
    if scene.objects:
        return new is not None and scene.square in scene.named(0)
    return new is not None and (" " not in scene.words or chess.piece_name(new) in scene.words)
