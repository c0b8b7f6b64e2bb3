"""Reads the replies of a language model as teacher, merger or judge, or says why a reply is rejected."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import chess

from lineal.methods.queen.boards import Position, as_position
from lineal.methods.queen.explanation import CANDIDATES, FIELDS, Explanation, parse_evaluation
from lineal.methods.queen.notation import WRITTEN_MOVE, Allowed, BadMove, read_sans, tokenised
from lineal.methods.queen.passages import parse_passages, passage_board
from lineal.methods.queen.positions import after
from lineal.methods.queen.scores import Score
from lineal.methods.queen.tokens import (
    MOVE,
    TOKEN,
    Trail,
    place_move,
    read_line,
    read_move,
    write_line,
    write_move,
)

MAX_REPLY = 20_000
"""The most characters in a reply, not counting the model's thinking. A longer reply is rejected unread."""

Reason = Literal["unreadable", "illegal_move", "invented_move", "wrong_best_move"]

_NAMES = "|".join(field.replace("_", "[_ ]") for field in FIELDS)
_FIELD = re.compile(rf"(?im:^ ?({_NAMES}) ?(?::|$))|\b({_NAMES}) ?:")
_PLAIN = str.maketrans(
    {
        **dict(zip("♔♕♖♗♘♚♛♜♝♞", "KQRBN" * 2, strict=True)),
        **dict.fromkeys("♙♟*`\\", ""),
        "…": "...",
        "’": "'",
        "−": "-",
        "–": "-",
        "×": "x",
        "\t": " ",
    }
)
_BETWEEN_MOVES = re.compile(r"(?:[\s,;/]|\b(?:and|or)\b|e\.p\.|->|→)*")


@dataclass(frozen=True, slots=True)
class Rejection:
    reason: Reason
    detail: str


class Judgement(NamedTuple):
    """A judge's scores, each from 1 to 5."""

    structure: int
    concepts: int
    fluency: int


def _plain(reply: str) -> str:
    """The reply without markdown, figurines or unprintable characters."""
    text = reply.translate(_PLAIN)
    text = "".join(char if char.isprintable() or char == "\n" else " " * char.isspace() for char in text)
    text = re.sub(r"\b0-0(-0)?\b", lambda match: match[0].replace("0", "O"), re.sub(" +", " ", text))
    text = re.sub(rf"(?im)^ ?(?:(?:#+|>|[-•]) |-{{3,}}$|[0-9][.)] (?=(?:{_NAMES})))+", "", text)
    return re.sub(r"(?<![^\W_])_+|_+(?![^\W_])", "", text)


def _leading_moves(text: str) -> list[str]:
    """The moves with which a field starts. Comments in brackets and after the moves are skipped."""
    text = re.sub(r"\([^()]*\)|\{[^{}]*\}|[\[\]\"]|^ ?[0-9]\)", " ", text)
    sans = []
    place = 0
    while (gap := _BETWEEN_MOVES.match(text, place)) and (move := WRITTEN_MOVE.match(text, gap.end())):
        sans.append(move["san"])
        place = move.end()
    return sans


def _evaluation(text: str, turn: chess.Color) -> Score | None:
    text = re.sub(r"^(?:about|around|roughly|approximately|[≈~=]) ?", "", text, flags=re.IGNORECASE)
    if mate := re.match(r"([+-]?)[#M]([+-]?)([1-9][0-9]{0,2})\b", text):
        score = Score(mate=int(mate[3]) * (-1 if "-" in mate[1] + mate[2] else 1))
    elif centipawns := re.match(r"([+-]?[0-9]{1,5}) ?(?:cp|centipawns)\b", text):
        score = Score(cp=int(centipawns[1]))
    elif (parsed := parse_evaluation(text)) is not None:
        score = parsed
    else:
        return None
    if re.match(rf"[^(,;]*[0-9](?: pawns?| cp)? for {chess.COLOR_NAMES[not turn]}\b", text, re.IGNORECASE):
        return Score(cp=-score.cp) if score.cp is not None else Score(mate=-(score.mate or 0))
    return score


def _fields(reply: str) -> dict[str, str]:
    parts = _FIELD.split(_plain(reply))
    fields: dict[str, str] = {}
    for at_line_start, elsewhere, value in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        fields.setdefault((at_line_start or elsewhere).upper().replace(" ", "_"), value.strip())
    return fields


def read_reply(board: chess.Board, reply: str, allowed: Allowed | None = None) -> Explanation | Rejection:
    """Converts a reply in ordinary notation to an explanation in tokens, all of whose moves are legal."""
    if len(reply := reply.rpartition("</think>")[2]) > MAX_REPLY:
        return Rejection("unreadable", f"The reply is longer than {MAX_REPLY} characters.")
    fields = _fields(reply)
    if missing := [name for name in FIELDS if name not in fields]:
        return Rejection("unreadable", f"The reply has no {missing[0]}.")
    if TOKEN.search(fields["ANALYSIS"]):
        return Rejection("unreadable", "The reply uses the model's own tokens, not ordinary notation.")
    evaluation = _evaluation(fields["EVALUATION"], board.turn)
    if evaluation is None:
        return Rejection("unreadable", "EVALUATION is neither a number of pawns nor a mate.")
    sans = {
        "BEST_MOVE": _leading_moves(fields["BEST_MOVE"])[:1],
        "CRITICAL_LINE": _leading_moves(fields["CRITICAL_LINE"]),
        "PROMISING_MOVES": [
            san for row in fields["PROMISING_MOVES"].splitlines() for san in _leading_moves(row)
        ],
    }
    if (empty := [name for name in sans if not sans[name]]) and any(board.legal_moves):
        return Rejection("unreadable", f"{empty[0]} does not start with a move.")
    return _explanation(board.copy(stack=False), fields["ANALYSIS"], sans, evaluation, allowed)


def _explanation(
    board: chess.Board, analysis: str, sans: dict[str, list[str]], evaluation: Score, allowed: Allowed | None
) -> Explanation | Rejection:
    def written(line: list[str]) -> tuple[str, ...]:
        return write_line(board, read_sans(board, line, allowed).move_stack, board.turn)

    try:
        field = "BEST_MOVE"
        best = written(sans[field])
        field = "CRITICAL_LINE"
        line = written(sans[field])
        field = "PROMISING_MOVES"
        promising = dict.fromkeys(written([san])[0] for san in sans[field])
        field = "ANALYSIS"
        analysis = tokenised(analysis, board, allowed)
    except BadMove as error:
        if error.legal:
            return Rejection("invented_move", f"{field} has {error.written}, which no child gave there.")
        return Rejection("illegal_move", f"{field} has {error.written}, which is not legal there.")
    if line[:1] != best:
        return Rejection("wrong_best_move", "CRITICAL_LINE does not start with BEST_MOVE.")
    return Explanation(analysis, best[0] if best else None, line, tuple(promising)[:CANDIDATES], evaluation)


def child_line(child: chess.Board, explanation: Explanation) -> list[chess.Move]:
    """A child's line as far as it is legal, or its best move if it has no line."""
    return read_line(child, explanation.line or [explanation.best_move or ""], child.turn)


def _given_moves(child: Position, explanation: Explanation) -> set[tuple[str, chess.Move]]:
    """Every legal move that an explanation names, each with the EPD of the position where it is played."""
    lines = [child_line(child, explanation)]
    given = set()
    for written in (explanation.best_move, *explanation.promising):
        if named := read_move(child, written, child.turn):
            given.add((_epd(child), named))
    for passage in parse_passages(explanation.analysis):
        if (position := passage_board(child, passage)) is None:
            continue
        lines.append(position.move_stack)
        trail = Trail(position)
        text = " ".join(passage.sentences)
        end = -2
        for match in MOVE.finditer(text):
            continues = end >= 0 and not text[end : match.start()].strip()
            if placed := place_move(trail, match[0], child.turn, continues=continues):
                given.add((_epd(placed[0]), placed[1]))
            end = match.end()
    for line in lines:
        position = child
        for move in line:
            given.add((_epd(position), move))
            position = position.after(move.uci())
    return given


def _epd(board: chess.Board) -> str:
    return as_position(board).known_fen().rsplit(" ", 2)[0]


def read_merge(
    board: chess.Board, children: Mapping[chess.Move, Explanation], best: chess.Move, reply: str
) -> Explanation | Rejection:
    """Reads a merger's reply. It is rejected if it adds a move, or departs from the best child's line.

    Each child's explanation is given from that child's own side to move. If the best child has an evaluation,
    the result takes that one, backed up to the root, whatever the reply says.
    """
    given = {(_epd(board), move) for move in children}
    for move, explanation in children.items():
        given |= _given_moves(Position(after(board, move)), explanation)
    merged = read_reply(board, reply, lambda position, move: (_epd(position), move) in given)
    if isinstance(merged, Rejection):
        return merged
    if merged.best_move != write_move(board, best, board.turn):
        return Rejection("wrong_best_move", f"BEST_MOVE is not {board.san(best)}, whose child is best.")
    line = write_line(board, [best, *child_line(after(board, best), children[best])], board.turn)
    if merged.line != line[: len(merged.line)]:
        return Rejection("invented_move", "CRITICAL_LINE departs from the best child's line.")
    evaluation = children[best].evaluation
    return replace(merged, evaluation=evaluation.backed_up()) if evaluation else merged


def read_judgement(reply: str) -> Judgement | Rejection:
    """Takes the last score given for each criterion, since a judge reasons before it scores."""
    if len(reply := reply.rpartition("</think>")[2]) > MAX_REPLY:
        return Rejection("unreadable", f"The reply is longer than {MAX_REPLY} characters.")
    text = _plain(reply)
    scores = []
    for name in Judgement._fields:
        pattern = rf"\b{name}(?: score)?\"? ?[:=|] ?\"?(-?[0-9]+(?:[.,-][0-9]+)?(?: ?(?:/|out of) ?[0-9]+)?)"
        found = re.findall(pattern, text, re.IGNORECASE)
        if not found or not re.fullmatch(r"[1-5](?:\.0)?(?: ?(?:/|out of) ?5)?", found[-1]):
            return Rejection("unreadable", f"The reply has no whole score from 1 to 5 for {name}.")
        scores.append(int(found[-1][0]))
    return Judgement(*scores)
