import base64
import itertools
import json
from dataclasses import replace

import model_signing
import pytest
from blake3 import blake3

from epaup.errors import CorruptError, InputError
from epaup.fetch.assemble import Materials
from epaup.formats.release import SIGNATURE_FILE, blob_id, blob_size, open_release
from epaup.formats.safetensors import write_tensors
from epaup.limits import MIB
from epaup.names import digest_of
from epaup.system import parallel
from epaup.trust.dsse import new_key, public_pem
from epaup_proto.v1.release_pb2 import Pointer
from epaup_tx.pack.packer import Earlier, pack, repack
from epaup_tx.pack.pieces import cut, read_structures
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.reader import read_adapter
from epaup_tx.reduce.budget import Budget
from epaup_tx.reduce.reducer import reduce_adapter
from tests.simulator import assemble
from tests.synthetic import WEIGHTS, Training, square, weights_of

KEY = new_key()


@pytest.fixture
def new_folder(tmp_path):
    numbers = itertools.count()

    def make():
        folder = tmp_path / str(next(numbers))
        folder.mkdir()
        return folder

    return make


def snapshot(training):
    return Adapter({WEIGHTS: write_tensors(training.tensors()), "notes/a.txt": b"a"})


def release_of(packed):
    encoded = packed.record.SerializeToString()
    pointer = Pointer(release=packed.digest, record=digest_of(encoded), version=1)
    return open_release("a", pointer, encoded)


def decode(packed, source, folder):
    """By the first recipe."""
    return assemble(release_of(packed), 0, packed.blobs[0], Materials(source), folder)


def test_a_snapshot_is_coded_against_the_last_with_no_file_but_its_blob(new_folder, monkeypatch):
    monkeypatch.setattr(parallel, "thread_count", lambda: 4)
    training = Training(square(14, 4096), rank=16)
    first = pack(snapshot(training), "a", [], KEY, new_folder())
    adapter, scratch = snapshot(training.step()), new_folder()
    second = pack(adapter, "a", [first.as_earlier(release_of(first))], KEY, scratch)
    assert list(scratch.iterdir()) == second.blobs
    [delta] = second.record.recipes
    assert blob_size(delta) < blob_size(first.record.recipes[0]) / 5
    received = decode(second, first.write_files(), new_folder())
    assert weights_of(received) == weights_of(second.write_files()) == adapter.files[WEIGHTS]
    digests = {file.name: file.blake3 for file in release_of(second).manifest.files}
    assert digests == {name: blake3(data).hexdigest() for name, data in adapter.files.items()}


def test_the_blob_is_the_same_from_disk_or_memory_on_any_number_of_threads(new_folder, monkeypatch):
    data = write_tensors(Training(square(14, 4096), rank=16).tensors())
    path = new_folder() / WEIGHTS
    path.write_bytes(data)
    found = set()
    for source, threads in itertools.product([data, path], [1, 5]):
        monkeypatch.setattr(parallel, "thread_count", lambda threads=threads: threads)
        packed = pack(Adapter({WEIGHTS: source}), "a", [], KEY, new_folder())
        found.add((packed.digest, blob_id(packed.record.recipes[0]), packed.blobs[0].read_bytes()))
    assert len(found) == 1


def test_the_steps_of_a_run_share_their_pieces_which_end_on_whole_frames():
    training = Training(square(14, 4096), rank=16)
    plans = []
    for _ in range(2):
        old, new = snapshot(training), snapshot(training.step())
        plans.append(cut(new, read_structures(new.files), read_structures(old.files)))
    assert all(a is b for a, b in zip(*plans, strict=True) if a.file == WEIGHTS)
    starts = [piece.offset for piece in plans[0] if piece.file == WEIGHTS]
    assert starts[2:] == [MIB, 2 * MIB, 3 * MIB]


def test_labels_are_outside_the_digest(new_folder):
    adapter = snapshot(Training())
    plain = pack(adapter, "a", [], KEY, new_folder())
    labelled = pack(adapter, "a", [], KEY, new_folder(), labels={"step": "120"})
    assert labelled.digest == plain.digest
    assert labelled.record.labels == {"step": "120"}


@pytest.mark.parametrize(("is_quick", "algorithm"), [(False, "sha256"), (True, "blake3")])
def test_model_signing_verifies_either_signature(new_folder, tmp_path, is_quick, algorithm):
    packed = pack(snapshot(Training()), "a", [], KEY, new_folder(), quick_signature=is_quick)
    folder = packed.write_files()
    signature = folder / SIGNATURE_FILE
    signature.write_bytes(packed.record.model_signature)
    (tmp_path / "key.pub").write_bytes(public_pem(KEY))
    statement = json.loads(packed.record.model_signature)["dsseEnvelope"]["payload"]
    assert f'"hash_type":"{algorithm}"'.encode() in base64.b64decode(statement)
    verifying = model_signing.verifying.Config()
    verifying.use_elliptic_key_verifier(public_key=tmp_path / "key.pub")
    verifying.verify(folder, signature)
    (folder / "notes/a.txt").write_bytes(b"b")
    with pytest.raises(ValueError, match="mismatch"):
        verifying.verify(folder, signature)


def test_a_file_that_is_saved_again_while_it_is_packed_is_refused(new_folder):
    path = Training().save(new_folder()) / WEIGHTS

    def save_again(*progress):
        path.with_suffix(".new").write_bytes(path.read_bytes())
        path.with_suffix(".new").replace(path)

    with pytest.raises(InputError, match="changed while"):
        pack(Adapter({WEIGHTS: path}), "a", [], KEY, new_folder(), save_again)


def test_a_lossy_release_keeps_its_digest_and_its_size_under_another_name(new_folder):
    original = read_adapter(Training(square(4, 1024)).save(new_folder()))
    packed = pack(reduce_adapter(original, Budget(max_error=0.05)), "a", [], KEY, new_folder())
    release, folder = release_of(packed), packed.write_files()
    copy = repack(release, folder, "b", [], KEY, new_folder())
    assert (copy.digest, copy.record.error) == (packed.digest, packed.record.error)
    assert blob_size(copy.record.recipes[0]) <= 1.02 * blob_size(packed.record.recipes[0])
    assert weights_of(decode(copy, None, new_folder())) == weights_of(folder)

    (folder / "adapter_config.json").write_bytes(
        (folder / "adapter_config.json").read_bytes() + b" "
    )
    with pytest.raises(CorruptError, match="not the file that was signed"):
        repack(release, folder, "b", [Earlier.in_folder(release, folder)], KEY, new_folder())


@pytest.mark.parametrize(("zeros", "expected"), [(0, [0]), (4 << 20, [0, 33])])
def test_a_full_comes_again_only_if_it_is_much_smaller_than_a_whole_copy(
    new_folder, zeros, expected
):
    training, earlier, with_full = Training(square(2, 1024), dtype="BF16"), [], []
    for step in range(35):
        adapter = snapshot(training.step(1e-8))
        adapter = replace(adapter, files={**adapter.files, "zeros": bytes(zeros)})
        packed = pack(adapter, "a", earlier, KEY, new_folder())
        earlier = [packed.as_earlier(release_of(packed))]
        if not packed.record.chain.deltas:
            with_full.append(step)
    assert with_full == expected
