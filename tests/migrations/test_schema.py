import re
import shutil
from uuid import uuid4

import psycopg
import pytest
from sqlalchemy import NullPool, create_engine, make_url

from lineal import migrations
from lineal.db import schema
from lineal.db.bulk import driver
from lineal.db.differences import schema_differences
from lineal.migrations.revise import write_revision
from lineal.migrations.upgrade import upgrade
from lineal.workspace.database import database, database_url, migrate
from lineal.workspace.dumps import run_client
from lineal.workspace.postgres import embedded_url
from tests.workspaces import another_workspace, switched

LATER = """
from alembic import op
revision, down_revision = "9999", "{}"
def upgrade():
    op.execute("CREATE TABLE later (id integer)")
    op.execute("{}")
"""


@pytest.fixture
def empty_url(workspace):
    """A database of its own in the session's cluster, as a shared server would offer."""
    database()
    name = f"empty_{uuid4().hex}"
    with psycopg.connect(embedded_url(workspace, "postgres"), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return embedded_url(workspace, name)


def add_revision(patch, folder, statement="SELECT 1"):
    shutil.copytree(migrations.VERSIONS, folder)
    (folder / "9999_later.py").write_text(LATER.format(migrations.known_revisions()[-1], statement))
    patch.setattr(migrations, "VERSIONS", folder)


def dumped(workspace, url):
    left_out = [f"--exclude-table={name}" for name in (migrations.VERSION_TABLE, f"{schema.OWN_PREFIX}*")]
    lines = run_client(workspace, "pg_dump", url, "--schema-only", "--no-privileges", *left_out).splitlines()
    return [line for line in lines if line and not re.match(r"--|\\(un)?restrict", line)]


def transaction(url):
    return create_engine(make_url(url).set(drivername="postgresql+psycopg"), poolclass=NullPool).begin()


def test_the_migrations_add_up_to_the_tables(workspace, empty_url):
    with database().connect() as connection:
        assert schema_differences(connection) == ([], [], []), "Run scripts/revision."

    # A dump also shows what that comparison passes over, such as sequences and the order of columns.
    with transaction(empty_url) as connection:
        schema.metadata.create_all(connection, schema.lineal_tables())
        for view in schema.views:
            driver(connection).execute(";".join(view.statements()))
    declared = dumped(workspace, make_url(empty_url))
    assert "CREATE TABLE public.rounds (" in declared
    assert dumped(workspace, database_url(workspace)) == declared


DRIFT = """
DROP VIEW checkpoint_lineage;
CREATE VIEW outdated AS SELECT * FROM experiment_rounds;
COMMENT ON VIEW experiment_rounds IS 'Another comment.';
DROP TABLE shards;
CREATE TABLE leftover (id integer);
CREATE TABLE own_kept (round_id bigint REFERENCES rounds);
ALTER TABLE events DROP COLUMN from_round_id, ALTER detail DROP DEFAULT;
ALTER TABLE metrics DROP CONSTRAINT metrics_pkey, ADD PRIMARY KEY (round_id, name);
ALTER TABLE training_metrics ALTER step TYPE bigint;
ALTER TABLE rounds DROP CONSTRAINT rounds_state_check, ADD CONSTRAINT rounds_state_check CHECK (state > '');
"""


def test_a_generated_revision_makes_the_database_match_the_tables(empty_url, tmp_path, monkeypatch):
    monkeypatch.setattr(migrations, "VERSIONS", shutil.copytree(migrations.VERSIONS, tmp_path / "versions"))
    number = len(migrations.known_revisions()) + 1
    with transaction(empty_url) as connection:
        upgrade(connection)
        assert write_revision(connection, "Nothing") is None
        connection.exec_driver_sql(DRIFT)
        path = write_revision(connection, 'Catch up with the "tables"')
        assert path.name == f"{number:04}_catch_up_with_the_tables.py"
        written = path.read_text()
        assert all(word in written for word in ("metrics_pkey", "rounds_state_check", "outdated", "leftover"))
        assert "own_kept" not in written
        upgrade(connection)
        assert schema_differences(connection) == ([], [], [])


def test_every_table_and_view_has_a_comment(sql):
    found = sql("""SELECT relname, obj_description(oid, 'pg_class') AS comment FROM pg_class
                   WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'v')""")
    assert len(found) > 20
    assert [row["relname"] for row in found if not row["comment"]] == [migrations.VERSION_TABLE]


def test_the_embedded_database_migrates_itself_after_a_backup(tmp_path, lineal, sql):
    old = migrations.known_revisions()[-1]
    with another_workspace(tmp_path / "home") as own:
        engine = database()
        with pytest.MonkeyPatch.context() as patch:
            add_revision(patch, tmp_path / "versions")
            migrate(own, engine)  # As each new process does.
            assert sql("SELECT count(*) FROM later") == [{"count": 0}]
        refused = lineal("workspace", "migrate", expect=2).stderr
        assert "schema 9999" in refused and "Upgrade Lineal" in refused
    with another_workspace(tmp_path / "older"):
        lineal("workspace", "restore", own.home / "backups" / "before-schema-9999.dump")
        assert sql("SELECT version_num, to_regclass('later') AS later FROM lineal_version") == [
            {"version_num": old, "later": None}
        ]


def test_a_shared_database_migrates_only_when_asked(empty_url, tmp_path, lineal, monkeypatch):
    with switched(LINEAL_DATABASE_URL=empty_url):
        old = lineal("workspace", "migrate", "--json").json["after"]
        with pytest.MonkeyPatch.context() as patch:
            add_revision(patch, tmp_path / "broken", "SELECT 1 / 0")
            assert "is unchanged: division by zero" in lineal("workspace", "migrate", expect=1).stderr
        add_revision(monkeypatch, tmp_path / "versions")
        assert "lineal workspace migrate" in lineal("status", expect=2).stderr
        assert lineal("workspace", "migrate", "--json").json == {"before": old, "after": "9999"}
        assert lineal("status", "--json").json == []
