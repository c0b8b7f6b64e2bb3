"""RC-OPD's tables and views: problems, chains, segments, diagnoses and spans."""

from sqlalchemy import (
    REAL,
    BigInteger,
    Boolean,
    CheckConstraint,
    Double,
    ForeignKeyConstraint,
    Integer,
    Table,
    Text,
    UniqueConstraint,
)
from sqlalchemy.dialects.postgresql import ARRAY

from lineal.db import chat_calls as _calls  # noqa: F401  The foreign keys below need these tables.
from lineal.db.policy import tables as _policy  # noqa: F401
from lineal.db.schema import ON_HEAD_BRANCH, identity, link, metadata, one_of, optional, required, view
from lineal.methods.policy.groups import SPLITS
from lineal.methods.rcopd.chains import ENDINGS, FALLBACKS
from lineal.methods.rcopd.spans import ROLES

FELL_BACK = f"c.ending IN {FALLBACKS}"
"""The chain `c` was taught as in OPSD."""


def _of_segment() -> ForeignKeyConstraint:
    return ForeignKeyConstraint(["chain_id", "place"], ["segments.chain_id", "segments.place"])


problems = Table(
    "problems",
    metadata,
    identity(),
    required("sha256", Text, "The hash of its statement, solution and answer.", unique=True),
    required(
        "key", Text, "The hash of its statement without case or spacing, which copies share.", index=True
    ),
    required("statement", Text, "What the student is asked."),
    required("solution", Text, "The reference solution; empty if a held-out problem has none."),
    required("answer", Text, "The right answer."),
    comment="A problem with a checkable answer, pinned by content.",
)

source_problems = Table(
    "source_problems",
    metadata,
    link("source_id", "sources", "The file, dataset or generator.", primary_key=True),
    required("name", Text, "The record's name there.", primary_key=True, index=True),
    link("problem_id", "problems", "The problem.", primary_key=True, index=True),
    comment="What each source of problems holds. Exclusions follow it to a problem's copies.",
)

round_problems = Table(
    "round_problems",
    metadata,
    link("round_id", "rounds", "The round.", primary_key=True),
    required("split", Text, "train, validation or test.", primary_key=True),
    link("problem_id", "problems", "The problem.", primary_key=True, index=True),
    link("source_id", "sources", "The first of the round's sources that holds it."),
    required("name", Text, "Its name there."),
    required("state", Text, "usable; or why it is left out: excluded or held_out."),
    one_of("split", *SPLITS),
    one_of("state", "usable", "excluded", "held_out"),
    comment="The problems that a round was given. One that is held out is never trained on.",
)

chains = Table(
    "chains",
    metadata,
    identity(),
    link("round_id", "rounds", "The round that sampled it."),
    required("split", Text, "train; or validation or test, for the samples of an evaluation."),
    required("batch", Integer, "The number of its update; 1 in an evaluation."),
    required("slot", Integer, "Its problem's place in that batch."),
    required("sample", Integer, "Its place among the chains of that slot."),
    link("problem_id", "problems", "Its problem.", index=True),
    link("checkpoint_id", "checkpoints", "The checkpoint that sampled it, or that its epoch started from."),
    link(
        "version_id",
        "updates",
        "The last update applied to that checkpoint before sampling.",
        nullable=True,
        index=True,
    ),
    link("update_id", "updates", "The update that it was drawn for.", nullable=True, index=True),
    link("teacher_id", "checkpoints", "The frozen teacher, which is round 0's checkpoint.", nullable=True),
    required("prompt_ids", ARRAY(Integer), "The student's prompt."),
    required("reference_ids", ARRAY(Integer), "The prompt with the reference solution; empty if held out."),
    required("context", Integer, "The most tokens that a prompt and its reply could have."),
    required("checker", Text, "What checked its answers, with its version or hash."),
    required("ending", Text, f"How it ended: {', '.join(ENDINGS)}."),
    UniqueConstraint("round_id", "split", "batch", "slot", "sample"),
    one_of("split", *SPLITS),
    one_of("ending", *ENDINGS),
    CheckConstraint("(split = 'train') = (update_id IS NOT NULL)", name="held_out"),
    comment="One attempt at a problem, with its repairs and continuations.",
)

segments = Table(
    "segments",
    metadata,
    link("chain_id", "chains", "The chain.", primary_key=True),
    required("place", Integer, "0 for the first attempt, and one more after each repair.", primary_key=True),
    required("kept_ids", ARRAY(Integer), "The reply's tokens before it: valid prefixes and repairs."),
    required("seed", BigInteger, "What its tokens were drawn with."),
    required("ids", ARRAY(Integer), "The sampled tokens."),
    required("logprobs", ARRAY(REAL), "Their log-probabilities as they were drawn; empty if given."),
    required("stop", Text, "Why it ended: stop, length or context; or given, for a reference solution."),
    required("steps", ARRAY(Text), "Its text, cut into steps."),
    required("step_ends", ARRAY(Integer), "The offset of the token after each step."),
    optional("answer", Text, "The last box of the reply so far."),
    required("correct", Boolean, "The checker's verdict on the reply so far."),
    one_of("stop", "stop", "length", "context", "given"),
    CheckConstraint("cardinality(steps) = cardinality(step_ends)", name="steps"),
    comment="What the student wrote in one go.",
)

diagnoses = Table(
    "diagnoses",
    metadata,
    required("chain_id", BigInteger, "The chain.", primary_key=True),
    required("place", Integer, "The segment that was judged.", primary_key=True),
    required("diagnoser", Text, "The chat model's name, exact, or the user's function."),
    link("call_id", "chat_calls", "The call, with the raw request.", nullable=True, index=True),
    required("reply", Text, "The raw reply, or the error if the diagnoser was unreachable."),
    optional("rejection", Text, "empty, cut_off, refused or unreachable, if that is no answer."),
    optional("flaw", Text, "Why the reply could not be used."),
    optional("first_step", Integer, "The first faulty step, from 1."),
    optional("last_step", Integer, "The last faulty step."),
    optional("reason", Text, "Why those steps fail."),
    optional("goal", Text, "What the correction must achieve."),
    optional("repair", Text, "The text that replaces them."),
    optional("path_to_anchor", Text, "The reasoning that leads to the repair's result."),
    optional("fault_start", Integer, "The offset in the segment of the first faulty token."),
    optional("fault_end", Integer, "The offset of the token after the last."),
    optional("repair_ids", ARRAY(Integer), "The repair as tokens."),
    optional("fault_ids", ARRAY(Integer), "The prompt with the reason and the goal."),
    optional("prefix_ids", ARRAY(Integer), "The prompt with the way to the anchor."),
    _of_segment(),
    CheckConstraint("0 <= fault_start AND fault_start < fault_end", name="fault"),
    comment="The diagnoser's reply on a wrong segment, and what was read from it.",
)

spans = Table(
    "spans",
    metadata,
    required("chain_id", BigInteger, "The chain.", primary_key=True),
    required("place", Integer, "The segment.", primary_key=True),
    required(
        "role", Text, "fault, prefix or reference; reward or imitation in a baseline.", primary_key=True
    ),
    required("first_token", Integer, "The offset in the segment of its first token."),
    required("end_token", Integer, "The offset of the token after its last."),
    required("weight", Double, "The weight of each of its tokens in the update's loss."),
    optional("teacher_ids", ARRAY(Integer), "The teacher's prompt; none in a baseline."),
    _of_segment(),
    one_of("role", *ROLES),
    CheckConstraint("0 <= first_token AND first_token < end_token", name="tokens"),
    CheckConstraint("(role IN ('reward', 'imitation')) = (teacher_ids IS NULL)", name="teacher"),
    comment="The tokens that an update trained on. No other token has a loss.",
)

view(
    "chain_provenance",
    "One row per chain, with its problem's source, how it ended and how much of it was taught.",
    f"""
SELECT e.name AS experiment, r.number AS round_number, c.id AS chain_id, c.split, c.batch,
       rp.name AS problem, o.name AS source, o.sha256 AS source_sha256, c.ending,
       {FELL_BACK} AS fell_back,
       (SELECT count(*) - 1 FROM segments s WHERE s.chain_id = c.id) AS repairs,
       (SELECT coalesce(sum(end_token - first_token), 0) FROM spans s WHERE s.chain_id = c.id)
           AS taught_tokens,
       c.checkpoint_id AS sampled_from, c.teacher_id,
       CASE WHEN EXISTS (SELECT FROM spans s WHERE s.chain_id = c.id) THEN r.checkpoint_id END
           AS trained_into,
       c.round_id, {ON_HEAD_BRANCH}
FROM chains c JOIN rounds r ON r.id = c.round_id JOIN experiments e ON e.id = r.experiment_id
JOIN round_problems rp ON (rp.round_id, rp.split, rp.problem_id) = (c.round_id, c.split, c.problem_id)
JOIN sources o ON o.id = rp.source_id
""",
)

view(
    "distillation_updates",
    "One row per update on chains, with its student, teacher, settings and fallbacks.",
    f"""
SELECT e.name AS experiment, r.number AS round_number, u.number AS batch, u.id AS update_id,
       b.student_id, b.version_id, b.teacher_id,
       (SELECT f.sha256 FROM checkpoint_files f
        WHERE (f.checkpoint_id, f.part, f.path) = (b.student_id, 'weights', 'tokenizer.json'))
           AS tokenizer_hash,
       (SELECT p.identity FROM components p WHERE (p.round_id, p.role) = (r.id, 'prompts')) AS prompts_hash,
       r.recipe #>> '{{algorithm,name}}' AS algorithm,
       (r.recipe #>> '{{algorithm,repairs}}')::int AS repairs,
       (r.recipe #>> '{{algorithm,prefix_weight}}')::float AS prefix_weight,
       (r.recipe #>> '{{algorithm,cap}}')::float AS cap,
       (r.recipe #>> '{{rollouts,temperature}}')::float AS temperature,
       b.chains, b.repaired, b.fell_back, u.loss, u.tokens, u.round_id, {ON_HEAD_BRANCH}
FROM updates u JOIN rounds r ON r.id = u.round_id JOIN experiments e ON e.id = r.experiment_id
JOIN LATERAL (
    SELECT min(c.checkpoint_id) AS student_id, min(c.version_id) AS version_id,
           min(c.teacher_id) AS teacher_id, count(*) AS chains,
           count(*) FILTER (WHERE c.ending = 'repaired') AS repaired,
           count(*) FILTER (WHERE {FELL_BACK}) AS fell_back
    FROM chains c WHERE c.update_id = u.id
) b ON b.chains > 0
""",
)
