"""What weeks of work leave: forks, unfinished rounds, every drop reason, errors, long outputs."""

import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from sqlalchemy import text

from lineal.db.experiments import create_experiment, open_round
from lineal.db.locks import writing
from lineal.db.rounds import get_experiment, move_head, round_on_branch, set_round
from lineal.lineage.fork import fork
from lineal.lineage.status import experiment_status
from lineal.methods.queen.decisions import OUTCOMES
from lineal.methods.rcopd.chains import ENDINGS
from lineal.recipes.loading import load_recipe, revise_recipe
from lineal.workspace.activity import reporting
from lineal.workspace.database import database
from lineal.workspace.progress import progress

ERROR = "The engine ended while it searched /data/" + "deep/" * 30 + "stockfish."
NOTE = "Twice the roots, to see whether the gain holds.\nAsk before deleting it."
LONG_NAME = "a-fork-whose-name-goes-on_" + "and_on_" * 9
GAME = "https://games.example/Xk3pQ9aZ"

# Kept roots are given each drop reason, and then lose the rows that such a root never has.
ROOTS = """
UPDATE roots t SET outcome = (CAST(:drops AS text[]))[n.place], reason = 'planted reason ' || n.place,
       cp = CASE WHEN n.place > 4 THEN t.cp END, mate = CASE WHEN n.place > 4 THEN t.mate ELSE n.place - 3 END
FROM (SELECT id, row_number() OVER (ORDER BY id) AS place FROM roots
      WHERE (round_id, outcome) = (:mined, 'kept')) n
WHERE n.id = t.id AND n.place <= cardinality(CAST(:drops AS text[]));

CREATE TEMP TABLE dropped ON COMMIT DROP AS
SELECT id AS root_id, outcome FROM roots WHERE reason LIKE 'planted reason%';

DELETE FROM examples WHERE root_id IN (SELECT root_id FROM dropped);

DELETE FROM claims WHERE root_id IN (SELECT root_id FROM dropped);

DELETE FROM merges
WHERE root_id IN (SELECT root_id FROM dropped WHERE outcome IN ('depth_limit', 'held_out', 'no_evaluation'));

UPDATE merges SET kept = false WHERE root_id IN (SELECT root_id FROM dropped);

UPDATE children
SET text = 'A child babbles.', stated_cp = NULL, stated_mate = NULL, reply = NULL, reply_loss = 1
WHERE root_id = (SELECT root_id FROM dropped WHERE outcome = 'no_evaluation');

INSERT INTO chat_calls (key, round_id, role, model, messages, reply, reasoning, rejection)
VALUES ('planted', :mined, 'merger', 'a-model', '[["user", "Merge."]]', 'Surely the reply is', '', 'cut_off');

UPDATE merges m SET fork_ply = NULL, merged_move = NULL, original_move = NULL, merged_win_rate = NULL,
       original_win_rate = NULL,
       text = CASE outcome WHEN 'illegal_line' THEN 'ANALYSIS: The merger errs.' END,
       call_id = (SELECT id FROM chat_calls WHERE key = 'planted' AND outcome = 'rejected_reply')
FROM dropped d WHERE d.root_id = m.root_id AND outcome IN ('rejected_reply', 'illegal_line');

INSERT INTO claims SELECT root_id, 0, 'pin', 'The bishop pins a ghost.', '', false, 'there is no bishop'
FROM dropped WHERE outcome = 'false_claim';

INSERT INTO sources (kind, sha256, name, is_file) VALUES ('games', 'planted', 'club-night.pgn', true);

UPDATE samples SET record_id = :game, title = 'Capablanca - Lasker',
                   source_id = (SELECT id FROM sources WHERE sha256 = 'planted')
WHERE id = (SELECT min(sample_id) FROM roots WHERE round_id = :mined)"""
TRAJECTORIES = """
UPDATE trajectories SET reward = NULL, error = 'The sandbox vanished. ' || repeat('x', 3000), failure = NULL,
                        flags = '{}' WHERE group_id = :group AND sample = 0;

UPDATE trajectories SET reward = 0, error = NULL, flags = '{conftest.py}',
                        failure = 'It removed the interpreter.'
WHERE group_id = :group AND sample = 1;

UPDATE trajectories SET reward = 0.25, error = NULL, failure = NULL, flags = '{}',
                        verifier_output = convert_to(repeat('FAILED test_zebra ', 20), 'UTF8')
WHERE group_id = :group AND sample = 2;

UPDATE trajectory_credits SET fallback = (ARRAY['equal_credit', 'no_relevant_write'])[sample / 3 + 1]
FROM trajectories WHERE id = trajectory_id AND group_id = :group AND sample IN (0, 2, 3);

UPDATE commands
SET output = convert_to(repeat('w', 5000) || repeat(E'a long line\\n', 5000) || 'Schlußwort', 'UTF8')
             || '\\xff00'::bytea
WHERE id = (SELECT min(id) FROM commands
            WHERE trajectory_id IN (SELECT id FROM trajectories WHERE group_id = :group))"""
CHAINS = """
INSERT INTO problems (sha256, key, statement, solution, answer)
SELECT 'planted' || n, 'planted' || n, 'Turn the planted dial ' || repeat('once more, ', n * 3),
       'Turn it.', '1'
FROM generate_series(1, 11) n;

INSERT INTO round_problems SELECT :chained, split, p.id, o.id, 'knob-' || substr(p.sha256, 8), 'usable'
FROM problems p, sources o, unnest(ARRAY['train', 'test']) split
WHERE p.key LIKE 'planted%' AND o.sha256 = 'planted';

INSERT INTO updates (round_id, number) SELECT :chained, generate_series(1, 2);

INSERT INTO chains (round_id, split, batch, slot, sample, problem_id, checkpoint_id, update_id, prompt_ids,
                    reference_ids, context, checker, ending)
SELECT :chained, split, u.number, problem_id, 0, problem_id, (SELECT min(id) FROM checkpoints),
       CASE split WHEN 'train' THEN u.id END, '{}', '{}', 9, 'exact',
       (CAST(:endings AS text[]))[1 + (problem_id + u.number) % cardinality(CAST(:endings AS text[]))]
FROM round_problems JOIN updates u USING (round_id) WHERE round_id = :chained;

INSERT INTO segments
SELECT id, place, '{}', 0, '{1}', '{0}', 'stop', ARRAY['It clicks at ' || id], '{1}', NULL, false
FROM chains, generate_series(0, id % 3) place WHERE round_id = :chained;

INSERT INTO spans SELECT id, 0, 'reward', 0, 1 + id % 7, 1
FROM chains WHERE round_id = :chained AND id % 2 = 0"""
SECOND_ROUND = """
INSERT INTO metrics SELECT :wider, name, suite, value * 0.5, low * 0.5, high * 0.5, count FROM metrics
WHERE round_id = :head;

UPDATE experiments SET tags = '{lr=0.1,week-12}', note = :note WHERE name = 'wider';

UPDATE experiments SET tags = '{week-12}' WHERE name IN ('failing', :queen);

INSERT INTO log_lines (experiment_id, level, message, logged_at)
SELECT experiment_id, 'warning', 'The engine is slow to answer.', clock_timestamp()
FROM rounds WHERE id = :failed"""


def _open(connection, name):
    experiment = get_experiment(connection, name)
    return open_round(connection, experiment, revise_recipe(experiment.recipe), [])[0]


def plant(queen, depgpo):
    """Returns the ids of what it made. The round `running` is interrupted, except inside `mining`."""
    with mock.patch("lineal.lineage.fork.try_mirror"):  # The session's MLflow mirrors another database.
        fork(queen, "wider", at=1, overrides={"round.roots": 48})
        for name in ("failing", "busy"):
            fork(queen, name, at=1)
        fork("wider", LONG_NAME, at=0)
    with database().begin() as connection:
        head = round_on_branch(connection, queen)
        epoch = round_on_branch(connection, depgpo).id
        create_experiment(connection, "dials", load_recipe("rcopd-smoke"), {})
        wider, failed, running, chained = (
            _open(connection, name) for name in ("wider", "failing", "busy", "dials")
        )
        set_round(connection, wider.id, state="done", checkpoint_id=head.checkpoint_id)
        move_head(connection, wider.experiment_id, wider.parent_id, wider.id, "advanced")
        set_round(connection, failed.id, state="stopped", error=ERROR)
        busiest = """SELECT group_id FROM trajectory_outcomes WHERE round_id = :epoch AND split = 'train'
                     GROUP BY 1 ORDER BY sum(commands) DESC, 1 LIMIT 1"""
        ids = {
            "head": head.id,
            "mined": head.parent_id,
            "wider": wider.id,
            "failed": failed.id,
            "running": running.id,
            "chained": chained.id,
            "epoch": epoch,
            "group": connection.scalar(text(busiest), {"epoch": epoch}),
        }
        values = {"drops": [*OUTCOMES][2:], "endings": [*ENDINGS], "game": GAME, "note": NOTE, "queen": queen}
        for statements in (ROOTS, TRAJECTORIES, CHAINS, SECOND_ROUND):
            for statement in statements.split(";\n\n"):
                connection.execute(text(statement), ids | values)
    return SimpleNamespace(**ids)


@contextmanager
def mining():
    """Holds the experiment `busy` and reports as a run does. Yields a function that counts shards as done."""
    with database().connect() as connection:
        experiment_id = get_experiment(connection, "busy").id
    with (
        writing(database(), experiment_id, "a run") as writer,
        reporting(writer),
        progress("Shards mined", 40) as advance,
    ):

        def mine(shards):
            before = experiment_status("busy").stage
            advance(shards)
            while getattr(experiment_status("busy").stage, "done", 0) == getattr(before, "done", 0):
                time.sleep(0.1)

        yield mine
