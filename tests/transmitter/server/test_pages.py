"""A fleet with more names than fit one message."""

import asyncio
import contextlib
import dataclasses
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from epaup.errors import NotFoundError, RefusedError
from epaup.transport.connection import Connection
from epaup.trust.invite import home_invite
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_tx.fleet.home import Home
from epaup_tx.server import feed as feed_module
from epaup_tx.server.feed import Feed
from epaup_tx.server.service import Service
from epaup_tx.storage import catalog, presence
from tests.fleet import Fleet
from tests.transmitter.steps import Trainer

# Such heads take 30 kB, so nine make a page.
LABELS = {f"label-{n}": "x" * 1000 for n in range(30)}
NAMES = [f"n{7 * n % 12:02}" for n in range(12)]


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    with (
        Fleet(tmp_path_factory.mktemp("pages")) as fleet,
        Trainer(fleet.folder / "adapter", home=fleet.home) as trainer,
        contextlib.closing(Connection(lambda: home_invite(fleet.home))) as connection,
    ):
        for name in NAMES:
            trainer.step(name, labels=LABELS)
        yield trainer, connection


def names_in(*states):
    return [named.name for state in states for named in state.heads]


def test_a_cache_is_sent_the_newest_names_first(crowded):
    trainer, connection = crowded
    cache = pb.ReceiverIdentity(secret=b"s" * 32, serves_on_request=True)
    request = pb.WatchRequest(patterns=["n*", "new"], receiver=cache)
    with contextlib.closing(connection.watch(request)) as states:
        first, last = next(states), next(states)
        assert names_in(first, last) == NAMES[::-1]
        assert (first.has_more, last.has_more) == (True, False)
        assert first.keyrings and not last.keyrings
        assert not any(named.is_new for named in [*first.heads, *last.heads])
        trainer.step("new")
        [new] = next(states).heads
        assert new.is_new and new.record
    trainer.delete("new")


def test_a_watcher_that_knows_no_pages_gets_one_message(crowded):
    _, connection = crowded
    with contextlib.closing(connection.watch(pb.WatchRequest(patterns=NAMES))) as states:
        whole = next(states)
    assert names_in(whole) == NAMES[::-1] and not whole.has_more


def test_versions_come_newest_first_until_the_name_is_deleted(crowded):
    trainer, connection = crowded
    for _ in range(3):
        trainer.step("a")
    trainer.rollback("a")
    listed = connection.versions("a").versions
    assert [(v.version, v.standing) for v in listed] == [(3, False), (2, True), (1, True)]
    trainer.delete("a")
    with pytest.raises(NotFoundError):
        connection.versions("a")


def test_lists_and_statuses_are_whole_though_they_come_in_pages(trainer, monkeypatch):
    names = ["a", "b-1", "b_1", "b1", "c"]
    for name in [*names, "b-gone"]:
        trainer.step(name)
    trainer.delete("b-gone")
    monkeypatch.setattr(catalog, "_PAGE_NAMES", 3)
    monkeypatch.setattr(presence, "_PAGE_REPORTS", 4)
    with serving_here(trainer.home) as (connection, service):
        for receiver in ("1", "2"):
            identity = pb.ReceiverIdentity(secret=receiver.encode() * 32, label=receiver)
            next(connection.watch(pb.WatchRequest(patterns=["*"], receiver=identity)))
            said = [pb.NameReport(name=name) for name in names]
            connection.report(pb.ReportRequest(receiver=identity, reports=said))
        assert names_in(connection.state(["*"])) == sorted(names)
        assert names_in(connection.state(["b*", "c"])) == sorted(names[1:])
        with contextlib.closing(connection.watch_status("", 30)) as statuses:
            for status in (connection.status(""), next(statuses), next(statuses)):
                assert names_in(status.state) == sorted(names) and len(status.state.keyrings) == 1
                reported = [sorted(a.report.name for a in r.reports) for r in status.receivers]
                assert reported == [sorted(names)] * 2
        calls = service.metrics.registry.get_sample_value
        pages = [calls("epaup_tx_calls_total", {"method": call}) for call in ("List", "Status")]
        assert pages == [4, 3]


@contextlib.contextmanager
def serving_here(home):
    """A server in this process, whose pages a test can make small."""

    async def serve(started):
        service = Service(repository, None)
        invite.address = f"127.0.0.1:{await service.start('127.0.0.1:0')}"
        stop = asyncio.Event()
        started.set_result((service, asyncio.get_running_loop(), stop))
        await stop.wait()
        await service.stop()

    invite = home_invite(home)
    with (
        contextlib.closing(Home(home).open_repository()) as repository,
        ThreadPoolExecutor(1) as pool,
    ):
        started = Future()
        pool.submit(asyncio.run, serve(started))
        service, loop, stop = started.result(30)
        try:
            with contextlib.closing(Connection(lambda: invite)) as connection:
                yield connection, service
        finally:
            loop.call_soon_threadsafe(stop.set)


def watch_a_page_at_a_time(trainer, steps, in_pages=True):
    """Take one message after each step."""

    async def watch(repository):
        feed = Feed(repository.database)
        await feed.refresh()
        (grant,) = feed.access.grants.values()
        with feed.watching(["*"]) as watcher:
            states = feed.states(grant, watcher, in_pages)
            found = []
            for step in steps:
                step()
                await feed.refresh()
                state = await anext(states)
                found.append(([(n.name, n.is_new) for n in state.heads], state.has_more))
            return found

    with contextlib.closing(Home(trainer.home).open_repository()) as repository:
        return asyncio.run(watch(repository))


def test_a_new_head_does_not_wait_for_the_last_page(trainer, monkeypatch):
    monkeypatch.setattr(feed_module, "_PAGE_BYTES", 1)
    for name in "abcd":
        trainer.step(name)
    steps = [lambda: None, lambda: trainer.step("a"), lambda: None, lambda: None]
    assert watch_a_page_at_a_time(trainer, steps) == [
        ([("d", False)], True),
        ([("a", True), ("c", False)], True),
        ([("b", False)], True),
        ([], False),
    ]


def test_a_state_too_large_for_one_message_is_refused_and_not_cut(trainer, monkeypatch):
    small = dataclasses.replace(feed_module.LIMITS, message_bytes=2)
    monkeypatch.setattr(feed_module, "LIMITS", small)
    for name in "ab":
        trainer.step(name)
    with pytest.raises(RefusedError, match="upgrade"):
        watch_a_page_at_a_time(trainer, [lambda: None], in_pages=False)
