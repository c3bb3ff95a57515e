import gc
import json
import random

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from epaup.errors import InputError
from epaup_rx.mapping.tensors import map_tensors
from tests.receiver.in_process import lies_in, mappings_of

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint8, torch.bool),
]


def same(first, second):
    return (first.dtype, first.shape) == (second.dtype, second.shape) and torch.equal(
        first.double(), second.double()
    )


@pytest.fixture
def file(tmp_path):
    save_file({"a": torch.arange(6.0).view(2, 3), "b": torch.ones(5).half()}, tmp_path / "file")
    return tmp_path / "file"


@pytest.mark.parametrize("seed", range(20))
def test_any_file_reads_as_safetensors_reads_it(tmp_path, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shapes = ([draw.randint(0, 5) for _ in range(draw.randint(0, 4))] for _ in range(seed))
    tensors = {f"t{n}": (9 * torch.rand(s)).to(draw.choice(DTYPES)) for n, s in enumerate(shapes)}
    save_file(tensors, tmp_path / "file")

    mapped = map_tensors(tmp_path / "file")

    assert mapped.tensors.keys() == tensors.keys()
    for key, expected in load_file(tmp_path / "file").items():
        assert same(mapped.tensors[key], expected) and mapped.tensors[key].is_contiguous()
    assert sum(run.nbytes for run in mapped.runs) == sum(t.nbytes for t in tensors.values())


def test_tensors_lie_in_a_private_mapping_of_the_file(file):
    mapped, before = map_tensors(file), file.read_bytes()
    mappings = mappings_of(file)

    assert mapped.route == "mapped"
    assert [permissions for _, permissions in mappings] == ["rw-p"]
    assert all(lies_in(tensor, mappings) for tensor in mapped.tensors.values())
    mapped.tensors["a"].zero_()
    assert file.read_bytes() == before
    assert map_tensors(file).tensors["a"].sum() == 15


def test_the_mapping_lives_as_long_as_one_tensor_and_holds_no_descriptor(file):
    gc.collect()
    descriptors = psutil.Process().num_fds()
    row = map_tensors(file).tensors["a"][1]
    file.unlink()

    assert row.tolist() == [3, 4, 5] and mappings_of(file)
    assert psutil.Process().num_fds() <= descriptors
    del row
    assert not mappings_of(file)


def test_files_of_one_size_are_not_taken_for_each_other(tmp_path):
    for shape, value in [((2, 3), 1.0), ((3, 2), 2.0), ((2, 3), 3.0)]:
        save_file({"a": torch.full(shape, value)}, tmp_path / "next")
        (tmp_path / "next").replace(tmp_path / "file")
        assert same(map_tensors(tmp_path / "file").tensors["a"], torch.full(shape, value))


def test_a_file_with_an_unpadded_header_is_realigned(tmp_path):
    header = json.dumps({"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]}}).encode()
    header += b" " * ((1 - len(header)) % 4)
    data = torch.arange(3.0).numpy().tobytes()
    (tmp_path / "file").write_bytes(len(header).to_bytes(8, "little") + header + data)

    mapped = map_tensors(tmp_path / "file")

    assert mapped.route == "mapped, realigned"
    assert mapped.tensors["a"].tolist() == [0, 1, 2] and mapped.tensors["a"].data_ptr() % 4 == 0


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_a_cut_file_is_refused_even_after_its_whole_twin(file, tmp_path, kept):
    map_tensors(file)
    (tmp_path / "cut").write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match="cut"):
        map_tensors(tmp_path / "cut")


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "cuda:x", "meta", ""])
def test_a_device_that_is_not_there_is_named(file, device):
    with pytest.raises(InputError, match=r"is not a device|there is no cuda:99"):
        map_tensors(file, device)
