"""The committed vectors of each format still mean what they did, so old releases can still be read."""

import base64
import contextlib
import json
from pathlib import Path

import numpy as np
import pytest

from epaup.codec.expand import Embedding
from epaup.codec.frames import decode_frame
from epaup.errors import CorruptError, TrustError
from epaup.fetch.assemble import Materials
from epaup.formats.release import FORMAT, blob_id, open_release
from epaup.formats.safetensors import read_tensors
from epaup.formats.whole_copy import Unpacker
from epaup.names import digest_of
from epaup.trust.rules import Anchor, accept_head, accept_keyring
from epaup_proto.v1.release_pb2 import Coding, Frame
from epaup_proto.v1.trust_pb2 import Envelope
from tests.simulator import assemble
from tests.vectors import Rows


class Vectors:
    """One format's set."""

    def __init__(self, format, folder):
        self.format, self.folder = format, folder
        self.trust, self.frames, self.releases, self.method = (
            json.loads((folder / f"{name}.json").read_text())
            for name in ("trust", "frames", "releases", "method")
        )
        self.embedding = Embedding(Rows(self.method["E"]))
        self.repeats = set()
        """Whether each frame with repeats that has been built had a reference."""

    def open_keyrings(self, case):
        root = base64.b64decode(self.trust["root"])
        anchor = Anchor(self.trust["fleet"], root, self.trust["keyring_version"])
        return accept_keyring(anchor, [envelope(text) for text in case["envelopes"]])

    def open_head(self, text):
        keyring = self.open_keyrings(self.trust["keyrings"][0])
        return accept_head(keyring, self.trust["name"], envelope(text), [], self.trust["now"])

    def build_all(self, staging):
        """Each release by each of its recipes. Gives their folders, and the kinds of frame."""
        folders, kinds = {}, set()
        for case in self.releases:
            pointer = self.open_head(case["head"]).stable
            record = (self.folder / "records" / pointer.record).read_bytes()
            release = open_release(self.trust["name"], pointer, record)
            assert release.record.format == release.manifest.format == self.format
            for place, recipe in enumerate(release.record.recipes):
                blob = self.folder / "blobs" / blob_id(recipe)
                materials = Materials(folders.get(recipe.source.release), embedding=self.embedding)
                folder = assemble(release, place, blob, materials, staging / blob.name)
                built = {path.name: digest_of(path.read_bytes()) for path in folder.iterdir()}
                assert built == case["files"]
                folders[release.digest] = folder
                kinds |= {(Coding.Name(f.coding), bool(f.reference)) for f in recipe.frames}
                self.repeats |= {bool(f.reference) for f in recipe.frames if f.repeats}
        return list(folders.values()), kinds


FOLDER = Path(__file__).parents[2] / "proto/vectors"
SETS = [Vectors(1, FOLDER)]
SETS += [Vectors(format, FOLDER / f"format-{format}") for format in range(2, FORMAT + 1)]
each_set = pytest.mark.parametrize("vectors", SETS, ids=lambda vectors: vectors.format)


def each(cases_of):
    return pytest.mark.parametrize(
        ("vectors", "case"),
        [
            pytest.param(vectors, case, id=f"{vectors.format}: {case['about']}")
            for vectors in SETS
            for case in cases_of(vectors)
        ],
    )


def expecting(valid, error):
    return contextlib.nullcontext() if valid else pytest.raises(error)


def envelope(text):
    return Envelope.FromString(base64.b64decode(text))


@each(lambda vectors: vectors.trust["keyrings"])
def test_keyrings(vectors, case):
    with expecting(case["valid"], TrustError):
        vectors.open_keyrings(case)


@each(lambda vectors: vectors.trust["heads"])
def test_heads(vectors, case):
    with expecting(case["valid"], TrustError):
        head = vectors.open_head(case["envelope"])
    for id, version in case["assigned"].items():
        assert getattr(head.assigned(id), "version", None) == version
    for session, version in case.get("sessions", {}).items():
        assert (head.canary if head.draws_canary(session) else head.stable).version == version
    if "withdrawn" in case:
        versions = range(1, head.body.sequence + 1)
        assert list(filter(head.withdraws, versions)) == case["withdrawn"]
        assert list(filter(head.has_deleted, versions)) == case["erased"]


@each(lambda vectors: vectors.frames)
def test_frames(vectors, case):
    reference = case["reference"] and np.frombuffer(base64.b64decode(case["reference"]), np.uint8)
    frame = Frame(size=case["size"], coding=case["coding"])
    with expecting(case["sha256"], CorruptError):
        data = decode_frame(frame, base64.b64decode(case["payload"]), reference, vectors.embedding)
        assert digest_of(data.tobytes()) == case["sha256"]


@each_set
def test_every_recipe_gives_its_files_and_every_coding_has_a_vector(vectors, tmp_path):
    _, kinds = vectors.build_all(tmp_path)
    codings = set(Coding.keys()) - {"CODING_UNSPECIFIED"}
    assert {coding for coding, _ in kinds} == {case["coding"] for case in vectors.frames} == codings
    assert {("CODING_GRID", True), ("CODING_GRID", False), ("CODING_PLANES_16", True)} <= kinds
    assert vectors.repeats == ({False, True} if vectors.format >= 3 else set())


@each(lambda vectors: [case for case in vectors.releases if case.get("has_copy")])
def test_whole_copies(vectors, case):
    pointer = vectors.open_head(case["head"]).stable
    record = (vectors.folder / "records" / pointer.record).read_bytes()
    unpacker = Unpacker(open_release(vectors.trust["name"], pointer, record).manifest)
    blocks = unpacker.blocks((vectors.folder / "blobs" / pointer.release).read_bytes())
    assert {file.name: digest_of(bytes(block)) for file, _, block in blocks} == case["files"]


@each_set
def test_u_and_v_give_the_update_that_e_and_p_define(vectors, tmp_path):
    folder = vectors.build_all(tmp_path)[0][vectors.method["version"] - 1]
    tensors = read_tensors(folder / "adapter_model.safetensors")
    e, h = np.array(vectors.method["E"]), np.array(vectors.method["H"])
    assert vectors.embedding.digest == vectors.method["embedding"]
    for case in vectors.method["modules"]:
        p = np.array(case["P"])
        wanted = e @ p @ e.T @ h if case["form"] == "vocab" else e.T @ p @ e
        u, vt = (tensors[f"base_model.model.{case['module']}.lora_{f}.weight"] for f in "BA")
        for found in (u @ vt, case["update"]):
            assert np.linalg.norm(found - wanted) <= vectors.method["tolerance"] * np.linalg.norm(
                wanted
            )
