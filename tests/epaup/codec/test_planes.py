import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epaup.codec import by_exponent, planes
from epaup.codec.buffers import Buffers
from epaup.codec.entropy import pack_streams
from epaup.codec.narrow import find_at_least
from epaup.errors import CorruptError
from epaup.formats.dtypes import DTYPES
from epaup.transport.origin import FrameCutter
from epaup_proto.v1.release_pb2 import Frame

ROW = 2048
widths = st.sampled_from([1, 2, 4])
floats = st.sampled_from(["BF16", "F16", "F32"])
seeds = st.integers(0, 2**32)


def random_words(seed, count, width):
    return np.random.default_rng(seed).integers(0, 256, count * width, np.uint8).view(f"<u{width}")


@given(seeds, st.integers(1, 5000), widths)
def test_any_words_come_back(seed, count, width):
    words = random_words(seed, count, width)
    assert planes.decode(planes.encode(words), words.nbytes, width).tobytes() == words.tobytes()


@given(seeds, st.integers(1, 5000), widths, st.floats(0, 1), st.sampled_from([1, 3, 200, 2**31]))
def test_any_change_comes_back(seed, count, width, share, reach):
    random = np.random.default_rng(seed)
    reference = random_words(seed, count, width)
    steps = random.integers(-reach, reach + 1, count) * (random.random(count) < share)
    words = reference + steps.astype(reference.dtype)
    kept = reference.copy()
    payload = planes.encode(words, reference.view(np.uint8))
    assert (
        planes.decode(payload, words.nbytes, width, reference.view(np.uint8)).tobytes()
        == words.tobytes()
    )
    assert np.array_equal(reference, kept)


@given(seeds, st.integers(1, 200_000), floats, st.floats(-30, 30))
def test_floats_of_one_scale_come_back_with_their_outliers(seed, count, dtype, exponent):
    random = np.random.default_rng(seed)
    values = random.standard_normal(count) * 10**exponent * (random.random(count) > 0.01)
    with np.errstate(over="ignore"):
        words = values.astype(DTYPES[dtype]).view(f"<u{DTYPES[dtype].itemsize}")
    assert (
        planes.decode(planes.encode(words), words.nbytes, words.itemsize).tobytes()
        == words.tobytes()
    )


@given(seeds, st.lists(st.tuples(st.integers(1, 3 * ROW), widths), min_size=1, max_size=6))
def test_reused_buffers_leave_nothing_of_one_frame_in_the_next(seed, frames):
    random, buffers = np.random.default_rng(seed), Buffers()
    for count, width in frames:
        reference = random_words(seed, count, width)
        spread = random.choice([0.1, 0.5, 2, 20, 1e5], -(-count // ROW)).repeat(ROW)[:count]
        words = reference + np.rint(random.laplace(0, spread)).astype(int).astype(reference.dtype)
        for old in (reference, None):
            payload = bytes(planes.encode(words, old, buffers))
            assert payload == planes.encode(words, old)
            if old is not None:  # As a fetch reads it, where the result will go.
                old = buffers.take(planes.FRAME, count, words.dtype)
                old[:] = reference
            decoded = planes.decode(payload, words.nbytes, width, old, buffers)
            assert decoded.tobytes() == words.tobytes()


def step(random, count, dtype, rate):
    """A LoRA's two kinds of weight, in tensors that do not end with the blocks, and their next step."""
    is_a = np.arange(count) // 50_000 % 2
    old = np.where(is_a, random.uniform(-0.03, 0.03, count), random.normal(0, 1e-3, count))
    floats = (values.astype(DTYPES[dtype]) for values in (old + random.normal(0, rate, count), old))
    return [values.view(f"<u{values.itemsize}") for values in floats]


@settings(max_examples=30)
@given(seeds, st.integers(1, 200_000), floats, st.floats(-10, -1))
def test_a_step_comes_back_and_is_the_same_whatever_was_prepared(seed, count, dtype, rate):
    new, old = step(np.random.default_rng(seed), count, dtype, 10**rate)
    orders = [None, by_exponent.sort(old), by_exponent.sort(old).inverted()]
    [payload] = {planes.encode(new, old, None, each, is_float16=dtype == "F16") for each in orders}
    for order in orders:
        decoded = planes.decode(payload, new.nbytes, new.itemsize, old, None, order)
        assert decoded.tobytes() == new.tobytes()


@pytest.mark.parametrize("rate", [1e-6, 1e-5, 1e-4])
@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
def test_a_step_costs_near_its_entropy_given_the_old_exponent(dtype, rate):
    new, old = step(np.random.default_rng(0), 1 << 19, dtype, rate)
    exponents = np.frexp(old.view(DTYPES[dtype]).astype(np.float32))[1]
    changes = (new - old).view(f"<i{old.itemsize}").astype(np.int64)
    # There are too few samples to count wide changes, so all but their first bits cost a bit each.
    spare = np.maximum(np.frexp(changes)[1] - 5, 0)
    kinds, bits = (changes >> spare) * 64 + spare, spare.sum()
    for exponent in np.unique(exponents):
        counts = np.unique(kinds[exponents == exponent], return_counts=True)[1]
        bits -= (counts * np.log2(counts / counts.sum())).sum()
    assert 8 * len(planes.encode(new, old, is_float16=dtype == "F16")) < 1.07 * bits


@pytest.mark.parametrize("gap", [0, 254, 255, 256, 510, 70_000])
def test_rare_changes_come_back_however_far_apart(gap):
    old = np.full(150_000, 0x3C00, np.uint16)
    new = old.copy()
    new[[gap, 2 * gap + 1, -1]] += np.array([1, 0x8000, 0xFFFF], np.uint16)
    payload = planes.encode(new, old)
    assert len(payload) < 100
    assert planes.decode(payload, new.nbytes, 2, old).tobytes() == new.tobytes()


@pytest.mark.parametrize(
    ("streams", "fault"),
    [
        ([[0], [254, 0, 8]], "cover every exponent"),
        ([[1], [255, 0, 8, 255, 0, 8]], "cover every exponent"),
        ([[0], [255, 2, 8]], "unknown width"),
        ([[0], [255, 0, 3]], "unknown width"),
        ([[0], [255, 1, 0]], "unknown width"),
        ([[0], [255, 0, 0], [255] * 4], "more words than it has"),
        ([[0], [255, 0, 0], [1, 0, 0, 0], [4]], "past its end"),
    ],
)
def test_impossible_runs_are_refused(streams, fault):
    payload = pack_streams([np.array(stream, np.uint8) for stream in [[3], *streams]])
    with pytest.raises(CorruptError, match=fault):
        planes.decode(payload, 8, 2, np.zeros(4, np.uint16))


@given(st.lists(st.integers(0, 300), max_size=70), st.integers(0, 300))
def test_the_search_for_large_values_agrees_with_numpy(values, least):
    values = np.array(values, np.uint16)
    found = find_at_least(values, least, Buffers())
    assert found.tolist() == np.flatnonzero(values >= least).tolist()


@given(seeds, widths, st.integers(0, 10**6), st.integers(1, 255))
def test_a_damaged_delta_gives_the_stated_size_or_an_error(seed, width, place, flip):
    reference = random_words(seed, 2 * ROW + 5, width)
    steps = np.random.default_rng(seed).laplace(0, np.linspace(0, 3, len(reference)))
    payload = bytearray(
        planes.encode(reference + steps.astype(int).astype(reference.dtype), reference)
    )
    payload[place % len(payload)] ^= flip
    with contextlib.suppress(CorruptError):
        assert len(planes.decode(payload, reference.nbytes, width, reference)) == reference.nbytes


def test_no_change_costs_nothing():
    words = random_words(0, 100, 2)
    assert planes.encode(words, words.view(np.uint8)) == b""


@given(st.binary(max_size=200), st.integers(1, 64), widths, st.booleans())
def test_any_payload_gives_the_stated_size_or_an_error(payload, size, width, is_delta):
    try:
        data = planes.decode(payload, size, width, np.zeros(size, np.uint8) if is_delta else None)
    except CorruptError:
        return
    assert len(data) == size


@pytest.mark.parametrize("damage", [lambda p: p[:-1], lambda p: p + b"\0", lambda p: p[4:]])
def test_a_cut_or_padded_payload_is_refused(damage):
    words = np.arange(4000, dtype=np.uint16)
    with pytest.raises(CorruptError):
        planes.decode(damage(planes.encode(words)), words.nbytes, 2)


@given(st.lists(st.binary(max_size=9), max_size=9), st.integers(1, 20))
def test_frames_are_cut_from_chunks_of_any_size(frames, size):
    blob, cutter = b"".join(frames), FrameCutter(Frame(coded_size=len(frame)) for frame in frames)
    chunks = [b"", *(blob[at : at + size] for at in range(0, len(blob), size))]
    assert [bytes(frame) for chunk in chunks for frame in cutter.feed(chunk)] == frames
    assert cutter.done
