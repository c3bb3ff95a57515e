"""Each family that SGLang runs on the CPU with LoRA, from a publisher to a receiver's front."""

import contextlib
import json
import re
import shutil
from typing import NamedTuple

import httpx
import pytest
from safetensors.torch import load_file, save_file

from epaup.errors import RefusedError
from epaup_rx import Receiver
from epaup_rx.engines.checks.structure import kind_of
from epaup_rx.front.app import serve_front
from epaup_tx import Publisher
from tests.receiver.engines import families, models
from tests.receiver.engines.real import KEY, needs_engines
from tests.receiver.engines.real_sglang import RealSglang

pytestmark = [needs_engines, pytest.mark.timeout(600)]

PROMPT, TOKENS = list(range(60, 76)), 4
TOLERANCE = 2e-3
"""Most are within 1e-5. Gemma and Apertus are over 1e-4 away even with no adapter."""


class Family(NamedTuple):
    refused: dict[str, str] = {}  # noqa: RUF012 (never changed)
    """By a pattern for modules' names, a pattern for what the refusal says."""
    targets: str = "all"
    """For --lora-target-modules. With `all`, SGLang cannot run some families."""
    sizes: dict = {}  # noqa: RUF012
    """What differs from the tiny model that vLLM runs."""
    on_the_hub: dict = {}  # noqa: RUF012
    """Fields of the real model's config.json that transformers does not write."""


NO_SLOT, IGNORED = "--lora-target-modules", "answers as the base model does"
ROUTERS = {r"\.(gate|router)\.weight": "no LoRA for a router"}
LAYERS = "qkv_proj o_proj gate_up_proj down_proj"
TIED = Family({"embed_tokens": NO_SLOT, "lm_head": "head, which is tied"}, f"{LAYERS} lm_head")
GEMMA = TIED._replace(refused=TIED.refused | {"embed_tokens": "scales the embedding"})
MIXTURE = Family(ROUTERS)
ALL_HEADS = {"num_key_value_heads": 4}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "mscale": 1.0, "mscale_all_dim": 1.0}
# Its kernel for a LoRA on kv_b_proj needs a GPU, and its rotary embedding on the CPU needs YaRN.
LATENT = Family(
    ROUTERS | {"embed_tokens": NO_SLOT, "kv_b_proj": "long cached prompt"},
    f"{LAYERS} q_a_proj q_b_proj lm_head",
    {"rope_parameters": YARN | {"original_max_position_embeddings": 512}},
    {"moe_layer_freq": 1},
)
# On the CPU, its norm of q and k is in bfloat16, and it cannot run Llama 4's experts.
DENSE_LLAMA4 = {"use_qk_norm": False, "moe_layers": [], "interleave_moe_layer_step": 3}
PLAIN = "glm4 granite llama ministral3 mistral olmo2 phi3 qwen2 qwen2_5_vl qwen3 qwen3_vl stablelm"
FAMILIES = {
    **{name: Family() for name in PLAIN.split()},
    **dict.fromkeys(("apertus", "arcee"), Family({"up_proj": IGNORED})),
    **dict.fromkeys(("cohere", "cohere2"), TIED._replace(sizes={"logit_scale": 0.8})),
    **dict.fromkeys(("ernie4_5_moe", "glm4_moe", "granitemoe", "mixtral", "qwen3_moe"), MIXTURE),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), LATENT),
    "cohere2_moe": Family(TIED.refused | ROUTERS, TIED.targets, {"logit_scale": 0.8}),
    "deepseek_v2": Family(
        LATENT.refused | {r"\.q_proj": "needs a v_proj", "kv_a_proj": "needs a q_a_proj"},
        f"{LAYERS} lm_head",
        LATENT.sizes,
        LATENT.on_the_hub | {"scoring_func": "softmax"},
    ),
    "gemma": GEMMA,
    "gemma2": GEMMA._replace(on_the_hub={"hidden_act": "gelu_pytorch_tanh"}),
    "gemma3": Family(GEMMA.refused),
    "gemma3_text": GEMMA._replace(targets=LAYERS),
    "gpt_neox": Family({r"embed_in|layers\.": NO_SLOT}),
    "granitemoeshared": Family(ROUTERS | {"shared_mlp": NO_SLOT}),
    "laguna": Family(ROUTERS | {r"\.g_proj": NO_SLOT}, sizes=families.SLIDING),
    "llama4": Family(
        {"embed_tokens|lm_head|feed_forward": NO_SLOT}, "qkv_proj o_proj", DENSE_LLAMA4
    ),
    "llava": Family({r"[qkv]_proj": "tower the same LoRA"}),
    "mellum": Family(ROUTERS, sizes=families.SLIDING),
    "minicpm3": TIED._replace(refused=TIED.refused | {"_[ab]_proj": "LoRA"}),
    "olmo": Family(sizes=ALL_HEADS),
    "olmo3": Family(on_the_hub={"rope_parameters": None, "rope_theta": 5e5}),
    "olmoe": Family(ROUTERS, sizes=ALL_HEADS),
    "opt": Family({"embed_|out_proj|fc[12]|lm_head": NO_SLOT}, "qkv_proj", on_the_hub=ALL_HEADS),
    "phi": Family({r"\.dense|fc[12]": NO_SLOT, "lm_head": "whole weights"}, sizes=ALL_HEADS),
    "starcoder2": Family({"c_fc|c_proj": NO_SLOT}),
}
MISTRALS_FIELDS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "head_dim": "head_dim",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "vocab_size": "vocab_size",
}


def save_base(folder, name, family, monkeypatch):
    table = families.MULTIMODAL if name in families.MULTIMODAL else families.FAMILIES
    monkeypatch.setitem(table, name, table.get(name, {}) | family.sizes)
    base = families.save_family(folder, name)
    config, weights = base / "config.json", base / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | family.on_the_hub))
    if name in ("gemma3", "llava"):  # As on the Hub, their towers are wrapped and have no head.
        kept = {key: each for key, each in load_file(weights).items() if ".head." not in key}
        wrap = re.compile(r"(?<=vision_tower\.)(?!vision_model)")
        wrapped = {wrap.sub("vision_model.", key): each for key, each in kept.items()}
        save_file(wrapped, weights, {"format": "pt"})
    return base


@contextlib.contextmanager
def serving(fleet, base, name, targets):
    """A function that publishes an adapter until it is live, and the front's client."""
    flags = ("--disable-multimodal", "--lora-target-modules", *targets.split())
    with (
        RealSglang(base, base.with_name("log"), *flags) as server,
        Publisher(fleet.home) as publisher,
        Receiver(
            follow=name,
            engine=f"sglang={server.url}",
            engine_api_key=KEY,
            store=base.with_name("store"),
            home=fleet.home,
        ) as receiver,
        serve_front(receiver, "127.0.0.1:0", None) as address,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=120) as front,
    ):
        yield lambda release: publisher.publish(release.path, name, wait=True, timeout=120), front


def distance(front, name, model):
    """The largest gap to PEFT in the top five log-probabilities, after a prompt and in decoding."""
    request = {"max_tokens": TOKENS, "logprobs": 5, "temperature": 0, "return_token_ids": True}
    body = {"model": name, "prompt": PROMPT, "ignore_eos": True, **request}
    (choice,) = front.post("/v1/completions", json=body).raise_for_status().json()["choices"]
    expected = models.logprobs(model, PROMPT + choice["token_ids"][:-1])[-TOKENS:]
    gaps = []
    for found, row in zip(choice["logprobs"]["top_logprobs"], expected, strict=True):
        # Tokens that decode alike share one entry, so each is matched with the nearest.
        gaps += [(row.topk(5).values - value).abs().min().item() for value in found.values()]
    chosen = expected[range(TOKENS), choice["token_ids"]].tolist()
    gaps += [abs(a - b) for a, b in zip(choice["logprobs"]["token_logprobs"], chosen, strict=True)]
    return max(gaps)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_module_is_applied_as_in_peft_or_refused(shared_fleet, tmp_path, monkeypatch, name):
    family = FAMILIES[name]
    base = save_base(tmp_path / "base", name, family, monkeypatch)
    modules = families.adaptable(families.load_family(base))
    with serving(shared_fleet, base, name, family.targets) as (publish, front):
        model, release = families.family_adapter(
            base, tmp_path, without="|".join(family.refused) or "^$"
        )
        publish(release)
        seed = 1
        for pattern, cause in family.refused.items():
            kinds = {kind_of(module) for module in modules if re.search(pattern, module)}
            assert kinds, pattern
            for kind in sorted(kinds):
                seed += 1
                only = re.escape(kind).replace(r"\*", r"\d+") + "$"
                with pytest.raises(RefusedError, match=cause):
                    publish(families.family_adapter(base, tmp_path, seed, only, "^$")[1])
        gap = distance(front, name, model)
        with model.disable_adapter():
            effect = distance(front, name, model)
    print(f"\nsglang, {name}: {gap:.1e} from PEFT, {effect:.2f} from the base")
    assert gap < TOLERANCE < effect / 10


@pytest.mark.parametrize("leaf", ["q_a_proj", "kv_a_proj_with_mqa", "experts.down_proj"])
def test_half_of_what_it_fuses_is_completed_with_zeros(shared_fleet, tmp_path, monkeypatch, leaf):
    base = save_base(tmp_path / "base", "deepseek_v3", LATENT, monkeypatch)
    with serving(shared_fleet, base, leaf, LATENT.targets) as (publish, front):
        model, release = families.family_adapter(base, tmp_path, only=rf"\.{leaf}")
        publish(release)
        assert distance(front, leaf, model) < TOLERANCE


def test_a_base_in_mistrals_own_format_is_the_cause_of_a_refusal(shared_fleet, tmp_path):
    trained_on = families.save_family(tmp_path / "tiny", "mistral")
    release = families.family_adapter(trained_on, tmp_path)[1]
    base = shutil.copytree(trained_on, tmp_path / "served" / "tiny")
    config = json.loads((base / "config.json").read_text())
    params = {key: config[field] for key, field in MISTRALS_FIELDS.items()}
    (base / "params.json").write_text(json.dumps(params | {"rope_theta": 1e4, "max_seq_len": 1024}))
    (base / "model.safetensors").rename(base / "consolidated.safetensors")
    with (
        serving(shared_fleet, base, "native", "all") as (publish, _),
        pytest.raises(RefusedError, match="in the format 'mistral'"),
    ):
        publish(release)


def test_a_llama4_without_its_wrapper_is_refused(shared_fleet, tmp_path, monkeypatch):
    """SGLang's own answers differ from the base's, with no adapter."""
    name = "llama4_text"
    base = save_base(tmp_path / "base", name, Family(sizes=DENSE_LLAMA4), monkeypatch)
    with serving(shared_fleet, base, name, "all") as (publish, front):
        with pytest.raises(RefusedError, match="only in Llama4ForConditionalGeneration"):
            publish(families.family_adapter(base, tmp_path)[1])
        assert distance(front, str(base), families.load_family(base)) > 10 * TOLERANCE
