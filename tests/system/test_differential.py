"""Architectures, crossed with PEFT's options and the ways of saving, against stock PEFT.

Each adapter is published, and served on its base as a module and by name. It must give the
trainer's outputs, and may be refused only if stock PEFT does not give them either.

Then trainers change a live model between submits. Each version must give the trainer's outputs at
that moment, or be refused for a cause that one of the changes explains.

A seeded sample runs by default. This runs all of it, and counts the refusals:

    EPAUP_TEST_CASES=all pytest -s tests/system/test_differential.py
"""

import collections
import os
import random
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.core_model_loading import revert_weight_conversion

from epaup.errors import InputError, RefusedError
from epaup.lora import PREFIX, WEIGHTS
from epaup_rx import Receiver
from tests.architectures import ARCHITECTURES, inputs_for, saved_base
from tests.system import trainer_moves

pytestmark = pytest.mark.filterwarnings("ignore")

SAVES = ("folder", "live", "tensors", "bfloat16", "pickle", "old-keys", "renamed-base")
# What PEFT itself fails to build or to run.
BEYOND_PEFT = {
    "gpt2": {"loha"},
    "vit": {"embedding", "tied-lora", "added-tokens", "prompt"},
    "wav2vec2": {"all-linear", "embedding", "added-tokens", "prompt"}
    | {"whole-vocabulary", "tied-lora", "tied-whole"},
    **{name: {"prompt"} for name in ("qwen2.5-vl", "qwen3.5", "bert-features", "whisper")},
    **{
        name: {"all-linear", "prompt"}
        for name in ("mamba", "falcon-mamba", "distilbert-tagger", "electra-answers")
    },
}


class UnsuitableError(Exception):
    """There is nothing to compare, for the reason given."""


def name_of(model, layer):
    if layer is None:
        raise UnsuitableError("this model has no such layer")
    return next(name for name, module in model.named_modules() if module is layer)


def embedding(model):
    return name_of(model, model.get_input_embeddings()).rpartition(".")[2]


def head(model):
    return name_of(model, model.get_output_embeddings()).rpartition(".")[2]


def norm(model):
    names = [name for name, module in model.named_modules() if "Norm" in type(module).__name__]
    return names[-1].rpartition(".")[2]


def experts(model):
    stacks = [name for name, weight in model.named_parameters() if ".experts." in name]
    names = {".".join(name.split(".")[-2:]) for name in stacks if not name.endswith("bias")}
    return sorted(names) or name_of(model, None)


def lora(model, targets, **options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": targets} | options)


def added_tokens(model, targets):
    model.resize_token_embeddings(136, mean_resizing=False)
    return lora(model, targets, trainable_token_indices={embedding(model): [100, 130]})


OPTIONS = {
    "plain": lora,
    "all-linear": lambda m, t: lora(m, "all-linear"),
    "regex": lambda m, t: lora(m, rf".*\.1\..*{t[0]}"),
    "layers": lambda m, t: lora(m, t, layers_to_transform=[1]),
    "patterns": lambda m, t: lora(
        m, t, use_rslora=True, rank_pattern={rf"1\..*{t[0]}": 2}, alpha_pattern={t[-1]: 3}
    ),
    "dora": lambda m, t: lora(m, t, use_dora=True),
    "biases": lambda m, t: lora(m, t, bias="all"),
    "lora-bias": lambda m, t: lora(m, t, lora_bias=True, bias="lora_only"),
    "pissa": lambda m, t: lora(m, t, init_lora_weights="pissa"),
    "norm": lambda m, t: lora(m, t, modules_to_save=[norm(m)]),
    "embedding": lambda m, t: lora(m, [*t, embedding(m)]),
    "head": lambda m, t: lora(m, [*t, head(m)]),
    "whole-vocabulary": lambda m, t: lora(m, t, modules_to_save=[embedding(m), head(m)]),
    "tied-lora": lambda m, t: lora(m, [*t, embedding(m)], ensure_weight_tying=True),
    "tied-whole": lambda m, t: lora(m, t, modules_to_save=[embedding(m)], ensure_weight_tying=True),
    "added-tokens": added_tokens,
    "experts": lambda m, t: lora(m, t, target_parameters=experts(m)),
    "ia3": lambda m, t: peft.IA3Config(target_modules=t, feedforward_modules=[]),
    "loha": lambda m, t: peft.LoHaConfig(r=2, target_modules=t),
    "prompt": lambda m, t: peft.PromptTuningConfig(num_virtual_tokens=3),
}


def cases():
    """Each run of len(pairs) cases has every architecture with every option, saved some way."""
    pairs = [(architecture, option) for architecture in ARCHITECTURES for option in OPTIONS]
    random.Random(0).shuffle(pairs)
    every = [
        (*pair, SAVES[(index + turn) % len(SAVES)])
        for turn in range(len(SAVES))
        for index, pair in enumerate(pairs)
    ]
    count = os.environ.get("EPAUP_TEST_CASES", "28")
    return every if count == "all" else every[: int(count)]


@torch.no_grad()
def outputs(model):
    return model.eval()(**inputs_for(model.get_base_model()), return_dict=True)[0]


@torch.no_grad()
def train(name, base, option, dtype):
    if option in BEYOND_PEFT.get(name, ()):
        raise UnsuitableError("PEFT cannot train this")
    torch.manual_seed(0)
    architecture = ARCHITECTURES[name]
    model = architecture.load(base)
    config = OPTIONS[option](model, architecture.targets)
    config.task_type = architecture.task
    model = peft.get_peft_model(model, config)
    before = outputs(model)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.copy_((weight + 0.1 * torch.randn_like(weight)).to(dtype))
    if same(outputs(model), before):
        raise UnsuitableError("it changes nothing for this input")
    return model


def save(model, way, folder):
    """Save it for stock PEFT, and give what a user would publish."""
    model.save_pretrained(str(folder), safe_serialization=way != "pickle")
    if way == "live":
        return model
    if way == "tensors":
        return peft.get_peft_model_state_dict(model), model.active_peft_config
    if way in ("bfloat16", "old-keys"):
        change = in_bfloat16 if way == "bfloat16" else as_transformers_4
        save_file(change(model, load_file(folder / WEIGHTS)), folder / WEIGHTS)
    return folder


def in_bfloat16(_, tensors):
    """The trained tensors. A copy of a frozen one would not be exact."""
    rounded = {key: tensor.bfloat16() for key, tensor in tensors.items()}
    return {
        k: rounded[k] if torch.equal(rounded[k].float(), t) else t.clone()
        for k, t in tensors.items()
    }


def as_transformers_4(model, tensors):
    """Its layers had the names that a base's files still have."""
    renamed = {}
    for key, tensor in tensors.items():
        if key.startswith(PREFIX) and ".experts." not in key:
            one = {key.removeprefix(PREFIX): tensor}
            old = PREFIX + next(iter(revert_weight_conversion(model.get_base_model(), one)))
            if old.split(".")[-3:] != key.split(".")[-3:] and len(key.split(".")) > 5:
                raise UnsuitableError("its config would have had other names too")
            key = old
        renamed[key] = tensor.clone()
    return renamed


def same(found, expected):
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-4, atol=2e-5)


def stock_is_exact(architecture, base, option, folder, expected):
    model = architecture.load(base)
    if option == "added-tokens":
        model.resize_token_embeddings(136, mean_resizing=False)
    try:
        return same(outputs(peft.PeftModel.from_pretrained(model, str(folder))), expected)
    except Exception:
        return False


@pytest.mark.parametrize(("name", "option", "way"), cases())
def test_what_was_trained_is_served_unless_stock_peft_fails_too(
    shared_fleet, shared_publisher, name, option, way, tmp_path
):
    architecture, folder = ARCHITECTURES[name], tmp_path / "adapter"
    base = saved_base(name, original_names=way != "renamed-base")
    try:
        dtype = torch.bfloat16 if way == "bfloat16" else torch.float32
        model = train(name, base, option, dtype)
        expected = outputs(model)
        source = save(model, way, folder)
    except UnsuitableError as reason:
        pytest.skip(str(reason))

    published = f"{name}-{option}-{way}"
    for served in (architecture.load(base), str(base)):
        try:
            shared_publisher.publish(source, published)
            with Receiver(
                served, [published], home=shared_fleet.home, store=tmp_path / "store"
            ) as rx:
                rx.wait(published, timeout=120)
                with rx.use(published) as lease:
                    found = outputs(lease.model)
        except (InputError, RefusedError) as refusal:
            if stock_is_exact(architecture, base, option, folder, expected):
                raise
            assert "publish again" not in refusal.hint and "wait" not in refusal.hint
            print(f"refused, and stock PEFT is not exact: {published}: {refusal.line}")
        else:
            exact = same(found, expected)
            assert exact, (
                f"stock PEFT: {stock_is_exact(architecture, base, option, folder, expected)}"
            )


LIVE_OPTIONS = ["plain", "all-linear", "patterns", "dora", "pissa", "norm", "embedding", "head"]
LIVE_OPTIONS += ["lora-bias", "experts", "ia3", "loha", "prompt"]
STEPS = 4


def sequences():
    count = os.environ.get("EPAUP_TEST_CASES", "12")
    return range(1000 if count == "all" else int(count))


@pytest.fixture(scope="module")
def tally():
    counts = collections.Counter()
    yield counts
    for outcome, count in sorted(counts.items()):
        print(f"\n{count:6}  {outcome}", end="")


def live_model(draw, folder):
    """A model that can be trained and served. Some bases' files are gone once they have loaded."""
    while True:
        name, option = draw.choice(list(ARCHITECTURES)), draw.choice(LIVE_OPTIONS)
        base = saved_base(name)
        if draw.random() < 0.3 and option != "pissa":
            base = shutil.copytree(base, folder)
        try:
            return name, option, train(name, base, option, torch.float32)
        except UnsuitableError:
            continue
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@torch.no_grad()
def take_a_step(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.02 * torch.randn_like(weight)


def begin(moves, model, draw):
    """Perhaps one of the moves. Gives what ends it, and each word that may explain a refusal."""
    for move in draw.sample(moves, len(moves)) if draw.random() < 0.7 else ():
        steps = move(model, draw)
        causes = next(steps, None)
        if causes is not None:
            print(move.__name__)
            return steps, dict.fromkeys(causes, move.__name__)
    return iter(()), {}


@pytest.mark.parametrize("seed", sequences())
def test_each_version_gives_what_the_live_model_gave_or_is_refused_for_a_true_cause(
    shared_fleet, shared_publisher, seed, tally, tmp_path
):
    draw, published = random.Random(seed), f"sequence-{seed}"
    name, option, model = live_model(draw, tmp_path / "base")
    print(name, option)
    tally["sequences"] += 1
    base, lasting = ARCHITECTURES[name].load(saved_base(name)), {}
    with Receiver(base, [published], home=shared_fleet.home, store=tmp_path / "store") as rx:
        for _ in range(STEPS):
            lasting |= begin(trainer_moves.LASTING, model, draw)[1]
            take_a_step(model)
            undo, passing = begin(trainer_moves.PASSING, model, draw)
            expected = outputs(model)
            try:
                version = shared_publisher.submit(model, published).result().version
                rx.wait(published, version, timeout=120)
            except (InputError, RefusedError) as refusal:
                causes = passing | lasting
                moves = [move for word, move in causes.items() if word in refusal.line]
                if not moves:
                    raise
                tally[f"refused after {moves[0]}"] += 1
            else:
                with rx.use(published) as lease:
                    assert lease.version == version and same(outputs(lease.model), expected)
                tally["served"] += 1
            next(undo, None)
