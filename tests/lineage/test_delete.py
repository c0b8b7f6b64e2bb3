"""A deletion leaves nothing of the experiment alone, and takes nothing from any other."""

import random
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from mlflow.entities import ViewType
from sqlalchemy import text

from lineal.db.deletions import InUse, delete_rows
from lineal.db.ownership import Ownership
from lineal.db.policy.exclusions import KnownTask, pinned_demonstrations, write_source_tasks
from lineal.db.policy.tasks import write_tasks
from lineal.db.queen.samples import Drawn, write_samples
from lineal.db.rounds import get_experiment
from lineal.db.schema import SOURCE_HASH, lineal_tables
from lineal.db.sources import register_source
from lineal.flows import delete as deleting
from lineal.flows.run import run
from lineal.flows.schedule import _deployment, schedule
from lineal.flows.session import prefect_session
from lineal.lineage import replay
from lineal.lineage.fork import fork
from lineal.lineage.status import experiment_status
from lineal.methods.errors import InputError, RunError
from lineal.workspace.database import database
from lineal.workspace.mirror import mlflow_client
from lineal.workspace.store import Store
from lineal.workspace.verifying import verify
from tests.toy import Toy


def mentions(connection, word):
    """The tables in which any row has this word."""
    tables = connection.scalars(text("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")).all()
    return {
        table
        for table in tables
        if connection.scalar(text(f"SELECT 1 FROM {table} t WHERE t::text ~ :word LIMIT 1"), {"word": word})
    }


def stored_files():
    return {path for path in Path(Store().root).rglob("*") if path.is_file()}


def mlflow_runs(ids):
    client = mlflow_client()
    homes = [one.experiment_id for one in client.search_experiments(ViewType.ALL)]
    wanted = ", ".join(f"'{one}'" for one in ids)
    return {
        one.info.run_id for one in client.search_runs(homes, f"attributes.run_id IN ({wanted})", ViewType.ALL)
    }


def test_a_fork_keeps_what_it_inherits_and_nothing_else_is_left(
    tmp_path, lineal, sql, monkeypatch, workspace
):
    before = stored_files()
    toy = Toy(tmp_path)
    toy.run(1)
    child = f"fork-{toy.name[4:]}"
    fork(toy.name, child, at=0)
    with toy.signal("fail"), pytest.raises(RunError):
        toy.run(2)  # It leaves a snapshot.
    schedule(toy.name, "0 0 29 2 *", rounds=5, worker=False)
    run_ids = [
        row["mlflow_run_id"]
        for row in sql(f"""SELECT mlflow_run_id FROM training_runs
        JOIN experiment_rounds USING (round_id) WHERE experiment = '{toy.name}' ORDER BY id""")
    ]
    client = mlflow_client()
    for run_id in run_ids:
        client.log_text(run_id, "A user's own.", "remark.txt")
    remarks = [workspace.home / "mlflow" / run_id / "artifacts/remark.txt" for run_id in run_ids]
    inherited = experiment_status(child).rounds

    promoted = client.copy_model_version(f"models:/{toy.name}@head", f"promoted-{child}")
    assert f"models:/{promoted.name}/1 in MLflow" in lineal("delete", toy.name, "--yes", expect=2).stderr
    client.delete_registered_model(promoted.name)

    state = sql("SELECT * FROM experiments ORDER BY id"), stored_files()
    planned = lineal("delete", toy.name, "--dry-run", "--json").json
    assert (planned["kept"], planned["rows"]["rounds"], planned["files"]) == ({child: [0]}, 2, 3)
    assert "Kept for its fork" in lineal("delete", toy.name, input="n\n", expect=1).stderr
    lineal("delete", toy.name, expect=1)  # No answer is no.
    assert (sql("SELECT * FROM experiments ORDER BY id"), stored_files()) == state

    with monkeypatch.context() as patch:  # The process ends after the rows have gone.
        patch.setattr(deleting, "_remove_remains", lambda *_: sys.exit(9))
        lineal("delete", toy.name, input="y\n", expect=9)
    assert "is unfinished" in lineal("fork", child, toy.name, expect=2).stderr
    done = lineal("delete", toy.name, "--yes", "--json").json
    assert done == planned | {"rows": {}, "kept": {}, "dry_run": False}

    assert len(stored_files() - before) == 3 and verify(child).problems == []
    assert mlflow_runs(run_ids) == {run_ids[0]} and not client.search_registered_models(
        f"name = '{toy.name}'"
    )
    assert client.get_experiment_by_name(toy.name) is None
    assert [path.exists() for path in remarks] == [True, False, False]
    with prefect_session():
        assert _deployment(toy.name) is None
    assert "no experiment" in lineal("delete", toy.name, "--yes", expect=2).stderr

    trained = run(name=child, rounds=1)
    assert [(one.id, one.metrics) for one in trained.rounds[:1]] == [
        (one.id, one.metrics) for one in inherited
    ]
    assert "from " + toy.name + ", which is deleted" in lineal("logs", child).stdout
    assert client.get_model_version_by_alias(child, "toy-0").run_id == run_ids[0]
    assert len(client.search_model_versions(f"name = '{child}'")) == 2

    lineal("delete", child, "--yes")
    assert stored_files() == before and mlflow_runs(run_ids) == set()
    assert client.search_experiments(filter_string=f"name LIKE '%{toy.name[4:]}%'") == []
    assert not remarks[0].exists()
    with database().connect() as connection:
        assert mentions(connection, toy.name[4:]) == set()


@pytest.fixture
def scratch():
    """A transaction that is never committed."""
    with database().connect() as connection:
        execute(connection, "UPDATE experiments SET recipe = recipe - 'exclude'")  # Those of other tests.
        yield connection


def execute(connection, statement, **values):
    return connection.execute(text(statement), values)


def remove(connection, name):
    """Deletes first whatever other tests have built on it."""
    try:
        with connection.begin_nested():
            return delete_rows(connection, get_experiment(connection, name))
    except InUse as refusal:
        for user in refusal.users:
            remove(connection, user)
        return remove(connection, name)


def add_experiment(connection, name, start=None):
    statement = """INSERT INTO experiments (name, method, recipe, overrides, head_id, forked_from_id)
                   VALUES (:name, 'none', '{}', '{}', :start, :start) RETURNING id"""
    return execute(connection, statement, name=name, start=start).scalar()


def add_round(connection, name):
    statement = """
        WITH made AS (
            INSERT INTO rounds (experiment_id, parent_id, number, attempt, state, recipe, seed, rules_version,
                                lineal_version, policy)
            SELECT e.id, e.head_id, coalesce(head.number + 1, 0), (SELECT count(*) + 1 FROM rounds), 'done',
                   '{}', 0, 1, '', 'none'
            FROM experiments e LEFT JOIN rounds head ON head.id = e.head_id WHERE name = :name RETURNING id)
        UPDATE experiments SET head_id = (SELECT id FROM made) WHERE name = :name RETURNING head_id"""
    return execute(connection, statement, name=name).scalar()


@pytest.mark.parametrize("seed", range(3))
def test_in_any_tree_of_forks_the_others_keep_exactly_their_rounds(scratch, seed):
    def histories():
        query = """SELECT experiment, round_id, on_head_branch FROM experiment_rounds
                   WHERE experiment LIKE 'tree-%' ORDER BY 1, 2"""
        return execute(scratch, query).all()

    rng = random.Random(seed)
    names = ["tree-0"]
    add_experiment(scratch, names[0])
    made = [add_round(scratch, names[0])]
    for _ in range(30):
        name, round_id, _ = rng.choice(histories())
        if (lot := rng.random()) < 0.6:
            made.append(add_round(scratch, name))
        elif lot < 0.8:
            execute(
                scratch, "UPDATE experiments SET head_id = :id WHERE name = :name", id=round_id, name=name
            )
        elif len(names) < 5:
            names.append(f"tree-{len(names)}")
            add_experiment(scratch, names[-1], round_id)
    assert len(names) > 2
    for name in rng.sample(names, len(names)):
        expected = [row for row in histories() if row.experiment != name]
        delete_rows(scratch, get_experiment(scratch, name))
        left = execute(scratch, "SELECT id FROM rounds WHERE id = ANY(:ids)", ids=made).scalars()
        assert histories() == expected and set(left) == {row.round_id for row in expected}


OWN_TABLES = """
CREATE TABLE own_lessons (id serial PRIMARY KEY, experiment_id bigint NOT NULL REFERENCES experiments,
    teacher_id bigint NOT NULL REFERENCES rounds, round_id bigint NOT NULL REFERENCES rounds,
    call_id bigint REFERENCES chat_calls);
CREATE TABLE "own_Marks" ("Lesson" int NOT NULL REFERENCES own_lessons ON DELETE CASCADE);
CREATE TABLE own_either (lesson_id int REFERENCES own_lessons, round_id bigint REFERENCES rounds);
CREATE TABLE own_settings (experiment_id bigint NOT NULL REFERENCES experiments)"""


def test_unknown_tables_are_followed_by_their_keys_and_shared_rows_stay(scratch):
    def lesson(owner, round_id, teacher, call=None):
        statement = """
            WITH made AS (INSERT INTO own_lessons VALUES (DEFAULT, :owner, :teacher, :round, :call)
                          RETURNING id),
                 mark AS (INSERT INTO "own_Marks" SELECT id FROM made)
            INSERT INTO own_either SELECT id, NULL FROM made RETURNING lesson_id"""
        return execute(scratch, statement, owner=owner, teacher=teacher, round=round_id, call=call).scalar()

    def call(key):
        statement = """INSERT INTO chat_calls (key, round_id, role, model, messages, reply, reasoning)
                       VALUES (:key, :round, 'merger', '', '[]', '', '') RETURNING id"""
        return execute(scratch, statement, key=key, round=later).scalar()

    scratch.exec_driver_sql(OWN_TABLES)
    parent = add_experiment(scratch, "elder")
    first, later = add_round(scratch, "elder"), add_round(scratch, "elder")
    child = add_experiment(scratch, "younger", first)
    own = add_round(scratch, "younger")
    reused = call("reused")
    kept = [lesson(parent, first, first), lesson(child, own, first, reused)]
    lesson(parent, later, first, reused), lesson(parent, later, first, call("unused"))
    execute(scratch, "INSERT INTO own_settings VALUES (:parent), (:child)", parent=parent, child=child)

    with pytest.raises(InUse, match="younger refers to its rounds"), scratch.begin_nested():
        lesson(child, own, later)
        delete_rows(scratch, get_experiment(scratch, "elder"))
    deleted = delete_rows(scratch, get_experiment(scratch, "elder"))
    expected = {'"own_Marks"': 2, "own_either": 2, "own_lessons": 2, "own_settings": 1, "chat_calls": 1}
    assert deleted == (expected | {"experiments": 1, "rounds": 1}, {"younger": [0]})
    assert execute(scratch, "SELECT id, experiment_id FROM own_lessons ORDER BY id").all() == [
        (one, child) for one in kept
    ]
    assert execute(scratch, "SELECT round_id FROM chat_calls WHERE id = :id", id=reused).scalar() == own


@pytest.mark.parametrize(("fixture", "evidence"), [("mixed", "children"), ("depgpo", "commands")])
def test_a_real_fork_replays_as_before(fixture, evidence, request, scratch, monkeypatch):
    name = request.getfixturevalue(fixture)
    monkeypatch.setattr(replay, "reading", lambda: nullcontext(scratch))
    status = experiment_status(name)
    copying = """INSERT INTO experiments (name, method, recipe, overrides, head_id, forked_from_id)
                 SELECT 'last-heir', method, recipe, overrides, :id, :id
                 FROM experiments WHERE name = :name"""
    execute(scratch, copying, id=status.head.id, name=name)
    before = replay.replay("last-heir")
    remove(scratch, name)
    after = replay.replay("last-heir")
    assert (after.checked, after.mismatches) == (before.checked, 0) and after.checked > 0

    # With the last experiment that has it, the round goes from every table.
    ids = [status.head.id]
    gone = set()
    for heir in (
        execute(
            scratch, "SELECT DISTINCT experiment FROM experiment_rounds WHERE round_id = ANY(:ids)", ids=ids
        )
        .scalars()
        .all()
    ):
        if execute(scratch, "SELECT 1 FROM experiments WHERE name = :name", name=heir).first():
            gone |= remove(scratch, heir).counts.keys()
    assert {evidence, "checkpoint_files", "measurements"} <= gone
    assert not execute(scratch, "SELECT 1 FROM rounds WHERE id = ANY(:ids)", ids=ids).first()


def test_only_inputs_and_the_engine_cache_belong_to_no_experiment(scratch):
    owners = Ownership(scratch)
    unowned = [table for table in lineal_tables() if table.name not in owners.tables]
    inputs = {table.name for table in unowned if {"id", "sha256"} <= set(table.c.keys())}
    described = {link.table for link in owners.every_link if link.target in inputs}
    hashed = {table.name for table in unowned if any(column.info == SOURCE_HASH for column in table.c)}
    assert {table.name for table in unowned} - inputs - described - hashed == {
        "deletions",
        "engine_lines",
        "engines",
    }


def excluder(connection, name, source):
    """A fork that shares no round, as when round 0 trained on what it excludes."""
    statement = """INSERT INTO experiments (name, method, recipe, overrides)
        SELECT 'careful', method,
               jsonb_set(recipe, '{exclude}',
                         jsonb_build_object('sources', ARRAY[CAST(:source AS text)])), '{}'
        FROM experiments WHERE name = :name"""
    execute(connection, statement, name=name, source=source)
    add_experiment(connection, "tainted")
    return add_round(connection, "tainted")


def test_excluded_demonstrations_outlast_the_only_round_that_read_them(scratch, depgpo):
    round_id = excluder(scratch, depgpo, "f" * 64)
    statement = """INSERT INTO demonstrations (round_id, number, source_id, place, messages, state)
                   SELECT :round, 0, :source, '', messages, 'kept' FROM demonstrations LIMIT 1"""
    execute(
        scratch,
        statement,
        round=round_id,
        source=register_source(scratch, "demonstrations", "f" * 64, "gone"),
    )
    execute(
        scratch,
        """UPDATE rounds SET recipe = '{"agent": {"task": "{instruction}"}}' WHERE id = :id""",
        id=round_id,
    )
    assert deleting._delete_rows(scratch, get_experiment(scratch, "tainted")).counts["demonstrations"] == 1
    assert len(pinned_demonstrations(scratch, ["f" * 64])) == 1


def test_the_only_record_of_excluded_positions_is_not_deleted(scratch, queen):
    round_id = excluder(scratch, queen, "e" * 64)
    source = register_source(scratch, "games", "e" * 64, "a file too large to copy")
    write_samples(scratch, round_id, "roots", [Drawn("a position", "its key", source)])
    with pytest.raises(InputError, match="only its rounds tell what careful must not train on"):
        deleting._delete_rows(scratch, get_experiment(scratch, "tainted"))


def test_inputs_go_with_their_last_user_unless_an_exclusion_rests_on_them(scratch, depgpo):
    def give(name, number):
        folder, task = f"{number}a" * 32, f"{number}b" * 32
        add_experiment(scratch, name)
        write_source_tasks(scratch, [KnownTask(folder, f"task-{number}", task, "Do it.", task)])
        statement = "INSERT INTO round_tasks VALUES (:round, 'train', :task, :name, '', :source, 'usable')"
        task_id = write_tasks(scratch, {task: "Do it."})[task]
        source = register_source(scratch, "tasks", folder, Path("/absent"))
        execute(
            scratch,
            statement,
            round=add_round(scratch, name),
            task=task_id,
            name=f"task-{number}",
            source=source,
        )
        execute(scratch, "INSERT INTO task_checks VALUES (:task, :name)", task=task_id, name=name)

    def inputs_deleted_with(name):
        counts = deleting._delete_rows(scratch, get_experiment(scratch, name)).counts
        return {table: counts[table] for table in counts.keys() - {"experiments", "rounds", "round_tasks"}}

    give("first-user", 1)
    give("last-user", 1)
    give("only-user", 2)
    careful = """INSERT INTO experiments (name, method, recipe, overrides)
                 SELECT 'careful', method, jsonb_set(recipe, '{exclude}', '{"records": ["task-2"]}'), '{}'
                 FROM experiments WHERE name = :name"""
    execute(scratch, careful, name=depgpo)
    assert inputs_deleted_with("first-user") == inputs_deleted_with("only-user") == {}
    assert inputs_deleted_with("last-user") == {"sources": 1, "source_tasks": 1, "tasks": 1, "task_checks": 2}
    assert mentions(scratch, "(1a){32}|(1b){32}") == set()
