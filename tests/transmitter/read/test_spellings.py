"""One adapter, however its keys are spelled or its model is wrapped, is published as PEFT saves it."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from epaup.errors import InputError
from epaup.lora import CONFIG, PREFIX, WEIGHTS
from epaup_rx.engines.pytorch.engine import PyTorchEngine
from epaup_tx.read.reader import read_adapter
from tests.architectures import ARCHITECTURES, inputs_for, saved_base
from tests.forms import QV, form, imitate_training, lora
from tests.loras import save
from tests.receiver.in_process import edited, go_live

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def plain():
    return form("lora-fp32")


def trained(base, config, **options):
    torch.manual_seed(0)
    model = peft.get_peft_model(base, config, **options)
    imitate_training(model, torch.float32)
    return model.eval()


def assert_answers_as(model, adapter, entry, folder):
    found = entry.stock_logits(save(adapter, folder))
    torch.testing.assert_close(found, model(**entry.inputs).logits, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "module.",
        PREFIX * 2,
        f"module.{PREFIX}",
        f"_orig_mod.pretrained_model.{PREFIX}",
        f"{PREFIX}_orig_mod.",
        f"{PREFIX}module.",
    ],
)
@pytest.mark.parametrize("name", ["lora-fp32", "classifier-head"])
def test_any_prefix_gives_the_tensors_that_peft_saves(name, prefix, tmp_path):
    entry = form(name)
    saved = load_file(entry.path / WEIGHTS)
    spelled = {prefix + key.removeprefix(PREFIX): tensor for key, tensor in saved.items()}

    adapter = read_adapter(edited(entry.path, tmp_path / "a", lambda _: spelled))

    torch.testing.assert_close(load_file(save(adapter, tmp_path / "out") / WEIGHTS), saved)


@pytest.mark.parametrize("name", ["default", "0"])
@pytest.mark.parametrize(
    "options",
    [
        {"targets": [*QV, "embed_tokens"], "use_dora": True},
        {"modules_to_save": ["norm"], "lora_bias": True},
        {"trainable_token_indices": [3, 5, 7]},
    ],
)
def test_the_trained_part_of_a_state_dict_has_the_trained_logits(plain, name, options, tmp_path):
    model = trained(plain.load_base(), lora(**options), adapter_name=name)
    model.peft_config[name].save_pretrained(tmp_path)
    state = {
        key: weight.detach()
        for key, weight in model.named_parameters()
        if weight.requires_grad or "original_module" in key
    }
    save_file(state, tmp_path / WEIGHTS)
    assert_answers_as(model, read_adapter(tmp_path), plain, tmp_path / "out")


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        (".old.weight", ".new.weight", "several adapters: new, old"),
        (".weight", ".default.weight", "two values for one tensor"),
    ],
)
def test_keys_that_would_become_one_are_refused(plain, first, second, reason, tmp_path):
    def twice(tensors):
        endings = (first, second)
        return {k.replace(".weight", end): t.clone() for k, t in tensors.items() for end in endings}

    with pytest.raises(InputError, match=reason):
        read_adapter(edited(plain.path, tmp_path / "a", twice))


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(target_modules=QV, feedforward_modules=[]),
        peft.LoHaConfig(target_modules=QV),
    ],
)
def test_another_methods_keys_may_hold_the_adapters_name(plain, config, tmp_path):
    model = trained(plain.load_base(), config)
    state = {key: weight for key, weight in model.named_parameters() if weight.requires_grad}
    folder = save(read_adapter((state, config), str(plain.base)), tmp_path)
    served = go_live(PyTorchEngine(plain.load_base()), folder).model
    torch.testing.assert_close(served(**plain.inputs).logits, model(**plain.inputs).logits)


TOWER = {"vision_tower.": "vision_tower.vision_model."}
TEXT_FIRST = {"model.model.language_model.": "model.language_model.model.", ".model.vis": ".vis"}
VIT = {".layers.": ".encoder.layer.", "q_proj": "attention.query", "v_proj": "attention.value"}


@pytest.mark.parametrize("files_are_older", [False, True])
@pytest.mark.parametrize(
    ("name", "renames", "targets"),
    [
        ("gemma3", TOWER, QV),
        ("gemma3", TOWER | TEXT_FIRST, QV),
        ("llava", TOWER, r".*(language_model|vision_model).*[qv]_proj"),
        ("vit", VIT, ["query", "value"]),
    ],
)
def test_older_names_of_layers_are_published_and_served(
    name, renames, targets, files_are_older, tmp_path
):
    base, architecture = saved_base(name, files_are_older), ARCHITECTURES[name]
    model = trained(architecture.load(base), lora(task_type=architecture.task))
    model.save_pretrained(tmp_path / "new")

    def as_before(tensors):
        for new, old in renames.items():
            assert any(new in key for key in tensors)
            tensors = {key.replace(new, old): tensor for key, tensor in tensors.items()}
        return tensors

    adapter = read_adapter(
        edited(tmp_path / "new", tmp_path / "old", as_before, target_modules=targets)
    )
    served = go_live(PyTorchEngine(architecture.load(base)), save(adapter, tmp_path / "out")).model
    inputs = inputs_for(model.get_base_model())
    torch.testing.assert_close(served(**inputs).logits, model(**inputs).logits)


def test_a_config_with_only_what_vllm_needs_is_completed(plain, tmp_path):
    folder = edited(plain.path, tmp_path / "a")
    config = {"r": 8, "lora_alpha": 16, "target_modules": QV, "rank_pattern": None}
    (folder / CONFIG).write_text(json.dumps(config))
    adapter = read_adapter(folder)
    assert adapter.files[WEIGHTS] == folder / WEIGHTS
    torch.testing.assert_close(plain.stock_logits(save(adapter, tmp_path / "out")), plain.logits)


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, torch.compile])
@pytest.mark.parametrize("targets", ["all-linear", r".*\.1\.WRAPPER\.mlp\.up_proj"])
def test_wrapped_layers_leave_no_trace_live_or_saved(plain, wrap, targets, tmp_path):
    base = plain.load_base()
    base.model.layers = torch.nn.ModuleList(map(wrap, base.model.layers))
    (wrapper,) = base.model.layers[0]._modules
    patterns = {"rank_pattern": {f"1.{wrapper}.mlp.up_proj": 2}}
    model = trained(base, lora(targets.replace("WRAPPER", wrapper), **patterns))
    model.save_pretrained(tmp_path / "saved")
    with torch.compiler.set_stance("force_eager"):
        for source in (model, tmp_path / "saved"):
            assert_answers_as(model, read_adapter(source), plain, tmp_path / "out")


def test_modules_that_are_called_lora_are_served(tmp_path):
    def base():
        torch.manual_seed(1)
        layers = torch.nn.Sequential()
        for name in ("lora_in", "lora_A_proj", "lora_head"):
            layers.add_module(name, torch.nn.Linear(4, 4))
        return torch.nn.Sequential(layers)

    targets = r".*(lora_in|lora_A_proj)"
    model = trained(base(), peft.LoraConfig(target_modules=targets, modules_to_save=["lora_head"]))
    model.save_pretrained(tmp_path / "saved")
    x = torch.randn(3, 4)
    for source in (model, tmp_path / "saved"):
        served = go_live(PyTorchEngine(base()), save(read_adapter(source), tmp_path / "out")).model
        torch.testing.assert_close(served(x), model(x))


class Forwarding(torch.nn.ModuleDict):
    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self._modules.get("policy"), name)


def test_any_level_of_a_peft_model_or_of_a_wrapper_that_poses_as_it_is_published(plain, tmp_path):
    policy = trained(plain.load_base(), lora())
    posing = holding(policy=policy)
    posing.peft_config = policy.peft_config
    for source in (
        policy.base_model,
        policy.get_base_model(),
        posing,
        Forwarding({"policy": policy}),
    ):
        assert_answers_as(policy, read_adapter(source), plain, tmp_path)
    with pytest.raises(InputError, match=r"trains head\.weight outside"):
        read_adapter(Forwarding({"policy": policy, "head": torch.nn.Linear(64, 1)}))


def holding(**parts):
    return torch.nn.ModuleDict(parts)


def test_a_wrapper_gives_its_peft_model_unless_it_trains_more(plain, tmp_path):
    policy, head = trained(plain.load_base(), lora()), torch.nn.Linear(64, 1)
    wrapped = holding(module=holding(pretrained_model=policy, v_head=head))
    assert_answers_as(policy, read_adapter(wrapped), plain, tmp_path)

    with pytest.raises(InputError, match=r"trains head\.weight outside(?s:.*)`encoder`"):
        read_adapter(holding(encoder=policy, head=head))
    assert read_adapter(holding(encoder=policy, head=head.requires_grad_(False))).files
    with pytest.raises(InputError, match="several PEFT models: policy, reference"):
        read_adapter(holding(policy=policy, reference=trained(plain.load_base(), lora())))
