"""The tables of what the tracer saw in each trajectory, and of the credit that was derived from it.

Commands are numbered from 0 within their trajectory. Paths and contents are bytes: read them with
`encode(path, 'escape')`.
"""

from typing import Any

from sqlalchemy import (
    Boolean,
    Column,
    Double,
    ForeignKeyConstraint,
    Integer,
    LargeBinary,
    Table,
    Text,
    UniqueConstraint,
)

from lineal.db.policy import tables as _sampled  # noqa: F401  The foreign keys below need its tables.
from lineal.db.schema import ON_HEAD_BRANCH, identity, link, metadata, one_of, optional, required, view


def _trajectory(**options: Any) -> Column[Any]:
    return link("trajectory_id", "trajectories", "The trajectory.", **options)


def _command() -> Column[Any]:
    return required("command", Integer, "The number of the command whose process acted.")


def _during() -> Column[Any]:
    return required("during", Integer, "The command that was running; a later one only for background work.")


def _path() -> Column[Any]:
    return required("path", LargeBinary, "The absolute path.")


def _of_step() -> ForeignKeyConstraint:
    return ForeignKeyConstraint(["trajectory_id", "step"], ["steps.trajectory_id", "steps.step"])


commands = Table(
    "commands",
    metadata,
    identity(),
    _trajectory(),
    required("number", Integer, "Its place in the trajectory, from 0."),
    required("step", Integer, "The step that it is part of."),
    required("text", Text, "Its shell text."),
    required("output", LargeBinary, "What it printed."),
    required("directory", LargeBinary, "The shell's directory when it began."),
    required("exit_status", Integer, "Its exit status."),
    UniqueConstraint("trajectory_id", "number"),
    _of_step(),
    comment="Evidence: a command that ran.",
)

file_versions = Table(
    "file_versions",
    metadata,
    _trajectory(index=True),
    _command(),
    _during(),
    _path(),
    required("kind", Text, "text, opaque, directory, symlink or absent."),
    required("content", LargeBinary, "A text file's bytes, a link's target or an opaque file's digest."),
    required("mode", Integer, "Its permission bits."),
    optional("renamed_from", LargeBinary, "Where the command moved it from."),
    required(
        "in_place",
        Boolean,
        "Whether the file was seen to change without being emptied or replaced.",
        server_default="false",
    ),
    required("uid", Integer, "The user who owns it, as the sandbox numbers them.", server_default="0"),
    required("gid", Integer, "The group that owns it.", server_default="0"),
    one_of("kind", "text", "opaque", "directory", "symlink", "absent"),
    comment="Evidence: a path's state after a change. Command -1 stands for the state before the first step.",
)

file_reads = Table(
    "file_reads",
    metadata,
    _trajectory(index=True),
    _command(),
    _during(),
    _path(),
    required("start", Integer, "The first line read, from 0; negative counts from the end."),
    optional("stop", Integer, "The line after the last one read; none for the file's end."),
    comment="Evidence: a command read lines of a file.",
)

probes = Table(
    "probes",
    metadata,
    _trajectory(index=True),
    _command(),
    _path(),
    comment="Evidence: a command looked a path up.",
)

ports = Table(
    "ports",
    metadata,
    _trajectory(index=True),
    _command(),
    required("port", Integer, "The port."),
    required("action", Text, "listen or connect."),
    one_of("action", "listen", "connect"),
    comment="Evidence: a command's process bound a port, or connected to one.",
)

processes = Table(
    "processes",
    metadata,
    _trajectory(index=True),
    _command(),
    required("pid", Integer, "Its number inside the sandbox."),
    required("program", LargeBinary, "What it ran."),
    comment="Evidence: a process that outlived its command.",
)

verifier_reads = Table(
    "verifier_reads",
    metadata,
    _trajectory(index=True),
    required("kind", Text, "file, port or process."),
    optional("path", LargeBinary, "The file."),
    optional("number", Integer, "The port, or the process's pid."),
    one_of("kind", "file", "port", "process"),
    comment="Evidence: one member of E, the set that the verifier read or probed.",
)

shell_changes = Table(
    "shell_changes",
    metadata,
    _trajectory(index=True),
    required("command", Integer, "The command that made the change; -1 for the state before the first step."),
    required("kind", Text, "variable, export, attributes, function, alias or option; lost if all were lost."),
    required("name", LargeBinary, "The name of what changed."),
    required("element", LargeBinary, "An array's key; empty for anything else."),
    optional("value", LargeBinary, "The start of its new value; none if it was unset."),
    one_of("kind", "variable", "export", "attributes", "function", "alias", "option", "lost"),
    comment="Evidence: a command changed the shell's own state.",
)

programs = Table(
    "programs",
    metadata,
    _trajectory(index=True),
    _command(),
    _path(),
    required("ran", Boolean, "False for a program of the same name elsewhere on PATH, which did not run."),
    comment="Evidence: a command ran a program, after an exported variable had changed.",
)

mentions = Table(
    "mentions",
    metadata,
    _trajectory(index=True),
    _command(),
    required("name", LargeBinary, "The variable or function."),
    _path(),
    comment="Evidence: a file that a command ran or read names a changed variable or function.",
)

typed_inputs = Table(
    "typed_inputs",
    metadata,
    _trajectory(index=True),
    required("command", Integer, "The command whose text is the keys."),
    required("opener", Integer, "The command that gave the program the terminal."),
    comment="Evidence: a running program read keys from the terminal.",
)

command_nodes = Table(
    "command_nodes",
    metadata,
    link("id", "commands", "The command.", primary_key=True),
    required("kind", Text, "read or write."),
    required("credit", Double, "q(c)."),
    required("lines_written", Integer, "The lines and markers that it wrote."),
    required("lines_reaching", Integer, "Those of them that reach E."),
    one_of("kind", "read", "write"),
    comment="Derived: a command as a node of the dependency graph.",
)

edges = Table(
    "edges",
    metadata,
    _trajectory(index=True),
    link("source_id", "command_nodes", "The earlier command.", primary_key=True),
    link("target_id", "command_nodes", "The command that depends on it.", primary_key=True, index=True),
    required(
        "kind",
        Text,
        "file, stdout, directory, port, input, variable, function, alias or option.",
        primary_key=True,
    ),
    required("via", LargeBinary, "The first path, port or name that links them."),
    comment="Derived: an edge of the dependency graph.",
)

step_credits = Table(
    "step_credits",
    metadata,
    _trajectory(primary_key=True),
    required("step", Integer, "The step.", primary_key=True),
    required("credit", Double, "q(t), the step's credit."),
    required("factor", Double, "f(t)."),
    required(
        "weight", Double, "w(t). It is stored under every algorithm, and the dependency rule applies it."
    ),
    optional("advantage", Double, "A(t), by the recipe's rule; none if held out, or after an error."),
    _of_step(),
    comment="Derived: a step's share of the learning signal.",
)

trajectory_credits = Table(
    "trajectory_credits",
    metadata,
    _trajectory(primary_key=True),
    optional("fallback", Text, "Why every factor is 1: no_relevant_write, equal_credit or incomplete_trace."),
    one_of("fallback", "no_relevant_write", "equal_credit", "incomplete_trace"),
    comment="Derived: whether a trajectory's credit was redistributed among its steps.",
)

view(
    "command_credit",
    "One row per command, with its q(c) and its step's factor, weight and advantage.",
    f"""
SELECT c.trajectory_id, c.id AS command_id, c.step, c.text AS command, n.kind, n.credit, s.factor, s.weight,
       s.advantage, n.lines_written, n.lines_reaching, c.exit_status, t.reward, k.fallback,
       e.name AS experiment, g.round_id, r.number AS round_number, g.split, rt.name AS task,
       {ON_HEAD_BRANCH},
       t.flags, t.failure
FROM commands c
JOIN command_nodes n ON n.id = c.id
JOIN step_credits s ON s.trajectory_id = c.trajectory_id AND s.step = c.step
JOIN trajectories t ON t.id = c.trajectory_id
JOIN trajectory_credits k ON k.trajectory_id = t.id
JOIN groups g ON g.id = t.group_id
JOIN round_tasks rt ON (rt.round_id, rt.split, rt.task_id) = (g.round_id, g.split, g.task_id)
JOIN rounds r ON r.id = g.round_id
JOIN experiments e ON e.id = r.experiment_id
""",
)

view(
    "credit_usage",
    "One row per epoch or import, counting its trajectories that are not held out. Redistributed, the three "
    "fallbacks and errors add up to trajectories. An epoch that nearly always falls back is plain GRPO.",
    f"""
SELECT e.name AS experiment, r.id AS round_id, r.number AS round_number,
       count(*) AS trajectories,
       count(*) FILTER (WHERE t.error IS NULL AND k.fallback IS NULL) AS redistributed,
       count(DISTINCT g.id) FILTER (WHERE g.flat) AS flat_groups,
       count(DISTINCT g.id) AS groups,
       count(DISTINCT g.id) FILTER (WHERE g.replaced) AS replaced_groups,
       count(*) FILTER (WHERE t.error IS NULL AND k.fallback = 'no_relevant_write') AS no_relevant_write,
       count(*) FILTER (WHERE t.error IS NULL AND k.fallback = 'equal_credit') AS equal_credit,
       count(*) FILTER (WHERE t.error IS NULL AND k.fallback = 'incomplete_trace') AS incomplete_trace,
       count(t.error) AS errors,
       count(*) FILTER (WHERE t.error IS NULL AND k.fallback IS NULL AND NOT g.flat)
           AS redistributed_with_signal,
       avg(t.reward) FILTER (WHERE g.draw = 0) AS mean_reward,
       {ON_HEAD_BRANCH},
       count(*) FILTER (WHERE t.flags <> '{{}}') AS flagged,
       count(t.failure) AS verifier_failures,
       (SELECT count(weights_hash) FROM updates WHERE round_id = r.id) AS effective_updates
FROM groups g
JOIN trajectories t ON t.group_id = g.id
JOIN trajectory_credits k ON k.trajectory_id = t.id
JOIN rounds r ON r.id = g.round_id
JOIN experiments e ON e.id = r.experiment_id
WHERE g.split IN ('train', 'imported')
GROUP BY e.id, r.id
""",
)

view(
    "trajectory_outcomes",
    "One row per trajectory, also if it ran no command, with how it ended and what it scored.",
    f"""
SELECT t.id AS trajectory_id, t.group_id, e.name AS experiment, g.round_id, r.number AS round_number, g.split,
       rt.name AS task, t.ending,
       (SELECT count(*) FROM steps WHERE trajectory_id = t.id) AS steps,
       (SELECT count(*) FROM steps WHERE trajectory_id = t.id AND outcome = 'malformed') AS malformed_steps,
       (SELECT count(*) FROM commands WHERE trajectory_id = t.id) AS commands,
       t.reward, t.error, t.failure, t.flags, k.fallback,
       {ON_HEAD_BRANCH}
FROM trajectories t
JOIN trajectory_credits k ON k.trajectory_id = t.id
JOIN groups g ON g.id = t.group_id
JOIN round_tasks rt ON (rt.round_id, rt.split, rt.task_id) = (g.round_id, g.split, g.task_id)
JOIN rounds r ON r.id = g.round_id
JOIN experiments e ON e.id = r.experiment_id
""",
)
