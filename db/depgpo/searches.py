"""Finds tasks, commands and transcripts for the browser's search box."""

from sqlalchemy import Connection

from lineal.db.depgpo.listings import TASK
from lineal.db.paging import Page, bytes_say, says, scan_page

ROUNDS_OF_A_TASK = 12
_PLACE = "rt.name AS task, g.round_id, r.number AS round_number, e.name AS experiment"
_ROUND = "JOIN rounds r ON r.id = g.round_id JOIN experiments e ON e.id = r.experiment_id"
_TASKS = f"""
SELECT k.id, k.instruction, played.rounds FROM tasks k,
LATERAL (SELECT json_agg(latest) AS rounds FROM (
             SELECT DISTINCT {_PLACE} FROM groups g {TASK} {_ROUND}
             WHERE g.task_id = k.id AND g.flat IS NOT NULL
             ORDER BY g.round_id DESC LIMIT {ROUNDS_OF_A_TASK}) latest) played
WHERE k.id > :after AND k.id <= :until AND played.rounds IS NOT NULL
  AND ({says("k.instruction")} OR k.id IN (SELECT task_id FROM round_tasks WHERE {says("name")}))
ORDER BY k.id LIMIT :limit"""
_COMMANDS = f"""
SELECT c.id, c.trajectory_id, c.number, c.text, {_PLACE}
FROM (SELECT * FROM commands WHERE id > :after AND id <= :until AND {says("text")} ORDER BY id LIMIT :limit) c
JOIN trajectories t ON t.id = c.trajectory_id JOIN groups g ON g.id = t.group_id {TASK} {_ROUND}
ORDER BY c.id"""
_NOTICES = "concat_ws(' ', t.error, t.failure, array_to_string(t.flags, ' '), t.incomplete)"
# A reply holds its commands, which have a list of their own.
_TRANSCRIPTS = f"""
SELECT t.id, found.*, {_PLACE}
FROM trajectories t JOIN groups g ON g.id = t.group_id {TASK} {_ROUND},
LATERAL (SELECT 'error' AS what, '' AS anchor, convert_to({_NOTICES}, 'UTF8') AS text WHERE {says(_NOTICES)}
         UNION ALL SELECT 'output', 'c' || number, output FROM commands
                   WHERE trajectory_id = t.id AND {bytes_say("output")}
         UNION ALL SELECT 'reply', 'step-' || step, convert_to(reply, 'UTF8') FROM steps
                   WHERE trajectory_id = t.id AND {says("reply")} AND NOT {says("coalesce(shell, '')")}
         UNION ALL SELECT 'verifier', 'verifier', t.verifier_output WHERE {bytes_say("t.verifier_output")}
         UNION ALL SELECT 'file', 'files', path || '\\x0a'::bytea || content FROM file_versions
                   WHERE trajectory_id = t.id AND kind = 'text'
                     AND ({bytes_say("path")} OR {bytes_say("content")})
         UNION ALL SELECT 'imported from', '', convert_to(o.path, 'UTF8') FROM imports i
                   JOIN sources o ON o.id = i.source_id WHERE trajectory_id = t.id AND {says("o.path")}
         LIMIT 1) found
WHERE t.id > :after AND t.id <= :until ORDER BY t.id LIMIT :limit"""


def tasks_saying(connection: Connection, phrase: str, after: int, seconds: float) -> Page:
    """By name or instruction. Each has the latest `rounds` that sampled it."""
    return scan_page(connection, "tasks", _TASKS, after, seconds, phrase=phrase)


def commands_saying(connection: Connection, phrase: str, after: int, seconds: float) -> Page:
    return scan_page(connection, "commands", _COMMANDS, after, seconds, phrase=phrase)


def transcripts_saying(connection: Connection, phrase: str, after: int, seconds: float) -> Page:
    """The trajectories with the phrase in an error, an output, a reply or a file, or in their own path."""
    return scan_page(connection, "trajectories", _TRANSCRIPTS, after, seconds, cost=20, phrase=phrase)
