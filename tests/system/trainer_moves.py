"""What trainers do to a live model between two submits.

Each move is a generator. It changes the model, and yields the words of which a refusal must have
one: none, if the change must be served. One that passes undoes its change after the next submit.
A move that does not suit the model does not yield.
"""

from pathlib import Path

import peft
import torch
from peft.helpers import rescale_adapter_scale
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper

ANOTHER_BASE = ("differs",)


def layers(model, kind=BaseTunerLayer):
    return [module for module in model.modules() if isinstance(module, kind)]


def own_layers(model):
    name = model.active_adapter
    return [layer for layer in layers(model) if name in getattr(layer, "scaling", ())]


def frozen(model, wanted):
    base = model.get_base_model()
    return [
        weight
        for name, weight in base.named_parameters()
        if not weight.requires_grad and ".other" not in name and wanted(name, weight)
    ]


# The adapter's scale


def set_scale(model, draw):
    scale = draw.choice([0.25, 0.3, 2])
    for layer in own_layers(model):
        layer.set_scale(model.active_adapter, scale)
    yield ()


def scale_one_layer(model, draw):
    if len(own_layers(model)) > 2:
        draw.choice(own_layers(model)).scale_layer(draw.choice([-1, 0.5, 3]))
        yield ()


def rescale_for_a_while(model, draw):
    if layers(model, LoraLayer):
        with rescale_adapter_scale(model, draw.uniform(0.1, 3)):
            yield ()


def edit_alpha_in_the_config(model, draw):
    config = model.active_peft_config
    if isinstance(config, peft.LoraConfig):
        config.lora_alpha *= 4
        yield ()


# What is merged, active or disabled


def can_merge(model):
    """PEFT has nowhere to put a LoRA's bias if the layer has none."""
    biased = [layer for layer in layers(model, LoraLayer) if layer.lora_bias.get("default")]
    return layers(model) and all(layer.get_base_layer().bias is not None for layer in biased)


def merge_for_a_while(model, draw):
    if can_merge(model):
        model.merge_adapter()
        yield ("merged",)
        model.unmerge_adapter()


def merge_and_unmerge(model, draw):
    if can_merge(model):
        model.merge_adapter()
        model.unmerge_adapter()
        yield ()


def disable_for_a_while(model, draw):
    with model.disable_adapter():
        yield ("disabled",)


def disable_one_layer(model, draw):
    if own_layers(model):
        layer = draw.choice(own_layers(model))
        layer.enable_adapters(False)
        yield ("disabled",)
        layer.enable_adapters(True)


def second_adapter(model):
    """On some of the first's layers. False if PEFT allows this model only one."""
    first = model.peft_config["default"]
    if not isinstance(first, peft.LoraConfig) or first.target_parameters or first.bias != "none":
        return False
    if "other" not in model.peft_config:
        names = [n for n, m in model.get_base_model().named_modules() if isinstance(m, LoraLayer)]
        targets = [name for name in names if name.split(".")[-1] != "lm_head" and ".1." in name]
        if not targets:
            return False
        options = {"task_type": first.task_type, "init_lora_weights": False}
        model.add_adapter("other", peft.LoraConfig(r=2, target_modules=targets[:2], **options))
    return True


def add_an_idle_adapter(model, draw):
    if second_adapter(model):
        yield ()


def switch_for_a_while(model, draw):
    if second_adapter(model):
        model.set_adapter("other")
        # PiSSA has taken the first adapter out of the base.
        yield ANOTHER_BASE if model.peft_config["default"].init_lora_weights == "pissa" else ()
        model.set_adapter("default")


def activate_both(model, draw):
    if not layers(model, ModulesToSaveWrapper) and second_adapter(model):
        model.base_model.set_adapter(["default", "other"])
        yield ("active",)
        model.set_adapter("default")


def merge_the_other(model, draw):
    if second_adapter(model):
        model.merge_adapter(["other"])
        yield ("merged",)
        for layer in layers(model):
            if layer.merged:
                layer.unmerge()


# The base's weights, buffers and vocabulary


def write_one_weight(model, draw):
    weight = draw.choice(frozen(model, lambda name, weight: weight.ndim >= 1))
    before = weight.data.clone()
    weight.data.add_(0.01 * torch.randn_like(weight))
    yield ANOTHER_BASE
    weight.data.copy_(before)


def replace_one_weight(model, draw):
    weight = draw.choice(frozen(model, lambda name, weight: weight.ndim == 2))
    before, weight.data = weight.data, weight.data * 1.05
    yield ANOTHER_BASE
    weight.data = before


def merge_for_good(model, draw):
    """As ReLoRA does."""
    linear = [m for m in layers(model, peft.tuners.lora.Linear) if "default" in m.lora_A]
    if linear and model.peft_config["default"].init_lora_weights is True:
        for layer in linear:
            layer.base_layer.weight.data += layer.get_delta_weight("default")
            layer.lora_B["default"].weight.data.zero_()
        yield ANOTHER_BASE


def unfreeze_a_norm(model, draw):
    norms = frozen(model, lambda name, weight: "norm" in name.lower() and "original" not in name)
    if norms:
        draw.choice(norms).requires_grad_(True)
        yield ("cannot hold",)


def plain_vocabulary(model):
    """The embedding, unless there is none or PEFT has wrapped it or the head."""
    base = model.get_base_model()
    if base.main_input_name != "input_ids" or model.active_peft_config.is_prompt_learning:
        return None
    table, head = base.get_input_embeddings(), base.get_output_embeddings()
    is_plain = isinstance(table, torch.nn.Embedding) and isinstance(head, torch.nn.Linear | None)
    return table if is_plain else None


def grow_the_vocabulary(model, draw):
    table = plain_vocabulary(model)
    if table is not None:
        model.get_base_model().resize_token_embeddings(len(table.weight) + 4, mean_resizing=False)
        yield ()


def write_a_token(model, draw):
    table = plain_vocabulary(model)
    # With no files, nothing shows what a row was before the first submit.
    if table is not None and Path(model.name_or_path).exists():
        table.weight.data[100] = 0.1 * torch.randn_like(table.weight[100])
        yield ("written since",)


def write_a_buffer(model, draw):
    rotary = [m for m in model.modules() if "inv_freq" in m._buffers]
    if rotary:
        module = draw.choice(rotary)
        before, module.inv_freq = module.inv_freq, module.inv_freq / 8
        yield ("inv_freq",)
        module.inv_freq = before


# The base's config, and the constants that come from it


def edited(holder, key, value, *causes):
    before = getattr(holder, key)
    setattr(holder, key, value)
    yield causes
    setattr(holder, key, before)


def edit_a_constant(model, draw):
    keys = ("variance_epsilon", "eps", "scaling")
    found = [(m, k) for m in model.modules() for k in keys if type(vars(m).get(k)) is float]
    if found:
        module, key = draw.choice(found)
        yield from edited(module, key, 0.01, key)


def edit_rope_to_no_effect(model, draw):
    config = model.get_base_model().config.get_text_config()
    if "rope_theta" in (getattr(config, "rope_parameters", None) or ()):
        rope = config.rope_parameters | {"rope_theta": 50.0}
        yield from edited(config, "rope_parameters", rope, "inv_freq", "rope")


def edit_a_setting(model, draw):
    """Modules read these from the config as they run."""
    config = model.get_base_model().config.get_text_config()
    settings = {"final_logit_softcapping": 0.1, "logits_scaling": 2.0, "sliding_window": 2}
    for key in settings.keys() & {key for key, value in vars(config).items() if value}:
        yield from edited(config, key, settings[key], key)
        return


def choose_a_pad_token(model, draw):
    config = model.get_base_model().config
    if model.active_peft_config.task_type == "SEQ_CLS":
        config.pad_token_id = 100  # The text that is scored ends with it.
        yield ()


def set_up_for_training(model, draw):
    """What every trainer does, to no effect on the answers."""
    base = model.get_base_model()
    base.config.use_cache = False
    if base.supports_gradient_checkpointing:
        base.gradient_checkpointing_enable()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    yield ()


LASTING = [
    set_scale,
    scale_one_layer,
    edit_alpha_in_the_config,
    merge_and_unmerge,
    add_an_idle_adapter,
    merge_for_good,
    unfreeze_a_norm,
    grow_the_vocabulary,
    write_a_token,
    choose_a_pad_token,
    set_up_for_training,
]
PASSING = [
    rescale_for_a_while,
    merge_for_a_while,
    disable_for_a_while,
    disable_one_layer,
    switch_for_a_while,
    activate_both,
    merge_the_other,
    write_one_weight,
    replace_one_weight,
    write_a_buffer,
    edit_a_constant,
    edit_rope_to_no_effect,
    edit_a_setting,
]
