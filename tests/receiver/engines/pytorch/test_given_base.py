"""A version computes with the caller's base, whatever was done to that, and leaves it as it was.

`make test-quantised` runs these with bitsandbytes and torchao.
"""

import functools
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate
import peft
import pytest
import torch
import transformers as tf
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.utils import convert_outputs_to_fp32
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from epaup.errors import InputError, RefusedError
from epaup_rx.engines.pytorch.engine import PyTorchEngine
from tests.forms import QV, lora
from tests.receiver.in_process import go_live, next_step, trained

pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = torch.tensor([[3, 5, 7, 9]])
compiled = functools.partial(torch.compile, backend="eager")


@pytest.fixture
def plain(form):
    return form("lora-fp32")


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=2e-6)


class Doubler:
    def __init__(self, module):
        self.forward, self.lock = module.forward, threading.Lock()

    def __call__(self, *inputs):
        with self.lock:
            return 2 * self.forward(*inputs)


def by_closure(module):
    forward = module.forward
    module.forward = lambda x: 2 * forward(x)


def by_default_argument(module):
    module.forward = lambda x, forward=module.forward: 2 * forward(x)


def by_global(module):
    script = {"forward": module.forward}
    module.forward = eval("lambda x: sum(forward(x) for _ in range(2))", script)


def by_method_with_a_closure(module):
    forward = module.forward
    module.forward = types.MethodType(lambda self, x: 2 * forward(x), module)


def by_object(module):
    module.forward = Doubler(module)


def by_weak_reference(module):
    found = weakref.ref(module)
    module.forward = lambda x: 2 * type(module).forward(found(), x)


def by_hook(module):
    module.register_forward_hook(lambda _, inputs, output: output + module.forward(*inputs))


def by_wrapper_of_a_compiled_call(module):
    forward = compiled(module.forward)
    module.forward = functools.wraps(forward)(lambda x: 2 * forward(x))


@pytest.mark.parametrize(
    "double",
    [
        by_closure,
        by_default_argument,
        by_global,
        by_method_with_a_closure,
        by_object,
        by_weak_reference,
        by_hook,
        by_wrapper_of_a_compiled_call,
    ],
)
def test_a_patch_is_kept_and_runs_the_adapters_layers(plain, double, tmp_path):
    model = trained(plain.load_base(), lora(["up_proj"], modules_to_save=["lm_head"]), tmp_path)
    for module in (*(layer.mlp for layer in model.model.model.layers), model.model.lm_head):
        module.register_forward_hook(lambda _, inputs, output: 2 * output)
    base = plain.load_base()
    for module in (*(layer.mlp for layer in base.model.layers), base.lm_head):
        double(module)

    with torch.compiler.set_stance("force_eager"):
        before = logits(base)
        assert_same(logits(go_live(PyTorchEngine(base), tmp_path).model), logits(model))
        assert torch.equal(logits(base), before)


def after(change, module):
    changed = change(module)
    return module if changed is None else changed


def each_layer(change):
    def changed(base):
        for index, layer in enumerate(base.model.layers):
            base.model.layers[index] = after(change, layer)

    return changed


def with_forward(wrap):
    return lambda module: setattr(module, "forward", wrap(module.forward))


def dispatched(base):
    places = dict.fromkeys(("model", "lm_head"), "cpu")
    return accelerate.dispatch_model(base, places, force_hooks=True)


def hooked(base):
    for module in base.modules():
        add_hook_to_module(module, AlignDevicesHook("cpu", io_same_device=True))


@pytest.mark.parametrize(
    "change",
    [
        compiled,
        lambda base: base.compile(backend="eager"),
        lambda base: setattr(base, "model", compiled(base.model)),
        lambda base: compiled(after(hooked, base)),
        with_forward(compiled),
        with_forward(lambda forward: forward),
        with_forward(lambda forward: convert_outputs_to_fp32(torch.no_grad()(forward))),
        each_layer(compiled),
        each_layer(with_forward(compiled)),
        each_layer(lambda layer: layer.compile(backend="eager")),
        each_layer(checkpoint_wrapper),
        lambda base: base.gradient_checkpointing_enable(),
        lambda base: setattr(base, "lock", threading.Lock()),
        torch.nn.DataParallel,
        dispatched,
        hooked,
    ],
)
def test_a_compiled_or_hooked_base_gives_stock_logits(plain, change):
    base = plain.load_base()
    before, given = logits(base), after(change, base)
    model = go_live(PyTorchEngine(given), plain.path).model
    assert_same(model(**plain.inputs).logits, plain.logits)
    with torch.compiler.set_stance("force_eager"):
        assert_same(logits(given), before)


def test_a_base_that_has_generated_compiled_leaves_every_token_to_the_adapter(plain, tmp_path):
    config = tf.CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True  # As on a GPU.
    static = {"cache_implementation": "static", "compile_config": config}

    def scores(model, **options):
        options |= {"output_logits": True, "return_dict_in_generate": True}
        return model.generate(
            input_ids=TOKENS, min_new_tokens=2, max_new_tokens=2, **options
        ).logits

    base = plain.load_base()
    base.get_compiled_call(config)  # As `generate` does, and it keeps the result.
    engine = PyTorchEngine(base)
    for step in range(2):
        folder = next_step(plain.path, tmp_path / str(step), step)
        loaded = go_live(engine, folder)
        stock = peft.PeftModel.from_pretrained(plain.load_base(), str(folder))
        assert_same(scores(loaded.model, **static), scores(stock))
        engine.unload(loaded)


def test_a_version_can_be_compiled_and_still_be_disabled(plain):
    base = plain.load_base()
    model = go_live(PyTorchEngine(base), plain.path).model
    layer, x = model.get_base_model().model.layers[0].self_attn.q_proj, torch.randn(2, 64)
    adapted, fast = layer(x), compiled(layer)
    assert_same(fast(x), adapted)
    with model.disable_adapter():
        assert_same(fast(x), base.model.layers[0].self_attn.q_proj(x))
        assert_same(logits(compiled(model)), logits(base))
    assert_same(fast(x), adapted)


def test_a_hook_still_reports_to_its_owner(plain):
    base, seen = plain.load_base(), []
    base.lm_head.register_forward_hook(lambda *_: seen.append(base.name_or_path) and None)
    model = go_live(PyTorchEngine(base), plain.path).model
    seen.clear()
    logits(model)
    assert seen == [str(plain.base)]


def test_what_no_copy_can_follow_is_refused(plain):
    base = plain.load_base()
    attention = base.model.layers[0].self_attn
    forward = staticmethod(attention.forward)
    attention.__class__ = type("Patched", (type(attention),), {"forward": forward})
    with pytest.raises(RefusedError, match="runs the layers of the model that you gave"):
        go_live(PyTorchEngine(base), plain.path)

    scripted = plain.load_base()
    scripted.lm_head = torch.jit.script(scripted.lm_head)
    with pytest.raises(InputError, match="holds a ScriptMethod"):
        PyTorchEngine(scripted)

    wrapper = compiled(plain.load_base())
    wrapper.register_forward_hook(print)
    with pytest.raises(InputError, match="hook on the wrapper OptimizedModule"):
        PyTorchEngine(wrapper)


class Scaled(torch.nn.Parameter):
    """Like a quantised weight, it holds state that its layer takes over at the first call."""


class ScaledLinear(torch.nn.Linear):
    def forward(self, x):
        if self.weight.state:
            self.scale = self.weight.state.pop("scale")
        return super().forward(x) * self.scale


def with_state_on_weights(entry):
    base = entry.load_base()
    for module in base.model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__, module.weight = ScaledLinear, Scaled(module.weight.data)
            module.weight.state = {"scale": torch.tensor(1.5)}
    return base


def with_bitsandbytes(entry, **options):
    pytest.importorskip("bitsandbytes", reason="needs bitsandbytes: run `make test-quantised`")
    config = tf.BitsAndBytesConfig(**options)
    load = tf.AutoModelForCausalLM.from_pretrained
    return load(entry.base, quantization_config=config, device_map="cpu")


def with_torchao(entry, kind):
    ao = pytest.importorskip(
        "torchao.quantization", reason="needs torchao: run `make test-quantised`"
    )
    config = tf.TorchAoConfig(getattr(ao, kind)())
    return tf.AutoModelForCausalLM.from_pretrained(entry.base, quantization_config=config)


def storages(model):
    """Of every tensor that the modules hold, however deep."""
    found, seen, pending = set(), set(), [model]
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, type | types.ModuleType):
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor) and not hasattr(value, "__tensor_flatten__"):
            found.add((value.untyped_storage().data_ptr(), value.untyped_storage().nbytes()))
        pending += value.values() if isinstance(value, dict) else ()
        pending += getattr(value, "__dict__", {}).values()
    return found


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(
    "load",
    [
        with_state_on_weights,
        functools.partial(with_bitsandbytes, load_in_8bit=True),
        functools.partial(with_bitsandbytes, load_in_4bit=True, bnb_4bit_use_double_quant=True),
        functools.partial(with_torchao, kind="Int8WeightOnlyConfig"),
        functools.partial(with_torchao, kind="Int8DynamicActivationInt8WeightConfig"),
    ],
)
def test_versions_share_a_quantised_base_with_its_owner(plain, load, has_run, tmp_path):
    base, expected = load(plain), logits(load(plain))
    if has_run:
        logits(base)
    engine, owned = PyTorchEngine(base), storages(base)
    trainable = [weight.requires_grad for weight in base.parameters()]
    # On a CPU, PEFT's own DoRA loses an int8 layer's scales.
    use_dora = not getattr(base, "is_loaded_in_8bit", False)
    trained(load(plain), lora("all-linear", use_dora=use_dora), tmp_path / "other")
    folders = [plain.path, next_step(plain.path, tmp_path / "next"), tmp_path / "other"]

    for folder, loaded in [(folder, go_live(engine, folder)) for folder in folders]:
        stock = peft.PeftModel.from_pretrained(load(plain), str(folder))
        assert_same(logits(loaded.model), logits(stock))
        with loaded.model.disable_adapter():
            assert_same(logits(loaded.model), expected)
        others = storages(loaded.model.base_model) - owned - storages(loaded.mapped.tensors)
        assert sum(size for _, size in others) < 4096
    assert torch.equal(logits(base), expected)
    assert [weight.requires_grad for weight in base.parameters()] == trainable


@pytest.mark.parametrize(
    "name", ["lora-fp32", "dora", "embedding-lora", "trainable-tokens", "moe-experts", "ia3"]
)
def test_disabling_the_adapter_reaches_every_part_for_that_thread_alone(form, name):
    entry = form(name)
    base = entry.load_base()
    model = go_live(PyTorchEngine(base), entry.path).model
    parts, adapted = [model, model.base_model, model.get_base_model()], logits(model)
    with ThreadPoolExecutor(1) as other, model.disable_adapter():
        with model.disable_adapter():
            pass
        for part in parts:
            assert_same(logits(part), logits(base))
            assert_same(other.submit(logits, part).result(), adapted)
    assert_same(logits(model), adapted)


def test_no_part_of_a_version_can_be_merged_into_the_callers_weights(plain):
    base = plain.load_base()
    before, model = logits(base), go_live(PyTorchEngine(base), plain.path).model
    layer = getattr(model.get_base_model().model.layers[0].self_attn, QV[0])
    for merge in (model.base_model.merge_and_unload, model.base_model.merge_adapter, layer.merge):
        with pytest.raises(InputError, match="share"):
            merge()
    assert torch.equal(logits(base), before)
    assert_same(model(**plain.inputs).logits, plain.logits)
