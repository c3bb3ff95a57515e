"""One test for each thing that a transmitter, a network or a stolen key might try."""

import dataclasses
import hashlib
import itertools
import time
import tracemalloc

import pytest
import zstandard

from epaup import Client
from epaup.errors import NotFoundError, TrustError, UnavailableError
from epaup.formats.release import FORMAT, blob_id
from epaup.limits import LIMITS
from epaup.status import phase_name
from epaup.transport import connection
from epaup.trust.dsse import KEYRING_TYPE, new_key, sign
from epaup_proto.v1.release_pb2 import Manifest, Record
from epaup_rx import Receiver
from tests.fleet import eventually
from tests.simulator import NAME, Simulator, honest_chunks, keyring
from tests.synthetic import Training, square, weights_of


class Scene:
    """A receiver that runs version 1, and a simulator with a version 2 to play with."""

    def __init__(self, folder):
        training = Training()
        self.folders = [training.step().save(folder / f"v{n}") for n in (1, 2)]
        self.store = folder / "store"
        self.tx = Simulator(folder)
        self.first = self.tx.add(self.folders[0], 1)
        self.tx.offer(self.tx.head(1, self.first))
        self.receiver = Receiver(invite=self.tx.invite, store=self.store)
        self.says("live")

    def second(self, forge=None, delta=True):
        return self.tx.add(self.folders[1], 2, self.first if delta else None, forge)

    def restart(self):
        self.receiver.close()
        self.tx.reports.clear()
        self.receiver = Receiver(invite=self.tx.invite, store=self.store)

    def says(self, state, reason="", version=None):
        def report():
            said = self.tx.reports.get(NAME)
            fits = said and phase_name(said) == state and reason in said.reason
            return said if fits and version in (None, said.live.version) else None

        return eventually(report, 20)

    def serves(self, version):
        with self.receiver.use(NAME) as adapter:
            assert adapter.version == version
            assert weights_of(adapter.path) == weights_of(self.folders[version - 1])
        assert weights_of(self.store / "adapters" / NAME / "current") == weights_of(adapter.path)

    def withstands(self, head, state, reason):
        self.tx.offer(head)
        self.says(state, reason)
        self.serves(1)
        assert {p.name for p in (self.store / "adapters" / NAME).iterdir()} == {
            "current",
            self.first.release,
        }

    def advance(self):
        self.tx.offer(self.tx.head(2, second := self.second()))
        self.says("live", version=2)
        return second


@pytest.fixture
def scene(tmp_path):
    made = Scene(tmp_path)
    yield made
    made.receiver.close()
    made.tx.close()


def test_an_honest_transmitter_is_followed(scene):
    scene.advance()
    scene.serves(2)


def test_a_changed_frame(scene):
    head = scene.tx.head(2, scene.second())
    scene.tx.chunks = lambda blob, offset: [blob[offset:-1] + bytes([blob[-1] ^ 1])]
    scene.withstands(head, "failing", "not the one that was signed")
    scene.tx.chunks = honest_chunks
    scene.says("live", version=2)


def test_a_changed_recipe(scene):
    second = scene.second()
    record = Record.FromString(scene.tx.records[second.record])
    record.recipes[0].frames[-1].sha256 = bytes(32)
    scene.tx.records[second.record] = record.SerializeToString()
    scene.withstands(scene.tx.head(2, second), "failing", "not the one that was signed")


def test_a_changed_release(scene):
    second = scene.second()
    second.release = "0" * 64
    scene.withstands(scene.tx.head(2, second), "refused", "describes another release")


def test_frames_that_give_other_files_than_the_manifest(scene):
    def forge(record, blobs):
        manifest = Manifest.FromString(record.manifest)
        manifest.files[-1].blake3 = "0" * 64
        record.manifest = manifest.SerializeToString()

    scene.withstands(
        scene.tx.head(2, scene.second(forge, delta=False)), "failing", "did not come out"
    )


def test_a_changed_head(scene):
    head = scene.tx.head(2, scene.second())
    head.payload = scene.tx.head(3, scene.second()).payload
    scene.withstands(head, "refused", "signature")


def test_an_unknown_key(scene):
    scene.withstands(scene.tx.head(2, scene.second(), new_key()), "refused", "unknown or revoked")


def test_a_key_out_of_its_scope(scene):
    scene.tx.rekey(2, {scene.tx.key: ["*"], (narrow := new_key()): ["supp", "sales*"]})
    scene.withstands(scene.tx.head(2, scene.second(), narrow), "refused", "may not sign")


def test_a_revoked_key_stops_serving_also_after_a_restart(scene):
    scene.advance()
    scene.tx.rekey(2, {new_key(): ["*"]})
    for _ in range(2):
        scene.says("refused", "revoked", version=0)
        for wanted in (NAME, f"{NAME}@1", f"{NAME}@2"):
            with pytest.raises(NotFoundError), scene.receiver.use(wanted, timeout=0):
                pass
        assert not (scene.store / "adapters" / NAME / "current").exists()
        scene.restart()


def test_a_release_signed_anew_outlives_its_first_key(scene):
    changes, successor = [], new_key()
    scene.receiver.on_change(lambda name, release: changes.append(release))
    scene.tx.heads[NAME] = scene.tx.head(2, scene.first, successor)
    scene.tx.rekey(2, {successor: ["*"]})
    eventually(lambda: scene.says("live").sequence == 2)
    scene.serves(1)
    assert None not in changes


def test_a_head_of_another_name(scene):
    scene.withstands(scene.tx.head(2, scene.second(), name="other"), "refused", "is of 'other'")


def test_a_head_of_another_fleet(scene):
    scene.withstands(scene.tx.head(2, scene.second(), fleet="0" * 64), "refused", "another fleet")


def test_a_signature_made_for_another_purpose(scene):
    head = sign(KEYRING_TYPE, scene.tx.head(2, scene.second()).payload, scene.tx.key)
    scene.withstands(head, "refused", "signature")


def test_rollback_also_across_a_restart(scene):
    old = scene.tx.heads[NAME]
    scene.advance()
    newest = scene.tx.heads[NAME]
    scene.tx.offer(old)
    for _ in range(2):
        assert scene.says("refused", "older than head 2", version=2).ahead == newest
        scene.serves(2)
        scene.restart()


def test_rollback_of_a_pull(scene, tmp_path):
    old = scene.tx.heads[NAME]
    scene.advance()
    with Client(invite=scene.tx.invite) as client:
        client.fetch(NAME, tmp_path / "pulled")
    scene.tx.offer(old)
    with Client(invite=scene.tx.invite) as client, pytest.raises(TrustError, match="older"):
        client.fetch(NAME, tmp_path / "pulled")


def test_two_heads_at_one_sequence(scene):
    scene.withstands(scene.tx.head(1, scene.second()), "refused", "two different heads")


def test_a_frozen_head_with_expiry(scene):
    head = scene.tx.head(2, scene.second(), expires_at=int(time.time()) - 1)
    scene.withstands(head, "refused", "expired")


def test_expiry_never_stops_what_is_serving(scene):
    expires = int(time.time()) + 3
    scene.tx.offer(scene.tx.head(2, scene.first, expires_at=expires))
    eventually(lambda: scene.says("live").sequence == 2)
    time.sleep(max(0, expires - time.time()))
    scene.restart()
    scene.says("live", version=1)
    scene.serves(1)


def test_a_sequence_past_the_limit(scene):
    scene.withstands(scene.tx.head(LIMITS.sequence + 1, scene.second()), "refused", "outside")


def test_an_exhausted_sequence_is_undone_by_revoking_its_key(scene):
    scene.tx.rekey(2, {scene.tx.key: ["*"], (stolen := new_key()): ["*"]})
    scene.tx.offer(scene.tx.head(LIMITS.sequence, scene.first, stolen))
    eventually(lambda: scene.says("live").sequence == LIMITS.sequence)
    scene.withstands(scene.tx.head(2, scene.second()), "refused", "older")
    scene.tx.rekey(3, {scene.tx.key: ["*"]})
    scene.says("live", version=2)


def test_an_old_keyring_also_across_a_restart(scene):
    stolen = new_key()
    scene.tx.rekey(3, {scene.tx.key: ["*"]})
    scene.tx.rekey(2, {scene.tx.key: ["*"], stolen: ["*"]})
    for _ in range(2):
        scene.withstands(scene.tx.head(2, scene.second(), stolen), "refused", "unknown or revoked")
        scene.restart()


def test_a_keyring_from_another_root(scene):
    forger = new_key()
    scene.tx.keyrings = [keyring(scene.tx.fleet, 2, forger, {forger: ["*"]})]
    scene.withstands(scene.tx.head(2, scene.second(), forger), "refused", "unknown or revoked")


def test_silence_removes_nothing(scene):
    scene.tx.heads.clear()
    scene.restart()
    eventually(lambda: scene.says("live", version=1).HasField("ahead"))
    scene.serves(1)


def test_endless_data(scene):
    head = scene.tx.head(2, scene.second())
    scene.tx.chunks = lambda blob, offset: itertools.repeat(bytes(1 << 20))
    scene.withstands(head, "failing", "cannot fetch")


def test_endless_data_after_a_good_blob(scene):
    scene.tx.chunks = lambda blob, offset: itertools.chain(
        [blob[offset:]], itertools.repeat(bytes(1024))
    )
    scene.advance()
    scene.serves(2)


def test_slow_data(scene, monkeypatch):
    monkeypatch.setattr(connection, "LIMITS", dataclasses.replace(LIMITS, stall_seconds=0.2))
    head = scene.tx.head(2, scene.second())
    scene.tx.chunks = lambda blob, offset: itertools.chain.from_iterable(
        (bytes([b]), 0.05) for b in blob[offset:]
    )
    scene.withstands(head, "failing", "stalled")


def test_a_decompression_bomb(scene):
    bomb = zstandard.ZstdCompressor().compress(bytes(256 << 20))
    payload = (2 * len(bomb) + 1).to_bytes(4, "little") + bomb

    def forge(record, blobs):
        frame = record.recipes[0].frames[0]
        blobs[0] = payload + blobs[0][frame.coded_size :]
        frame.coded_size, frame.sha256 = len(payload), hashlib.sha256(payload).digest()

    head = scene.tx.head(2, scene.second(forge, delta=False))
    tracemalloc.start()
    try:
        scene.withstands(head, "failing", "268,435,456 bytes where")
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "path", ["../escaped", "a/../../escaped", "{}/escaped", "model.sig", "a\\b", "a\0b", ""]
)
def test_a_path_that_escapes_the_store(scene, tmp_path, path):
    def forge(record, blobs):
        manifest = Manifest.FromString(record.manifest)
        manifest.files[0].name = path.format(tmp_path)
        record.manifest = manifest.SerializeToString()

    scene.withstands(scene.tx.head(2, scene.second(forge, delta=False)), "refused", "malformed")
    assert not list(tmp_path.rglob("escaped"))


def test_a_name_or_digest_that_escapes_the_store(scene, tmp_path):
    scene.tx.offer(scene.tx.head(1, scene.first, name="../../escaped"), name="../../escaped")
    second = scene.second()
    second.release = "../../../escaped"
    scene.withstands(scene.tx.head(2, second), "refused", "malformed")
    assert not list(tmp_path.rglob("escaped"))


def test_a_release_past_the_limit(scene):
    def forge(record, blobs):
        manifest = Manifest.FromString(record.manifest)
        manifest.files[0].size = LIMITS.release_bytes + 1
        record.manifest = manifest.SerializeToString()

    scene.withstands(scene.tx.head(2, scene.second(forge)), "refused", "past the limit")


def test_a_newer_format(scene):
    second = scene.second(lambda record, blobs: setattr(record, "format", FORMAT + 1))
    scene.withstands(scene.tx.head(2, second), "refused", "upgrade epaup")


def test_a_cut_at_nine_tenths_fetches_little_more_than_the_rest(scene, tmp_path):
    large = Training(square(40, 4096), rank=32).save(tmp_path / "large")
    pointer = scene.tx.add(large, 2)
    size = len(
        scene.tx.blobs[blob_id(Record.FromString(scene.tx.records[pointer.record]).recipes[0])]
    )
    scene.tx.chunks = lambda blob, offset: [*honest_chunks(blob[: size * 9 // 10], offset), None]
    scene.tx.offer(scene.tx.head(2, pointer))
    scene.says("failing", "cannot reach")
    scene.receiver.close()
    scene.tx.chunks, scene.tx.sent_bytes = honest_chunks, 0
    scene.restart()
    assert weights_of(scene.receiver.wait(NAME, 2).path) == weights_of(large)
    assert size / 10 <= scene.tx.sent_bytes <= size / 10 + (1 << 20)


def test_wrong_bytes_left_by_a_cut_do_not_condemn_the_blob(scene, tmp_path):
    scene.receiver.close()
    scene.tx.offer(scene.tx.head(2, scene.second(delta=False)))
    with Client(invite=scene.tx.invite) as client:
        scene.tx.chunks = lambda blob, offset: [blob[:5000], b"wrong", None]
        with pytest.raises(UnavailableError):
            client.fetch(NAME, tmp_path / "pulled")
        scene.tx.chunks = honest_chunks
        assert weights_of(client.fetch(NAME, tmp_path / "pulled")) == weights_of(scene.folders[1])
