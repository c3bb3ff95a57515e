import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key

from epaup import lora
from epaup.errors import InputError
from epaup.formats.safetensors import TensorEntry

NAMES = [
    f"model.layers.{index}.{part}"
    for index in (0, 1, 11)
    for part in ("self_attn.q_proj", "self_attn.v_proj", "mlp.experts.1.up_proj")
] + ["lm_head"]
KEYS = ["q_proj", "proj", "1.self_attn.q_proj", "self.attn.v_proj", "self_attn_q_proj", ".*v_proj"]
KEYS += [r"layers\.1\..*", "^lm_head", "^model.layers.0.self_attn.q_proj", "q_proj|up_proj"]
KEYS += [r"^model\.layers\.11\.self_attn\.v_proj$", r"self\.attn\.q_proj", "^q_proj"]
SEEDED = settings(max_examples=150, derandomize=True, deadline=None)


def entries(**shapes):
    names = {f"{lora.PREFIX}q.lora_{side}.weight": shape for side, shape in shapes.items()}
    return {name: TensorEntry(name, "F32", shape, 0, 0) for name, shape in names.items()}


@SEEDED
@given(st.lists(st.sampled_from(KEYS), unique=True), st.booleans())
def test_patterns_resolve_as_in_peft(keys, rslora):
    ranks = {key: 2 + index for index, key in enumerate(keys)}
    rules = lora.Rules({"r": 64, "lora_alpha": 6, "rank_pattern": ranks, "use_rslora": rslora})
    for name in NAMES:
        rank = ranks.get(get_pattern_key(ranks, name), 64)
        assert rules.rank_and_scale(name) == (rank, 6 / (math.sqrt(rank) if rslora else rank))


@SEEDED
@given(
    st.lists(st.sampled_from(["q_proj", "proj", "up_proj", NAMES[1], "lm_head"]), min_size=1)
    | st.sampled_from([r".*\.1\..*", "q_proj", ".*q_proj|lm_head"]),
    st.sampled_from([None, ["0.self_attn.q_proj"], r".*\.11\..*"]),
    st.sampled_from([None, [], [1], 0, [0, 11]]),
    st.sampled_from([None, "layers", ["experts"]]),
)
def test_targets_are_those_of_peft(targets, excluded, layers, pattern):
    config = {"target_modules": targets, "exclude_modules": excluded}
    if isinstance(targets, list) and layers is not None:
        config |= {"layers_to_transform": layers, "layers_pattern": pattern}
    rules, stock = lora.Rules(config), LoraConfig(**config)
    for name in NAMES:
        assert rules.targets(name) == bool(check_target_module_exists(stock, name)), name


@pytest.mark.parametrize("pattern", [r"(.|.|.)*\d{3}x", r"((a{999}){999}){999}"])
def test_a_pattern_that_would_run_for_ever_is_refused(pattern, monkeypatch):
    monkeypatch.setattr(lora.layers, "_MATCH_SECONDS", 0.05)
    with pytest.raises(InputError, match="takes too long"):
        lora.Rules({"target_modules": pattern}).targets("model.layers.0." + "a" * 60 + "x")


def test_a_broken_pattern_is_named():
    with pytest.raises(InputError, match=r"q_proj\(.*not a valid regular expression"):
        lora.Rules({"rank_pattern": {"q_proj(": 4}}).rank_and_scale("q_proj")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("peft_type", "lora"),
        ("r", "8"),
        ("r", 0),
        ("r", 8.0),
        ("lora_alpha", None),
        ("lora_alpha", math.nan),
        ("use_rslora", "false"),
        ("target_modules", [1]),
        ("rank_pattern", {"q": -1}),
        ("base_model_name_or_path", 3),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(field, value):
    with pytest.raises(InputError, match=f"{field} must be"):
        lora.read_config(json.dumps({"peft_type": "LORA", field: value}).encode())


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"A": (8, 5)}, "but no .*lora_B"),
        ({"B": (5, 8)}, "but no .*lora_A"),
        ({"A": (4, 5), "B": (5, 4)}, "gives q rank 8"),
        ({"A": (8, 5), "B": (5, 4)}, "gives q rank 8"),
        ({"A": (8,), "B": (5, 8)}, "has factors of shapes"),
    ],
)
def test_factors_that_disagree_with_the_config_are_refused(shapes, message):
    with pytest.raises(InputError, match=message):
        lora.modules({"peft_type": "LORA", "r": 8}, entries(**shapes))


def test_fused_experts_are_counted():
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 8, "target_parameters": ["q.up", "q.down"]}
    tensors = entries(A=(6, 5), B=(7, 6))
    (module,) = lora.modules(config, tensors)
    assert (module.kind, module.rank, module.experts, module.scale) == ("parameter", 2, 3, 4)
    (unknown,) = lora.modules({**config, "alpha_pattern": {"up": 1}}, tensors)
    assert math.isnan(unknown.scale)
