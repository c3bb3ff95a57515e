"""Run by vLLM's own Python: what its loader makes of each folder's experts.

Its kernels for experts need a GPU, so this is as far as the CPU build can go. For each folder it
saves the change of weight of every layer's gate, down and up, as (experts, outputs, inputs).
"""

import sys
from types import SimpleNamespace

import numpy as np
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import PackedLoRALayerWeights
from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.peft_helper import PEFTHelper

EXPERTS, LAYERS = 3, 2


def read(folder, block, projections):
    names = [f"experts.{n}.{leaf}" for n in range(EXPERTS) for leaf in projections]
    expected = {"q_proj", "k_proj", "v_proj", "o_proj", "gate", "experts", *names}
    helper = PEFTHelper.from_local_dir(folder, 128)
    model = LoRAModel.from_local_checkpoint(folder, expected, helper, device="cpu")
    changes = {}
    for layer in range(LAYERS):
        parent = f"model.layers.{layer}.{block}"
        if projections:
            parts = [model.get_lora(f"{parent}.{name}") for name in names]
            packed = PackedLoRALayerWeights.pack_moe(parts, f"{parent}.experts").optimize()
        else:
            packed = stack_fused(model, f"{parent}.experts")
        for number, (a, b) in enumerate(zip(packed.lora_a, packed.lora_b, strict=True)):
            changes[f"{layer}.{number}"] = (b @ a).numpy()
    np.savez(f"{folder}/read.npz", **changes)


def stack_fused(model, name):
    """As its manager does for a model that keeps its experts fused. Gives gate_up, then down."""
    for key in (name, f"{name}.base_layer"):
        model.get_lora(key).optimize()
    manager = SimpleNamespace(_is_3d_moe_model=True, _get_lora_layer_weights=LoRAModel.get_lora)
    slots = [np.empty((1, EXPERTS))]
    layer = SimpleNamespace(w13_lora_a_stacked=slots, global_num_experts=EXPERTS, ep_rank=0)
    LoRAModelManager._stack_moe_lora_weights(manager, model, layer, name)
    return model.get_lora(name)


if __name__ == "__main__":
    qwen, mixtral, gpt_oss = sys.argv[1:]
    read(qwen, "mlp", ("gate_proj", "down_proj", "up_proj"))
    read(mixtral, "block_sparse_moe", ("w1", "w2", "w3"))
    read(gpt_oss, "mlp", ())
