import contextlib
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epaup.codec import grid
from epaup.codec.entropy import Streams
from epaup.errors import CorruptError
from epaup.formats.dtypes import DTYPES
from epaup.formats.safetensors import TensorEntry


def frame(specs, seed=0):
    """The bytes and grids of tensors given as (dtype, axis, components, length, spread)."""
    rng, parts, tensors, start = np.random.default_rng(seed), [], [], 100
    for dtype, axis, count, length, spread in specs:
        exponents = np.random.default_rng(count).integers(-14, -4, count).astype(np.int8)
        codes = np.rint(rng.normal(0, spread, (count, length)) * rng.random((count, 1)))
        values = (codes.clip(-16000, 16000) * grid.steps(exponents) + 0.0).astype(DTYPES[dtype])
        parts.append(np.ascontiguousarray(values.T if axis else values))
        entry = TensorEntry("t", dtype, parts[-1].shape, start, start := start + values.nbytes)
        tensors.append((entry, grid.Grid(exponents, axis)))
    return np.concatenate([part.reshape(-1).view(np.uint8) for part in parts]), tensors


SPECS = st.lists(
    st.tuples(
        st.sampled_from(grid.GRID_DTYPES),
        st.integers(0, 1),
        st.integers(1, 9),
        st.sampled_from([1, 7, 33, 500, 5001]),
        st.sampled_from([0, 0.2, 0.5, 1, 4, 12, 200, 20000]),
    ),
    min_size=1,
    max_size=4,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(SPECS, st.sampled_from(["none", "same", "other", "noise"]))
def test_decoding_gives_the_same_bits(specs, kind):
    data, tensors = frame(specs)
    reference = {
        "none": None,
        "same": data,
        "other": frame(specs, seed=1)[0],
        "noise": np.random.default_rng(0).integers(0, 256, len(data), np.uint8),
    }[kind]
    payload = grid.encode(data, tensors, reference)
    assert np.array_equal(grid.decode(payload, len(data), reference), data)


@pytest.mark.parametrize("spread", [0.2, 0.3, 0.5, 0.8, 1.5, 4, 30])
def test_codes_cost_little_more_than_their_entropy(spread):
    codes = np.rint(np.random.default_rng(0).normal(0, spread, (16, 16384))).astype("f4") + 0
    tensor = TensorEntry("t", "F32", codes.shape, 0, codes.nbytes), grid.Grid(np.zeros(16, "i1"), 0)
    shares = np.unique(codes, return_counts=True)[1] / codes.size
    entropy = -(shares * np.log2(shares)).sum() * codes.size / 8
    assert len(grid.encode(codes.reshape(-1).view("u1"), [tensor])) < 1.05 * entropy + 200


def test_a_few_changed_codes_cost_a_few_bytes():
    before, tensors = frame([("F32", 0, 8, 20000, 30)])
    after = before.copy()
    after.view("f4").reshape(8, -1)[:, ::500] += grid.steps(tensors[0][1].exponents)
    assert len(grid.encode(after, tensors, before)) < len(grid.encode(after, tensors)) / 100


def moved(data, tensors, share, reach, seed=0):
    """The frame with a share of its codes moved, and more of them in some components."""
    rng, parts, first = np.random.default_rng(seed), [], tensors[0][0].start
    for entry, its_grid in tensors:
        part = data[entry.start - first : entry.end - first].copy()
        rows = grid.components(part.view(DTYPES[entry.dtype]).reshape(entry.shape), its_grid.axis)
        is_moved = rng.random(rows.shape) < share * rng.random((len(rows), 1))
        moves = rng.integers(-reach, reach + 1, rows.shape) * is_moved
        rows[:] = rows.astype("f4") + moves * grid.steps(its_grid.exponents) + 0.0
        parts.append(part)
    return np.concatenate(parts)


def forms_of(payload):
    streams = Streams(payload)
    count = streams.take(4).view("<u4")[0]
    return set(streams.take(20 * int(count)).view("<u4")[2::5].tolist())


@settings(max_examples=150, derandomize=True, deadline=None)
@given(SPECS, st.sampled_from([0.001, 0.1, 1]), st.sampled_from([1, 300]), st.booleans())
def test_moved_codes_come_back(specs, share, reach, is_of_one_dtype):
    if is_of_one_dtype:
        specs = [(specs[0][0], *spec[1:]) for spec in specs]
    before, tensors = frame(specs)
    after, kept = moved(before, tensors, share, reach), before.copy()
    payload = grid.encode(after, tensors, before)
    assert np.array_equal(grid.decode(payload, len(after), before), after)
    assert np.array_equal(before, kept)


@pytest.mark.parametrize(("old", "forms"), [(2.0, {2}), (0.3, {1}), (np.nan, {1}), (1e30, {1})])
def test_moves_are_stored_only_if_each_is_a_whole_number_of_steps(old, forms):
    after, tensors = frame([("F32", 1, 4, 900, 30), ("F32", 0, 3, 900, 30)])
    before = moved(after, tensors, 0.1, 2)
    before.view("f4")[5] = old
    payload = grid.encode(after, tensors, before)
    assert forms_of(payload) == forms
    assert np.array_equal(grid.decode(payload, len(after), before), after)


def test_damaged_moves_give_bytes_or_a_corrupt_error():
    before, tensors = frame([("BF16", 1, 4, 900, 9), ("BF16", 0, 3, 900, 9)])
    payload = grid.encode(moved(before, tensors, 0.1, 3), tensors, before)
    assert forms_of(payload) == {2}
    for place, flip in itertools.product(range(len(payload)), (1, 0x80, 0xFF)):
        damaged = bytearray(payload)
        damaged[place] ^= flip
        with contextlib.suppress(CorruptError):
            assert len(grid.decode(bytes(damaged), len(before), before)) == len(before)


@pytest.mark.parametrize("value", [0.3, -0.0, np.nan, 1e9])
def test_a_value_off_the_grid_is_never_coded(value):
    data, tensors = frame([("F32", 0, 2, 9, 3)])
    data.view("f4")[3] = value
    with pytest.raises(ValueError, match="does not lie on its grid"):
        grid.encode(data, tensors)


def test_a_grid_is_found_from_the_values_alone():
    values = np.array([[0.75, -0.5, 0], [0, 0, 0], [64, 8, -24]], "f4")
    assert grid.find_grid(values, 0)[0].exponents.tolist() == [-2, 0, 3]
    assert grid.find_grid(values, 1)[0].exponents.tolist() == [-2, -1, 3]
    assert grid.find_grid(values, 0)[1].tolist() == [[3, -2, 0], [0, 0, 0], [8, 1, -3]]
    assert grid.find_grid(values + np.float32(0.1), 0) is None


def test_a_damaged_payload_gives_bytes_or_a_corrupt_error():
    data, tensors = frame([("BF16", 1, 4, 900, 1), ("F32", 0, 3, 900, 0.3), ("F16", 0, 2, 40, 900)])
    payload, rng = grid.encode(data, tensors), np.random.default_rng(0)
    for cut in range(0, len(payload), 7):
        with pytest.raises(CorruptError):
            grid.decode(payload[:cut], len(data))
    for place in range(len(payload)):
        damaged = bytearray(payload)
        damaged[place] ^= int(rng.integers(1, 256))
        with contextlib.suppress(CorruptError):
            assert len(grid.decode(bytes(damaged), len(data))) == len(data)


def test_the_size_and_the_reference_must_be_the_right_ones():
    data, tensors = frame([("F32", 0, 2, 99, 3)])
    with pytest.raises(CorruptError, match="belong"):
        grid.decode(grid.encode(data, tensors), len(data) + 4)
    with pytest.raises(CorruptError, match="nothing to apply"):
        grid.decode(grid.encode(data, tensors, data), len(data))
