"""Whether a claim about pawns, placement, material or a pawn ending is true."""

import re

import chess

from lineal.methods.queen.facts.tactics import WORTH, Scene

NUMBERS = {"a": 1, "one": 1, "two": 2, "three": 3, "four": 4, "five": 5}
NUMBER = rf"(?:[0-9]{{1,3}}|{'|'.join(NUMBERS)})"
_WHOLE_NUMBER = re.compile(rf"\b{NUMBER}\b")
_NEAR_FILES = [sum(chess.BB_FILES[max(0, file - 1) : file + 2]) for file in range(8)]


def _number(words: str) -> int | None:
    found = _WHOLE_NUMBER.search(words)
    return NUMBERS.get(found[0]) or int(found[0]) if found else None


def _file_rank(square: chess.Square, colour: chess.Color) -> tuple[int, int]:
    """File and rank, from 0, as that side sees the board."""
    square = square if colour == chess.WHITE else chess.square_mirror(square)
    return chess.square_file(square), chess.square_rank(square)


def _pawn_offsets(board: chess.Board, square: chess.Square, *, own: bool) -> list[tuple[int, int]]:
    """For each other pawn of this piece's side, or of the enemy's, within one file: the files that it is
    aside, and the ranks that it is ahead."""
    colour = board.color_at(square) == chess.WHITE
    rank, file = divmod(square, 8)
    forwards = 1 if colour == chess.WHITE else -1
    near = board.pawns & board.occupied_co[colour == own] & _NEAR_FILES[file] & ~chess.BB_SQUARES[square]
    return [(abs(pawn % 8 - file), (pawn // 8 - rank) * forwards) for pawn in chess.scan_forward(near)]


def _is_passed(board: chess.Board, square: chess.Square) -> bool:
    stoppers = (aside <= 1 and ahead > 0 for aside, ahead in _pawn_offsets(board, square, own=False))
    return board.piece_type_at(square) == chess.PAWN and not any(stoppers)


def passed(scene: Scene) -> bool:
    supported = (1, -1) in _pawn_offsets(scene.board, scene.square, own=True)
    return _is_passed(scene.board, scene.square) and (supported or "protected" not in scene.words)


def creates_passed(scene: Scene) -> bool | None:
    if not scene.move:
        return None

    def was_free(square: chess.Square) -> bool:
        square = scene.origin if square == scene.square else square
        own_pawns = _pawn_offsets(scene.before, square, own=True)
        behind_own = any(not aside and ahead > 0 for aside, ahead in own_pawns)
        return _is_passed(scene.before, square) and not behind_own

    named = scene.pieces(scene.colour) & scene.named(0)
    return any(_is_passed(scene.board, square) and not was_free(square) for square in named)


def isolated(scene: Scene) -> bool | None:
    if scene.subject.kind not in (None, chess.PAWN):
        return None
    lonely = all(aside != 1 for aside, _ in _pawn_offsets(scene.board, scene.square, own=True))
    return lonely and scene.board.piece_type_at(scene.square) == chess.PAWN


def doubled(scene: Scene) -> bool | None:
    if scene.subject.kind not in (None, chess.PAWN):
        return None
    one_file = len({chess.square_file(square) for square in scene.subject.squares}) < 2
    twin = any(not aside for aside, _ in _pawn_offsets(scene.board, scene.square, own=True))
    return one_file and twin and scene.board.piece_type_at(scene.square) == chess.PAWN


def is_named(scene: Scene) -> bool:
    """Whether the subject is the piece that the phrase names, or stands on the square that it names."""
    return scene.square in scene.named(0)


def moves_piece(scene: Scene) -> bool | None:
    if not scene.move:
        return None
    return is_named(scene) or scene.origin in scene.objects[0].on(scene.before)


def on_open_file(scene: Scene) -> bool:
    letter = re.search(r"\b([a-h])-file", scene.words)
    if letter and letter[1] != chess.square_name(scene.square)[0]:
        return False
    own = any(not aside for aside, _ in _pawn_offsets(scene.board, scene.square, own=True))
    enemy = any(not aside for aside, _ in _pawn_offsets(scene.board, scene.square, own=False))
    is_pawn = scene.board.piece_type_at(scene.square) == chess.PAWN
    return is_named(scene) and not is_pawn and not own and enemy == ("-open" in scene.words)


def on_outpost(scene: Scene) -> bool:
    supported = (1, -1) in _pawn_offsets(scene.board, scene.square, own=True)
    enemy_pawns = _pawn_offsets(scene.board, scene.square, own=False)
    evictable = any(aside == 1 and ahead > 0 for aside, ahead in enemy_pawns)
    return is_named(scene) and supported and not evictable and _file_rank(scene.square, scene.colour)[1] >= 3


def unsheltered(scene: Scene) -> bool:
    offsets = _pawn_offsets(scene.board, scene.board.king(scene.colour) or 0, own=True)
    return not any(aside <= 1 and 0 < ahead <= 2 for aside, ahead in offsets)


def _minor_and_major_pieces(scene: Scene, colour: chess.Color) -> chess.SquareSet:
    return chess.SquareSet(scene.board.occupied_co[colour] & ~scene.board.pawns & ~scene.board.kings)


def aims_at_king(scene: Scene) -> bool:
    board = scene.board
    aiming = chess.SquareSet()
    for king in scene.named(0) & board.pieces(chess.KING, not scene.colour):
        for square in board.attacks(king):
            aiming |= board.attackers(scene.colour, square)
    return len(aiming & _minor_and_major_pieces(scene, scene.colour)) == _number(scene.words)


def _scope(board: chess.Board, square: chess.Square) -> int:
    own = board.occupied_co[board.color_at(square) == chess.WHITE]
    return (board.attacks_mask(square) & ~own).bit_count()


def more_mobile(scene: Scene) -> bool:
    def mobility(colour: chess.Color) -> int:
        free = ~scene.board.occupied_co[colour]
        reaches = map(scene.board.attacks_mask, _minor_and_major_pieces(scene, colour))
        return sum([(reach & free).bit_count() for reach in reaches])

    return mobility(scene.colour) > mobility(not scene.colour)


def more_space(scene: Scene) -> bool:
    def space(colour: chess.Color) -> int:
        reached = 0
        for square in scene.pieces(colour):
            reached |= scene.board.attacks_mask(square)
        return (
            reached & sum(chess.BB_RANKS[4:] if colour == chess.WHITE else chess.BB_RANKS[:4])
        ).bit_count()

    return space(scene.colour) > space(not scene.colour)


def frees(scene: Scene) -> bool | None:
    """Whether the piece named reaches more squares after the move."""
    if not scene.move:
        return None
    return any(
        _scope(scene.board, square) > _scope(scene.before, scene.origin if square == scene.square else square)
        for square in scene.named(0) & scene.pieces(scene.colour)
    )


def develops(scene: Scene) -> bool | None:
    return moves_piece(scene) and _file_rank(scene.origin, scene.colour)[1] == 0


def leaves_centre(scene: Scene) -> bool | None:
    return moves_piece(scene) and scene.origin % 8 in (3, 4) and scene.square % 8 not in (3, 4)


def bishop_pair(scene: Scene) -> bool:
    bishops = scene.board.pieces_mask(chess.BISHOP, scene.colour)
    return bool(bishops & chess.BB_LIGHT_SQUARES and bishops & chess.BB_DARK_SQUARES)


def _lead(scene: Scene) -> int:
    board = scene.board
    own = board.occupied_co[scene.colour]
    kinds = (board.pawns, board.knights, board.bishops, board.rooks, board.queens, board.kings)
    pairs = zip(WORTH.values(), kinds, strict=True)
    return sum([worth * ((kind & own).bit_count() - (kind & ~own).bit_count()) for worth, kind in pairs])


def level(scene: Scene) -> bool:
    return _lead(scene) == 0


def leads(scene: Scene) -> bool:
    lead = _lead(scene) * (-1 if re.search("down|behind", scene.words) else 1)
    return lead > 0 and _number(scene.words) in (None, lead)


def opposition(scene: Scene) -> bool:
    kings = [_file_rank(square, chess.WHITE) for square in chess.SquareSet(scene.board.kings)]
    files, ranks = (abs(one - other) for one, other in zip(*kings, strict=True))
    # Direct, diagonal or distant: an odd number of squares between the kings, along a line.
    facing = files % 2 == ranks % 2 == 0 and (files == ranks or not files or not ranks)
    return facing and scene.board.turn != scene.colour


def _key_squares(board: chess.Board, pawn: chess.Square) -> chess.SquareSet:
    colour = board.color_at(pawn) == chess.WHITE
    file, rank = _file_rank(pawn, colour)

    def is_key(square: chess.Square) -> bool:
        aside = abs(_file_rank(square, colour)[0] - file)
        ahead = _file_rank(square, colour)[1] - rank
        if file in (0, 7):
            return aside == 1 and rank + ahead >= 6
        return aside <= 1 and square != pawn and ahead in {6: (0, 1), 5: (1, 2), 4: (1, 2)}.get(rank, (2,))

    return chess.SquareSet(filter(is_key, chess.SQUARES))


def on_key_square(scene: Scene) -> bool:
    pawns = scene.named(0) & scene.board.pieces(chess.PAWN, scene.colour)
    return any(scene.square in _key_squares(scene.board, pawn) for pawn in pawns)


def key_squares_are(scene: Scene) -> bool:
    listed = chess.SquareSet(square for item in scene.objects[1:] for square in item.squares)
    return any(_key_squares(scene.board, pawn) == listed for pawn in scene.named(0) & scene.board.pawns)


def _catches(king: chess.Square, pawn: chess.Square, owner: chess.Color, *, head_start: int = 0) -> bool:
    file, rank = _file_rank(pawn, owner)
    king_file, king_rank = _file_rank(king, owner)
    steps = 7 - max(rank, 2) + head_start
    return abs(king_file - file) <= steps and 7 - king_rank <= steps


def in_square(scene: Scene) -> bool:
    king = scene.board.king(scene.colour) or 0
    owner = not scene.colour
    return any(
        _catches(king, pawn, owner) != scene.words.startswith("out")
        and not (scene.move and "into" in scene.words and _catches(scene.origin, pawn, owner))
        for pawn in scene.named(0) & scene.board.pieces(chess.PAWN, owner)
    )


def outruns(scene: Scene) -> bool:
    kings = scene.named(0) & scene.board.pieces(chess.KING, not scene.colour)
    head_start = int(scene.board.turn != scene.colour)
    beaten = (not _catches(king, scene.square, scene.colour, head_start=head_start) for king in kings)
    return _is_passed(scene.board, scene.square) and any(beaten)


def in_front(scene: Scene) -> bool:
    for other in scene.named(0):
        owner = scene.board.color_at(other) == chess.WHITE
        file, rank = _file_rank(scene.square, owner)
        other_file, other_rank = _file_rank(other, owner)
        if file == other_file and rank > other_rank:
            return True
    return False


def approaches(scene: Scene) -> bool | None:
    if not scene.move:
        return None
    return any(
        chess.square_distance(scene.square, goal) < chess.square_distance(scene.origin, goal)
        for goal in scene.named(0)
    )
