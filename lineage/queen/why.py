"""Where a training example came from, or why a root gave none. Everything is read from stored rows."""

from dataclasses import dataclass, fields
from typing import Any
from uuid import UUID

import chess
from sqlalchemy import Connection, Row

from lineal.db.queen.chains import StoredRoot, read_chains
from lineal.db.queen.decisions import Values
from lineal.db.queen.provenance import checkpoint_summary, get_root, opening_sample, root_of, sample_source
from lineal.db.rounds import rounds_left
from lineal.lineage.queen.readings import ForkedLines, Written, san, score, two_lines, written
from lineal.methods.errors import InputError
from lineal.methods.queen.needs import move_score
from lineal.methods.queen.scores import Line, Score
from lineal.methods.queen.tokens import readable
from lineal.workspace.database import has_database, reading


@dataclass(frozen=True)
class CheckpointSummary:
    id: int
    label: str
    round_id: int
    content_hash: str
    mlflow_run_id: str | None
    mlflow_version: str | None


@dataclass(frozen=True)
class StoredCall:
    id: int
    model: str
    messages: list[list[str]]
    """The prompt, as [role, content] pairs."""
    reply: str
    reasoning: str
    rejection: str | None


@dataclass(frozen=True)
class Candidate:
    """One of a root's candidate moves, with the position that it leads to."""

    id: int
    move: str
    san: str
    origin: str
    fen: str
    score: Score
    """The engine's score, from which `loss` follows. It and `stated` are for the root's side to move."""
    loss: float
    """The move's loss in win rate, for that side. `reply_loss` is for the other side."""
    text: Written | None
    """The explanation of the position after the move. None if the game is over."""
    stated: Score | None
    """The evaluation in that text, or the game's result."""
    reply: str | None
    """The best move in that text, in SAN, if it is legal."""
    reply_loss: float | None
    chosen: bool
    became_root_id: int | None


@dataclass(frozen=True)
class Merged:
    id: int
    merger: str
    kept: bool
    text: Written | None
    lines: ForkedLines | None
    call: StoredCall | None


@dataclass(frozen=True)
class Link:
    """One root of a sampled position's chain, and the move by which it recursed, if it did."""

    root_id: int
    depth: int
    fen: str
    outcome: str
    reason: str
    move: str | None
    san: str | None


@dataclass(frozen=True)
class SampleSource:
    kind: str
    name: str
    sha256: str
    path: str | None
    is_file: bool
    record_id: str | None
    place: str | None
    title: str | None
    ply: int | None
    game_id: int | None
    fen: str


@dataclass(frozen=True)
class FalseClaim:
    kind: str
    sentence: str
    reason: str


@dataclass(frozen=True)
class Derivation:
    """Everything that is stored about how one root became a training example, or was dropped."""

    example_id: int | None
    root_id: int
    experiment: str
    round_id: int
    round_number: int
    left_behind: str | None
    """Why the experiment's head is not built on this round: rolled back, gated or abandoned."""
    prefect_flow_run_id: UUID | None
    fen: str
    depth: int
    outcome: str
    reason: str
    example: Written | None
    trained_into: CheckpointSummary | None
    """The checkpoint that trained on it. None for a dropped root, and while the round is unfinished."""
    generated_by: str
    """A checkpoint's label, or the teacher."""
    writer: CheckpointSummary | None
    text: Written | None
    """The writer's own explanation of the root."""
    call: StoredCall | None
    """The call to the teacher, if that is a chat model."""
    engine: str | None
    score: Score
    engine_move: str
    """The engine's best move, in SAN."""
    expert_moves: list[str]
    """The expert's likeliest moves in SAN, if the teacher followed it."""
    merge: Merged | None
    children: list[Candidate]
    recursion: list[Link]
    """The whole chain, from the sampled position on. This root is at place `depth`."""
    source: SampleSource
    claims: int
    false_claims: list[FalseClaim]
    game_began_at: SampleSource | None
    """If the source is the checkpoint's own game, the source of the position from which that was played."""


def _checkpoint(connection: Connection, key: int | None) -> CheckpointSummary | None:
    return CheckpointSummary(*checkpoint_summary(connection, key)) if key else None


def _call(row: Values | None) -> StoredCall | None:
    return StoredCall(*(row[field.name] for field in fields(StoredCall))) if row else None


def _candidate(root: Row[Any], row: Values, chosen_id: int | None, became: dict[int, int]) -> Candidate:
    best = Line(Score(root.cp, root.mate), (root.engine_move,))
    stated = score(row["stated_cp"], row["stated_mate"])
    return Candidate(
        id=row["id"],
        move=row["move"],
        san=row["san"],
        origin=row["origin"],
        fen=row["fen"],
        score=move_score(best, chess.Move.from_uci(row["move"]), Score(row["cp"], row["mate"])),
        loss=row["loss"],
        text=written(row["text"], row["fen"]),
        stated=stated and stated.backed_up(),
        reply=row["reply"] and san(row["fen"], row["reply"]),
        reply_loss=row["reply_loss"],
        chosen=row["id"] == chosen_id,
        became_root_id=became.get(row["id"]),
    )


def _merged(root: Row[Any], row: Values, call: Values | None) -> Merged:
    text = row["text"]
    rates = (row["merged_win_rate"], row["original_win_rate"])
    lines = two_lines(root.fen, text, root.text or "", row["fork_ply"], rates) if text else None
    return Merged(row["id"], root.merger, row["kept"], written(text, root.fen), lines, _call(call))


def _link(root: StoredRoot, became: dict[int, int]) -> Link:
    row = root.row
    child = next((child for child in root.children.values() if child["id"] in became), {})
    return Link(
        row["id"],
        row["depth"],
        row["fen"],
        row["outcome"],
        row["reason"],
        child.get("move"),
        child.get("san"),
    )


def _false_claim(fen: str, row: Values) -> FalseClaim:
    board = chess.Board(fen)
    pov = board.turn
    for move in row["moves"].split():
        board.push(chess.Move.from_uci(move))
    return FalseClaim(row["kind"], readable(row["sentence"], board, pov), row["reason"])


def _game_began_at(connection: Connection, source: SampleSource) -> SampleSource | None:
    sample_id = opening_sample(connection, source.game_id) if source.game_id else None
    return SampleSource(*sample_source(connection, sample_id)) if sample_id else None


def derivation(connection: Connection, root_id: int) -> Derivation:
    root = get_root(connection, root_id)
    [chain] = read_chains(connection, [root.sample_id])
    stored = chain.roots[root.depth]
    became = {later.row["from_child_id"]: later.row["id"] for later in chain.roots.values()}
    chosen_id = stored.merge["chosen_child_id"] if stored.merge else None
    writer = _checkpoint(connection, root.writer_id)
    source = SampleSource(*sample_source(connection, root.sample_id))
    return Derivation(
        example_id=root.example_id,
        root_id=root_id,
        experiment=root.experiment,
        round_id=root.round_id,
        round_number=root.number,
        left_behind=rounds_left(connection).get(root.round_id),
        prefect_flow_run_id=root.prefect_flow_run_id,
        fen=root.fen,
        depth=root.depth,
        outcome=root.outcome,
        reason=root.reason,
        example=Written(root.example, root.readable) if root.example_id else None,
        trained_into=_checkpoint(connection, root.student_id if root.example_id else None),
        generated_by=writer.label if writer else f"teacher: {root.teacher}",
        writer=writer,
        text=written(root.text, root.fen),
        call=None if stored.merge else _call(stored.call),
        engine=root.engine,
        score=Score(root.cp, root.mate),
        engine_move=san(root.fen, root.engine_move),
        expert_moves=[san(root.fen, move) for move in (root.expert_moves or "").split()],
        merge=_merged(root, stored.merge, stored.call) if stored.merge else None,
        children=[_candidate(root, row, chosen_id, became) for _, row in sorted(stored.children.items())],
        recursion=[_link(each, became) for _, each in sorted(chain.roots.items())],
        source=source,
        claims=len(stored.claims),
        false_claims=[
            _false_claim(root.fen, row) for _, row in sorted(stored.claims.items()) if not row["holds"]
        ],
        game_began_at=_game_began_at(connection, source),
    )


def why(example_id: int | None = None, *, root_id: int | None = None) -> Derivation:
    """Traces a training example, or any root, kept or dropped, back to the input that it came from."""
    if (example_id is None) == (root_id is None):
        raise InputError("Give either an example's id or a root's: `lineal why 12`, `lineal why --root 34`.")
    if not has_database():
        raise InputError("This workspace is empty. `lineal run queen-smoke` makes some examples.")
    with reading() as connection:
        return derivation(
            connection, root_id if root_id is not None else root_of(connection, example_id or 0)
        )
