"""The tables and views that every method shares: experiments, rounds, training runs, checkpoints, metrics."""

from sqlalchemy import (
    ARRAY,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    DateTime,
    Double,
    Integer,
    Sequence,
    Table,
    Text,
    UniqueConstraint,
    Uuid,
    func,
)
from sqlalchemy.dialects.postgresql import JSONB

from lineal.db.schema import ON_HEAD_BRANCH, identity, link, metadata, one_of, optional, required, stamp, view

HISTORY_IDS = Sequence("history_ids", metadata=metadata)


def _history_id() -> Column[int]:
    """Rounds and checkpoints share one sequence, so that an id which a user copies names only one thing."""
    comment = "Its id. Rounds and checkpoints draw theirs from one sequence."
    return required("id", BigInteger, comment, primary_key=True, server_default=HISTORY_IDS.next_value())


experiments = Table(
    "experiments",
    metadata,
    identity(),
    required("name", Text, "The name that commands take.", unique=True),
    required("method", Text, "queen, depgpo, or a plugged-in method."),
    required("recipe", JSONB, "The resolved recipe that its next round will use."),
    required("overrides", JSONB, "Keys given on the command line, which later runs keep."),
    link("head_id", "rounds", "The head round; none before round 0 is done.", nullable=True, cycle=True),
    link("forked_from_id", "rounds", "The round at which it was forked.", nullable=True, cycle=True),
    optional("owner", Uuid, "The token of its latest writer. Every commit checks it."),
    optional("holder", Text, "That writer, in words."),
    stamp("created_at", "When it was made."),
    optional("recipe_file", Text, "The user's file that its recipe was last read from."),
    optional("recipe_file_keys", JSONB(none_as_null=True), "What that file said when it was last seen."),
    required(
        "imported",
        Boolean,
        "Whether it is imported or recorded, and so has no checkpoints.",
        server_default="false",
    ),
    optional("recorded_by", Text, "The trainer or command that records it; none if trained or imported."),
    required("note", Text, "Its users' own words about it.", server_default=""),
    required("tags", ARRAY(Text), "Its users' own labels, sorted.", server_default="{}"),
    comment="An experiment: a name, a recipe and a head round.",
)

rounds = Table(
    "rounds",
    metadata,
    _history_id(),
    link("experiment_id", "experiments", "The experiment that made it."),
    link("parent_id", "rounds", "The round that it continues.", nullable=True, index=True),
    required("number", Integer, "Its depth in the tree. Round 0 makes the first usable model."),
    required("attempt", Integer, "1, and one more each time that the experiment makes this number anew."),
    required(
        "state", Text, "running, stopped (resumable), done, gated (done, but not the head) or abandoned."
    ),
    required("recipe", JSONB, "The resolved recipe that it ran with."),
    required("seed", BigInteger, "Derived from the recipe's seed, the number and the attempt."),
    required("rules_version", Integer, "The version of the method's rules."),
    required("lineal_version", Text, "The release that started it."),
    optional("dataset_hash", Text, "SHA-256 over the content of its training data."),
    link("checkpoint_id", "checkpoints", "The checkpoint that it ended with.", nullable=True, cycle=True),
    optional("prefect_flow_run_id", Uuid, "Its latest flow run. Earlier ones are in events."),
    optional("error", Text, "Why it stopped or was gated."),
    stamp("started_at", "When it first started."),
    optional("finished_at", DateTime(timezone=True), "When it was done or gated."),
    optional("policy", Text, "If imported or recorded, and so without a checkpoint: whose work it holds."),
    UniqueConstraint("experiment_id", "number", "attempt"),
    one_of("state", "running", "stopped", "done", "gated", "abandoned"),
    CheckConstraint("(number = 0) = (parent_id IS NULL)", name="parent"),
    CheckConstraint(
        "(state IN ('done', 'gated') AND policy IS NULL) = (checkpoint_id IS NOT NULL)", name="result"
    ),
    comment="A round or RL epoch, which turns one checkpoint into the next. Rounds form a tree.",
)

components = Table(
    "components",
    metadata,
    link("round_id", "rounds", "The round.", primary_key=True),
    required(
        "role", Text, "What it is to the round: engine, decoder, games, tasks and so on.", primary_key=True
    ),
    required("identity", Text, "What pins it: a content hash or a revision.", primary_key=True),
    required("name", Text, "Its name or path at the time."),
    comment="The inputs and parts that a round ran with, pinned by content.",
)

events = Table(
    "events",
    metadata,
    identity(),
    link("experiment_id", "experiments", "The experiment.", index=True),
    required("kind", Text, "What happened, such as advanced, rolled_back, forked or recipe_changed."),
    link("from_round_id", "rounds", "The head before, where the head moved.", nullable=True),
    link("round_id", "rounds", "The round concerned; where the head moved, the new head.", nullable=True),
    required("detail", Text, "The same in words.", server_default=""),
    optional("prefect_flow_run_id", Uuid, "The flow run concerned."),
    stamp("happened_at", "When."),
    optional("actor", Text, "The user and host that caused it, as user@host."),
    comment="An experiment's log: moves of its head, runs of rounds, changes of recipe and scheduled ticks.",
)

shards = Table(
    "shards",
    metadata,
    link("round_id", "rounds", "The round.", primary_key=True),
    required("stage", Text, "The stage of the round.", primary_key=True),
    required("number", Integer, "The shard's number within the stage.", primary_key=True),
    stamp("done_at", "When it was stored."),
    comment="The done mark of a piece of work. It commits together with that work's rows.",
)

training_runs = Table(
    "training_runs",
    metadata,
    identity(),
    link("round_id", "rounds", "The round."),
    required("name", Text, "What it trains, such as expert, curriculum-1, seeding or round."),
    link("start_id", "checkpoints", "The checkpoint that it starts from.", nullable=True, cycle=True),
    required(
        "key",
        Uuid,
        "Names it outside this database: in the store and in MLflow.",
        server_default=func.gen_random_uuid(),
    ),
    optional("snapshot_step", Integer, "The step from which it would resume."),
    optional("mlflow_run_id", Text, "Its run in MLflow."),
    optional("mirrored_at", DateTime(timezone=True), "When MLflow last had all of it; none while it lags."),
    stamp("started_at", "When it first started."),
    UniqueConstraint("round_id", "name"),
    comment="One training task. It is finished once a checkpoint names it.",
)

training_metrics = Table(
    "training_metrics",
    metadata,
    link("training_run_id", "training_runs", "The training run.", primary_key=True),
    required("name", Text, "The curve, such as loss.", primary_key=True),
    required("step", Integer, "The optimizer step.", primary_key=True),
    required("value", Double, "Its value there."),
    comment="Training curves, from which MLflow's can be rebuilt.",
)

checkpoints = Table(
    "checkpoints",
    metadata,
    _history_id(),
    link("round_id", "rounds", "The round that made it.", index=True),
    link("training_run_id", "training_runs", "The training run that made it.", unique=True),
    link("parent_id", "checkpoints", "The checkpoint that it was trained from.", nullable=True),
    link("encoder_id", "checkpoints", "The frozen encoder that it was trained with.", nullable=True),
    required("label", Text, "Its name along a branch, such as Pawn-2."),
    optional("alias", Text, "A second name, such as Queen."),
    required("content_hash", Text, "SHA-256 over the paths and hashes of its weight files."),
    optional(
        "mlflow_version", Text, "Its version of the registered model that is named after the experiment."
    ),
    stamp("created_at", "When it was stored."),
    comment="Stored weights. Checkpoints form a tree.",
)

checkpoint_files = Table(
    "checkpoint_files",
    metadata,
    link("checkpoint_id", "checkpoints", "The checkpoint.", primary_key=True),
    required(
        "part", Text, "weights, or optimizer for state that only further training needs.", primary_key=True
    ),
    required("path", Text, "The file's path within that part's folder.", primary_key=True),
    required("sha256", Text, "Its hash, which is its name in the store.", index=True),
    required("bytes", BigInteger, "Its size."),
    optional("freed_at", DateTime(timezone=True), "When retention let go of it."),
    one_of("part", "weights", "optimizer"),
    comment="A checkpoint's manifest.",
)

metrics = Table(
    "metrics",
    metadata,
    link("round_id", "rounds", "The round, or the round whose checkpoint was measured.", primary_key=True),
    required("name", Text, "The metric.", primary_key=True),
    required(
        "suite",
        Text,
        "The hash of the held-out set and settings; empty for the round's own figures.",
        primary_key=True,
    ),
    optional("value", Double, "The figure; none where only a bound is known."),
    optional("low", Double, "The lower end of its 95% interval."),
    optional("high", Double, "The upper end."),
    optional("count", Integer, "How many items it rests on."),
    stamp("measured_at", "When."),
    comment="A round's figures.",
)

measurements = Table(
    "measurements",
    metadata,
    link("round_id", "rounds", "The round whose checkpoint was measured.", primary_key=True),
    required("name", Text, "The metric.", primary_key=True),
    required("suite", Text, "The hash of the held-out set and settings.", primary_key=True),
    required("item", Text, "The held-out position or task, by content.", primary_key=True),
    required("value", Double, "The result on it."),
    comment="Held-out results item by item, which make paired comparisons possible.",
)

sources = Table(
    "sources",
    metadata,
    identity(),
    required("kind", Text, "What it holds, such as games, puzzles or demonstrations."),
    required("sha256", Text, "The file's hash, or a generator's identity."),
    required("name", Text, "The file's name, or the generator's."),
    optional("path", Text, "Where the file was last seen."),
    required("is_file", Boolean, "Whether it is a user's file."),
    UniqueConstraint("kind", "sha256"),
    comment="Where training data starts: a user's file, pinned by content, or a generator.",
)

deletions = Table(
    "deletions",
    metadata,
    required("name", Text, "The experiment's name, which cannot be used meanwhile.", primary_key=True),
    required("blobs", ARRAY(Text), "The hashes of its checkpoints' files."),
    required("run_keys", ARRAY(Uuid), "The keys of its training runs."),
    required("mlflow_run_ids", ARRAY(Text), "Their runs in MLflow."),
    required("checkpoints", ARRAY(Text), "Each checkpoint that it had, as ID:HASH."),
    required("mirrored", Boolean, "Whether MLflow may know it."),
    required("scheduled", Boolean, "Whether it had a schedule."),
    required("flow_run_ids", ARRAY(Uuid), "Its flow runs in Prefect.", server_default="{}"),
    comment="A deleted experiment, until its files, schedule and MLflow runs are gone too.",
)

view(
    "experiment_rounds",
    "One row per experiment and round that it made or inherited.",
    """
WITH RECURSIVE ancestry(experiment_id, round_id, on_head_branch) AS (
    SELECT id, head_id, true FROM experiments WHERE head_id IS NOT NULL
    UNION
    SELECT id, forked_from_id, false FROM experiments WHERE forked_from_id IS NOT NULL
    UNION
    SELECT experiment_id, id, false FROM rounds
    UNION
    SELECT a.experiment_id, r.parent_id, a.on_head_branch
    FROM ancestry a JOIN rounds r ON r.id = a.round_id WHERE r.parent_id IS NOT NULL
)
SELECT e.name AS experiment, r.id AS round_id, r.number AS round_number,
       r.experiment_id <> e.id AS inherited, bool_or(a.on_head_branch) AS on_head_branch,
       r.parent_id AS parent_round_id, r.attempt, r.state, r.checkpoint_id, r.dataset_hash,
       r.prefect_flow_run_id
FROM ancestry a JOIN experiments e ON e.id = a.experiment_id JOIN rounds r ON r.id = a.round_id
GROUP BY e.id, r.id
""",
)

view(
    "checkpoint_lineage",
    "One row per checkpoint, with its parent and the ids that find it in Prefect and MLflow.",
    """
SELECT er.experiment, c.id AS checkpoint_id, c.label, c.parent_id, er.on_head_branch,
       c.alias, c.encoder_id, c.round_id, er.round_number, c.content_hash,
       er.prefect_flow_run_id, t.mlflow_run_id, c.mlflow_version
FROM checkpoints c
JOIN experiment_rounds er ON er.round_id = c.round_id AND NOT er.inherited
JOIN training_runs t ON t.id = c.training_run_id
""",
)

view(
    "round_metrics",
    "One row per round, metric and held-out suite.",
    f"""
SELECT e.name AS experiment, r.id AS round_id, r.number AS round_number, m.name AS metric,
       m.value, m.low, m.high, m.count, m.suite, m.measured_at,
       NOT EXISTS (SELECT FROM metrics later WHERE (later.round_id, later.name) = (m.round_id, m.name)
                   AND later.measured_at > m.measured_at) AS latest,
       e.tags,
       {ON_HEAD_BRANCH}
FROM metrics m JOIN rounds r ON r.id = m.round_id JOIN experiments e ON e.id = r.experiment_id
""",
)
