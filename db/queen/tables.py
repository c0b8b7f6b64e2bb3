"""Queen's tables. Scores are raw, and for the side to move. Texts are in tokens, unless called readable."""

from typing import Any

from sqlalchemy import (
    ARRAY,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    SmallInteger,
    Table,
    Text,
    UniqueConstraint,
    text,
)

from lineal.db import chat_calls as _chat_calls  # noqa: F401 (foreign keys point there)
from lineal.db import tables as _shared  # noqa: F401 (foreign keys point there)
from lineal.db.schema import (
    ON_HEAD_BRANCH,
    SOURCE_HASH,
    identity,
    link,
    metadata,
    one_of,
    optional,
    required,
    view,
)
from lineal.methods.queen.decisions import OUTCOMES


def _score(whose: str, prefix: str = "") -> tuple[Column[Any], Column[Any]]:
    return (
        optional(f"{prefix}cp", Integer, f"{whose}, in centipawns."),
        optional(
            f"{prefix}mate", Integer, "Or in moves to mate: 0 or less when the side to move gets mated."
        ),
    )


def _one_score() -> CheckConstraint:
    return CheckConstraint("(cp IS NULL) <> (mate IS NULL)", name="score")


engines = Table(
    "engines",
    metadata,
    identity(),
    required("identity", Text, "The hash of its program and options, as in components.", unique=True),
    required("name", Text, "What it calls itself."),
    comment="A chess engine, pinned by content.",
)

engine_lines = Table(
    "engine_lines",
    metadata,
    required(
        "position", Text, "The FEN without its move number. The halfmove clock matters.", primary_key=True
    ),
    required("nodes", Integer, "The limit, for each line.", primary_key=True),
    required("lines", SmallInteger, "How many lines were asked for.", primary_key=True),
    link("engine_id", "engines", "The engine.", primary_key=True),
    required("rank", SmallInteger, "0 for the best line.", primary_key=True),
    *_score("The line's score"),
    required("moves", Text, "The line, in UCI notation with spaces."),
    _one_score(),
    comment="Every engine result, stored once and reused by all rounds and experiments.",
)

games = Table(
    "games",
    metadata,
    identity(),
    link("round_id", "rounds", "The round that sampled from it, or whose checkpoint was rated."),
    required("purpose", Text, "sampling, or the suite of a rating."),
    required("number", Integer, "Its number among those."),
    link("checkpoint_id", "checkpoints", "The player."),
    required("opponent", Text, "The engine's name on the ladder."),
    required("player_is_white", Boolean, "The checkpoint's colour."),
    required("start_fen", Text, "The first position."),
    required("moves", ARRAY(Text), "In UCI notation."),
    required(
        "origins", ARRAY(Text), "Who chose each move, and for the checkpoint how: best_move, or a fallback."
    ),
    required("result", Text, "1-0, 0-1 or 1/2-1/2."),
    required("termination", Text, "Why it ended."),
    UniqueConstraint("round_id", "purpose", "number"),
    comment="A checkpoint's game against an engine.",
)

samples = Table(
    "samples",
    metadata,
    identity(),
    link("round_id", "rounds", "The round that drew it."),
    required("purpose", Text, "held_out, expert, curriculum, or roots (for the teacher or for mining)."),
    required("number", Integer, "Its place among those, from 0 and without gaps."),
    required("fen", Text, "The position."),
    required("position_key", Text, "One EPD for it, its colour-swapped twin and their mirror images."),
    link("source_id", "sources", "The file or generator."),
    optional("record_id", Text, "The puzzle's id, or the game's address or number."),
    optional("place", Text, "Where in the file, such as 'game 12' or 'line 40'."),
    optional("title", Text, "The players, or the puzzle's themes."),
    optional("ply", Integer, "Half-moves into the game."),
    link("game_id", "games", "The checkpoint's own game that it is from.", nullable=True, index=True),
    UniqueConstraint("round_id", "purpose", "number"),
    Index(None, "record_id", postgresql_using="hash"),  # Unlike a B-tree, it takes a tag of any length.
    Index(  # Finds a game by the last part of its address.
        "samples_address_end_idx",
        text("split_part(record_id, '/', -1)"),
        postgresql_using="hash",
        postgresql_where=text("record_id LIKE 'http%'"),
    ),
    Index(None, "round_id", "purpose", "source_id", postgresql_include=["id"]),
    one_of("purpose", "held_out", "expert", "curriculum", "roots"),
    comment="A position drawn from a source, and its place there.",
)

roots = Table(
    "roots",
    metadata,
    identity(),
    link("round_id", "rounds", "The round."),
    link("sample_id", "samples", "The sampled position that it is, or that it descends from by recursion."),
    required("depth", SmallInteger, "Recursions from that position."),
    link(
        "from_child_id",
        "children",
        "The child that it was before it became a root.",
        nullable=True,
        cycle=True,
        index=True,
    ),
    required("fen", Text, "The position."),
    optional("text", Text, "The model's raw explanation, or in round 0 the teacher's."),
    *_score("The engine's score"),
    required("engine_move", Text, "The engine's best move, in UCI notation."),
    required("outcome", Text, " ".join(f"{name}: {meaning}" for name, meaning in OUTCOMES.items())),
    required("reason", Text, "The figures behind the outcome, in words."),
    link("call_id", "chat_calls", "The teacher's call.", nullable=True, index=True),
    optional(
        "expert_moves", Text, "The expert's likeliest moves in UCI notation, if the teacher followed it."
    ),
    UniqueConstraint("sample_id", "depth"),
    Index(  # The funnel then reads none of the texts, nor does a list that is filtered or sorted.
        "roots_listing_idx",
        *("round_id", "outcome", "id"),
        postgresql_include=["sample_id", "depth", "cp", "mate"],
    ),
    Index("roots_placement_idx", text("split_part(fen, ' ', 1)")),
    one_of("outcome", *OUTCOMES),
    _one_score(),
    CheckConstraint("(depth = 0) = (from_child_id IS NULL)", name="recursion"),
    comment="A position that a round tried to turn into an example, and what became of it.",
)

children = Table(
    "children",
    metadata,
    identity(),
    link("root_id", "roots", "The root."),
    required("place", SmallInteger, "Its place among the candidates, from 0."),
    required("move", Text, "The candidate, in UCI notation."),
    required("san", Text, "The same in SAN."),
    required(
        "origin",
        Text,
        "model, injected (all the model's were mistakes) or filled (one was illegal or missing).",
    ),
    required("fen", Text, "The position after it."),
    *_score("The engine's score there, held to the root's search from version 2 of the rules"),
    required("loss", Double, "The win rate that the candidate loses against the engine's best."),
    optional("text", Text, "The model's raw explanation of it; none if the game is over."),
    *_score("The evaluation in that text, or the game's result", "stated_"),
    optional("reply", Text, "The best move in that text, in UCI notation, if it is legal."),
    optional("reply_loss", Double, "The win rate that this loses; 1 if it is illegal or missing."),
    UniqueConstraint("root_id", "place"),
    one_of("origin", "model", "injected", "filled"),
    _one_score(),
    comment="A candidate move of a root, and the model's explanation of the position after it.",
)

merges = Table(
    "merges",
    metadata,
    identity(),
    link("root_id", "roots", "The root, which also has the reason for the verdict.", unique=True),
    link("chosen_child_id", "children", "The child that its best move leads to.", index=True),
    optional("text", Text, "The merged explanation; none if the merger's reply was rejected."),
    link("call_id", "chat_calls", "A chat merger's prompt and reply.", nullable=True, index=True),
    required("kept", Boolean, "The verdict."),
    optional("fork_ply", SmallInteger, "The first difference from the root's own line, from 0."),
    optional("merged_move", Text, "The merged line's move there, in UCI notation."),
    optional("original_move", Text, "The root's own move there; none if it is illegal."),
    optional("merged_win_rate", Double, "After the merged move, for the side that plays it."),
    optional("original_win_rate", Double, "After the root's own."),
    comment="The children's explanations merged into one of their root, kept or not.",
)

claims = Table(
    "claims",
    metadata,
    link("root_id", "roots", "The root whose merged or taught explanation makes it.", primary_key=True),
    required("number", SmallInteger, "Its place in that text.", primary_key=True),
    required("kind", Text, "What it is about, such as piece, pin or fork."),
    required("sentence", Text, "The sentence that makes it."),
    required("moves", Text, "The moves from the root to the position that it is about."),
    required("holds", Boolean, "Whether it is true of that board."),
    required("reason", Text, "Why not."),
    comment="The fact check: a claim in an explanation's prose, checked against the board.",
)

examples = Table(
    "examples",
    metadata,
    identity(),
    link("round_id", "rounds", "The round that trains on it.", index=True),
    link("root_id", "roots", "Its root.", unique=True),
    link("merge_id", "merges", "Its merge; none for a teacher's example.", nullable=True, index=True),
    required("fen", Text, "The position."),
    required("position_key", Text, "As in samples."),
    required("text", Text, "What the model is trained to write."),
    required("readable", Text, "The same in ordinary notation."),
    comment="A training example.",
)

question_sets = Table(
    "question_sets",
    metadata,
    link("training_run_id", "training_runs", "The stage's training run.", primary_key=True),
    required("stage", SmallInteger, "1 to 4."),
    required("generator_version", Integer, "The version of the code that asks them."),
    required("seed", BigInteger, "With a question's number, it decides the question."),
    required(
        "questions", BigInteger, "How many. Question n is about curriculum sample n modulo the positions."
    ),
    comment="A curriculum stage's questions, stored as what is needed to ask them again.",
)

answers = Table(
    "answers",
    metadata,
    link("round_id", "rounds", "The round whose checkpoint wrote it.", primary_key=True),
    required("suite", Text, "The hash of the positions and settings, as in measurements.", primary_key=True),
    required("fen", Text, "The position, which is the item in measurements.", primary_key=True),
    required("position_key", Text, "As in samples."),
    required("text", Text, "The raw explanation."),
    link("judge_call_id", "chat_calls", "The judge's prompt and reply.", nullable=True, index=True),
    comment="A checkpoint's explanation of an evaluation position.",
)

view(
    "example_provenance",
    "One row per training example: where its position is from, who wrote it, and what it was trained into.",
    f"""
SELECT x.id AS example_id, e.name AS experiment, r.id AS round_id, r.number AS round_number, x.fen,
       o.name AS source,
       coalesce(writer.label, 'teacher: ' || (r.recipe -> 'teacher' ->> 'kind')) AS generated_by,
       student.label AS trained_into,
       o.kind AS source_kind, o.sha256 AS source_sha256, s.record_id, s.place, s.title, s.ply,
       s.fen AS sampled_fen, t.depth, x.root_id, x.merge_id, writer.id AS generated_by_id,
       student.id AS trained_into_id, x.readable,
       {ON_HEAD_BRANCH}
FROM examples x
JOIN rounds r ON r.id = x.round_id
JOIN experiments e ON e.id = r.experiment_id
JOIN roots t ON t.id = x.root_id
JOIN samples s ON s.id = t.sample_id
JOIN sources o ON o.id = s.source_id
LEFT JOIN rounds parent ON parent.id = r.parent_id
LEFT JOIN checkpoints writer ON writer.id = parent.checkpoint_id
LEFT JOIN checkpoints student ON student.id = r.checkpoint_id
""",
)

view(
    "round_funnel",
    "One row per round and outcome. The counts add up to the round's rows in roots.",
    f"""
SELECT e.name AS experiment, r.id AS round_id, r.number AS round_number, t.outcome, count(*) AS roots,
       {ON_HEAD_BRANCH}
FROM roots t JOIN rounds r ON r.id = t.round_id JOIN experiments e ON e.id = r.experiment_id
GROUP BY e.name, r.id, r.number, t.outcome
""",
)

view(
    "dropped_roots",
    "One row per root that was dropped, with the reason.",
    f"""
SELECT t.id AS root_id, e.name AS experiment, r.id AS round_id, r.number AS round_number, t.outcome, t.reason,
       t.fen, t.depth, o.name AS source, s.record_id, s.place,
       {ON_HEAD_BRANCH}
FROM roots t
JOIN rounds r ON r.id = t.round_id
JOIN experiments e ON e.id = r.experiment_id
JOIN samples s ON s.id = t.sample_id
JOIN sources o ON o.id = s.source_id
WHERE t.outcome NOT IN ('kept', 'recursed')
""",
)


source_copies = Table(
    "source_copies",
    metadata,
    required("sha256", Text, "The file's hash, as in sources.", primary_key=True, info=SOURCE_HASH),
    required("kind", Text, "games, puzzles or positions.", primary_key=True),
    required("content", LargeBinary, "Its bytes."),
    comment="A copy of a chess file of up to 32 MB, which is read if it is excluded after it has changed.",
)

source_contents = Table(
    "source_contents",
    metadata,
    required("sha256", Text, "The file's hash, as in sources.", primary_key=True, info=SOURCE_HASH),
    required("kind", Text, "games, puzzles or positions.", primary_key=True),
    required("record_id", Text, "As in samples; empty for the whole file.", primary_key=True),
    required("record_hashes", ARRAY(Text), "As in drawn_records; empty if the file has no such record."),
    required("position_keys", ARRAY(Text), "As in samples."),
    comment="What an excluded file or record holds, so that it is read only once.",
)

drawn_records = Table(
    "drawn_records",
    metadata,
    link("source_id", "sources", "The file.", primary_key=True),
    required("place", Text, "As in samples.", primary_key=True),
    required("record_hash", Text, "SHA-256 over its positions, without tags, comments or move counters."),
    comment="A game that a sample was drawn from, pinned by content.",
)

round_exclusions = Table(
    "round_exclusions",
    metadata,
    link("round_id", "rounds", "The round.", primary_key=True),
    required("position_keys", ARRAY(Text), "As in samples."),
    comment="The positions that a round's exclusions stood for. It neither drew them nor recursed into them.",
)
