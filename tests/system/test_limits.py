"""Input past a limit is refused within a cap on memory and processor time."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from epaup.limits import LIMITS
from tests.fleet import Fleet
from tests.synthetic import WEIGHTS, Training, square

CAPPED = ("prlimit", f"--data={1 << 30}", "--cpu=30")
PREFIX = "base_model.model.model.layers.0.self_attn.q_proj.lora_"


def sparse_weights(folder, header, size):
    text = json.dumps(header).encode()
    (folder / WEIGHTS).write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(folder / WEIGHTS, 8 + len(text) + size)


def huge_release(folder):
    half, width = LIMITS.release_bytes // 2, LIMITS.release_bytes // 32
    a = {"dtype": "BF16", "shape": [8, width], "data_offsets": [0, half]}
    b = {"dtype": "BF16", "shape": [width, 8], "data_offsets": [half, 2 * half]}
    sparse_weights(folder, {f"{PREFIX}A.weight": a, f"{PREFIX}B.weight": b}, 2 * half)


def huge_header(folder):
    (folder / WEIGHTS).write_bytes((8 << 30).to_bytes(8, "little") + b"{")
    os.truncate(folder / WEIGHTS, 9 << 30)


def many_tensors(folder):
    empty = {"dtype": "BF16", "shape": [0], "data_offsets": [0, 0]}
    sparse_weights(folder, dict.fromkeys(map(str, range(LIMITS.tensors + 1)), empty), 0)


def huge_config(folder):
    os.truncate(folder / "adapter_config.json", 8 << 30)


def hostile_pattern(folder):
    Training({f"model.{'a' * 60}x": (64, 64)}).save(folder)
    config = json.loads((folder / "adapter_config.json").read_text())
    config["alpha_pattern"] = {r"(.|.|.)*\d{3}x": 1}
    (folder / "adapter_config.json").write_text(json.dumps(config))


@pytest.mark.skipif(sys.platform != "linux", reason="prlimit is Linux's")
@pytest.mark.parametrize(
    "grow", [huge_release, huge_header, many_tensors, huge_config, hostile_pattern]
)
def test_publish_refuses_it(tmp_path, grow):
    grow(folder := Training(square(1, 64)).save(tmp_path / "adapter"))
    with Fleet(tmp_path, serve=False) as fleet:
        command = fleet.spawn("epaup-tx", "publish", folder, prefix=CAPPED)
        assert command.process.wait() == 2, command.log
    assert re.match(r"error: .*(past the limit|too long)", command.log)


def test_the_docs_list_every_limit():
    table = (Path(__file__).parents[2] / "docs/reference.md").read_text().partition("## Limits")[2]
    rows = re.findall(r"\| ([\d,]+) ?([KMG]iB|s|) \| `(\w+)` \|", table)
    scales = {"": 1, "s": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
    assert {
        name: int(number.replace(",", "")) * scales[unit] for number, unit, name in rows
    } == vars(LIMITS)
