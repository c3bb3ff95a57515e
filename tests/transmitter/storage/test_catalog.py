import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from epaup.errors import ConflictError, NotFoundError, RefusedError
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_tx import Publisher
from epaup_tx.admin import Admin
from epaup_tx.fleet.locator import HomeLocator
from epaup_tx.heads.next_head import Target
from epaup_tx.heads.session import Signer
from epaup_tx.server.feed import Feed
from epaup_tx.server.presence_writer import PresenceWriter
from epaup_tx.storage import presence, schema
from epaup_tx.storage.catalog import Catalog, reading, writing
from epaup_tx.storage.retention import collect
from tests.synthetic import Training, weights_of


@pytest.fixture
def publish(home, tmp_path):
    training = Training()
    with Publisher() as publisher:
        yield lambda name="support": publisher.publish(training.step().save(tmp_path / "a"), name)


def arrive(database, id, patterns, server="a", session=None):
    (batch := presence.Batch()).arrive(
        id, pb.ReceiverIdentity(), patterns, server, session or id + server
    )
    batch.write(database)


def go_down(database, seconds_ago, **which):
    with database.writing() as connection:
        until = database.now() - seconds_ago
        connection.execute(schema.leases.update().values(until=until).filter_by(**which))


def test_patterns_choose_names_and_are_never_sql(repository, publish):
    for name in ("a_b", "a-b", "axb"):
        publish(name)

    def listed(*patterns):
        return [named.name for named in repository.state(patterns).heads]

    assert listed("*") == ["a-b", "a_b", "axb"]
    assert listed("a_*") == listed("a_b", "absent") == ["a_b"]
    assert listed() == []


def test_of_racing_commits_exactly_one_wins(home, repository, publish, tmp_path):
    publish()
    with contextlib.closing(HomeLocator(home.path, None)) as locator:
        session = Signer(locator, None).unlocked_session("support")
        current = session.current

    def commit(racer):
        head = session.sign(Target(current.target.stable, lifetime=1000 * racer))
        request = pb.CommitRequest(name="support", previous=current.previous, head=head.envelope)
        with contextlib.closing(home.open_repository()) as own, contextlib.suppress(ConflictError):
            own.commit(request)
            own.commit(request)  # The same head twice succeeds.
            return head.envelope

    with ThreadPoolExecutor(6) as pool:
        (winner,) = filter(None, pool.map(commit, range(1, 7)))
    newest, _ = repository.history("support", 0).heads
    assert newest.head == winner


def test_a_failed_write_leaves_nothing(repository, publish):
    publish()
    with pytest.raises(ZeroDivisionError), writing(repository.database) as catalog:
        catalog.keep_records("support", set())
        assert catalog.records("support") == {}
        raise ZeroDivisionError
    with reading(repository.database) as catalog:
        assert len(catalog.records("support")) == 1


def test_a_snapshot_neither_sees_nor_holds_up_a_publish(repository, publish):
    publish("first")
    with repository.database.snapshot() as connection:
        assert Catalog(connection).count_names("serving") == 1
        publish("second")
        assert Catalog(connection).count_names("serving") == 1


def test_collection_keeps_the_newest_and_what_a_receiver_runs(repository, tmp_path):
    with Publisher() as publisher:
        for seed in range(5):
            publisher.publish(Training(rank=1 + seed).save(tmp_path / str(seed)), "support")
            if seed == 0:
                with reading(repository.database) as catalog:
                    (record,) = catalog.records("support")
        report = pb.NameReport(name="support", live={"record": record})
        (batch := presence.Batch()).report("r", pb.ReportRequest(reports=[report]))
        batch.write(repository.database)
        collected = collect(repository.database, repository.blobs, keep=2)
        assert (collected.releases, collected.blobs) == (2, 2)
        for version in (1, 4, 5):
            fetched = publisher.fetch(f"support@{version}")
            assert weights_of(fetched) == weights_of(tmp_path / str(version - 1))
        with pytest.raises(NotFoundError):
            publisher.fetch("support@2")


def test_followers_are_those_of_every_live_server(repository):
    database = repository.database
    arrive(database, "1", ["support"], "a")
    arrive(database, "2", ["sup*"], "b")
    arrive(database, "3", ["other"], "b")
    arrive(database, "4", ["*"], "c")
    go_down(database, 1, server="b")
    go_down(database, presence.RETURN_SECONDS, server="c")
    assert presence.renew(database, "a") == {"1a"}
    presence.forget_absent(database)
    assert sorted(presence.followers(database, "support")) == ["1", "2"]
    found = {s.id: (s.connected, s.returning) for s in presence.statuses(database, ["support"])}
    assert found == {"1": (True, False), "2": (False, True), "4": (False, False)}


def test_receivers_have_time_to_return_however_long_no_server_ran(repository):
    database = repository.database
    arrive(database, "1", ["*"])
    go_down(database, 3600)
    assert presence.followers(database, "support") == []
    presence.renew(database, "b", has_come_up=True)
    presence.renew(database, "b")
    assert presence.followers(database, "support") == ["1"]


def test_a_receiver_that_stopped_is_soon_forgotten_unless_it_is_held(repository):
    database = repository.database
    held = pb.NameReport(name="a", held_at=1, live={"record": "r"})
    for id, said in {"silent": {}, "stopped": {"is_stopping": True}}.items():
        arrive(database, id, ["*"])
        (batch := presence.Batch()).report(id, pb.ReportRequest(**said))
        batch.write(database)
    arrive(database, "held", ["*"])
    (batch := presence.Batch()).report("held", pb.ReportRequest(reports=[held], is_stopping=True))
    batch.write(database)
    with database.writing() as connection:
        connection.execute(schema.receivers.update().values(seen_at=time.time() - 7200))
    presence.forget_absent(database)
    assert [status.id for status in presence.statuses(database, ["*"])] == ["held", "silent"]


def test_a_late_word_from_one_replica_does_not_disconnect_a_receiver_of_another(repository):
    database = repository.database
    arrive(database, "1", ["*"], "b")
    arrive(database, "1", ["*"], "a", "old")
    (batch := presence.Batch()).end("old")
    batch.write(database)
    assert presence.followers(database, "support") == ["1"]


def test_a_thousand_reports_share_one_transaction(repository):
    writes = []

    async def report_all():
        writer = PresenceWriter(repository.database, lambda: writes.append(1))
        task = asyncio.create_task(writer.run())
        requests = [
            pb.ReportRequest(receiver={"secret": b"%16d" % n}, reports=[{"name": "support"}])
            for n in range(1000)
        ]
        await asyncio.gather(*map(writer.report, requests))
        task.cancel()

    asyncio.run(report_all())
    with repository.database.reading() as connection:
        assert len(connection.execute(schema.reports.select()).all()) == 1000
    assert len(writes) == 1


def test_the_feed_follows_a_catalog_that_has_gone_back(repository, publish):
    publish("kept")
    publish("lost")

    async def follow():
        feed = Feed(repository.database)
        await feed.refresh()
        with repository.database.writing() as connection:
            connection.execute(schema.names.delete().where(schema.names.c.name == "lost"))
            connection.execute(
                schema.meta.update().values(last_change=schema.meta.c.last_change - 1)
            )
        await feed.refresh()
        return list(feed.heads)

    assert asyncio.run(follow()) == ["kept"]


def test_a_newer_catalog_is_refused(home, repository):
    with repository.database.writing() as connection:
        connection.execute(schema.meta.update().values(format=schema.CATALOG_FORMAT + 1))
    with pytest.raises(RefusedError, match="upgrade"):
        home.open_repository()


def test_a_backup_is_an_embedded_home(publish, tmp_path, monkeypatch):
    publish()
    publish()
    with Admin() as admin:
        copy = admin.backup(tmp_path / "copy")
    for variable in ("EPAUP_CATALOG", "EPAUP_BLOBS"):
        monkeypatch.delenv(variable, raising=False)
    with Publisher(copy) as restored:
        assert weights_of(restored.fetch("support")) == weights_of(tmp_path / "a")
    assert (copy / "transmitter/catalog.db").exists()


def test_a_replica_that_was_taken_for_dead_lists_its_receivers_again(repository):
    database = repository.database

    async def stall_and_return():
        writer = PresenceWriter(database, lambda: None)
        task = asyncio.create_task(writer.run())
        await writer.heartbeat()
        async with writer.session(pb.ReceiverIdentity(secret=b"s" * 32), ["*"]):
            go_down(database, 3600)
            presence.renew(database, "another")
            assert presence.followers(database, "a") == []
            written = writer.written
            await writer.heartbeat()
            await asyncio.wait_for(written.wait(), 30)
            assert len(presence.followers(database, "a")) == 1
        task.cancel()

    asyncio.run(stall_and_return())
