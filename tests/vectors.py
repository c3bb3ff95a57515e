"""Makes the conformance vectors: `python -m tests.vectors FOLDER`. docs/format.md describes them."""

import base64
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from epaup.codec import by_exponent, expand, grid, planes
from epaup.codec.entropy import pack_streams
from epaup.formats.dtypes import DTYPES
from epaup.formats.safetensors import TensorEntry
from epaup.formats.whole_copy import pack_files
from epaup.names import digest_of
from epaup.trust.dsse import HEAD_TYPE, KEYRING_TYPE, new_key, public_bytes, sign
from epaup_proto.v1.release_pb2 import Manifest, Pointer, Record
from epaup_proto.v1.trust_pb2 import Action, Head, Keyring, PublisherKey, VersionRange
from epaup_tx import Publisher
from epaup_tx.fleet.home import Home
from epaup_tx.fleet.key_files import load_key
from epaup_tx.fleet.setup import ensure_set_up
from epaup_tx.reduce.budget import Budget
from tests.synthetic import SharedFactor, Training, square

NAME, NOW = "support", 1_800_000_000


class Rows:
    """An array as the base's embedding."""

    def __init__(self, values):
        self.values = np.asarray(values, np.float32)
        self.shape = self.values.shape

    def rows(self, start, stop):
        return self.values[start:stop]


def text(data):
    data = data.SerializeToString() if hasattr(data, "SerializeToString") else bytes(data)
    return base64.b64encode(data).decode()


def method_model():
    """An E-PAUP model that is set from a chosen P, and the updates that P means."""
    import torch
    import transformers

    from epaup_tx.method import attach
    from epaup_tx.read.e_paup.settings import SCALE

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=40, num_hidden_layers=1, initializer_range=0.3, **sizes
    )
    base = transformers.LlamaForCausalLM(config)
    e, h = (m.weight.detach().double() for m in (base.model.embed_tokens, base.lm_head))
    model = attach(base, "both", rank=4, k=8, guard=0, sides="both", targets=["q_proj"])
    basis = model.epaup_state().frozen["basis"].double()

    def choose(module, form, a, b, left, right, update):
        model._factors[f"{module}.left"].coefficients.data = left.float()
        model._factors[f"{module}.right"].coefficients.data = (right / SCALE).float()
        p = a @ b.T
        return {"module": module, "form": form, "P": p.tolist(), "update": update(p).tolist()}

    a, b = torch.randn(2, 16, 4).double() / 4
    vocab = choose("lm_head", "vocab", a, b, a, h.T @ e @ b, lambda p: e @ p @ e.T @ h)
    a, b = e @ basis @ torch.randn(2, 8, 4).double() / 16
    left, right = (basis.pinverse() @ e.T @ factor for factor in (a, b))
    query = "model.layers.0.self_attn.q_proj"
    attention = choose(query, "attention", a, b, left, right, lambda p: e.T @ p @ e)
    digest = expand.Embedding(Rows(e)).digest
    described = {
        "version": 1,
        "tolerance": 1e-5,
        "embedding": digest,
        "modules": [vocab, attention],
    }
    return model, described | {"E": e.tolist(), "H": h.tolist()}


def make_releases(home, model, out):
    """What a real publisher leaves in a real catalog."""
    training, folder, told = Training(square(2, 96), rank=4), home.path.parent / "adapter", []
    lossy, experts = Budget(max_error=0.05), SharedFactor(3, 96, 40, rank=4)
    steps = [
        ("an E-PAUP adapter: full and expand", lambda: model, Budget()),
        ("a LoRA: full", lambda: training.save(folder), Budget()),
        ("its next step: delta", lambda: training.step().save(folder), Budget()),
        ("a delta of a delta", lambda: training.step().save(folder), Budget()),
        ("a lossy LoRA: grid", lambda: Training(square(3, 96), 6).save(folder), lossy),
        (
            "its next step: grid, relative",
            lambda: Training(square(3, 96), 6).step(2e-3).save(folder),
            lossy,
        ),
        ("experts that share a factor: repeats", lambda: experts.save(folder), Budget()),
        ("their next step: a delta with repeats", lambda: experts.step().save(folder), Budget()),
        ("a whole copy of bfloat16", lambda: Training(square(1, 512), 4).save(folder), Budget()),
        (
            "a whole copy of float32",
            lambda: Training(square(1, 512), 4, "F32").save(folder),
            Budget(),
        ),
    ]
    repository = home.open_repository()
    (out / "blobs").mkdir()
    with Publisher(home.path) as publisher:
        for number, (about, source, budget) in enumerate(steps):
            publisher.publish(source(), NAME, budget=budget, labels={"step": number})
            envelope = repository.state([NAME]).heads[0].head
            digest = Head.FromString(envelope.payload).stable.record
            (out / "records" / digest).write_bytes(repository.record(NAME, digest))
            paths = sorted(publisher.fetch(NAME).iterdir())
            files = {p.name: digest_of(p.read_bytes()) for p in paths if p.name != "model.sig"}
            told.append({"about": about, "head": text(envelope), "files": files})
            if "whole copy" in about:
                manifest = Record.FromString(repository.record(NAME, digest)).manifest
                parts = pack_files(Manifest.FromString(manifest), paths[0].parent)
                (out / "blobs" / digest_of(manifest)).write_bytes(b"".join(parts))
                told[-1]["has_copy"] = True
    shutil.copytree(home.data / "blobs" / NAME, out / "blobs", dirs_exist_ok=True)
    return told


def make_trust(home):
    first_root, publisher = load_key(home.root_key, ""), load_key(home.publisher_key, "")
    fleet, root, narrow, stranger = digest_of(public_bytes(first_root)), *(new_key() for _ in "123")

    def keyring(version, root, *signers, fleet=fleet):
        publishers = [
            PublisherKey(key=public_bytes(key), names=names)
            for key, names in [(publisher, ["sup*"]), (narrow, ["support-eu", "sup"])]
        ]
        body = Keyring(fleet=fleet, version=version, root=public_bytes(root), publishers=publishers)
        return text(sign(KEYRING_TYPE, body.SerializeToString(), *signers))

    old, first = (keyring(version, first_root, first_root) for version in (1, 2))
    rotated, newest = keyring(3, root, first_root, root), keyring(4, root, root)
    keyrings = [
        ("a new root that the old one signed", True, [old, rotated, newest]),
        ("the invite's own", True, [first]),
        ("older than the invite", False, [old]),
        ("a link of the chain is missing", False, [first, newest]),
        ("a new root that did not sign", False, [keyring(3, root, first_root)]),
        ("another fleet's", False, [keyring(2, first_root, first_root, fleet="0" * 64)]),
    ]
    stable, canary = (Pointer(release=str(n) * 64, record="a" * 64, version=n) for n in (1, 2))

    def head(key=publisher, kind=HEAD_TYPE, **changes):
        fields = {"fleet": fleet, "name": NAME, "sequence": 2, "stable": stable} | changes
        return sign(kind, Head(**fields).SerializeToString(), key)

    def draws(id):
        return int(digest_of(f"{NAME} {canary.release} {id}".encode())[:16], 16) < 0.3 * 2**64

    def ranges(*pairs):
        return [VersionRange(first=first, last=last) for first, last in pairs]

    split = {"canary": canary, "canary_share": 0.3}
    ids, altered = [f"{n:016x}" for n in range(12)], head()
    altered.payload = head(sequence=3).payload
    heads = [
        ("plain", head(), dict.fromkeys(ids[:1], 1)),
        ("retired", head(stable=None), dict.fromkeys(ids[:1])),
        ("a canary", head(canary=canary, canary_share=0.3), {id: 1 + draws(id) for id in ids}),
        ("about to expire", head(expires_at=NOW + 1), dict.fromkeys(ids[:1], 1)),
        ("a fallback", head(stable=canary, fallback=stable), dict.fromkeys(ids[:1], 2)),
        (
            "an action, a reason and labels",
            head(action=Action.ACTION_ROLLBACK, reason="worse", labels={"step": "120"}),
            dict.fromkeys(ids[:1], 1),
        ),
        ("deleted", head(stable=None, action=Action.ACTION_DELETE), dict.fromkeys(ids[:1])),
        ("deleted, with a release", head(action=Action.ACTION_DELETE), {}),
        ("a fallback with no stable", head(stable=None, fallback=stable), {}),
        ("expired", head(expires_at=NOW), {}),
        ("altered", altered, {}),
        ("an unknown key", head(stranger), {}),
        ("a key for other names", head(narrow), {}),
        ("another name's", head(name="support-eu"), {}),
        ("another fleet's", head(fleet="0" * 64), {}),
        ("another payload type", head(kind=KEYRING_TYPE), {}),
        ("sequence 0", head(sequence=0), {}),
        ("a canary with no stable", head(stable=None, canary=canary, canary_share=0.3), {}),
        ("a label with a control character", head(labels={"step": "1\n2"}), {}),
        ("a label with a bad key", head(labels={"-": "1"}), {}),
        ("its stable is withdrawn", head(withdrawn=ranges((1, 1))), {}),
        ("its stable is deleted", head(deleted_at=2), {}),
        ("its canary is withdrawn", head(**split, withdrawn=ranges((2, 2))), {}),
        (
            "its fallback is withdrawn",
            head(stable=canary, fallback=stable, withdrawn=ranges((1, 1))),
            {},
        ),
    ]
    sixth = Pointer(release="6" * 64, record="a" * 64, version=6)
    heads += [
        (
            "a canary of requests",
            head(**split, canary_of_requests=True),
            dict.fromkeys(ids, 1),
            {"sessions": {id: 1 + draws(id) for id in ids}},
        ),
        (
            "after a deletion and two rollbacks",
            head(sequence=10, stable=sixth, deleted_at=3, withdrawn=ranges((5, 5), (7, 9))),
            dict.fromkeys(ids[:1], 6),
            {"withdrawn": [1, 2, 5, 7, 8, 9], "erased": [1, 2]},
        ),
        (
            "a deletion erases every version",
            head(stable=None, action=Action.ACTION_DELETE, deleted_at=2),
            dict.fromkeys(ids[:1]),
            {"withdrawn": [1, 2], "erased": [1, 2]},
        ),
    ]
    return {
        "fleet": fleet,
        "root": text(public_bytes(first_root)),
        "keyring_version": 2,
        "name": NAME,
        "now": NOW,
        "keyrings": [{"about": a, "valid": v, "envelopes": e} for a, v, e in keyrings],
        "heads": [
            {"about": about, "valid": bool(runs), "envelope": text(envelope), "assigned": runs}
            | dict(*more)
            for about, envelope, runs, *more in heads
        ],
    }


def frame(about, coding, payload, data, reference=None, valid=True):
    return {
        "about": about,
        "coding": f"CODING_{coding}",
        "size": data.nbytes,
        "payload": text(payload),
        "reference": None if reference is None else text(reference.tobytes()),
        "sha256": digest_of(data.tobytes()) if valid else None,
    }


def plane_frames(random):
    for bits in (8, 16, 32):
        coding, kind = f"PLANES_{bits}", f"<u{bits // 8}"
        old = random.standard_normal(203).astype({8: "i1", 16: "<f2", 32: "<f4"}[bits]).view(kind)
        sparse = old + (random.random(203) < 0.1).astype(kind)
        cases = {"equal": old, "sparse": sparse, "dense and wrapping": ~old}
        yield frame(f"{bits}-bit planes", coding, payload := planes.encode(old), old)
        for about, new in cases.items():
            yield frame(f"{bits}-bit delta, {about}", coding, planes.encode(new, old), new, old)
    yield frame("a byte too many", coding, payload + b"\0", old, valid=False)
    yield frame("cut short", coding, payload[:-1], old, valid=False)
    yield frame("streams of the wrong size", coding, payload, old[1:], valid=False)


def step_frames(random):
    """Steps of floats of many sizes, cut into short runs so that they have every kind."""
    for dtype in ("BF16", "F16", "F32"):
        before = random.standard_normal(3001) * 2.0 ** random.uniform(-14, 10, 3001)
        after = before + random.laplace(0, 1e-5 if dtype == "F32" else 1e-3, len(before))
        old, new = (values.astype(DTYPES[dtype]) for values in (before, after))
        old, new = (values.view(f"<u{values.itemsize}") for values in (old, new))
        with mock.patch.object(by_exponent, "_FEWEST_IN_A_RUN", 50):
            payload = planes.encode(new, old, is_float16=dtype == "F16")
        yield frame(f"a step of {dtype}, in runs", f"PLANES_{8 * old.itemsize}", payload, new, old)
    old = (np.arange(by_exponent.BLOCK + 999) % 7).astype("u1")
    new = old + (random.random(len(old)) < 0.003 + (old > 4) * 0.003)
    yield frame("runs that span two blocks", "PLANES_8", planes.encode(new, old), new, old)


def run_frames():
    """Written out by hand from docs/format.md. The keys are 2, 1, 2, 1 and 200."""
    old = np.array([0x0100, 0x8080, 0x0101, 0x00FF, 0x6400], "<u2")
    two_bits = [
        [0xB1],
        [0x81],
        [0x81],
    ]  # The codes are 1, 3, 0 and 2, and the escaped top is 0x101.
    one_change = [[1, 0, 0, 0], [0], [0x80], [0], [2]]
    low_byte = [[0x7F, 0x7F, 0x80, 0x7E, 0xFF], [0x80, 0x81, 0x80, 0x80, 0x80]]
    no_change = [[0] * 4, [], [], [], []]
    valid = [
        (
            "two bits, and sparse",
            [[1], [2, 0, 2, 255, 0, 0], *two_bits, *one_change],
            [-1, 0, 1, 256, -3],
        ),
        ("a low byte, with no escape", [[0], [255, 1, 8], *low_byte], [256, 0, -256, 1, 0x8000]),
        ("one with no words", [[1], [0, 0, 4, 255, 0, 0], [], [], [], *no_change], [0] * 5),
    ]
    invalid = [
        ("short of the last key", [[0], [254, 1, 8], *low_byte], None),
        ("out of order", [[1], [255, 1, 8, 255, 0, 0], *low_byte, *no_change], None),
        ("an unknown width of codes", [[0], [255, 1, 3], *low_byte], None),
        ("a change past the end", [[0], [255, 0, 0], [1, 0, 0, 0], [5], [0], [0], [0]], None),
    ]
    for about, streams, changes in valid + invalid:
        payload = pack_streams([np.array(stream, "u1") for stream in [[3], *streams]])
        new = old + np.array(changes or 0).astype("<u2")
        yield frame(f"runs: {about}", "PLANES_16", payload, new, old, valid=bool(changes))
    payload = pack_streams([np.array([4], "u1")])
    yield frame("an unknown kind of differences", "PLANES_16", payload, old, old, valid=False)


def paired_frames():
    """Written out by hand, since an encoder would seldom choose them."""
    cases = [
        ("paired, wrapping and escaped", [250, 3, 99, 8], [[1, 250], [0xF0, 0xE9], [99]]),
        ("paired, with none escaped", [7, 9], [[1, 7], [0x20], []]),
        ("not paired", [7, 99], [[0, 7], [7, 99]]),
        ("paired, but odd", [7, 8, 9], [[1, 7], [7, 8, 9]]),
    ]
    for about, exponents, streams in cases:
        payload = pack_streams([np.array(s, "u1") for s in [*streams, [3] * len(exponents)]])
        words = np.array(exponents, "<u2") << 7 | 0x8001
        yield frame(f"exponents {about}", "PLANES_16", payload, words)


def grid_frames(random):
    def case(about, dtype, axis, codes, before=None):
        exponents = -np.arange(codes.shape[axis], dtype=np.int8) % 3 - 8
        step = 2.0 ** (exponents[None] if axis else exponents[:, None])
        data = (codes.astype(int) * step).astype(DTYPES[dtype])
        old = None if before is None else (before * step).astype(DTYPES[dtype]).ravel().view("u1")
        entry = TensorEntry("t", dtype, data.shape, 0, data.nbytes)
        payload = grid.encode(data.ravel().view("u1"), [(entry, grid.Grid(exponents, axis))], old)
        return frame(f"grid of {dtype}, {about}", "GRID", payload, data, old)

    def codes(spread, shape=(3, 67)):
        return np.rint(random.laplace(0, spread, shape))

    yield case("flags", "BF16", 0, codes(0.3))
    yield case("flags of flags", "F16", 0, codes(0.1, (2, 9001)))
    yield case("nibbles that overflow", "F16", 1, codes(1.2, (131, 3)) + 40 * np.eye(131, 3))
    yield case("bytes, with a zero component", "BF16", 0, codes(12) * [[1], [0], [1]])
    yield case("two bytes", "F32", 1, codes(2000, (67, 3)))
    before = codes(900) + 0.5
    after = np.rint(before) + codes(1)
    before[0, :3], after[0, :3] = [np.nan, np.inf, -1e9], [1, -32767, -32766]
    yield case("relative to halves, NaN and values out of range", "F32", 0, after, before)
    for dtype, axis in [("F32", 0), ("BF16", 1), ("F16", 1)]:
        before = codes(20, (700, 4)).clip(-99, 99) + 0.0
        is_moved = random.random(before.shape) < [0.2, 0, 0.003, 0.04]
        after = before + codes(2, before.shape) * is_moved
        after, before = (each if axis else each.T.copy() for each in (after, before))
        yield case("a few moved", dtype, axis, after, before)
    yield case("none moved", "F16", 1, before, before)


def expand_frames(random, table):
    embedding = expand.Embedding(Rows(table))
    scales = np.array([1, 0, 1e-36, 1e12], np.float32)
    coefficients = random.standard_normal((16, 4), np.float32) * scales
    for about, rotation in [
        ("rotated", random.standard_normal((4, 3))),
        ("tiny and zero", -np.eye(4)),
    ]:
        expansion = expand.Expansion(embedding.digest, coefficients, rotation.astype(np.float32))
        data = expand.expand(embedding, coefficients, expansion.rotation)
        yield frame(f"expand, {about}", "EXPAND", expand.encode(expansion), data)


def main(out):
    for folder in ("records", "blobs"):
        shutil.rmtree(out / folder, ignore_errors=True)
    (out / "records").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        for key in [key for key in os.environ if key.startswith("EPAUP_")]:
            del os.environ[key]
        os.environ["EPAUP_HOME"] = str((home := Home(Path(scratch) / "home")).path)
        ensure_set_up(home)
        (model, method), random = method_model(), np.random.default_rng(0)
        files = {
            "method": method,
            "releases": make_releases(home, model, out),
            "trust": make_trust(home),
            "frames": [
                *plane_frames(random),
                *step_frames(random),
                *run_frames(),
                *paired_frames(),
                *grid_frames(random),
                *expand_frames(random, method["E"]),
            ],
        }
    for name, content in files.items():
        indent = None if name == "method" else 1
        (out / f"{name}.json").write_text(json.dumps(content, indent=indent) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
