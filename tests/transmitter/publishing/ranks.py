"""One rank of a run on gloo, which publishes under each way of spreading a model.

usage: ranks.py RANK BASE EXPERTS FOLDER. Each check is an assertion, on every rank.
"""

import contextlib
import datetime
import functools
import sys
import types
import warnings
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from torch import distributed
from torch.distributed import fsdp

from epaup.base.fingerprint import FINGERPRINT_FILE, compare, read_fingerprint
from epaup.base.view import describe_visible
from epaup.errors import InputError
from epaup.lora import PREFIX, WEIGHTS
from epaup_tx import Budget, PublishCallback, Publisher
from epaup_tx.read.live.copier import Copier

RANK, BASE, EXPERTS, FOLDER = int(sys.argv[1]), sys.argv[2], sys.argv[3], Path(sys.argv[4])
IDS = torch.arange(3, 19).view(2, 8)
CPU = torch.device("cpu")
CHANGED = "model.layers.1.mlp.up_proj.weight"


def build():
    """Its base differs from the files in one weight, and one norm is trained."""
    base = tf.AutoModelForCausalLM.from_pretrained(BASE)
    base.get_parameter(CHANGED).data.fill_(0.25)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base, config)
    base.model.norm.requires_grad_(True)
    return model


def fsdp1(model, use_orig_params=False):
    policy = peft.utils.other.fsdp_auto_wrap_policy(model)
    if use_orig_params:  # Then the adapter shares its shards with the base.
        policy = fsdp.wrap.ModuleWrapPolicy([type(model.model.model.layers[0])])
    return fsdp.FullyShardedDataParallel(
        model, device_id=CPU, auto_wrap_policy=policy, use_orig_params=use_orig_params
    )


def fsdp2(model, **options):
    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    for layer in [*model.model.model.layers, model]:
        fsdp.fully_shard(layer, mesh=mesh, **options)
    return model


def train(model):
    model(input_ids=IDS, labels=IDS).loss.backward()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    optimizer.step()
    optimizer.zero_grad()


def assert_published(publisher, version, twin, dtype=torch.float32):
    expected = {key: t.to(dtype) for key, t in peft.get_peft_model_state_dict(twin).items()}
    expected[f"{PREFIX}model.norm.weight"] = twin.model.model.norm.weight
    folder = publisher.fetch(version, FOLDER / f"store-{RANK}")
    torch.testing.assert_close(load_file(folder / WEIGHTS), expected)
    samples = {
        s.tensor: s for s in read_fingerprint((folder / FINGERPRINT_FILE).read_bytes()).samples
    }
    assert set(samples[CHANGED].values) == {0.25}
    assert "model.norm.weight" not in samples


def check_steps(publisher, name, spread):
    model, twin = spread(build()), build()
    if name != "ddp" or RANK == 0:
        assert publisher.publish(model, name).version == 1
        assert_published(publisher, name, twin)
    for version in (2, 3):
        train(model)
        train(twin)
        with torch.no_grad():
            model(input_ids=IDS)  # Some wrappers leave weights gathered after this.
        published = publisher.submit(model, name, budget=Budget(dtype="bfloat16")).result()
        assert published.version == version if RANK == 0 else published is None
        distributed.barrier()
        assert_published(publisher, name, twin, torch.bfloat16)
    return model, twin


def check_callback(publisher, name, model, twin):
    callback = PublishCallback(f"{name}-callback", every=1)
    state = types.SimpleNamespace(is_world_process_zero=RANK == 0, global_step=1)
    arguments = types.SimpleNamespace(output_dir=FOLDER)
    callback.on_train_begin(arguments, state, None, model=model)
    callback.on_step_end(arguments, state, None, model=model)
    train(model)
    train(twin)
    state.global_step = 2
    callback.on_train_end(arguments, state, None, model=model)
    assert list(callback.published) == ([1, 2] if RANK == 0 else [])
    distributed.barrier()
    assert_published(publisher, callback.name, twin)


def check_write_to_the_base(publisher, name, model):
    """To one weight, and in a way that leaves no trace but its values."""
    is_fsdp1 = isinstance(model, fsdp.FullyShardedDataParallel)
    publisher.publish(model, name)
    with model.summon_full_params(model) if is_fsdp1 else contextlib.nullcontext():
        for key, weight in model.named_parameters():
            if key.endswith("1.mlp.down_proj.weight"):
                weight.data.fill_(0.5)
    publisher.publish(model, name)
    folder = publisher.fetch(name, FOLDER / f"store-{RANK}")
    samples = {
        s.tensor: s for s in read_fingerprint((folder / FINGERPRINT_FILE).read_bytes()).samples
    }
    assert set(samples["model.layers.1.mlp.down_proj.weight"].values) == {0.5}


def check_mixed_precision(publisher):
    """A forward pass leaves bfloat16 copies where the float32 parameters were."""
    precision = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    model = fsdp2(build(), mp_policy=precision, reshard_after_forward=False)
    with torch.no_grad():
        model(input_ids=IDS)
    publisher.publish(model, "mixed")
    assert_published(publisher, "mixed", build())


def check_every_weight_is_sampled(publisher):
    """Experts are stacks of matrices, which shards cut anywhere."""
    for name, spread in {"stacks-fsdp1": fsdp1, "stacks-fsdp2": fsdp2}.items():
        base = tf.AutoModelForCausalLM.from_pretrained(EXPERTS)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
        publisher.publish(spread(model), name)
        folder = publisher.fetch(name, FOLDER / f"store-{RANK}")
        samples = read_fingerprint((folder / FINGERPRINT_FILE).read_bytes()).samples
        files = describe_visible(EXPERTS)
        assert compare(files, samples) == dict.fromkeys(files.weights, True)


def check_tied_weights(publisher):
    """FSDP1 holds such a weight under one of its names."""
    for name, use_orig_params in {"tied-flat": False, "tied-original": True}.items():
        model = build()
        model.model.lm_head.weight = model.model.model.embed_tokens.weight
        publisher.publish(fsdp1(model, use_orig_params), name)
        folder = publisher.fetch(name, FOLDER / f"store-{RANK}")
        samples = read_fingerprint((folder / FINGERPRINT_FILE).read_bytes()).samples
        assert compare(describe_visible(BASE), samples)["model.embed_tokens.weight"]


def check_failures_on_one_rank(publisher, model):
    """Every rank hears of them, and all go on in step."""
    layer = model.model.model.layers[1].self_attn.q_proj
    layer._disable_adapters = RANK == 0
    with pytest.raises(InputError, match="disabled"):
        publisher.publish(model, "failing")
    layer._disable_adapters = False
    with mock.patch.object(Copier, "copy", side_effect=torch.OutOfMemoryError("no room")):
        with pytest.raises(Exception, match="no room"):
            publisher.publish(model, "failing")
        publisher.submit(model, "failing").exception()
    assert publisher.publish(model, "failing").version == 1


def main():
    warnings.simplefilter("ignore")
    limit = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{FOLDER}/meeting", limit, 2, RANK)
    ways = {
        "ddp": torch.nn.parallel.DistributedDataParallel,
        "fsdp1": fsdp1,
        "fsdp1-original": functools.partial(fsdp1, use_orig_params=True),
        "fsdp2": fsdp2,
    }
    with Publisher() as publisher:
        for name, spread in ways.items():
            model, twin = check_steps(publisher, name, spread)
            check_callback(publisher, name, model, twin)
            if name != "ddp":
                check_write_to_the_base(publisher, name, model)
            print(name, "passed", flush=True)
        with pytest.raises(InputError, match="no stable version"):  # Rank 0's error reaches all.
            publisher.publish(model, "new", canary="10%")
        with pytest.raises(InputError, match="outermost"):
            publisher.publish(fsdp1(build()).module, "inner")
        check_mixed_precision(publisher)
        check_every_weight_is_sampled(publisher)
        check_tied_weights(publisher)
        check_failures_on_one_rank(publisher, model)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
