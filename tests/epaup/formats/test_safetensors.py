import json

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from epaup.errors import InputError
from epaup.formats.dtypes import FLOATS, NAMES
from epaup.formats.safetensors import read_floats, read_layout, read_tensors, write_tensors
from epaup.limits import LIMITS

TENSORS = {
    "odd": np.arange(3, dtype=np.uint8),
    "matrix": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "scalar": np.array(2, np.float16),
    "empty": np.zeros((0, 4), np.int64),
}


def file_with(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape, offsets, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def test_it_agrees_with_the_safetensors_library_both_ways():
    plain = {name: tensor.copy() for name, tensor in TENSORS.items()}
    for found in (
        safetensors.numpy.load(bytes(write_tensors(TENSORS))),
        read_tensors(safetensors.numpy.save(plain)),
    ):
        np.testing.assert_equal(found, TENSORS)


@pytest.mark.parametrize("code", NAMES)
def test_every_dtype_agrees_with_torch_both_ways(code):
    raw = torch.arange(48, dtype=torch.uint8).view(3, 16) % (2 if code == "BOOL" else 48)
    tensor = raw.view(getattr(torch, NAMES[code]))
    theirs = safetensors.torch.save({"t": tensor}, {"format": "pt"})
    found = read_layout(memoryview(theirs)).tensors["t"]
    assert (found.dtype, found.shape) == (code, tensor.shape)
    assert write_tensors(read_tensors(theirs)) == theirs
    if code in FLOATS:
        np.testing.assert_equal(read_floats(theirs)["t"], tensor.float().numpy())


def test_every_cut_is_refused():
    whole = write_tensors(TENSORS)
    for size in range(len(whole)):
        with pytest.raises(InputError):
            read_layout(whole[:size])


@pytest.mark.parametrize(
    "content",
    [
        file_with({"a": entry([2], [0, 2]), "b": entry([2], [1, 3])}, b"abc"),
        file_with({"a": entry([2], [1, 3])}, b"abc"),
        file_with({"a": entry([3], [0, 2])}, b"ab"),
        file_with({"a": entry([-1, -2], [0, 2])}, b"ab"),
        file_with({"a": entry([2.0], [0, 2])}, b"ab"),
        file_with({"a": entry([2], [0, 2], ["U8"])}, b"ab"),
        file_with({"a": entry([0, 2**47, 2**47], [0, 0])}),
        file_with({"a": 1}),
        file_with(entry([2], [0, 2]), b"ab"),
        file_with({"a": entry([3], [0, 1], "F4")}, b"a"),
        file_with({"a": entry([2], [0, 2], "F7")}, b"ab"),
        file_with({"__metadata__": 3}),
        file_with(b'{"a":' + b"[" * 100_000),
        file_with(b'{"\xff": 1}'),
    ],
    ids=lambda content: content[8:60].decode(errors="replace"),
)
def test_a_corrupt_header_is_refused(content):
    with pytest.raises(InputError):
        read_tensors(content)


def test_too_many_tensors_are_refused():
    header = {str(number): entry([0], [0, 0]) for number in range(LIMITS.tensors + 1)}
    with pytest.raises(InputError, match="past the limit"):
        read_layout(file_with(header))
