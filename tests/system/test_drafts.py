"""A step's frames reach receivers while it is coded, and still only a head makes it live."""

import contextlib
import dataclasses

import pytest

from epaup.errors import InputError, TrustError
from epaup.fetch import drafts
from epaup.lora import WEIGHTS
from epaup.transport.connection import Connection
from epaup.trust.drafts import DraftSigner, TrustedDraft
from epaup.trust.dsse import new_key
from epaup.trust.rules import open_keyring
from epaup_proto.v1.release_pb2 import File, Frame, Manifest
from epaup_proto.v1.trust_pb2 import Draft
from epaup_rx import Receiver
from epaup_tx import Admin, Publisher
from epaup_tx.publishing import shipping
from tests.fleet import eventually
from tests.simulator import keyring
from tests.synthetic import Training, square, weights_of


class Steps:
    def __init__(self, publisher, receiver, folder):
        self.publisher, self.receiver, self.folder = publisher, receiver, folder
        self.training = Training(square(12, 4096), rank=16)
        self.version = 0

    def publish(self, before_head=lambda: None, **options):
        commit = shipping.commit_release
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(shipping, "commit_release", lambda *all: (before_head(), commit(*all))[1])
            adapter = self.training.step(1e-4).save(self.folder / "adapter")
            published = self.publisher.publish(adapter, "a", wait=True, **options)
        self.version = published.version
        with self.receiver.use("a") as lease:
            assert weights_of(lease.path) == weights_of(adapter)
        return published

    def drafts(self):
        return list(self.folder.glob(f"store/.partial-*/files/{WEIGHTS}"))

    def wait_until_decoded(self):
        expected = weights_of(self.folder / "adapter")
        eventually(lambda: any(path.read_bytes() == expected for path in self.drafts()))
        assert len(list(self.folder.glob("store/adapters/a/" + "?" * 64))) <= self.version


@contextlib.contextmanager
def stepping(folder, role="publish", **options):
    with Admin() as admin:
        invite = role and admin.invite(role).invite
    with (
        Receiver(store=folder / "store", **options) as receiver,
        Publisher(invite=invite) as publisher,
    ):
        yield Steps(publisher, receiver, folder)


@pytest.fixture
def steps(apart, fleet, tmp_path):
    with stepping(tmp_path) as made:
        yield made


@pytest.fixture
def blob_reads(monkeypatch):
    """The offset of each."""
    offsets, read = [], Connection.read
    monkeypatch.setattr(Connection, "read", lambda *all: (offsets.append(all[3]), read(*all))[1])
    return offsets


def cut_short(parts, left=100_000):
    with contextlib.closing(parts):
        for part in parts:
            part.data = part.data[:left]
            left -= len(part.data)
            yield part
            if not left:
                return


@pytest.mark.parametrize("role", ["publish", None], ids=["invited", "in the home"])
def test_a_first_version_and_a_delta_are_decoded_before_their_heads(
    apart, fleet, tmp_path, blob_reads, role
):
    with stepping(tmp_path, role) as steps:
        for kind in ("full", "delta", "delta"):
            published = steps.publish(before_head=steps.wait_until_decoded)
            assert list(published.recipes) == [kind]
            assert published.receivers[0].fetched_bytes == published.wire_bytes
        eventually(lambda: not steps.drafts())
    assert not blob_reads and not list(fleet.home.rglob("*.draft"))


def test_a_step_that_is_acknowledged_survives_a_kill(fleet, steps, tmp_path):
    steps.publish(), steps.publish()
    fleet.server.kill()
    fleet.serve()
    with Publisher() as other:
        assert weights_of(other.fetch("a", tmp_path / "other")) == weights_of(tmp_path / "adapter")


def test_drafts_with_no_head_never_go_live_and_leave_little(fleet, steps, monkeypatch):
    def fail():
        steps.wait_until_decoded()
        raise InputError("the trainer has failed")

    steps.publish()
    for seconds in (60, 60, 1):
        monkeypatch.setattr(
            drafts, "LIMITS", dataclasses.replace(drafts.LIMITS, draft_seconds=seconds)
        )
        with pytest.raises(InputError, match="has failed"):
            steps.publish(before_head=fail)
        eventually(lambda: len(steps.drafts()) <= 1)
    eventually(lambda: not steps.drafts(), 10)
    assert len(list(fleet.home.rglob("*.draft"))) == 1
    with steps.receiver.use("a") as lease:
        assert lease.version == 1
    assert steps.publish().version == 2


def test_a_draft_with_no_head_gives_its_room_to_a_download(apart, fleet, tmp_path):
    def fail():
        steps.wait_until_decoded()
        raise InputError("the trainer has failed")

    with stepping(tmp_path, disk="8MB") as steps:  # Room to fetch one, but not two.
        with pytest.raises(InputError, match="has failed"):
            steps.publish(before_head=fail)
        assert steps.publisher.publish(tmp_path / "adapter", "b", wait=True, timeout=10).receivers
        eventually(lambda: not steps.drafts(), 10)


def test_a_download_carries_on_from_a_draft_that_was_cut(steps, blob_reads, monkeypatch):
    read = Connection.read_draft
    monkeypatch.setattr(Connection, "read_draft", lambda *all: cut_short(read(*all)))
    published = steps.publish(before_head=lambda: eventually(steps.drafts))
    assert blob_reads == [100_000] and published.receivers[0].fetched_bytes == published.wire_bytes


def test_an_upload_carries_on_from_a_draft_that_was_cut(fleet, steps, monkeypatch):
    offsets, send, upload = [], Connection.send_draft, Connection.upload
    monkeypatch.setattr(Connection, "send_draft", lambda own, parts: send(own, cut_short(parts)))
    monkeypatch.setattr(Connection, "upload", lambda *all: (offsets.append(all[4]), upload(*all)))
    steps.publish()
    assert offsets == [100_000] and not list(fleet.home.rglob("*.draft"))


def test_a_draft_with_wrong_bytes_is_left_for_its_blob(steps, blob_reads, monkeypatch):
    def spoil(*arguments):
        for part in read(*arguments):
            part.data = part.data[::-1]
            yield part

    read = Connection.read_draft
    monkeypatch.setattr(Connection, "read_draft", spoil)
    steps.publish(before_head=lambda: eventually(steps.drafts))
    assert 0 in blob_reads


def test_a_canary_is_not_sent_to_everyone(steps, monkeypatch):
    steps.publish()
    begun = []
    monkeypatch.setattr(drafts.Drafts, "begin", lambda *all: begun.append(all))
    steps.publish(canary="100%")
    assert not begun


def test_on_one_machine_a_step_costs_no_bytes(fleet, tmp_path):
    with stepping(tmp_path, None) as steps:
        for send in (
            steps.publisher.publish,
            lambda *a, **k: steps.publisher.submit(*a, **k).result(),
        ):
            adapter = steps.training.step(1e-4).save(tmp_path / "adapter")
            published = send(adapter, "a", wait=True)
            assert published.receivers[0].fetched_bytes < published.size_bytes / 1000
            with steps.receiver.use("a") as lease:
                assert weights_of(lease.path) == weights_of(adapter)


KEY, OTHER = new_key(), new_key()
KEYRING = open_keyring(keyring("fleet", 1, new_key(), {KEY: ["a"], OTHER: ["b"]}))
FRAME = Frame(size=10, coded_size=5, sha256=bytes(32))


def signer(key=KEY, file="weights", **fields):
    manifest = Manifest(format=3, files=[File(name=file, size=20)])
    return DraftSigner(Draft(**{"fleet": "fleet", "name": "a", "manifest": manifest} | fields), key)


@pytest.mark.parametrize(
    "wrong", [{"key": OTHER}, {"key": new_key()}, {"name": "b"}, {"fleet": "x"}, {"file": "../x"}]
)
def test_a_draft_must_be_of_this_name_and_by_one_of_its_keys(wrong):
    with pytest.raises((TrustError, InputError)):
        TrustedDraft(KEYRING, "a", signer(**wrong).opening)


def test_frames_must_be_this_drafts_next_and_fit_its_files():
    own = signer()
    draft = TrustedDraft(KEYRING, "a", own.opening)
    first, second, third = (own.sign([FRAME]) for _ in range(3))
    changed = type(first)(
        payload=first.payload + b"\0", payload_type=first.payload_type, signatures=first.signatures
    )
    for wrong in (second, changed, own.opening, signer().sign([FRAME])):
        with pytest.raises(TrustError):
            draft.accept(wrong)
    assert [*draft.accept(first), *draft.accept(second)] == [FRAME, FRAME] and draft.has_all_frames
    with pytest.raises(InputError, match="past the limit"):
        draft.accept(third)
