"""The committed vectors still mean what they did, so old releases can still be read."""

import base64
import contextlib
import json
from pathlib import Path

import numpy as np
import pytest

from epaup.codec.expand import Embedding
from epaup.codec.frames import decode_frame
from epaup.errors import CorruptError, TrustError
from epaup.fetch.assemble import Assembly
from epaup.fetch.download import Download
from epaup.fetch.route import Hop
from epaup.formats.release import open_release
from epaup.formats.safetensors import read_tensors
from epaup.names import digest_of
from epaup.system.cancellation import Cancellation
from epaup.transport.channel import chunks_of
from epaup.trust.rules import Anchor, accept_head, accept_keyring
from epaup_proto.v1.release_pb2 import Coding, Frame
from epaup_proto.v1.trust_pb2 import Envelope
from tests.vectors import Rows

FOLDER = Path(__file__).parents[2] / "proto/vectors"
TRUST, FRAMES, RELEASES, METHOD = (
    json.loads((FOLDER / f"{name}.json").read_text())
    for name in ("trust", "frames", "releases", "method")
)
EMBEDDING = Embedding(Rows(METHOD["E"]))


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=[case["about"] for case in cases])


def expecting(valid, error):
    return contextlib.nullcontext() if valid else pytest.raises(error)


def envelope(text):
    return Envelope.FromString(base64.b64decode(text))


def open_keyrings(case):
    anchor = Anchor(TRUST["fleet"], base64.b64decode(TRUST["root"]), TRUST["keyring_version"])
    return accept_keyring(anchor, [envelope(text) for text in case["envelopes"]])


def open_head(text):
    keyring = open_keyrings(TRUST["keyrings"][0])
    return accept_head(keyring, TRUST["name"], envelope(text), [], TRUST["now"])


def build_all(staging):
    """Each release by each of its recipes. Gives the folders by digest, and the kinds of frame."""
    folders, kinds = {}, set()
    for case in RELEASES:
        pointer = open_head(case["head"]).stable
        record = (FOLDER / "records" / pointer.record).read_bytes()
        release = open_release(TRUST["name"], pointer, record)
        for recipe in release.record.recipes:
            download = Download(staging, Hop(release, recipe))
            source = folders.get(recipe.source.release)
            folder = staging / download.blob
            assembly = Assembly([download], source, EMBEDDING, Cancellation())
            assembly.run(lambda blob, at: chunks_of(FOLDER / "blobs" / blob, at), folder)
            built = {path.name: digest_of(path.read_bytes()) for path in folder.iterdir()}
            assert built == case["files"]
            folders[release.digest] = folder
            kinds |= {(Coding.Name(f.coding), bool(f.reference)) for f in recipe.frames}
    return list(folders.values()), kinds


@each(TRUST["keyrings"])
def test_keyrings(case):
    with expecting(case["valid"], TrustError):
        open_keyrings(case)


@each(TRUST["heads"])
def test_heads(case):
    with expecting(case["valid"], TrustError):
        head = open_head(case["envelope"])
    for id, version in case["assigned"].items():
        assert getattr(head.assigned(id), "version", None) == version


@each(FRAMES)
def test_frames(case):
    reference = case["reference"] and np.frombuffer(base64.b64decode(case["reference"]), np.uint8)
    frame = Frame(size=case["size"], coding=case["coding"])
    with expecting(case["sha256"], CorruptError):
        data = decode_frame(frame, base64.b64decode(case["payload"]), reference, EMBEDDING)
        assert digest_of(data.tobytes()) == case["sha256"]


def test_every_recipe_gives_its_files_and_every_coding_has_a_vector(tmp_path):
    _, kinds = build_all(tmp_path)
    codings = set(Coding.keys()) - {"CODING_UNSPECIFIED"}
    assert {coding for coding, _ in kinds} == {case["coding"] for case in FRAMES} == codings
    assert {("CODING_GRID", True), ("CODING_GRID", False), ("CODING_PLANES_16", True)} <= kinds


def test_u_and_v_give_the_update_that_e_and_p_define(tmp_path):
    folder = build_all(tmp_path)[0][METHOD["version"] - 1]
    tensors = read_tensors(folder / "adapter_model.safetensors")
    e, h = np.array(METHOD["E"]), np.array(METHOD["H"])
    assert EMBEDDING.digest == METHOD["embedding"]
    for case in METHOD["modules"]:
        p = np.array(case["P"])
        wanted = e @ p @ e.T @ h if case["form"] == "vocab" else e.T @ p @ e
        u, vt = (tensors[f"base_model.model.{case['module']}.lora_{f}.weight"] for f in "BA")
        for found in (u @ vt, case["update"]):
            assert np.linalg.norm(found - wanted) <= METHOD["tolerance"] * np.linalg.norm(wanted)
