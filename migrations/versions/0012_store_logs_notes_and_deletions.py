"""Stores logs, notes and deletions, adds two views, and indexes the keys that a deletion must check."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.create_table(
        "deletions",
        sa.Column(
            "name",
            sa.Text(),
            nullable=False,
            comment="The experiment's name, which cannot be used meanwhile.",
        ),
        sa.Column(
            "blobs", sa.ARRAY(sa.Text()), nullable=False, comment="The hashes of its checkpoints' files."
        ),
        sa.Column("run_keys", sa.ARRAY(sa.Uuid()), nullable=False, comment="The keys of its training runs."),
        sa.Column("mlflow_run_ids", sa.ARRAY(sa.Text()), nullable=False, comment="Their runs in MLflow."),
        sa.Column(
            "checkpoints",
            sa.ARRAY(sa.Text()),
            nullable=False,
            comment="Each checkpoint that it had, as ID:HASH.",
        ),
        sa.Column("mirrored", sa.Boolean(), nullable=False, comment="Whether MLflow may know it."),
        sa.Column("scheduled", sa.Boolean(), nullable=False, comment="Whether it had a schedule."),
        sa.PrimaryKeyConstraint("name", name=op.f("deletions_pkey")),
        comment="A deleted experiment, until its files, schedule and MLflow runs are gone too.",
    )
    op.create_table(
        "activities",
        sa.Column("experiment_id", sa.BigInteger(), nullable=False, comment="The experiment."),
        sa.Column("owner", sa.Uuid(), nullable=False, comment="The writer's token, as in experiments."),
        sa.Column(
            "stage",
            sa.Text(),
            nullable=True,
            comment="What it is counting, such as training steps; none between stages.",
        ),
        sa.Column("done", sa.BigInteger(), nullable=True, comment="How many are done."),
        sa.Column("total", sa.BigInteger(), nullable=True, comment="How many there are, if that is known."),
        sa.Column(
            "rate",
            sa.Double(),
            nullable=True,
            comment="How many it does in a second; none until one is done.",
        ),
        sa.Column(
            "ends_at", sa.DateTime(timezone=True), nullable=True, comment="When the stage ends at that rate."
        ),
        sa.Column(
            "stop_asked_by",
            sa.Text(),
            nullable=True,
            comment="Who has asked it to stop, until it has seen that.",
        ),
        sa.ForeignKeyConstraint(
            ["experiment_id"], ["experiments.id"], name=op.f("activities_experiment_id_fkey")
        ),
        sa.PrimaryKeyConstraint("experiment_id", name=op.f("activities_pkey")),
        comment="What a run is doing. It is current only while that run holds the experiment.",
    )
    op.create_table(
        "log_lines",
        sa.Column("id", sa.BigInteger(), sa.Identity(always=False), nullable=False, comment="The row's id."),
        sa.Column("experiment_id", sa.BigInteger(), nullable=False, comment="The experiment."),
        sa.Column("level", sa.Text(), nullable=False, comment="info, warning or error."),
        sa.Column("message", sa.Text(), nullable=False, comment="What the run said."),
        sa.Column("logged_at", sa.DateTime(timezone=True), nullable=False, comment="When."),
        sa.ForeignKeyConstraint(
            ["experiment_id"], ["experiments.id"], name=op.f("log_lines_experiment_id_fkey")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("log_lines_pkey")),
        comment="A note, warning or error of a run, an import or an evaluation.",
    )
    op.create_index(op.f("log_lines_experiment_id_idx"), "log_lines", ["experiment_id"], unique=False)
    op.create_index(op.f("answers_judge_call_id_idx"), "answers", ["judge_call_id"], unique=False)
    op.create_index(
        op.f("demonstrations_trajectory_id_idx"), "demonstrations", ["trajectory_id"], unique=False
    )
    op.create_index(op.f("edges_target_id_idx"), "edges", ["target_id"], unique=False)
    op.add_column(
        "events",
        sa.Column(
            "actor", sa.Text(), nullable=True, comment="The user and host that caused it, as user@host."
        ),
    )
    op.create_index(op.f("examples_merge_id_idx"), "examples", ["merge_id"], unique=False)
    op.add_column(
        "experiments",
        sa.Column(
            "note", sa.Text(), server_default="", nullable=False, comment="Its users' own words about it."
        ),
    )
    op.add_column(
        "experiments",
        sa.Column(
            "tags",
            sa.ARRAY(sa.Text()),
            server_default="{}",
            nullable=False,
            comment="Its users' own labels, sorted.",
        ),
    )
    op.create_index(op.f("groups_version_id_idx"), "groups", ["version_id"], unique=False)
    op.create_index(op.f("merges_call_id_idx"), "merges", ["call_id"], unique=False)
    op.create_index(op.f("merges_chosen_child_id_idx"), "merges", ["chosen_child_id"], unique=False)
    op.create_index(op.f("roots_call_id_idx"), "roots", ["call_id"], unique=False)
    op.create_index(op.f("roots_from_child_id_idx"), "roots", ["from_child_id"], unique=False)
    op.create_index(op.f("samples_game_id_idx"), "samples", ["game_id"], unique=False)
    op.execute("""CREATE VIEW round_metrics AS
SELECT e.name AS experiment, r.id AS round_id, r.number AS round_number, m.name AS metric,
       m.value, m.low, m.high, m.count, m.suite, m.measured_at,
       NOT EXISTS (SELECT FROM metrics later WHERE (later.round_id, later.name) = (m.round_id, m.name)
                   AND later.measured_at > m.measured_at) AS latest,
       e.tags,
       r.id IN (SELECT round_id FROM experiment_rounds WHERE on_head_branch AND NOT inherited)
           AS on_head_branch
FROM metrics m JOIN rounds r ON r.id = m.round_id JOIN experiments e ON e.id = r.experiment_id""")
    op.execute("""COMMENT ON VIEW round_metrics IS 'One row per round, metric and held-out suite.'""")
    op.execute("""CREATE VIEW dropped_roots AS
SELECT t.id AS root_id, e.name AS experiment, r.id AS round_id, r.number AS round_number, t.outcome, t.reason,
       t.fen, t.depth, o.name AS source, s.record_id, s.place,
       r.id IN (SELECT round_id FROM experiment_rounds WHERE on_head_branch AND NOT inherited)
           AS on_head_branch
FROM roots t
JOIN rounds r ON r.id = t.round_id
JOIN experiments e ON e.id = r.experiment_id
JOIN samples s ON s.id = t.sample_id
JOIN sources o ON o.id = s.source_id
WHERE t.outcome NOT IN ('kept', 'recursed')""")
    op.execute("""COMMENT ON VIEW dropped_roots IS 'One row per root that was dropped, with the reason.'""")
