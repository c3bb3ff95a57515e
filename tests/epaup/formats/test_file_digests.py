import hashlib

import pytest
from blake3 import blake3

from epaup.errors import TrustError
from epaup.formats import file_digests
from epaup.formats.file_digests import file_matches
from epaup.formats.release import open_release
from epaup.names import digest_of
from epaup.system import parallel
from epaup_proto.v1.release_pb2 import File, Manifest, Pointer, Record

# BLAKE3's own test vector for no bytes.
EMPTY_BLAKE3 = "af1349b9f5f9a1a6a0404dea36dcc9499bcb25c9adc112b7cc9a93cae41f3262"


@pytest.mark.parametrize("size", [0, 1, 2 << 20, (7 << 20) + 3])
@pytest.mark.parametrize(("field", "hash"), [("sha256", hashlib.sha256), ("blake3", blake3)])
def test_only_the_very_file_matches(tmp_path, monkeypatch, field, hash, size):
    for module in (parallel, file_digests):
        monkeypatch.setattr(module, "thread_count", lambda: 12)
    data, path = blake3().digest(size), tmp_path / "file"
    entry = File(size=size, **{field: hash(data).hexdigest()})
    for content in (data, data + b"\0", data[:-1], data[:-1] + b"!"):
        path.write_bytes(content)
        assert file_matches(path, entry) == file_matches(content, entry) == (content == data)


@pytest.mark.parametrize(
    ("format", "digests", "is_valid"),
    [
        (1, {"sha256": digest_of(b"")}, True),
        (2, {"blake3": EMPTY_BLAKE3}, True),
        (1, {"blake3": EMPTY_BLAKE3}, False),
        (2, {"sha256": digest_of(b"")}, False),
        (2, {"sha256": digest_of(b""), "blake3": EMPTY_BLAKE3}, False),
        (2, {}, False),
    ],
)
def test_a_manifest_has_just_the_digests_of_its_format(format, digests, is_valid):
    manifest = Manifest(format=format, files=[File(name="empty", **digests)]).SerializeToString()
    record = Record(format=format, manifest=manifest).SerializeToString()
    pointer = Pointer(release=digest_of(manifest), record=digest_of(record), version=1)
    if is_valid:
        assert file_matches(b"", open_release("a", pointer, record).manifest.files[0])
    else:
        with pytest.raises(TrustError, match="the one digest"):
            open_release("a", pointer, record)
