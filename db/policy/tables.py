"""The tables of on-policy training: tasks, demonstrations, updates, groups, trajectories and steps."""

from sqlalchemy import (
    REAL,
    BigInteger,
    Boolean,
    CheckConstraint,
    DateTime,
    Double,
    Integer,
    LargeBinary,
    Table,
    Text,
    UniqueConstraint,
)
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

from lineal.db import tables as _shared  # noqa: F401  The foreign keys below need its tables.
from lineal.db.schema import identity, link, metadata, one_of, optional, required

tasks = Table(
    "tasks",
    metadata,
    identity(),
    required("sha256", Text, "The hash of its files.", unique=True),
    required("instruction", Text, "What the policy is asked to do."),
    comment="A terminal task, pinned by content.",
)

task_checks = Table(
    "task_checks",
    metadata,
    link("task_id", "tasks", "The task.", primary_key=True),
    required("sandbox", Text, "The hash of the sandbox's settings and root.", primary_key=True),
    optional("problem", Text, "Why the task is unsound; none if it is sound."),
    comment="A task's latest soundness check. Only one that failed is repeated in later rounds.",
)

round_tasks = Table(
    "round_tasks",
    metadata,
    link("round_id", "rounds", "The round.", primary_key=True),
    required("split", Text, "train, validation, test or imported.", primary_key=True),
    link("task_id", "tasks", "The task.", primary_key=True, index=True),
    required("name", Text, "Its folder's name."),
    required("path", Text, "Where it was last seen."),
    link("source_id", "sources", "The folder or generator that it came from."),
    required(
        "state", Text, "unchecked or usable; or why it is left out: unsound, untried, excluded or held_out."
    ),
    optional("problem", Text, "Why it is unsound, or the outage that left it untried."),
    one_of("split", "train", "validation", "test", "imported"),
    one_of("state", "unchecked", "usable", "unsound", "untried", "excluded", "held_out"),
    comment="The tasks that a round was given. A training task that is also held out is never trained on.",
)

demonstrations = Table(
    "demonstrations",
    metadata,
    identity(),
    link("round_id", "rounds", "The round 0 that read it."),
    required("number", Integer, "Its place among that round's demonstrations."),
    link("source_id", "sources", "The file or generator that it came from."),
    required("place", Text, "Its line in the file, or its generated task."),
    required("messages", JSONB, "The conversation, in the agent's format."),
    required(
        "state", Text, "kept; or why it is left out: excluded, or held_out if it shows a held-out task."
    ),
    link(
        "trajectory_id",
        "trajectories",
        "The stored trajectory that it came from, if any.",
        nullable=True,
        index=True,
    ),
    UniqueConstraint("round_id", "number"),
    one_of("state", "kept", "excluded", "held_out"),
    comment="A conversation for the warm start.",
)

updates = Table(
    "updates",
    metadata,
    identity(),
    link("round_id", "rounds", "The epoch."),
    required("number", Integer, "Its place in the epoch, from 1; if recorded, the trainer's number for it."),
    optional("applied_at", DateTime(timezone=True), "When its weights were stored."),
    optional("weights_hash", Text, "SHA-256 of the weights that it made; none if it had nothing to learn."),
    optional("loss", Double, "The loss of its last pass."),
    optional("gradient_norm", Double, "The norm of that gradient, before clipping."),
    optional("kl", Double, "The k3 estimate of the divergence from the reference."),
    optional("clipped", Double, "The share of tokens whose ratio was clipped."),
    optional("drift", Double, "The largest log-ratio, in size, of its first pass: sampler against trainer."),
    optional("tokens", Integer, "Tokens that it computed a loss for."),
    UniqueConstraint("round_id", "number"),
    comment="One policy update. Its id also names the version of the policy that it made.",
)

groups = Table(
    "groups",
    metadata,
    identity(),
    link("round_id", "rounds", "The round that sampled it."),
    required("split", Text, "train; validation or test, for the samples of an evaluation; or imported."),
    required("batch", Integer, "The number of its update, or of its evaluation run."),
    required("draw", Integer, "0, and one more for each time that flat groups of the batch were replaced."),
    required("slot", Integer, "Its place in that draw."),
    link("task_id", "tasks", "Its task.", index=True),
    link(
        "checkpoint_id",
        "checkpoints",
        "The checkpoint that sampled it, or that its epoch started from, if Lineal has one.",
        nullable=True,
    ),
    link(
        "version_id",
        "updates",
        "The last update applied to that checkpoint before sampling.",
        nullable=True,
        index=True,
    ),
    link("update_id", "updates", "The update that it was drawn for.", nullable=True, index=True),
    optional("flat", Boolean, "Whether its rewards are all equal; none until it is sampled."),
    optional("replaced", Boolean, "Whether it was left out of its update for being flat."),
    UniqueConstraint("round_id", "split", "batch", "draw", "slot"),
    one_of("split", "train", "validation", "test", "imported"),
    CheckConstraint("split <> 'imported' OR checkpoint_id IS NULL", name="sampler"),
    CheckConstraint("(split = 'train') = (update_id IS NOT NULL)", name="held_out"),
    comment="The trajectories that one version of the policy sampled on one task.",
)

trajectories = Table(
    "trajectories",
    metadata,
    identity(),
    link("group_id", "groups", "Its group."),
    required("sample", Integer, "Its place in the group."),
    required("seed", BigInteger, "What its tokens were drawn with; 0 if imported."),
    required(
        "ending",
        Text,
        "Why it stopped: done, step_limit, context_full or malformed; or unfinished, if imported.",
    ),
    optional("reward", Double, "The verifier's reward; 0 with a failure or flags; none after an error."),
    optional("error", Text, "Why there is no reward. Such a trajectory is left out of its group."),
    required("verifier_output", LargeBinary, "What the verifier printed."),
    optional("incomplete", Text, "Why its trace has a gap."),
    required("content_hash", Text, "SHA-256 over its task, tokens and reward."),
    optional("failure", Text, "How its commands broke a verifier that works on the untouched task."),
    required("flags", ARRAY(Text), "The planted files that won its pass, if any.", server_default="{}"),
    UniqueConstraint("group_id", "sample"),
    one_of("ending", "done", "step_limit", "context_full", "malformed", "unfinished"),
    CheckConstraint("(reward IS NULL) <> (error IS NULL)", name="verdict"),
    CheckConstraint("(failure IS NULL AND flags = '{}') OR reward = 0", name="unearned"),
    comment="One attempt at a task.",
)

steps = Table(
    "steps",
    metadata,
    link("trajectory_id", "trajectories", "The trajectory.", primary_key=True),
    required("step", Integer, "Its place there, from 0.", primary_key=True),
    required("context_ids", ARRAY(Integer), "The tokens between the previous reply and this one."),
    required(
        "reply_ids",
        ARRAY(Integer),
        "The sampled tokens, which are the ones in the loss. See also imports.tokens.",
    ),
    optional(
        "logprobs", ARRAY(REAL), "Their log-probabilities, at the sampling temperature; none if imported."
    ),
    required("reply", Text, "The reply as text."),
    optional("shell", Text, "The shell text read from it."),
    required("output", LargeBinary, "What that printed, byte for byte."),
    optional("exit_status", Integer, "Its exit status."),
    required(
        "outcome",
        Text,
        "completed, or the limit that it met; done, malformed or no_command if it ran nothing.",
    ),
    optional("shown", Text, "What the policy was shown in return; none after the last step."),
    optional(
        "hindsight",
        Double,
        "The reply's mean log-probability once the last observation is known; none if not scored.",
    ),
    CheckConstraint("hindsight <= 0", name="hindsight"),
    CheckConstraint("cardinality(reply_ids) = cardinality(logprobs)", name="logprobs"),
    comment="One reply of the policy, and the terminal's answer.",
)
