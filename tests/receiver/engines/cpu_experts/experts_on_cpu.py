"""A vLLM plugin that lets its CPU build run a LoRA on experts. Put this folder on PYTHONPATH.

vLLM has only a Triton kernel for that, and this computes the same in torch. The routing, the
loading and the slots that hold each adapter stay vLLM's own.
"""

import torch
from torch.nn import functional

PLAIN = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


def register():
    from vllm.model_executor.layers.fused_moe.fused_moe_modular_method import FusedMoEModularMethod
    from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter

    FusedMoEModularMethod.apply = run_experts
    CPURouter._compute_routing = in_one_group(CPURouter._compute_routing)


def in_one_group(route):
    """The CPU's router heeds a sigmoid or a bias only for experts that are chosen in groups."""

    def compute_routing(router, *arguments, **options):
        is_plain = router.scoring_func == "softmax" and router.e_score_correction_bias is None
        if not (is_plain or router.use_grouped_topk):
            router.use_grouped_topk, router.num_expert_group, router.topk_group = True, 1, 1
        return route(router, *arguments, **options)

    return compute_routing


def run_experts(method, layer, x, topk_weights, topk_ids, **shared_experts):
    """This rank's share of the routed experts' output. vLLM runs the shared experts itself."""
    kernel = method.moe_kernel.fused_experts
    lora = kernel._lora_context
    if lora.fully_sharded:
        raise NotImplementedError("the stand-in for experts lacks --fully-sharded-loras")
    slots = lora.punica_wrapper.token_lora_indices[: len(x), None]
    has_lora = ((slots >= 0) * lora.adapter_enabled[slots])[..., None].bool()
    # From here on, the first two axes are the token and which of its experts is meant.
    experts = (
        topk_ids.long() if layer.expert_map is None else layer.expert_map[topk_ids.long()].long()
    )
    inputs, weights = x[:, None], topk_weights[..., None].to(x.dtype)
    if layer.apply_router_weight_on_input:
        inputs, weights = inputs * weights, 1

    def project(inputs, matrices, biases):
        return times(matrices[experts], inputs) + (0 if biases is None else biases[experts])

    def change(inputs, all_a, all_b):
        """Each pair of stacks is (slots, experts, ...), and gives its own run of the outputs."""
        parts = [
            # A factor that all experts share is stored once.
            times(b[slots, experts % b.shape[1]], times(a[slots, experts % a.shape[1]], inputs))
            for a, b in zip(all_a, all_b, strict=True)
        ]
        return torch.cat(parts, -1).where(has_lora, 0)

    inner = change(inputs, lora.w13_lora_a_stacked, lora.w13_lora_b_stacked)
    if layer.activation.value == "swigluoai" and lora.w13_num_slices == 2:
        inner = torch.stack(inner.chunk(2, -1), -1).flatten(2)
    inner = inner + project(inputs, layer.w13_weight, kernel.w1_bias)
    inner = activate(inner, layer.activation.value, kernel.activation_config)
    outer = change(inner, lora.w2_lora_a_stacked, lora.w2_lora_b_stacked)
    outer = outer + project(inner, layer.w2_weight, kernel.w2_bias)
    is_here = (experts >= 0)[..., None]
    return (outer * weights).where(is_here, 0).sum(1).to(x.dtype)


def times(matrices, vectors):
    return (matrices @ vectors[..., None])[..., 0]


def activate(x, name, config):
    if name.endswith("_no_mul"):
        return PLAIN[name.removesuffix("_no_mul")](x)
    if name == "swigluoai":  # gpt-oss, whose gate and up take turns.
        return clamped(x[..., ::2], x[..., 1::2], limit=7.0, alpha=1.702, beta=1.0)
    gate, up = x.chunk(2, -1)
    if name == "swigluoai_uninterleave":
        return clamped(gate, up, config.clamp_limit, config.alpha, config.beta)
    if name == "silu" and config.clamp_limit is not None:
        return clamped(gate, up, config.clamp_limit, alpha=1.0, beta=0.0)
    return PLAIN[name](gate) * up


def clamped(gate, up, limit, alpha, beta):
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)
