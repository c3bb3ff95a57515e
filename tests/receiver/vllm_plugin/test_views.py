"""A plan made by the receiver, read as a worker reads it. test_real_plugin.py runs it in vLLM."""

import random
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch

from epaup.formats.dtypes import DTYPES
from epaup.formats.safetensors import read_tensors, write_tensors
from epaup_rx.engines.convert.experts import NAMED
from epaup_rx.engines.convert.low_rank import LowRank
from epaup_rx.engines.convert.plan import Unmappable, buffer_of, make_plan
from epaup_rx.vllm_plugin import views
from epaup_rx.vllm_plugin.protocol import Plan

CPU = torch.device("cpu")
DEVICES = [
    "cpu",
    pytest.param(
        "cuda:0", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
    ),
]
EXPERTS = "layers.0.mlp.experts"


def saved(path, shapes, seed=0, dtypes=("F32",), scale=1.0):
    """`shapes` has each module's outputs, inputs, rank and experts."""
    generator, tensors = np.random.default_rng(seed), {}
    for name, (outputs, inputs, rank, experts) in shapes.items():
        dtype = DTYPES[dtypes[".experts." in name and -1]]
        tensors[f"{name}.a"] = generator.standard_normal((rank * experts, inputs)).astype(dtype)
        tensors[f"{name}.b"] = generator.standard_normal((outputs, rank * experts)).astype(dtype)
    path.write_bytes(write_tensors(tensors))
    mapped = read_tensors(path)
    return {
        name: LowRank(mapped[f"{name}.a"], mapped[f"{name}.b"], scale, shape[3])
        for name, shape in shapes.items()
    }


def read(path, plan, device=CPU, experts=None):
    """Each module's change of weight, as a slot would hold it."""
    plan = msgspec.json.decode(msgspec.json.encode(plan), type=Plan)
    file = views.MappedFile(path)
    opened, found = views.Views(file, plan, torch.device(device), torch.float32), {}
    for update in plan.updates:
        a, b = opened.factors(update, experts if len(update.a.shape) == 3 else None)
        assert a.device == torch.device(device)
        name = update.key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
        found[name] = (b.double() @ a.double()).cpu().numpy()
    assert file.data.numpy().tobytes() == path.read_bytes()
    return found


def change(update):
    """By PEFT's rule: A's rows run expert by expert, and B's columns rank by rank."""
    a, b, count = update.a.astype(float), update.b.astype(float), update.experts
    each = [b[:, n::count] @ a[n * update.rank : (n + 1) * update.rank] for n in range(count)]
    return update.scale * np.stack(each)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(25))
def test_any_layout_gives_the_update_that_was_saved(tmp_path, seed, device):
    choose = random.Random(seed)
    wide, narrow, rank = (choose.randint(1, 9) for _ in range(3))
    count, is_fused = choose.choice([1, 2, 12]), choose.random() < 0.5
    shapes = {"q_proj": (wide, narrow, choose.randint(1, 5), 1)}
    if is_fused:
        shapes[f"{EXPERTS}.gate_up_proj"] = (2 * narrow, wide, rank, count)
        shapes[f"{EXPERTS}.down_proj"] = (wide, narrow, rank + 1, count)
    else:
        for number in range(count):
            shapes[f"{EXPERTS}.{number}.up_proj"] = (narrow, wide, rank, 1)
            shapes[f"{EXPERTS}.{number}.down_proj"] = (wide, narrow, rank, 1)
    dtypes = choose.choices(["F32", "BF16", "F16"], k=2)
    updates = saved(tmp_path / "file", shapes, seed, dtypes, choose.choice([1.0, 0.3, -2.0]))
    rows, columns = choose.sample(range(wide), wide // 2 + 1), choose.sample(range(narrow), narrow)
    wanted = {"q_proj": change(updates["q_proj"])[0][rows][:, columns], "k_proj": np.zeros((3, 2))}
    orders = {"output_order": np.array(rows), "input_order": np.array(columns)}
    updates["k_proj"] = updates["q_proj"].zeros(3, 2)
    updates["q_proj"] = replace(updates["q_proj"], **orders)
    mine = choose.choice([slice(count // 2, count), list(range(count))[::2]])
    if is_fused:
        gate_up, down = (change(updates[f"{EXPERTS}.{n}_proj"]) for n in ("gate_up", "down"))
        parts = {"gate": gate_up[:, :narrow], "up": gate_up[:, narrow:], "down": down}
    else:
        parts = {
            part: np.concatenate(
                [change(updates[f"{EXPERTS}.{n}.{part}_proj"]) for n in range(count)]
            )
            for part in ("up", "down")
        }
    wanted |= {f"{EXPERTS}.0.{part}_proj": each[mine] for part, each in parts.items()}

    found = read(tmp_path / "file", make_plan(updates, buffer_of(updates), NAMED), device, mine)

    assert found.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], atol=1e-5)


def test_a_plan_from_an_untrained_step_holds_for_the_next(tmp_path):
    shapes = {"q_proj": (4, 6, 2, 1)}
    first = read_tensors(write_tensors({"a": np.ones((2, 6), "f4"), "b": np.zeros((4, 2), "f4")}))
    (tmp_path / "next").write_bytes(write_tensors({k: v + 1 for k, v in first.items()}))
    updates = {name: LowRank(first["a"], first["b"], 1.0) for name in shapes}
    plan = make_plan(updates, buffer_of(updates), None)
    assert read(tmp_path / "next", plan)["q_proj"].tolist() == [[4.0] * 6] * 4


def test_what_is_not_a_view_of_the_file_is_left_to_vllms_own_loader(tmp_path):
    shapes = {"q_proj": (4, 4, 2, 1), f"{EXPERTS}.0.up_proj": (4, 4, 2, 1)}
    shapes |= {f"{EXPERTS}.1.up_proj": (4, 4, 3, 1), f"{EXPERTS}.2.up_proj": (4, 4, 2, 1)}
    updates = saved(tmp_path / "file", shapes)
    plain, first, other_rank, third = updates.items()
    for some, reason in [
        ([(plain[0], replace(plain[1], b=plain[1].b * 0))], "must be computed"),
        ([first, other_rank], "differ in rank"),
        ([first, third], "leaves some experts out"),
        ([first, (other_rank[0], replace(third[1], scale=2.0))], "differ in scale"),
    ]:
        with pytest.raises(Unmappable, match=reason):
            make_plan(dict(some), buffer_of(updates), NAMED)


@pytest.mark.parametrize("fault", [torch.OutOfMemoryError("no room"), FileNotFoundError(), None])
def test_a_gpu_with_no_room_is_filled_from_the_mapping(tmp_path, monkeypatch, fault):
    """With None, the file fits and nothing else does. A stand-in plays the GPU."""
    updates = saved(tmp_path / "file", {"q_proj": (4, 6, 2, 1)}, scale=3.0)
    plan, file = make_plan(updates, buffer_of(updates), None), views.MappedFile(tmp_path / "file")

    class OnFullGpu(torch.Tensor):
        def __mul__(self, other):
            raise torch.OutOfMemoryError("no room")

    def upload(path, start, end, device):
        if fault:
            raise fault
        return file.data[start:end].clone().as_subclass(OnFullGpu), "dma"

    monkeypatch.setattr(views, "load_bytes", upload)
    a, b = views.Views(file, plan, torch.device("cuda:0"), torch.float32).factors(*plan.updates)
    np.testing.assert_allclose(b @ a, change(updates["q_proj"])[0], atol=1e-5)
