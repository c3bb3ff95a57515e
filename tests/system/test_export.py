"""Exports: written to a folder or S3, and read from a folder, a web server or S3."""

import contextlib
import functools
import http.server
import os
import random
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from epaup import Client
from epaup.errors import (
    ConflictError,
    CorruptError,
    InputError,
    NotFoundError,
    TrustError,
    UnavailableError,
)
from epaup.system import disk
from epaup.transport.export import layout, places, remote
from epaup.transport.export import origin as export_origin
from epaup.transport.export.origin import Export
from epaup.trust.invite import decode_invite
from epaup_rx import Receiver
from epaup_tx import Admin, Publisher
from tests.fleet import Fleet, eventually
from tests.synthetic import WEIGHTS, Training, square, weights_of
from tests.transmitter.read.test_bucket_folders import place  # noqa: F401
from tests.transmitter.steps import enrol


class Team:
    """A publisher that never runs a server, and a machine that has only an invite."""

    def __init__(self, folder, stack):
        self.folder = folder
        self.to = self.source = folder / "export"
        self.publisher = stack.enter_context(Publisher())
        self.admin = stack.enter_context(Admin())
        self.invite = self.admin.invite().invite
        self.weights = {}
        self._training = Training(square(4, 1024))

    def publish(self, name="a", **options):
        saved = self._training.step().save(self.folder / "adapter")
        done = self.publisher.publish(saved, name, **options)
        self.weights[name, done.version] = weights_of(saved)
        return done

    def export(self, *patterns, **options):
        return self.publisher.export(self.to, patterns, **options)

    def step(self):
        self.publish()
        return self.export()

    def reader(self, machine="far"):
        return Client(self.folder / machine, self.invite, from_=self.source)

    def pull(self, name="a", machine="far", **options):
        with self.reader(machine) as client:
            pulled = client.pull(name, **options)
        assert weights_of(pulled.path) == self.weights[pulled.name, pulled.version]
        return pulled

    def files(self):
        return {path for path in self.to.rglob("*") if path.is_file()}

    def largest(self, files=None):
        return max(files or self.files(), key=lambda path: path.stat().st_size)


@pytest.fixture
def team(tmp_path, monkeypatch):
    monkeypatch.setattr(export_origin, "_REWRITE_SECONDS", 0)
    monkeypatch.setattr(places.Folder, "poll_seconds", 0.01)
    monkeypatch.setattr(remote.Remote, "poll_seconds", 0.01)
    with contextlib.ExitStack() as stack:
        yield Team(tmp_path, stack)


class Files(http.server.SimpleHTTPRequestHandler):
    """Python's own, which ignores ranges."""

    def log_message(self, *arguments):
        self.server.logins.add(self.headers["Authorization"])


@contextlib.contextmanager
def web_server(folder):
    handler = functools.partial(Files, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.logins = set()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def check_an_update_is_a_delta(team):
    whole = team.step().added_bytes
    assert team.pull().version == 1
    assert team.export().added_bytes == 0
    team.publish()
    assert team.export().added_bytes < whole / 3
    assert team.pull().fetched_bytes < whole / 3
    assert team.pull(machine="new").version == 2
    team.publisher.delete("a")
    assert team.export().removed_bytes > whole * 0.9
    with pytest.raises(NotFoundError, match="is deleted"):
        team.pull()


def test_from_a_folder(team):
    check_an_update_is_a_delta(team)
    assert not list(team.to.glob("files/*/*"))


def test_from_a_web_server_with_a_login(team):
    with web_server(team.folder) as server:
        team.source = server.url.replace("//", "//fleet:p%40ss@") + "/export/"
        check_an_update_is_a_delta(team)
    assert server.logins == {"Basic ZmxlZXQ6cEBzcw=="}


def test_to_and_from_a_bucket(team, place):  # noqa: F811
    team.to = team.source = place.url("export")
    check_an_update_is_a_delta(team)


@pytest.mark.parametrize(
    ("make", "mount"),
    [
        ("mkfs.vfat", ["fusefat", "-o", "rw+"]),
        ("mkfs.exfat", ["mount", "-t", "exfat-fuse", "-o", "loop"]),
    ],
)
def test_on_a_stick(team, make, mount):
    image, stick = team.folder / "image", disk.make_folder(team.folder / "stick")
    image.touch()
    os.truncate(image, 64 << 20)
    for command in ([make, image], [*mount, image, stick]):
        if not shutil.which(command[0]) or subprocess.run(command, capture_output=True).returncode:
            pytest.skip(f"needs {make} and its FUSE driver, and the right to mount")
    try:
        team.to = team.source = stick
        check_an_update_is_a_delta(team)
        for name in ("con", "b", "b."):
            team.publish(name)
        team.export()
        assert team.pull("con", out=stick / "out").version == team.pull("b.").version == 1
    finally:
        subprocess.run(["umount", stick], check=True)


@pytest.mark.parametrize("is_web", [False, True])
def test_a_large_blob_lies_in_parts_and_is_read_from_any_offset(team, monkeypatch, is_web):
    monkeypatch.setattr(layout, "PART_BYTES", 20_000)
    team.step()
    (blob,) = team.folder.glob("home/transmitter/blobs/a/*")
    assert team.largest().stat().st_size == 20_000 < blob.stat().st_size
    with web_server(team.to) as server:
        export = Export(server.url if is_web else team.to)
        for offset in (0, 1, 19_999, 20_000, 40_001, blob.stat().st_size):
            assert b"".join(export.read("a", blob.name, offset)) == blob.read_bytes()[offset:]


def test_an_export_holds_no_secret_and_only_its_own_names(team):
    team.publish("acme-1"), team.publish("rival")
    team.export("acme-*")
    team.publish("acme-2")
    assert team.export().changed == ("acme-2",)
    everything = b"".join(path.read_bytes() for path in team.files())
    tokens = [team.invite, (team.folder / "home/invite").read_text()]
    for text in ["rival", "PRIVATE KEY", *(decode_invite(each, "").token for each in tokens)]:
        assert text.encode() not in everything
    team.publisher.delete("acme-1")
    assert team.export("rival").changed == ("acme-1", "rival")
    with team.reader() as client:
        assert [head.name for head in client.list()] == ["acme-2", "rival"]


def test_a_long_run_stays_small_and_a_reader_that_lags_gets_deltas(team):
    whole = team.step().added_bytes
    for number in range(30):
        team.publish()
        team.step()
        if number == 27:
            team.pull()
        team.admin.gc(keep=2, grace=0)
    assert team.pull(machine="new").fetched_bytes < 3 * whole
    assert sum(path.stat().st_size for path in team.files()) < 8 * whole
    assert team.pull().version == 61


def test_pins_canaries_and_rollbacks_travel(team):
    team.publish(), team.publish(), team.publish(), team.step()
    assert team.pull().version == 4
    team.publisher.pin("a@1")
    team.export()
    assert team.pull("a@1").version == 1
    team.publisher.rollback("a")
    team.export()
    assert team.pull().version == 3
    with pytest.raises(NotFoundError, match="withdrawn"):
        team.pull("a@4")
    team.publish(canary="100%")
    team.export()
    assert team.pull().version == 6


def test_a_reader_sees_the_old_or_the_new_at_each_point_of_a_copy(team):
    team.step()
    old = shutil.copytree(team.to, team.folder / "old")
    before = team.files()
    team.step()
    added = sorted(team.files() - before)
    for seed in range(3):
        team.source = shutil.copytree(old, team.folder / f"copy-{seed}")
        random.Random(seed).shuffle(added)
        seen = []
        for path in [team.to / "index", *added]:
            copy = team.source / path.relative_to(team.to)
            for size in [None] if path.name == "index" else [path.stat().st_size // 2, None]:
                copy.write_bytes(path.read_bytes()[:size])
                seen.append(team.pull(machine=f"new-{seed}-{len(seen)}").version)
        assert seen == [1] * 2 * len(added) + [2]


def test_an_export_that_is_cut_short_changes_nothing_and_the_next_finishes_it(team, monkeypatch):
    team.step()
    delta = team.publish().wire_bytes
    write = places.Folder.write
    for allowed in range(4):  # The blob, the record, the page and the index.
        left = iter([True] * min(allowed, 1))

        def fail_soon(self, path, chunks, left=left):
            if not next(left, False):
                raise OSError(28, "No space left on device")
            write(self, path, chunks)

        monkeypatch.setattr(places.Folder, "write", fail_soon)
        with pytest.raises(OSError, match="No space"):
            team.export()
        assert team.pull().version == 1
    monkeypatch.setattr(places.Folder, "write", write)
    assert team.export().added_bytes < delta
    assert team.pull().version == 2


@pytest.mark.parametrize("spoil", [flip_a_byte, cut_short, Path.unlink])
def test_damage_to_any_file_is_refused_and_is_mended_by_exporting_again(team, spoil):
    team.step()
    for number in range(len(team.files())):
        spoil(sorted(team.files())[number])
        with pytest.raises((CorruptError, UnavailableError, NotFoundError), match="export"):
            team.pull(machine=f"new-{number}")
        team.export("a", verify=True)
        assert team.pull(machine=f"new-{number}").version == 1
        shutil.rmtree(team.to)
        team.export()


def test_an_older_export_and_another_fleets_are_refused(team):
    team.step()
    old = shutil.copytree(team.to, team.folder / "old")
    backup = team.admin.backup(team.folder / "backup")
    team.step()
    team.pull()
    team.source = old
    with pytest.raises(TrustError, match="older than head 2"):
        team.pull()
    with Publisher(backup) as restored, pytest.raises(TrustError, match="older than head 2"):
        restored.export(team.to)
    team.source = team.folder / "foreign"
    with Publisher(team.folder / "other") as other:
        other.publish(team.folder / "adapter", "a")
        other.export(team.source)
        with pytest.raises(ConflictError, match="another fleet's"):
            other.export(team.to)
    with pytest.raises(TrustError, match="another fleet"):
        team.pull(machine="new")


def test_weights_that_the_transmitter_has_lost_hold_up_no_other_name(team):
    team.publish("lost"), team.publish("a")
    flip_a_byte(*team.folder.glob("home/transmitter/blobs/lost/*"))
    with pytest.raises(CorruptError, match="lost@1"):
        team.export()
    assert team.pull().version == 1
    assert not list(team.to.rglob("*.draft"))


def test_a_watch_hears_each_change_once_when_names_outgrow_their_page(team, monkeypatch):
    monkeypatch.setattr("epaup_tx.fleet.export._NAMES_ON_A_PAGE", 1)
    team.step()
    with team.reader() as client:
        heads = client.watch()
        assert next(heads).name == "a"
        for name in ("b", "c", "a"):
            version = team.publish(name).version
            team.export()
            head = next(heads)
            assert (head.name, head.sequence) == (name, version)
        threading.Timer(0.05, client.close).start()
        with pytest.raises(UnavailableError, match="closed"):
            next(heads)


def test_what_is_not_the_exports_is_left_alone(team):
    team.publish()
    theirs = [team.to / path for path in ("notes.txt", "files/report.pdf", "pages/home.html")]
    for path in theirs:
        disk.write_file(path, b"mine")
    team.export()
    assert all(path.exists() for path in theirs)
    (team.to / "index").write_text("mine")
    with pytest.raises(InputError, match="not an export's"):
        team.export(verify=True)
    assert (team.to / "index").read_text() == "mine"


def test_mistakes_are_explained(team):
    team.publish()
    with pytest.raises(UnavailableError, match="no export at"):
        team.pull()
    with pytest.raises(NotFoundError, match="nothing is published as 'b'"):
        team.export("b")
    with disk.lock(team.to), pytest.raises(ConflictError, match="under way"):
        team.export()
    team.export()
    with pytest.raises(NotFoundError, match="does not have 'b'"):
        team.pull("b")
    with web_server(team.to) as server:
        for to in ("", "gs://bucket", server.url, server.url + "?token=1"):
            with pytest.raises(InputError):
                team.publisher.export(to)


def test_pull_writes_a_folder_that_is_the_users_own(team):
    out = team.folder / "out"
    team.step()
    assert team.pull(out=out).path == out
    team.step()
    assert team.pull(out=out).version == 2
    assert all(path.stat().st_nlink == 1 and path.stat().st_mode & 0o200 for path in out.iterdir())
    flip_a_byte(out / WEIGHTS)
    changed = weights_of(out)
    for folder in (out, team.folder, out / WEIGHTS):
        with pytest.raises(InputError, match="new or empty folder"):
            team.pull(out=folder)
    assert team.pull().fetched_bytes == 0
    team.publisher.delete("a")
    team.export()
    with pytest.raises(NotFoundError):
        team.pull()
    assert weights_of(out) == changed


def test_the_commands_export_from_another_machines_transmitter(tmp_path):
    saved = Training().save(tmp_path / "a")
    with Fleet(tmp_path) as fleet, Publisher() as publisher, Admin() as admin:
        publisher.publish(saved, "a"), publisher.publish(saved, "gone")
        publisher.delete("gone")
        far = {"EPAUP_HOME": str(tmp_path / "far"), "EPAUP_INVITE": admin.invite().invite}
        done = fleet.json("epaup-tx", "export", tmp_path / "export", env=far)
    assert done["changed"] == ["a", "gone"]
    options = ("--from", tmp_path / "export", "--out", tmp_path / "out")
    assert fleet.rx("pull", "a", *options, env=far).stdout == f"{tmp_path / 'out'}\n"
    assert weights_of(tmp_path / "out") == weights_of(saved)


def serves(receiver, name="a"):
    with receiver.use(name, timeout=0) as adapter:
        return adapter.version, weights_of(adapter.path)


def test_a_receiver_follows_an_export_and_serves_on_whatever_becomes_of_it(team, caplog):
    team.step()
    first = shutil.copytree(team.to, team.folder / "first")
    with Receiver(home=team.folder / "far", invite=team.invite, from_=team.to) as receiver:
        receiver.wait("a", 1)
        team.step()
        receiver.wait("a", 2)
        stick = team.to.rename(team.folder / "stick")
        eventually(lambda: "there is no export" in caplog.text)
        first.rename(team.to)
        eventually(lambda: "older than head 2" in caplog.text)
        team.to.rename(first)
        before = set(stick.rglob("*.0"))
        team.publish()
        team.publisher.export(stick)
        flip_a_byte(team.largest(set(stick.rglob("*.0")) - before))
        stick.rename(team.to)
        eventually(lambda: "not the one that was signed" in caplog.text)
        assert serves(receiver) == (2, team.weights["a", 2])
        team.export(verify=True)
        receiver.wait("a", 3)
        team.publisher.rollback("a")
        team.export()
        eventually(lambda: (live := receiver.current("a")) and live.version == 2)
        team.publisher.delete("a")
        team.export()
        eventually(lambda: not list(receiver.store.rglob(WEIGHTS)))


def test_a_revoked_key_travels_to_a_receiver_on_the_command_line(team):
    team.publish("ours")
    with Publisher(key=enrol(team.folder)) as guest:
        guest.publish(team.folder / "adapter", "theirs")
    team.export()
    far = {"EPAUP_HOME": str(team.folder / "far"), "EPAUP_INVITE": team.invite}
    with Fleet(team.folder, serve=False) as fleet, web_server(team.to) as server:
        daemon = fleet.spawn("epaup-rx", "serve", "--from", server.url, env=far)
        daemon.wait_for("ours@1 is live"), daemon.wait_for("theirs@1 is live")
        (key,) = {head.key for head in team.admin.list("theirs")}
        team.admin.revoke_key(key, resign=False)
        team.export()
        adapters = team.folder / "far/store/adapters"
        eventually(lambda: not (adapters / "theirs/current").exists())
        assert weights_of(adapters / "ours/current") == team.weights["ours", 1]
        assert daemon.stop() == 0
