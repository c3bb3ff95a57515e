"""An older catalog, in SQLite or in PostgreSQL, is brought to this format whole."""

import contextlib
import json
import sqlite3
import tarfile
from pathlib import Path

import pytest
import sqlalchemy as sql

from epaup.errors import ConflictError
from epaup.names import digest_of
from epaup.system import disk
from epaup.trust.invite import home_invite
from epaup_tx import Admin, Publisher
from epaup_tx.fleet.home import Home
from epaup_tx.storage import migration, schema
from epaup_tx.storage.catalog import reading, writing
from epaup_tx.storage.retention import set_retention
from tests.cluster.fixtures import use_cluster
from tests.synthetic import weights_of
from tests.transmitter.steps import Trainer, enrol, open_repository


def load_into_postgres(file, url):
    """The same tables and rows, as the older epaup made them there."""
    old = sql.MetaData()
    source = sql.create_engine(f"sqlite:///{file}", poolclass=sql.NullPool)
    target = sql.create_engine(url.replace("://", "+psycopg://"), poolclass=sql.NullPool)
    old.reflect(source)
    for table in old.tables.values():
        for column in table.c:
            column.type = column.type.as_generic()
            column.autoincrement = False
    with source.connect() as ours, target.begin() as theirs:
        theirs.exec_driver_sql("CREATE SCHEMA epaup; SET search_path = epaup")
        old.create_all(theirs)
        for table in old.tables.values():
            for row in ours.execute(table.select()).mappings():
                theirs.execute(table.insert(), dict(row))


@pytest.fixture
def format():
    return 1


@pytest.fixture(params=["embedded", "cluster"])
def old_home(request, format, private_home, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[2] / f"fixtures/format-{format}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="tar")
    data = tmp_path / "home/transmitter"
    with contextlib.closing(sqlite3.connect(data / "catalog.db")) as catalog, catalog:
        damage = {
            1: "UPDATE records SET damaged = 1",
            2: "INSERT INTO damaged_blobs SELECT name, blob FROM records",
        }
        catalog.execute(f"{damage[format]} WHERE name = 'support-small'")
    if request.param == "cluster":
        load_into_postgres(data / "catalog.db", use_cluster(monkeypatch)["EPAUP_CATALOG"])
        monkeypatch.setenv("EPAUP_BLOBS", str(data / "blobs"))
        (data / "blobs/.fleet").write_text(home_invite(tmp_path / "home").fleet)
    return Home(tmp_path / "home")


def test_every_version_is_listed_and_can_be_rolled_back_to(old_home, tmp_path):
    expected = json.loads((tmp_path / "expected.json").read_text())["weights"]
    with Publisher() as publisher, Admin() as admin:
        assert admin.gc(grace=0).blobs == 0
        listed = [v for head in publisher.list() for v in publisher.versions(head.name)]
        assert {f"{v.name}@{v.version}" for v in listed} == set(expected)
        publisher.pin("support@1")
        assert [publisher.rollback("support").version for _ in range(2)] == [2, 1]
        assert digest_of(weights_of(publisher.fetch("support"))) == expected["support@1"]


@pytest.mark.parametrize("format", [1, 2])
def test_the_tables_are_a_new_catalogs_and_damage_is_remembered(old_home):
    with (
        contextlib.closing(old_home.open_repository()) as repository,
        reading(repository.database) as catalog,
    ):
        found = sql.MetaData(schema=repository.database.schema)
        found.reflect(catalog.connection)
        assert catalog.damaged("support-small") and not catalog.damaged("support")
        assert catalog.count_names("serving") == 2

    def shape(metadata):
        tables = metadata.tables.values()
        return {t.name: (t.c.keys(), {index.name for index in t.indexes}) for t in tables}

    assert shape(found) == shape(schema.metadata)


def test_all_that_is_there_is_kept_until_a_server_says_how_much(old_home, monkeypatch):
    monkeypatch.setattr(migration, "KEEP_VERSIONS", 2)
    with Admin() as admin, contextlib.closing(old_home.open_repository()) as repository:
        assert admin.gc().keep == 3
        set_retention(repository.database, None)
        assert admin.gc().keep == 20


def test_no_catalog_is_migrated_under_an_older_server(old_home):
    url = old_home.backends.catalog.replace("://", "+psycopg://")
    with contextlib.ExitStack() as serving:
        if url:
            engine = sql.create_engine(url, poolclass=sql.NullPool, isolation_level="AUTOCOMMIT")
            run = serving.enter_context(engine.connect()).exec_driver_sql
            run("INSERT INTO epaup.servers VALUES ('old', extract(epoch FROM now()))")
            serving.callback(run, "DELETE FROM epaup.servers")
        else:
            old_home.serving.touch()
            serving.enter_context(disk.lock(old_home.serving))
        with pytest.raises(ConflictError, match="an older epaup is serving"):
            old_home.open_repository()
    old_home.open_repository().close()


def test_a_migration_that_is_cut_short_is_run_again(old_home, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(migration, "_list_versions", interrupt)
        old_home.open_repository()
    with Publisher() as publisher:
        assert len(publisher.versions("support")) == 3


def test_a_version_that_was_signed_anew_and_then_replaced_is_still_listed(trainer, tmp_path):
    trainer.step("founds")
    with Trainer(tmp_path / "b", seed=1, key=enrol(tmp_path)) as leaver, Admin() as admin:
        leaver.step()
        leaver.step()
        admin.revoke_key("other", resign=True)
    trainer.step()
    with open_repository() as repository, writing(repository.database) as catalog:
        catalog.connection.execute(schema.versions.delete())  # Format 1 had only the heads.
        migration._list_versions(catalog, "a")
    assert trainer.kept() == [2, 4]
