import json
import shutil

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from epaup.base.fingerprint import (
    FINGERPRINT_FILE,
    TrainedOn,
    identify,
    identify_saved,
    read_fingerprint,
)
from epaup.base.fit import fit
from epaup.base.loaded import describe_loaded, describe_trained, matrices_of
from epaup.base.view import BaseView, describe_visible
from epaup.errors import BaseMismatchError
from epaup.formats.base_model import LoadedMatrix, SavedModel
from epaup_proto.v1.release_pb2 import Base, WeightSample
from epaup_tx.read.reader import read_adapter
from tests.architectures import ARCHITECTURES, MOE, TEXT, saved_base

pytestmark = pytest.mark.filterwarnings("ignore")

FILE = "model.safetensors"
PROJECTIONS = "_proj.weight"


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """32 layers with biases, whose norms have been trained."""
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 32, "hidden_size": 128, "intermediate_size": 128}
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT | sizes, attention_bias=True))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.02 * torch.randn_like(weight) * (weight.ndim == 1)
    folder = tmp_path_factory.mktemp("deep") / "Deep-1B"
    model.save_pretrained(folder)
    return folder


def identify_live(model, name, shipped=()):
    """As a trainer's model is, when its base's files go by `name`."""
    if not isinstance(model, peft.PeftModel):
        return identify(*describe_trained(model, name, matrices_of(model), shipped))
    model.active_peft_config.base_model_name_or_path = model.get_base_model().name_or_path = name
    return read_adapter(model).live_base


def load(folder, dtype=torch.float32):
    return tf.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def of_files(folder):
    return describe_visible(str(folder))


def of_model(model):
    return describe_loaded(model, model.name_or_path)


def check_manifest(served, base, folder=None):
    fit(served, None, TrainedOn.of(base, folder))


@pytest.fixture
def check(tmp_path):
    def check(served, identity):
        """Both checks that a receiver makes."""
        check_manifest(served, identity.base)
        (tmp_path / FINGERPRINT_FILE).write_bytes(identity.files[FINGERPRINT_FILE])
        check_manifest(served, identity.base, tmp_path)

    return check


def sampled(identity):
    return {sample.tensor for sample in read_fingerprint(identity.files[FINGERPRINT_FILE]).samples}


def copy_of(folder, target, tensors, **config):
    target.mkdir()
    save_file(tensors, target / FILE)
    config = json.loads((folder / "config.json").read_text()) | config
    (target / "config.json").write_text(json.dumps(config))
    return target


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_small_change_to_any_one_weight_in_any_layer_is_refused(deep, dtype, tmp_path):
    samples = read_fingerprint(identify_saved(str(deep)).files[FINGERPRINT_FILE]).samples
    weights = dict(load(deep, dtype).named_parameters())
    assert [sample.tensor for sample in samples] == sorted(weights) and len(weights) == 419

    torch.manual_seed(0)
    for sample in samples:
        weight = weights[sample.tensor].detach().reshape(-1, sample.columns)
        # A norm's values are all near 1, where bfloat16 itself cannot hold a smaller change.
        size = 0.05 if "norm" in sample.tensor else 0.01
        noise = size * weight.float().pow(2).mean().sqrt() * torch.randn(weight.shape)
        base = Base(samples=[sample])
        check_manifest(BaseView(("",), weights={sample.tensor: LoadedMatrix(weight)}), base)
        for changed in (weight + noise.to(dtype), weight * 1.02):
            with pytest.raises(BaseMismatchError, match=sample.tensor):
                check_manifest(
                    BaseView(("",), weights={sample.tensor: LoadedMatrix(changed)}), base
                )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adapter_trained_after_a_merge_is_refused_on_the_original(deep, dtype, check):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, target_modules=["down_proj"], layers_to_transform=[17])
    first = peft.get_peft_model(load(deep, dtype), config)
    optimizer = torch.optim.AdamW([p for p in first.parameters() if p.requires_grad], 1e-4)
    tokens = torch.arange(3, 11)[None]
    first(tokens, labels=tokens).loss.backward()
    optimizer.step()
    merged = first.merge_and_unload()
    second = peft.get_peft_model(merged, peft.LoraConfig(target_modules=["q_proj"]))

    identity = identify_live(second, str(deep))

    with pytest.raises(BaseMismatchError, match=r"layers\.17\.mlp\.down_proj\.weight differs\n"):
        check(of_files(deep), identity)
    check(of_model(second.unload()), identity)


@pytest.mark.parametrize("trained", [torch.float32, torch.bfloat16, torch.float16])
def test_the_base_in_any_float_is_accepted(deep, trained, check):
    identity = identify_live(load(deep, trained), "")
    for served in (torch.float32, torch.bfloat16, torch.float16):
        check(of_model(load(deep, served)), identity)


def packed(weight):
    return torch.zeros(len(weight), 16, dtype=torch.int32)


QUANTISED = {
    "bitsandbytes": lambda w: {"weight": w.reshape(-1, 1) * 3, "weight.absmax": w[0] * 2},
    "gptq": lambda w: {"qweight": packed(w), "scales": torch.rand(1, len(w))},
    "awq": lambda w: {"qweight": packed(w), "scales": torch.rand(1, len(w))},
    "fp8": lambda w: {"weight": w.to(torch.float8_e4m3fn), "weight_scale_inv": torch.rand(1, 1)},
    "compressed-tensors": lambda w: {
        "weight_packed": packed(w),
        "weight_scale": torch.ones(4).to(torch.float8_e8m0fnu),
    },
}


def quantised(folder, method, target, changed=""):
    """With the tensors that each method saves, and the norms that AWQ and SmoothQuant rescale."""
    tensors = {}
    for name, weight in load_file(folder / FILE).items():
        is_rescaled = method in ("awq", "compressed-tensors") and "layernorm" in name
        if name.endswith(PROJECTIONS):
            parts = QUANTISED[method](weight)
            tensors |= {name.removesuffix("weight") + leaf: t for leaf, t in parts.items()}
        else:
            tensors[name] = (weight * (1.5 if is_rescaled or name == changed else 1)).half()
    return copy_of(folder, target, tensors, quantization_config={"quant_method": method})


@pytest.mark.parametrize("method", QUANTISED)
def test_a_quantised_copy_is_accepted_and_one_of_another_model_is_not(
    deep, method, check, tmp_path
):
    copy = quantised(deep, method, tmp_path / "named-otherwise")
    check(of_files(copy), identify_saved(str(deep)))
    check(of_files(deep), identify_saved(str(copy)))
    check(of_files(copy), identify_saved(str(quantised(deep, method, tmp_path / "again"))))

    rescales = method in ("awq", "compressed-tensors")
    changed = "model.norm.weight" if rescales else "model.layers.9.input_layernorm.weight"
    other = quantised(deep, method, tmp_path / "Deep-1B", changed)
    with pytest.raises(BaseMismatchError, match=changed):
        check(of_files(other), identify_saved(str(deep)))


def test_weights_that_a_live_model_holds_in_4_bits_are_taken_from_its_files(deep):
    class Params4bit(torch.nn.Parameter):
        pass

    model = load(deep)
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            layer.weight = Params4bit(torch.ones(64, 1), requires_grad=False)
    assert identify_live(model, str(deep)) == identify_saved(str(deep))
    assert not any(name.endswith(PROJECTIONS) for name in sampled(identify_live(model, "")))


@pytest.mark.parametrize(
    "options",
    [
        {"bias": "all"},
        {"use_dora": True, "modules_to_save": ["lm_head", "norm"]},
        {"init_lora_weights": "pissa"},
        {"target_modules": ["embed_tokens"], "trainable_token_indices": None},
        {"trainable_token_indices": [42]},
    ],
)
def test_what_an_adapter_trains_or_brings_is_no_part_of_its_base(options, check):
    folder = saved_base("qwen2")
    config = peft.LoraConfig(**{"target_modules": ["q_proj"]} | options)
    model = peft.get_peft_model(load(folder), config)
    with torch.no_grad():
        for weight in model.parameters():
            weight += weight.requires_grad * 0.1

    # PiSSA cannot be converted without the base's files.
    for name in [str(folder), ""][: 1 if "init_lora_weights" in options else 2]:
        identity = identify_live(model, name)
        check(of_files(folder), identity)
        assert "model.layers.1.mlp.up_proj.weight" in sampled(identity)
        assert sampled(identity) <= SavedModel.at(folder).tensors.keys()


@pytest.mark.parametrize("key", ["lm_head.weight", "model.embed_tokens.weight"])
def test_a_tied_weight_that_ships_under_one_name_is_left_out_under_both(key, check):
    folder = saved_base("llama-tied")
    model = load(folder)
    model.get_input_embeddings().weight.data += 0.1
    check(of_model(load(folder)), identify_live(model, str(folder), [key]))


def test_an_adapter_that_is_merged_for_sampling_is_no_part_of_its_base(deep, check):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(load(deep), config)
    model.merge_adapter()
    check(of_files(deep), identify_live(model, ""))
    model.unmerge_adapter()
    check(of_files(deep), identify_live(model, ""))


@pytest.mark.parametrize(
    "name", ["mixtral", "qwen3-moe", "llava", "gpt-neox", "vit", "gpt-oss", "t5", "llama-tied"]
)
def test_every_weight_is_compared_though_transformers_renames_or_fuses_it(name, check):
    folder, architecture = saved_base(name), ARCHITECTURES[name]
    model = architecture.load(folder)
    from_files = identify_saved(str(folder))
    assert identify_live(model, folder.name) == from_files

    renamed = identify_saved(str(saved_base(name, original_names=False)))
    for identity in (from_files, renamed):
        check(of_model(model), identity)
    for weight in model.parameters():
        before = weight.data
        weight.data = before * 1.1
        for identity in (from_files, renamed):
            with pytest.raises(BaseMismatchError):
                check(of_model(model), identity)
        weight.data = before


def test_a_model_with_a_head_and_one_without_are_compared_by_weight(check):
    folder = saved_base("gpt2")
    headless, whole = tf.AutoModel.from_pretrained(folder), load(folder)
    pairs = [(headless, whole), (whole, headless)]
    for trained, served in pairs:
        check(of_model(served), identify_live(trained, "another-name"))
    headless.h[1].ln_2.bias.data += 0.1
    for trained, served in pairs:
        with pytest.raises(BaseMismatchError, match=r"h\.1\.ln_2\.bias"):
            check(of_model(served), identify_live(trained, ""))


def test_many_experts_make_it_no_larger():
    def size(experts):
        model = tf.Qwen3MoeForCausalLM(tf.Qwen3MoeConfig(**MOE | {"num_experts": experts}))
        names = sampled(identify_live(model, ""))
        assert f"model.layers.1.mlp.experts.{experts - 1}.down_proj.weight" in names
        return len(names)

    assert size(8) == size(256)


def test_shards_are_read_by_their_index(deep, tmp_path):
    folder = tmp_path / deep.name
    load(deep).save_pretrained(folder, max_shard_size="2MB")
    stray = {name: weight + 1 for name, weight in load_file(deep / FILE).items()}
    for name in ("model_ema.safetensors", "model-00099-of-00099.safetensors"):
        save_file(stray, folder / name)
    assert identify_saved(str(folder)) == identify_saved(str(deep))


def test_a_base_that_is_saved_anew_is_read_anew(deep, tmp_path):
    folder = shutil.copytree(deep, tmp_path / "base")
    before = identify_saved(str(folder))
    assert identify_saved(str(folder)) is before
    save_file({name: 2 * t for name, t in load_file(deep / FILE).items()}, folder / FILE)
    assert identify_saved(str(folder)) != before
    assert identify_saved(str(folder), before.files[FINGERPRINT_FILE]) == before


def test_a_base_that_passed_is_not_read_again(deep, check, monkeypatch):
    served, identity = of_model(load(deep)), identify_saved(str(deep))
    check(served, identity)
    monkeypatch.delattr(LoadedMatrix, "rows")
    check(served, identity)


def test_the_samples_of_format_1_are_still_compared(deep):
    values = load_file(deep / FILE)["lm_head.weight"][5, :16].tolist()
    sample = {"tensor": "lm_head.weight", "row": 5, "columns": 128, "values": values}
    check_manifest(of_files(deep), Base(name="other", samples=[WeightSample(**sample)]), deep)
    for wrong in ({"row": 6}, {"row": 1 << 60}, {"columns": 64}, {"positions": [999] * 16}):
        with pytest.raises(BaseMismatchError):
            check_manifest(of_files(deep), Base(samples=[WeightSample(**sample | wrong)]), deep)


@pytest.mark.parametrize(
    "name",
    [
        "meta-llama/Meta-Llama-3.1-8B-Instruct",
        "unsloth/Meta-Llama-3.1-8B-Instruct-unsloth-bnb-4bit",
        "hugging-quants/Meta-Llama-3.1-8B-Instruct-AWQ-INT4",
        "hugging-quants/Meta-Llama-3.1-8B-Instruct-GPTQ-INT4",
        "RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8-dynamic",
        "RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w4a16",
        "mlx-community/Llama-3.1-8B-Instruct-4bit",
        "C:\\models\\Llama-3.1-8B-Instruct\\",
        "D:\\hub\\models--meta-llama--Llama-3.1-8B-Instruct\\snapshots\\0e9e39f",
        "/root/.cache/modelscope/hub/LLM-Research/Meta-Llama-3___1-8B-Instruct",
        "../" + "deep/" * 2000 + "Llama-3.1-8B-Instruct",
    ],
    ids=lambda name: name[-40:],
)
def test_without_weights_a_copy_is_known_by_its_name(name):
    base = identify_saved(name).base
    check_manifest(BaseView(("meta-llama/Llama-3.1-8B-Instruct",)), base)
    check_manifest(
        BaseView(
            (
                "an-alias",
                name,
            )
        ),
        Base(name="meta-llama/Llama-3.1-8B-Instruct"),
    )
    for other in ("Llama-3.1-8B", "Llama-3.1-70B-Instruct", "Llama-3-8B-Instruct-AWQ"):
        with pytest.raises(BaseMismatchError, match="--allow-base-mismatch"):
            check_manifest(BaseView((f"meta-llama/{other}",)), base)


def test_a_path_that_could_be_any_models_says_nothing():
    check_manifest(BaseView(("Qwen/Qwen3-8B",)), identify_saved("/opt/ml/base_model").base)
