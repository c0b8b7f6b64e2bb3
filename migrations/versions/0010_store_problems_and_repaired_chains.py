"""Stores problems with answers, and the chains that repair attempts at them."""

# ruff: noqa: E501

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.execute("""ALTER TABLE chat_calls DROP CONSTRAINT chat_calls_role_check""")
    op.create_table(
        "problems",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False, comment="The row's id."),
        sa.Column(
            "sha256", sa.Text(), nullable=False, comment="The hash of its statement, solution and answer."
        ),
        sa.Column(
            "key",
            sa.Text(),
            nullable=False,
            comment="The hash of its statement without case or spacing, which copies share.",
        ),
        sa.Column("statement", sa.Text(), nullable=False, comment="What the student is asked."),
        sa.Column(
            "solution",
            sa.Text(),
            nullable=False,
            comment="The reference solution; empty if a held-out problem has none.",
        ),
        sa.Column("answer", sa.Text(), nullable=False, comment="The right answer."),
        sa.PrimaryKeyConstraint("id", name=op.f("problems_pkey")),
        sa.UniqueConstraint("sha256", name=op.f("problems_sha256_key")),
        comment="A problem with a checkable answer, pinned by content.",
    )
    op.create_index(op.f("problems_key_idx"), "problems", ["key"], unique=False)
    op.create_table(
        "source_problems",
        sa.Column("source_id", sa.BigInteger(), nullable=False, comment="The file, dataset or generator."),
        sa.Column("name", sa.Text(), nullable=False, comment="The record's name there."),
        sa.Column("problem_id", sa.BigInteger(), nullable=False, comment="The problem."),
        sa.ForeignKeyConstraint(
            ["problem_id"], ["problems.id"], name=op.f("source_problems_problem_id_fkey")
        ),
        sa.ForeignKeyConstraint(["source_id"], ["sources.id"], name=op.f("source_problems_source_id_fkey")),
        sa.PrimaryKeyConstraint("source_id", "name", "problem_id", name=op.f("source_problems_pkey")),
        comment="What each source of problems holds. Exclusions follow it to a problem's copies.",
    )
    op.create_index(op.f("source_problems_name_idx"), "source_problems", ["name"], unique=False)
    op.create_index(op.f("source_problems_problem_id_idx"), "source_problems", ["problem_id"], unique=False)
    op.create_table(
        "round_problems",
        sa.Column("round_id", sa.BigInteger(), nullable=False, comment="The round."),
        sa.Column("split", sa.Text(), nullable=False, comment="train, validation or test."),
        sa.Column("problem_id", sa.BigInteger(), nullable=False, comment="The problem."),
        sa.Column(
            "source_id",
            sa.BigInteger(),
            nullable=False,
            comment="The first of the round's sources that holds it.",
        ),
        sa.Column("name", sa.Text(), nullable=False, comment="Its name there."),
        sa.Column(
            "state", sa.Text(), nullable=False, comment="usable; or why it is left out: excluded or held_out."
        ),
        sa.CheckConstraint(
            "split IN ('train', 'validation', 'test')", name=op.f("round_problems_split_check")
        ),
        sa.CheckConstraint(
            "state IN ('usable', 'excluded', 'held_out')", name=op.f("round_problems_state_check")
        ),
        sa.ForeignKeyConstraint(["problem_id"], ["problems.id"], name=op.f("round_problems_problem_id_fkey")),
        sa.ForeignKeyConstraint(["round_id"], ["rounds.id"], name=op.f("round_problems_round_id_fkey")),
        sa.ForeignKeyConstraint(["source_id"], ["sources.id"], name=op.f("round_problems_source_id_fkey")),
        sa.PrimaryKeyConstraint("round_id", "split", "problem_id", name=op.f("round_problems_pkey")),
        comment="The problems that a round was given. One that is held out is never trained on.",
    )
    op.create_index(op.f("round_problems_problem_id_idx"), "round_problems", ["problem_id"], unique=False)
    op.create_table(
        "chains",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False, comment="The row's id."),
        sa.Column("round_id", sa.BigInteger(), nullable=False, comment="The round that sampled it."),
        sa.Column(
            "split",
            sa.Text(),
            nullable=False,
            comment="train; or validation or test, for the samples of an evaluation.",
        ),
        sa.Column(
            "batch", sa.Integer(), nullable=False, comment="The number of its update; 1 in an evaluation."
        ),
        sa.Column("slot", sa.Integer(), nullable=False, comment="Its problem's place in that batch."),
        sa.Column("sample", sa.Integer(), nullable=False, comment="Its place among the chains of that slot."),
        sa.Column("problem_id", sa.BigInteger(), nullable=False, comment="Its problem."),
        sa.Column(
            "checkpoint_id",
            sa.BigInteger(),
            nullable=False,
            comment="The checkpoint that sampled it, or that its epoch started from.",
        ),
        sa.Column(
            "version_id",
            sa.BigInteger(),
            nullable=True,
            comment="The last update applied to that checkpoint before sampling.",
        ),
        sa.Column("update_id", sa.BigInteger(), nullable=True, comment="The update that it was drawn for."),
        sa.Column(
            "teacher_id",
            sa.BigInteger(),
            nullable=True,
            comment="The frozen teacher, which is round 0's checkpoint.",
        ),
        sa.Column(
            "prompt_ids", postgresql.ARRAY(sa.Integer()), nullable=False, comment="The student's prompt."
        ),
        sa.Column(
            "reference_ids",
            postgresql.ARRAY(sa.Integer()),
            nullable=False,
            comment="The prompt with the reference solution; empty if held out.",
        ),
        sa.Column(
            "context",
            sa.Integer(),
            nullable=False,
            comment="The most tokens that a prompt and its reply could have.",
        ),
        sa.Column(
            "checker",
            sa.Text(),
            nullable=False,
            comment="What checked its answers, with its version or hash.",
        ),
        sa.Column(
            "ending",
            sa.Text(),
            nullable=False,
            comment="How it ended: correct, repaired, budget_spent, no_error_found, bad_diagnosis, leaked_answer, error, wrong, given.",
        ),
        sa.CheckConstraint("(split = 'train') = (update_id IS NOT NULL)", name=op.f("chains_held_out_check")),
        sa.CheckConstraint(
            "ending IN ('correct', 'repaired', 'budget_spent', 'no_error_found', 'bad_diagnosis', 'leaked_answer', 'error', 'wrong', 'given')",
            name=op.f("chains_ending_check"),
        ),
        sa.CheckConstraint("split IN ('train', 'validation', 'test')", name=op.f("chains_split_check")),
        sa.ForeignKeyConstraint(
            ["checkpoint_id"], ["checkpoints.id"], name=op.f("chains_checkpoint_id_fkey")
        ),
        sa.ForeignKeyConstraint(["problem_id"], ["problems.id"], name=op.f("chains_problem_id_fkey")),
        sa.ForeignKeyConstraint(["round_id"], ["rounds.id"], name=op.f("chains_round_id_fkey")),
        sa.ForeignKeyConstraint(["teacher_id"], ["checkpoints.id"], name=op.f("chains_teacher_id_fkey")),
        sa.ForeignKeyConstraint(["update_id"], ["updates.id"], name=op.f("chains_update_id_fkey")),
        sa.ForeignKeyConstraint(["version_id"], ["updates.id"], name=op.f("chains_version_id_fkey")),
        sa.PrimaryKeyConstraint("id", name=op.f("chains_pkey")),
        sa.UniqueConstraint(
            "round_id",
            "split",
            "batch",
            "slot",
            "sample",
            name=op.f("chains_round_id_split_batch_slot_sample_key"),
        ),
        comment="One attempt at a problem, with its repairs and continuations.",
    )
    op.create_index(op.f("chains_problem_id_idx"), "chains", ["problem_id"], unique=False)
    op.create_index(op.f("chains_update_id_idx"), "chains", ["update_id"], unique=False)
    op.create_index(op.f("chains_version_id_idx"), "chains", ["version_id"], unique=False)
    op.create_table(
        "segments",
        sa.Column("chain_id", sa.BigInteger(), nullable=False, comment="The chain."),
        sa.Column(
            "place",
            sa.Integer(),
            nullable=False,
            comment="0 for the first attempt, and one more after each repair.",
        ),
        sa.Column(
            "kept_ids",
            postgresql.ARRAY(sa.Integer()),
            nullable=False,
            comment="The reply's tokens before it: valid prefixes and repairs.",
        ),
        sa.Column("seed", sa.BigInteger(), nullable=False, comment="What its tokens were drawn with."),
        sa.Column("ids", postgresql.ARRAY(sa.Integer()), nullable=False, comment="The sampled tokens."),
        sa.Column(
            "logprobs",
            postgresql.ARRAY(sa.REAL()),
            nullable=False,
            comment="Their log-probabilities as they were drawn; empty if given.",
        ),
        sa.Column(
            "stop",
            sa.Text(),
            nullable=False,
            comment="Why it ended: stop, length or context; or given, for a reference solution.",
        ),
        sa.Column("steps", postgresql.ARRAY(sa.Text()), nullable=False, comment="Its text, cut into steps."),
        sa.Column(
            "step_ends",
            postgresql.ARRAY(sa.Integer()),
            nullable=False,
            comment="The offset of the token after each step.",
        ),
        sa.Column("answer", sa.Text(), nullable=True, comment="The last box of the reply so far."),
        sa.Column(
            "correct", sa.Boolean(), nullable=False, comment="The checker's verdict on the reply so far."
        ),
        sa.CheckConstraint(
            "stop IN ('stop', 'length', 'context', 'given')", name=op.f("segments_stop_check")
        ),
        sa.CheckConstraint("cardinality(steps) = cardinality(step_ends)", name=op.f("segments_steps_check")),
        sa.ForeignKeyConstraint(["chain_id"], ["chains.id"], name=op.f("segments_chain_id_fkey")),
        sa.PrimaryKeyConstraint("chain_id", "place", name=op.f("segments_pkey")),
        comment="What the student wrote in one go.",
    )
    op.create_table(
        "diagnoses",
        sa.Column("chain_id", sa.BigInteger(), nullable=False, comment="The chain."),
        sa.Column("place", sa.Integer(), nullable=False, comment="The segment that was judged."),
        sa.Column(
            "diagnoser",
            sa.Text(),
            nullable=False,
            comment="The chat model's name, exact, or the user's function.",
        ),
        sa.Column("call_id", sa.BigInteger(), nullable=True, comment="The call, with the raw request."),
        sa.Column(
            "reply",
            sa.Text(),
            nullable=False,
            comment="The raw reply, or the error if the diagnoser was unreachable.",
        ),
        sa.Column(
            "rejection",
            sa.Text(),
            nullable=True,
            comment="empty, cut_off, refused or unreachable, if that is no answer.",
        ),
        sa.Column("flaw", sa.Text(), nullable=True, comment="Why the reply could not be used."),
        sa.Column("first_step", sa.Integer(), nullable=True, comment="The first faulty step, from 1."),
        sa.Column("last_step", sa.Integer(), nullable=True, comment="The last faulty step."),
        sa.Column("reason", sa.Text(), nullable=True, comment="Why those steps fail."),
        sa.Column("goal", sa.Text(), nullable=True, comment="What the correction must achieve."),
        sa.Column("repair", sa.Text(), nullable=True, comment="The text that replaces them."),
        sa.Column(
            "path_to_anchor",
            sa.Text(),
            nullable=True,
            comment="The reasoning that leads to the repair's result.",
        ),
        sa.Column(
            "fault_start",
            sa.Integer(),
            nullable=True,
            comment="The offset in the segment of the first faulty token.",
        ),
        sa.Column(
            "fault_end", sa.Integer(), nullable=True, comment="The offset of the token after the last."
        ),
        sa.Column(
            "repair_ids", postgresql.ARRAY(sa.Integer()), nullable=True, comment="The repair as tokens."
        ),
        sa.Column(
            "fault_ids",
            postgresql.ARRAY(sa.Integer()),
            nullable=True,
            comment="The prompt with the reason and the goal.",
        ),
        sa.Column(
            "prefix_ids",
            postgresql.ARRAY(sa.Integer()),
            nullable=True,
            comment="The prompt with the way to the anchor.",
        ),
        sa.CheckConstraint(
            "0 <= fault_start AND fault_start < fault_end", name=op.f("diagnoses_fault_check")
        ),
        sa.ForeignKeyConstraint(["call_id"], ["chat_calls.id"], name=op.f("diagnoses_call_id_fkey")),
        sa.ForeignKeyConstraint(
            ["chain_id", "place"],
            ["segments.chain_id", "segments.place"],
            name=op.f("diagnoses_chain_id_place_fkey"),
        ),
        sa.PrimaryKeyConstraint("chain_id", "place", name=op.f("diagnoses_pkey")),
        comment="The diagnoser's reply on a wrong segment, and what was read from it.",
    )
    op.create_index(op.f("diagnoses_call_id_idx"), "diagnoses", ["call_id"], unique=False)
    op.create_table(
        "spans",
        sa.Column("chain_id", sa.BigInteger(), nullable=False, comment="The chain."),
        sa.Column("place", sa.Integer(), nullable=False, comment="The segment."),
        sa.Column(
            "role",
            sa.Text(),
            nullable=False,
            comment="fault, prefix or reference; reward or imitation in a baseline.",
        ),
        sa.Column(
            "first_token",
            sa.Integer(),
            nullable=False,
            comment="The offset in the segment of its first token.",
        ),
        sa.Column(
            "end_token", sa.Integer(), nullable=False, comment="The offset of the token after its last."
        ),
        sa.Column(
            "weight",
            sa.Double(),
            nullable=False,
            comment="The weight of each of its tokens in the update's loss.",
        ),
        sa.Column(
            "teacher_ids",
            postgresql.ARRAY(sa.Integer()),
            nullable=True,
            comment="The teacher's prompt; none in a baseline.",
        ),
        sa.CheckConstraint(
            "(role IN ('reward', 'imitation')) = (teacher_ids IS NULL)", name=op.f("spans_teacher_check")
        ),
        sa.CheckConstraint(
            "role IN ('fault', 'prefix', 'reference', 'reward', 'imitation')", name=op.f("spans_role_check")
        ),
        sa.CheckConstraint("0 <= first_token AND first_token < end_token", name=op.f("spans_tokens_check")),
        sa.ForeignKeyConstraint(
            ["chain_id", "place"],
            ["segments.chain_id", "segments.place"],
            name=op.f("spans_chain_id_place_fkey"),
        ),
        sa.PrimaryKeyConstraint("chain_id", "place", "role", name=op.f("spans_pkey")),
        comment="The tokens that an update trained on. No other token has a loss.",
    )
    op.alter_column(
        "chat_calls",
        "role",
        existing_type=sa.TEXT(),
        comment="teacher, merger, judge or diagnoser.",
        existing_comment="teacher, merger or judge.",
        existing_nullable=False,
    )
    op.execute(
        """ALTER TABLE chat_calls ADD CONSTRAINT chat_calls_role_check CHECK (role IN ('teacher', 'merger', 'judge', 'diagnoser'))"""
    )
    op.execute("""CREATE VIEW chain_provenance AS
SELECT e.name AS experiment, r.number AS round_number, c.id AS chain_id, c.split, c.batch,
       rp.name AS problem, o.name AS source, o.sha256 AS source_sha256, c.ending,
       c.ending IN ('budget_spent', 'no_error_found', 'bad_diagnosis', 'leaked_answer') AS fell_back,
       (SELECT count(*) - 1 FROM segments s WHERE s.chain_id = c.id) AS repairs,
       (SELECT coalesce(sum(end_token - first_token), 0) FROM spans s WHERE s.chain_id = c.id)
           AS taught_tokens,
       c.checkpoint_id AS sampled_from, c.teacher_id,
       CASE WHEN EXISTS (SELECT FROM spans s WHERE s.chain_id = c.id) THEN r.checkpoint_id END
           AS trained_into,
       c.round_id, r.id IN (SELECT round_id FROM experiment_rounds WHERE on_head_branch AND NOT inherited)
           AS on_head_branch
FROM chains c JOIN rounds r ON r.id = c.round_id JOIN experiments e ON e.id = r.experiment_id
JOIN round_problems rp ON (rp.round_id, rp.split, rp.problem_id) = (c.round_id, c.split, c.problem_id)
JOIN sources o ON o.id = rp.source_id""")
    op.execute(
        """COMMENT ON VIEW chain_provenance IS 'One row per chain, with its problem''s source, how it ended and how much of it was taught.'"""
    )
    op.execute("""CREATE VIEW distillation_updates AS
SELECT e.name AS experiment, r.number AS round_number, u.number AS batch, u.id AS update_id,
       b.student_id, b.version_id, b.teacher_id,
       (SELECT f.sha256 FROM checkpoint_files f
        WHERE (f.checkpoint_id, f.part, f.path) = (b.student_id, 'weights', 'tokenizer.json'))
           AS tokenizer_hash,
       (SELECT p.identity FROM components p WHERE (p.round_id, p.role) = (r.id, 'prompts')) AS prompts_hash,
       r.recipe #>> '{algorithm,name}' AS algorithm,
       (r.recipe #>> '{algorithm,repairs}')::int AS repairs,
       (r.recipe #>> '{algorithm,prefix_weight}')::float AS prefix_weight,
       (r.recipe #>> '{algorithm,cap}')::float AS cap,
       (r.recipe #>> '{rollouts,temperature}')::float AS temperature,
       b.chains, b.repaired, b.fell_back, u.loss, u.tokens, u.round_id, r.id IN (SELECT round_id FROM experiment_rounds WHERE on_head_branch AND NOT inherited)
           AS on_head_branch
FROM updates u JOIN rounds r ON r.id = u.round_id JOIN experiments e ON e.id = r.experiment_id
JOIN LATERAL (
    SELECT min(c.checkpoint_id) AS student_id, min(c.version_id) AS version_id,
           min(c.teacher_id) AS teacher_id, count(*) AS chains,
           count(*) FILTER (WHERE c.ending = 'repaired') AS repaired,
           count(*) FILTER (WHERE c.ending IN ('budget_spent', 'no_error_found', 'bad_diagnosis', 'leaked_answer')) AS fell_back
    FROM chains c WHERE c.update_id = u.id
) b ON b.chains > 0""")
    op.execute(
        """COMMENT ON VIEW distillation_updates IS 'One row per update on chains, with its student, teacher, settings and fallbacks.'"""
    )
