"""Full disks, damaged files, partitions and outages: the last good version serves throughout."""

import contextlib
import os
import select
import socket
import socketserver
import threading
import time

import pytest

from benchmarks import crashes
from benchmarks.harness import links
from epaup.errors import NotFoundError, UnavailableError, WaitError
from epaup_rx import Receiver
from epaup_rx.sync import follower
from epaup_tx import Admin, Publisher
from tests.fleet import Fleet, eventually, small_disk
from tests.synthetic import WEIGHTS, Training, square, weights_of

pytestmark = pytest.mark.usefixtures("apart")


@contextlib.contextmanager
def brittle_link(address, lasts):
    """A way to `address` on which each connection breaks after this many bytes."""
    host, port = address.split(":")

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((host, port)) as server, contextlib.suppress(OSError):
                other, left = {server: self.request, self.request: server}, lasts
                while left:
                    ready = select.select(list(other), [], [])[0][0]
                    if not (data := ready.recv(min(left, 1 << 14))):
                        return
                    other[ready].sendall(data)
                    left -= len(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{relay.server_address[1]}"
        relay.shutdown()


def fill(filler):
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(17 << 20))


def spoil(path):
    path.chmod(0o644)
    with path.open("r+b") as file:
        file.seek(-9, os.SEEK_END)
        file.write(b"rot")


def said(publisher):
    [receiver] = publisher.status("a")[0].receivers
    return receiver


def serves(receiver):
    with receiver.use("a", timeout=5) as adapter:
        return adapter.version, weights_of(adapter.path)


@pytest.fixture
def versions(tmp_path):
    training = Training(square(8, 2048))
    return [training.step().save(tmp_path / f"v{number}") for number in range(1, 4)]


@pytest.fixture
def publisher():
    with Publisher() as made:
        yield made


def test_a_full_disk_at_the_receiver(fleet, publisher, versions, tmp_path):
    with (
        small_disk(tmp_path / "disk") as filler,
        Receiver(store=tmp_path / "disk/store") as receiver,
    ):
        publisher.publish(versions[0], "a", wait=True)
        fill(filler)
        with pytest.raises(WaitError, match="No space"):
            publisher.publish(versions[1], "a", wait=True, timeout=2)
        assert serves(receiver) == (1, weights_of(versions[0]))
        filler.unlink()
        eventually(lambda: said(publisher).current)
        assert serves(receiver) == (2, weights_of(versions[1]))


def test_a_full_disk_holds_up_no_restart_retirement_or_revocation(
    fleet, publisher, versions, tmp_path
):
    with small_disk(tmp_path / "disk") as filler:
        with Receiver(store=tmp_path / "disk/store"):
            for name in "ab":
                publisher.publish(versions[0], name, wait=True)
        fill(filler)
        with Receiver(store=tmp_path / "disk/store") as receiver:
            eventually(lambda: receiver.live().keys() == {"a", "b"})
            publisher.retire("b")
            eventually(lambda: receiver.live().keys() == {"a"})
            fleet.json("epaup-tx", "keys", "revoke", publisher.list("a")[0].key, "--no-resign")
            eventually(
                lambda: not receiver.live() and not list(receiver.store.glob("adapters/*/current"))
            )


def test_a_damaged_ledger_or_keyring_needs_no_operator(fleet, publisher, versions):
    with Receiver(store=fleet.home / "store"):
        publisher.publish(versions[0], "a", wait=True)
    for name in ("keyring", "state/a/ledger"):
        os.truncate(fleet.home / "store" / name, 50)
    with Receiver(store=fleet.home / "store") as receiver:
        assert serves(receiver) == (1, weights_of(versions[0]))


def test_what_was_retired_is_no_fallback(fleet, publisher, versions):
    with Receiver(store=fleet.home / "store"):
        publisher.publish(versions[0], "a", wait=True)
        publisher.retire("a", wait=True)
        publisher.publish(versions[1], "a", wait=True)
    fleet.server.stop()
    spoil(fleet.home / "store/adapters/a/current" / WEIGHTS)
    with Receiver(store=fleet.home / "store") as receiver, pytest.raises(NotFoundError):
        receiver.use("a", timeout=1).__enter__()


def test_a_full_disk_at_the_transmitter(versions, tmp_path):
    with small_disk(tmp_path / "home") as filler, Fleet(tmp_path, apart=True) as fleet:
        invite = fleet.json("epaup-tx", "invite", "--role", "publish")["invite"]
        far = {"home": tmp_path / "far", "invite": invite}
        with (
            Receiver(**far) as receiver,
            Publisher(**far, key=fleet.home / "keys/publisher.pem") as publisher,
        ):
            publisher.publish(versions[0], "a", wait=True)
            fill(filler)
            with pytest.raises(UnavailableError, match="space"):
                publisher.publish(versions[1], "a")
            assert "space" in fleet.tx("publish", versions[1], "--name", "a").stderr
            assert serves(receiver) == (1, weights_of(versions[0]))
            assert weights_of(publisher.fetch("a")) == weights_of(versions[0])
            filler.unlink()
            assert publisher.publish(versions[1], "a", wait=True).version == 2


def test_a_restart_with_the_transmitter_down(fleet, publisher, versions, tmp_path):
    with Receiver(store=fleet.home / "store"):
        publisher.publish(versions[0], "a", wait=True)
    fleet.server.stop()
    publisher.publish(versions[1], "a")
    with Receiver(store=fleet.home / "store") as receiver:
        assert serves(receiver) == (1, weights_of(versions[0])) and receiver.ready
        assert "cannot reach" in fleet.json("epaup-rx", "status")["fault"]
        fleet.address = "127.0.0.1:0"  # It is found again through the home.
        fleet.serve()
        assert receiver.wait("a", 2).version == 2


def test_a_damaged_file_found_at_a_restart(fleet, publisher, versions):
    with Receiver(store=fleet.home / "store"):
        for version in versions[:2]:
            publisher.publish(version, "a", wait=True)
    fleet.server.stop()
    spoil(fleet.home / "store/adapters/a/current" / WEIGHTS)
    verified = fleet.rx("verify")
    assert verified.returncode == 8 and "differ" in verified.stdout
    with Receiver(store=fleet.home / "store") as receiver:
        assert serves(receiver) == (1, weights_of(versions[0]))
        assert weights_of(fleet.home / "store/adapters/a/current") == weights_of(versions[0])
        fleet.serve()
        receiver.wait("a", 2)
        assert serves(receiver) == (2, weights_of(versions[1]))
    assert fleet.rx("verify").returncode == 0


def test_a_file_damaged_while_it_is_live(fleet, publisher, versions, monkeypatch):
    monkeypatch.setattr(follower, "_ENGINE_CHECK_SECONDS", 0.125)
    monkeypatch.setattr(follower, "_FILE_CHECK_SECONDS", 0.25)
    with Receiver() as receiver:
        publisher.publish(versions[0], "a", wait=True)
        spoil((folder := receiver.live()["a"].path) / WEIGHTS)
        eventually(lambda: weights_of(folder) == weights_of(versions[0]))
        assert serves(receiver) == (1, weights_of(versions[0]))


def test_a_live_file_that_rots_unseen_is_fetched_again(fleet, publisher, versions, monkeypatch):
    monkeypatch.setattr(follower, "_ENGINE_CHECK_SECONDS", 0.125)
    monkeypatch.setattr(follower, "_FILE_CHECK_SECONDS", 0.25)
    monkeypatch.setattr("epaup.system.disk.stamp", lambda path: ())  # Rot leaves no such trace.
    with Receiver() as receiver:
        publisher.publish(versions[0], "a", wait=True)
        folder = receiver.live()["a"].path
        spoil(folder / WEIGHTS)
        monkeypatch.setattr("epaup.store._TRUSTED_SECONDS", 0.5)
        eventually(lambda: weights_of(folder) == weights_of(versions[0]))


def test_a_delta_on_a_source_that_rotted_unseen_starts_again_from_nothing(
    fleet, publisher, versions, caplog
):
    with Receiver() as receiver:
        publisher.publish(versions[0], "a", wait=True)
        stamp = (file := receiver.live()["a"].path / WEIGHTS).stat()
        spoil(file)
        os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
        publisher.publish(versions[1], "a", wait=True)
        assert serves(receiver) == (2, weights_of(versions[1]))
    assert "starting again from nothing" in caplog.text


@pytest.mark.parametrize("damage", [spoil, os.unlink])
@pytest.mark.parametrize("expires", [None, "1h"])
def test_a_damaged_blob_is_named_and_the_next_publish_heals_it(
    fleet, publisher, versions, damage, expires
):
    blobs = fleet.home / "transmitter/blobs/a"
    with Receiver(store=fleet.home / "store"):
        publisher.publish(versions[0], "a", wait=True)
    before = set(blobs.iterdir())
    publisher.publish(versions[1], "a")
    damage(*set(blobs.iterdir()) - before)
    with Receiver(store=fleet.home / "store") as receiver:
        eventually(lambda: "cannot fetch a@2" in said(publisher).reason)
        assert serves(receiver) == (1, weights_of(versions[0]))
        fleet.server.wait_for("is damaged")
        assert "full" in publisher.publish(versions[1], "a", expires=expires, wait=True).recipes
        assert serves(receiver) == (3, weights_of(versions[1]))


def test_a_damaged_delta_is_routed_around(fleet, publisher, tmp_path):
    training, blobs = Training(square(8, 2048)), fleet.home / "transmitter/blobs/a"
    for _ in range(2):
        publisher.publish(training.step(3e-4).save(tmp_path / "a"), "a")
    publisher.fetch("a")
    published = publisher.publish(training.step(3e-4).save(tmp_path / "a"), "a")
    eventually((blobs / published.digest).exists)
    fleet.json("epaup-tx", "gc")  # By its end, the whole copy is in the catalog too.
    spoil(*(blob for blob in blobs.iterdir() if blob.stat().st_size == published.recipes["delta"]))
    assert weights_of(publisher.fetch("a")) == weights_of(tmp_path / "a")


@pytest.mark.skipif(
    not links.can_shape(), reason="network namespaces need Linux, iproute2 and root"
)
def test_a_silent_partition(versions, tmp_path):
    with links.link("100mbit") as wire, Fleet(tmp_path, serve=False) as fleet:
        fleet.spawn("epaup-tx", "serve", "--listen", f"{wire.host}:0", prefix=wire.near).wait_for(
            "listening"
        )
        receiver = fleet.spawn("epaup-rx", "serve", prefix=wire.far)
        receiver.wait_for("connected to")

        def publish(folder):
            command = fleet.spawn("epaup-tx", "publish", folder, "--name", "a", prefix=wire.near)
            assert command.process.wait(60) == 0

        publish(versions[0])
        receiver.wait_for("a@1 is live")
        wire.set_silent(True)
        publish(versions[1])
        receiver.wait_for("cannot reach")
        status = fleet.json("epaup-rx", "status")
        assert (status["connected"], status["names"][0]["version"]) == (False, 1)
        time.sleep(1)
        wire.set_silent(False)
        receiver.wait_for("a@2 is live")


def test_a_link_that_never_lasts_for_a_whole_frame(fleet, publisher, tmp_path):
    adapter = Training(square(16, 2048)).save(tmp_path / "a")
    assert publisher.publish(adapter, "a").wire_bytes > 600_000
    with (
        brittle_link(fleet.address, 350_000) as address,
        Admin() as admin,
        Receiver(invite=admin.invite(address=address).invite) as receiver,
    ):
        assert weights_of(receiver.wait("a").path) == weights_of(adapter)


def test_kills_at_random_moments_lose_nothing(tmp_path):
    outcome = crashes.run(tmp_path, kills=24, seed=1)
    assert outcome.acknowledged >= 24
