"""The parsers that we wrote, each of which may raise only our own errors.

`python -m tests.fuzz TARGET -max_total_time=60` fuzzes one with atheris, from valid seeds.
test_fuzz.py runs the seeds and mutations of them. An input that breaks a parser goes in its tests.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from epaup import lora, names
from epaup.codec import expand, grid, planes
from epaup.errors import EpaupError
from epaup.formats.release import blob_id, open_release, parse, place_frames, route_recipe
from epaup.formats.safetensors import read_layout, read_tensors, write_tensors
from epaup.status import describe_head
from epaup.transport.origin import FrameCutter
from epaup.trust.dsse import HEAD_TYPE, KEYRING_TYPE, new_key, public_bytes, sign
from epaup.trust.invite import decode_invite, encode_invite
from epaup.trust.rules import Anchor, accept_head, accept_keyring
from epaup_proto.v1.release_pb2 import Pointer, Record
from epaup_proto.v1.trust_pb2 import Head, Invite, Keyring, PublisherKey
from epaup_tx.pack.packer import pack
from epaup_tx.publishing.request import parse_duration, parse_share
from epaup_tx.read.adapter import Adapter

KEY, FLEET = new_key(), "f" * 64
ANCHOR = Anchor(FLEET, public_bytes(KEY), 1)
KEYRING = Keyring(
    fleet=FLEET,
    version=1,
    root=ANCHOR.root,
    publishers=[PublisherKey(key=ANCHOR.root, names=["*"])],
)
TRUSTED = accept_keyring(ANCHOR, [sign(KEYRING_TYPE, KEYRING.SerializeToString(), KEY)])
CODES = np.arange(256, dtype=np.float32).reshape(4, 64) % 7 * (np.arange(64) % 3 == 0)
VALUES = CODES.astype(np.float32).reshape(-1).view(np.uint8)
FILE = write_tensors(
    {
        f"base_model.model.q.lora_{f}.weight": m.astype("f4")
        for f, m in (("A", CODES), ("B", CODES.T))
    }
).tobytes()


class Rows:
    shape = (64, 4)

    def rows(self, start, stop):
        return CODES.T[start:stop].astype(np.float32)


def _planes(data):
    for width in (1, 2, 4):
        for reference in (None, VALUES):
            with contextlib.suppress(EpaupError):
                assert len(planes.decode(data, len(VALUES), width, reference)) == len(VALUES)


def _record(data):
    """As if a key had signed it, so that the digests do not shield the rest."""
    pointer = Pointer(
        release=names.digest_of(parse(Record, data).manifest), record=names.digest_of(data)
    )
    release = open_release("a", pointer, data)
    assert all(
        Path("/store", file.name).resolve().is_relative_to("/store")
        for file in release.manifest.files
    )
    for recipe in release.record.recipes:
        assert sum(placed.frame.size for placed in place_frames(release, recipe)) == release.size
        blob_id(recipe), list(FrameCutter(recipe.frames).feed(b""))
    route_recipe(release.record)


def _head(data):
    head = accept_head(TRUSTED, "a", sign(HEAD_TYPE, data, KEY), [], 0)
    json.dumps(vars(describe_head(TRUSTED, head)), allow_nan=False), head.assigned("id")


def _text(data):
    for reader in (
        names.split_version,
        names.check_patterns,
        names.split_address,
        parse_share,
        parse_duration,
    ):
        with contextlib.suppress(EpaupError):
            reader(data.decode(errors="replace"))
    names.check_name(names.fit_name(data.decode(errors="replace")))


def _config(data):
    if lora.is_lora(config := lora.read_config(data)):
        lora.modules(config, read_layout(FILE).tensors)


def _packed():
    with tempfile.TemporaryDirectory() as scratch:
        return pack(
            Adapter({"w.safetensors": FILE, "a/b": b"x"}), "a", [], KEY, Path(scratch)
        ).record


_ENTRY = next(iter(read_layout(FILE).tensors.values()))
_POINTER = Pointer(release=FLEET, record=FLEET, version=1)
_CONFIG = {
    "peft_type": "LORA",
    "r": 4,
    "lora_alpha": 8,
    "target_modules": ["q"],
    "alpha_pattern": {"q": 2},
}
TARGETS = {
    "safetensors": (read_tensors, [FILE]),
    "planes": (
        _planes,
        [planes.encode(VALUES.view("u2"), reference) for reference in (None, VALUES[::-1].copy())],
    ),
    "grid": (
        lambda data: grid.decode(data, len(VALUES), VALUES),
        [
            grid.encode(VALUES, [(_ENTRY, grid.Grid(np.zeros(4, np.int8), 0))], r)
            for r in (None, VALUES)
        ],
    ),
    "expand": (
        lambda data: expand.decode(data, 512, expand.Embedding(Rows())),
        [expand.encode(expand.Expansion("", np.ones((4, 2), "f4"), np.ones((2, 2), "f4")))],
    ),
    "record": (_record, [_packed().SerializeToString()]),
    "head": (
        _head,
        [
            Head(
                fleet=FLEET,
                name="a",
                sequence=1,
                stable=_POINTER,
                canary=_POINTER,
                canary_share=0.5,
            ).SerializeToString()
        ],
    ),
    "keyring": (
        lambda data: accept_keyring(ANCHOR, [sign(KEYRING_TYPE, data, KEY)]),
        [KEYRING.SerializeToString()],
    ),
    "invite": (
        lambda data: decode_invite(data.decode(errors="replace"), "it"),
        [encode_invite(Invite(address="a:1", fleet=FLEET, token="t")).encode()],
    ),
    "text": (_text, [b"a@1", b"10%", b"1.5h", b"[::1]:80"]),
    "config": (_config, [json.dumps(_CONFIG).encode()]),
}


def feed(target, data):
    with contextlib.suppress(EpaupError):
        TARGETS[target][0](data)


def main():
    import atheris

    target, *options = sys.argv[1:]
    for module in [
        module
        for name, module in sys.modules.items()
        if name.startswith(("epaup.", "epaup_tx.publishing.request"))
    ]:
        for item in vars(module).values():
            for function in vars(item).values() if isinstance(item, type) else [item]:
                if getattr(function, "__module__", "") == module.__name__ and hasattr(
                    function, "__code__"
                ):
                    atheris.instrument_func(function)
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(TARGETS[target][1]):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup(
            [sys.argv[0], corpus, "-rss_limit_mb=1024", "-timeout=10", *options],
            lambda data: feed(target, data),
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
