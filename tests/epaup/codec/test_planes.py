import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from epaup.codec import planes
from epaup.codec.buffers import Buffers
from epaup.codec.entropy import Streams
from epaup.codec.narrow import ROW, find_at_least
from epaup.errors import CorruptError
from epaup.formats.dtypes import DTYPES
from epaup.transport.origin import FrameCutter
from epaup_proto.v1.release_pb2 import Frame

widths = st.sampled_from([1, 2, 4])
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


@given(seeds, st.integers(1, 200_000), st.sampled_from(["BF16", "F16", "F32"]), st.floats(-30, 30))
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


def test_each_row_gets_codes_as_wide_as_its_changes_and_costs_near_its_entropy():
    spreads = np.repeat([0.15, 0.5, 1.8, 20], 16 * ROW)
    steps = np.rint(np.random.default_rng(0).laplace(0, spreads)).astype(np.int16)
    reference = random_words(0, len(steps), 2)
    payload = planes.encode(reference + steps.view(np.uint16), reference)
    streams = Streams(payload)
    assert streams.take_byte() == 2
    assert np.median(streams.take(64).reshape(4, 16), axis=1).tolist() == [0, 1, 2, 3]
    counts = [np.unique(part, return_counts=True)[1] for part in np.split(steps, 4)]
    entropy = sum(-(each * np.log2(each / each.sum())).sum() for each in counts) / 8
    assert len(payload) < 1.06 * entropy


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
