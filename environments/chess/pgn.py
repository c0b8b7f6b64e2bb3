"""PGN files, split into games without reading their moves, so that a sampler can pass over most of a dump."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import chess

from lineal.environments.chess.movetext import RESULT, main_words, read_main_line, without_comments
from lineal.environments.chess.records import (
    BadRecord,
    Position,
    Record,
    Skipped,
    Unparsed,
    label,
    ordinary_board,
)

MAX_GAME_CHARS = 1_000_000
MAX_DOUBTS = 50
"""A variation that holds this many lines which look like new games was never closed."""
ORDINARY_VARIANTS = {"", "?", "standard", "chess", "classical", "normal", "from position", "fromposition"}

TAG_START = re.compile(r"\[\s*(\w+)\s*[\"“”„']")
MOVES_START = re.compile(
    r"(?:\d+\s*[.…][.…\s]*|1\s+)(?:[^\W\d]|[♔-♟])?[a-h]?x?[a-h][1-8]"  # A numbered move,
    r"|(?:[a-h]2)?[a-h][34]\s|(?:N|[bg]1)[acfh]3\s"  # or one of White's twenty first moves.
)
_TAG = re.compile(r"\[\s*(\w+)\s*[\"“”„']((?:\\.|[^\\]){0,4096}?\\?)[\"“”']\s*\]\s*")
_FIRST_MOVE = re.compile(r"1\s*\.(?!\s*\.)")
_ENDS_WITH_RESULT = re.compile(rf"(?<![^\s}})]){RESULT}$")
_JOINED_GAME = re.compile(rf'({RESULT})\s*(?=\[Event ")')


@dataclass(slots=True)
class _Game:
    line: int = 0
    number: int = 0
    size: int = 0
    doubts: int = 0
    tags: list[str] = field(default_factory=list)
    moves: list[str] = field(default_factory=list)

    def ends_before_tag(self, tag: str) -> bool:
        """A game may have no moves, and ChessBase leaves empty lines between the tags of one game."""
        name = tag.partition(" ")[0] + " "
        return bool(self.moves) or any(known.startswith(name) for known in self.tags[:64])

    def ends_before_moves(self, line: str, after_gap: bool) -> bool:
        """Whether a game without tags starts here."""
        if not (_FIRST_MOVE.match(line) or _ENDS_WITH_RESULT.search(self.moves[-1][-9:])):
            return False
        words, left_open = main_words("\n".join(self.moves))
        self.doubts += 1
        return self.doubts > MAX_DOUBTS or (bool(words) and (after_gap or not left_open))

    def parse(self) -> list[Record | Skipped]:
        where = f"game {self.number}, line {self.line}"
        try:
            if self.size > MAX_GAME_CHARS:
                raise BadRecord(f"the game is longer than {MAX_GAME_CHARS:,} characters")
            tags = _read_tags(self.tags)
            board = _start(tags)
            moves, cut = read_main_line(board, "\n".join(self.moves))
            if not moves and (cut or "fen" not in tags):
                raise BadRecord(cut or "the game has no moves")
        except BadRecord as fault:
            return [Skipped(where, str(fault))]
        positions = [Position(board.fen(), 0)]
        for move in moves:
            board.push(move)
            positions.append(Position(board.fen(), len(positions)))
        record = Record(
            "games", _url(tags) or str(self.number), self.number, where, _title(tags), (*positions,)
        )
        return [record, Skipped(where, f"cut after ply {len(moves)}: {cut}")] if cut else [record]


def scan_games(lines: Iterable[str]) -> Iterator[Unparsed | Skipped]:
    number = 0
    for game in _split(lines):
        text = "" if game.tags else without_comments("\n".join(game.moves)).strip()
        if game.tags or MOVES_START.match(text):
            number = game.number = number + 1
            yield game.parse
        elif text.strip("\x1a"):
            yield Skipped(f"line {game.line}", f"not a game: {label(text, 40)!r}")


def _split(lines: Iterable[str]) -> Iterator[_Game]:
    game, in_comment, after_gap = _Game(), False, False
    for number, line in _pieces(lines):
        if not line or (line[0] == "%" and not in_comment):
            after_gap = True
            continue
        # A comment that is never closed must not swallow the games after it.
        starts_game = line.startswith('[Event "')
        is_tag = starts_game or (line[0] == "[" and not in_comment and _is_tag(line, game))
        if is_tag:
            in_comment = False
            ends = bool(game.moves or after_gap or starts_game) and game.ends_before_tag(line)
        else:
            ends = bool(game.moves) and not in_comment and game.ends_before_moves(line, after_gap)
            in_comment = _ends_in_comment(line, in_comment)
        if ends:
            yield game
            game = _Game()
        game.line, after_gap = game.line or number, False
        game.size += len(line)
        if game.size <= MAX_GAME_CHARS:
            (game.tags if is_tag else game.moves).append(line)
        elif not is_tag:
            game.moves = ["…"]
    yield game


def _is_tag(line: str, game: _Game) -> bool:
    """Well formed or not: a FEN tag that passed for movetext would leave its game on the wrong board."""
    return not game.moves or bool(re.match(r"\[\s*[A-Za-z]\w+[\s\"]", line))


def _pieces(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Numbered lines, broken again where pasting or joining files has lost a line break."""
    for number, line in enumerate(lines, 1):
        line = line.strip()
        if line.find("[", 1) < 0 and (line[:1] != "[" or line[-1] == "]"):
            yield number, line
            continue
        for piece in _JOINED_GAME.sub("\\1\n", line).split("\n") if '[Event "' in line else [line]:
            end = 0
            while tag := _TAG.match(piece, end):
                yield number, tag[0]
                end = tag.end()
            if piece[end:]:
                yield number, piece[end:]


def _ends_in_comment(line: str, in_comment: bool) -> bool:
    if ";" in line:
        return "{" in without_comments("{" + line if in_comment else line)
    opened, closed = line.rfind("{"), line.rfind("}")
    return in_comment if opened == closed else opened > closed


def _read_tags(lines: list[str]) -> dict[str, str]:
    tags = {}
    for line in lines:
        if tag := _TAG.match(line):
            tags[tag[1].lower()] = re.sub(r'\\(["\\])', r"\1", tag[2]).strip()
        elif re.match(r"\[\s*(FEN|Variant)\b", line, re.IGNORECASE):
            raise BadRecord(f'the tag {label(line, 120)} is not of the form [Name "value"]')
    return tags


def _start(tags: dict[str, str]) -> chess.Board:
    if (variant := tags.get("variant", "")).lower() not in ORDINARY_VARIANTS:
        if re.search(r"fisc?he?r|960", variant, re.IGNORECASE):
            variant = "Chess960"
        raise BadRecord(f"the variant {label(variant, 40)} is not ordinary chess")
    if tags.get("fen") in ("", "?"):
        del tags["fen"]
    return ordinary_board(tags["fen"]) if "fen" in tags else chess.Board()


def _url(tags: dict[str, str]) -> str:
    """Lichess has a game's address in Site, and Chess.com in Link. A site's bare address names no game."""
    values = (tags.get(name, "") for name in ("link", "gameurl", "chapterurl", "site"))
    return next((label(value) for value in values if re.match(r"https?://[^/]+/.", value)), "")


def _title(tags: dict[str, str]) -> str:
    white, black, event = (tags.get(name) or "?" for name in ("white", "black", "event"))
    if white == black == "?":
        return "" if event == "?" else label(event)
    return label(f"{white} - {black}")
