"""The built-in engine: each version is a PEFT model of its own over the base's storage."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from epaup import lora
from epaup.base.config import PADDING
from epaup.base.fingerprint import TrainedOn
from epaup.base.fit import fit, read_adapted
from epaup.base.loaded import describe_loaded, is_classifier
from epaup.codec.expand import Embedding
from epaup.errors import EpaupError, InputError, RefusedError, UnavailableError, explain
from epaup.formats.base_model import LoadedMatrix
from epaup.formats.pretrained import is_out_of_memory
from epaup.formats.safetensors import read_layout
from epaup.lora.compatibility import check_method
from epaup.system.threads import Workers
from epaup_proto.v1.release_pb2 import Base
from epaup_rx.engines.protocol import Answer, Endpoint, EngineFacts, StoredRelease
from epaup_rx.engines.pytorch.base import BaseModel, open_base, vocabulary_layers
from epaup_rx.engines.pytorch.binding.classes import ModelClasses
from epaup_rx.engines.pytorch.binding.trees import Tree, Trees
from epaup_rx.engines.pytorch.generation.answer import respond
from epaup_rx.engines.pytorch.generation.completion import context_length
from epaup_rx.engines.pytorch.generation.vocabulary import Vocabularies, Vocabulary
from epaup_rx.mapping.tensors import Mapped, map_tensors

_GO_BACK = "the training has diverged; publish an earlier checkpoint"


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """One version, ready to run from any number of threads."""

    label: str
    model: Any
    """The PEFT model."""
    device: torch.device
    mapped: Mapped
    tree: Tree
    vocabulary: Vocabulary
    engine_name: str = ""

    @property
    def detail(self) -> str:
        copies = f", {self.tree.copies} tensors cast or converted" if self.tree.copies else ""
        return f"PyTorch, {self.mapped.route}{copies}"


class PyTorchEngine:
    """Serves adapters on `model`: a transformers folder or Hub id, or a module already loaded.

    A module is never changed, and its owner may go on running it. With no `device`, a module
    stays where it is, and a model given by name goes to the GPU if there is one.
    """

    concurrent = True

    def __init__(
        self,
        model: str | nn.Module,
        device: str | torch.device | None = None,
        allow_base_mismatch: bool = False,
    ) -> None:
        with torch.inference_mode(False):
            self._base = open_base(model, device)
        module = self._base.module
        by_name = not isinstance(model, nn.Module)
        self._name = str(getattr(module, "name_or_path", ""))
        source = str(model) if by_name else self._name  # With its revision, if it has one.
        self._view = describe_loaded(module, source)
        self._checks_base = not allow_base_mismatch
        self._device = next(module.parameters()).device
        self._trees = Trees(ModelClasses(self._base, source if by_name else ""))
        self._vocabularies = Vocabularies(source, eager=by_name)
        self._embedding = _embedding(module)
        # One thread runs all answers, a token of each in turn: more would only fight for the GIL.
        self._worker = Workers(1, "epaup-generate")

    def embedding(self) -> Embedding | None:
        return self._embedding

    def facts(self) -> EngineFacts | None:
        if not self._name:
            return None
        return EngineFacts(self._name, self._name, context_length(self._base.module))

    def check_base(self, base: Base) -> None:
        if self._checks_base:
            fit(self._view, None, TrainedOn.of(base))

    def load(self, release: StoredRelease) -> LoadedModel:
        with _refusing(f"PEFT cannot load {release.label} on this model"):
            if not all((release.path / name).is_file() for name in (lora.CONFIG, lora.WEIGHTS)):
                raise RefusedError(
                    f"{release.label} lacks {lora.CONFIG} or {lora.WEIGHTS}",
                    "publish a PEFT adapter",
                )
            config = lora.read_config(release.path / lora.CONFIG)
            check_method(config)
            layout = read_layout(release.path / lora.WEIGHTS)
            adapted = read_adapted((release.path / lora.CONFIG).read_bytes(), layout)
            trained_on = TrainedOn.of(release.base, release.path)
            fit(self._view, adapted, trained_on if self._checks_base else None)
            vocabulary = self._vocabularies.find(release.path)
            mapped = map_tensors(release.path / lora.WEIGHTS, self._device)
            tree = self._trees.take(config, mapped.tensors)
            model = tree.bind(mapped.tensors)
            _pad_as_trained(model.get_base_model(), tree.blueprint.base.module, trained_on)
            return LoadedModel(release.label, model, self._device, mapped, tree, vocabulary)

    def probe(self, loaded: LoadedModel) -> None:
        # OpenMP keeps a team for each thread that has used it, and slows down once they outnumber
        # the cores. A thread that ends takes its team with it, so the model keeps its speed.
        with _refusing(f"{loaded.label} fails when it runs"), Workers(1, "epaup-probe") as thread:
            thread.submit(probe, loaded.model, loaded.mapped, loaded.tree).result()

    def unload(self, loaded: LoadedModel) -> None:
        with torch.inference_mode(False):
            self._trees.give_back(loaded.tree)

    def lost(self, loaded: Collection[LoadedModel]) -> Collection[LoadedModel]:
        return ()

    async def answer(
        self, loaded: LoadedModel | None, endpoint: Endpoint, request: dict[str, Any]
    ) -> Answer:
        """With no version, the plain base answers under its own name."""
        if loaded is None:
            vocabulary = self._vocabularies.of_base
            return await respond(
                self._base.runnable, vocabulary, self._name, endpoint, request, self._worker
            )
        return await respond(
            loaded.model, loaded.vocabulary, loaded.label, endpoint, request, self._worker
        )

    def close(self) -> None:
        self._worker.shutdown()
        self._vocabularies.close()
        self._trees.clear()


def _pad_as_trained(model: Any, base: Any, trained_on: TrainedOn) -> None:
    """`model` has a config of its own, in which an earlier version may have set this."""
    if is_classifier(model):
        own = getattr(base.config.get_text_config(), "pad_token_id", None)
        model.config.get_text_config().pad_token_id = trained_on.settings.get(PADDING, own)


def _embedding(module: nn.Module) -> Embedding | None:
    layers = vocabulary_layers(module)
    weight = layers[0].weight if layers else None
    if isinstance(weight, Tensor) and weight.is_floating_point():
        return Embedding(LoadedMatrix(weight))
    return None


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    """PEFT meets a bad adapter with any exception at all. Only a lack of resources may pass."""
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    except Exception as error:
        if is_out_of_memory(error):
            hint = "free some, or lower --max-loaded"
            raise UnavailableError(f"{what}: out of memory", hint) from error
        if isinstance(error, InputError):
            raise RefusedError(error.message, error.hint) from error
        if isinstance(error, EpaupError | OSError):
            raise explain(error) from error.__cause__
        raise RefusedError(
            f"{what}: {type(error).__name__}: {' '.join(str(error).split()):.300}",
            "serve the base that the adapter was trained on, as the same model class",
        ) from error


@torch.no_grad()
def probe(model: Any, mapped: Mapped, tree: Tree) -> None:
    """Read every value, and run the model if its structure is new or its values have jumped."""
    peak = sum(_peak(run) for run in mapped.runs)
    if not math.isfinite(peak):
        key = next(key for key, t in mapped.tensors.items() if not math.isfinite(_peak(t)))
        raise RefusedError(f"{key} holds NaN or infinity", _GO_BACK)
    if peak > 2 * tree.blueprint.proven_peak or not tree.is_settled:
        _run_two_tokens(model, tree)
        tree.blueprint.proven_peak, tree.is_settled = peak, True


class _OwnLayersOnly(TorchFunctionMode):
    """Refuses a run that meets a weight of the caller's, as by a patch of a layer's class."""

    def __init__(self, base: BaseModel) -> None:
        callers = base.callers() if base.callers else None
        weights = () if callers is None else callers.parameters()
        self._theirs = {id(weight): weight for weight in weights}

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if any(id(value) in self._theirs for value in args):
            raise RefusedError(
                "a patch runs the layers of the model that you gave, which have no adapter",
                "have the patch reach layers through `self`, or pass an unpatched model",
            )
        return function(*args, **(kwargs or {}))


def _peak(values: Tensor) -> float:
    """The largest magnitude, or NaN, in one pass and with no memory."""
    if not values.is_floating_point() or not values.numel():
        return 0.0
    if values.element_size() == 1:
        values = values.float()
    low, high = values.aminmax()
    return float(high.maximum(-low))


def _run_two_tokens(model: Any, tree: Tree) -> None:
    """Only a model that needs no other input is run."""
    base = model.get_base_model()
    if getattr(base, "main_input_name", None) != "input_ids":
        return
    classifies = "Classification" in type(base).__name__ and not base.config.is_encoder_decoder
    if not (classifies or base.can_generate()):
        return
    inputs = {"input_ids": torch.tensor([[0, 1]], device=base.device)}
    if base.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    if model.peft_type in ("POLY", "MULTITASK_PROMPT_TUNING"):
        inputs["task_ids"] = torch.tensor([0], device=base.device)
    with _OwnLayersOnly(tree.blueprint.base):
        logits = model(**inputs, return_dict=True).logits
    if logits.isnan().any() or logits.isposinf().any():
        raise RefusedError("the model's logits are NaN or infinite", _GO_BACK)
