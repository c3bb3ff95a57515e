"""The built-in engine: each version is a PEFT model of its own over the base's storage."""

import functools
import math
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from epaup import lora
from epaup.codec.expand import Embedding
from epaup.errors import EpaupError, InputError, RefusedError, UnavailableError, explain
from epaup.formats.base_model import LoadedMatrix, check_base
from epaup.lora.compatibility import check_method
from epaup_proto.v1.release_pb2 import Base
from epaup_rx.engines.protocol import Answer, Endpoint, StoredRelease
from epaup_rx.engines.pytorch.base import matrices, open_base, vocabulary_layers
from epaup_rx.engines.pytorch.binding.trees import Tree, Trees
from epaup_rx.engines.pytorch.generation.answer import respond
from epaup_rx.engines.pytorch.generation.vocabulary import Vocabularies, Vocabulary
from epaup_rx.mapping.tensors import Mapped, map_tensors

_GO_BACK = "the training has diverged; publish an earlier checkpoint"

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """One version, ready to run from any number of threads."""

    label: str
    model: Any
    """The PEFT model."""
    mapped: Mapped
    tree: Tree
    vocabulary: Vocabulary
    engine_name: str = ""

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.mapped.tensors

    @property
    def detail(self) -> str:
        copies = f", {self.tree.copies} tensors cast or converted" if self.tree.copies else ""
        return f"PyTorch, {self.mapped.route}{copies}"


def _on_passing_thread(work: Callable[P, R]) -> Callable[P, R]:
    """OpenMP keeps a team for each thread that has used it, and slows down once they outnumber
    the cores. A thread that ends takes its team with it, so the model keeps its speed."""

    @functools.wraps(work)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(work, *args, **kwargs).result()

    return run


class PyTorchEngine:
    """Serves adapters on `model`: a transformers folder or Hub id, or a module already loaded.

    A module is never changed, and its owner may go on running it. With no `device`, a module
    stays where it is, and a model given by name goes to the GPU if there is one.
    """

    def __init__(
        self,
        model: str | nn.Module,
        device: str | torch.device | None = None,
        allow_base_mismatch: bool = False,
    ) -> None:
        with torch.inference_mode(False):
            self._base = open_base(model, device)
        self._name = str(getattr(self._base, "name_or_path", ""))
        self._matrices = matrices(self._base)
        self._allow_base_mismatch = allow_base_mismatch
        self._accepted_base: Base | None = None
        self._devices = list(dict.fromkeys(weight.device for weight in self._base.parameters()))
        self._trees = Trees(self._base)
        self._vocabularies = Vocabularies(self._name, eager=not isinstance(model, nn.Module))
        weights = [layer.weight for layer in vocabulary_layers(self._base)]
        self._embedding = (
            Embedding(LoadedMatrix(weights[0]))
            if weights and isinstance(weights[0], Tensor) and weights[0].is_floating_point()
            else None
        )
        # One thread runs all answers, a token of each in turn: more would only fight for the GIL.
        self._worker = ThreadPoolExecutor(1, "epaup-generate")

    def embedding(self) -> Embedding | None:
        return self._embedding

    def load(self, release: StoredRelease) -> LoadedModel:
        if not self._allow_base_mismatch and release.base != self._accepted_base:
            check_base(release.base, self._name, self._matrices)
            self._accepted_base = release.base
        config_file, weights_file = release.path / lora.CONFIG, release.path / lora.WEIGHTS
        if not (config_file.is_file() and weights_file.is_file()):
            raise RefusedError(
                f"{release.label} lacks {lora.CONFIG} or {lora.WEIGHTS}",
                "publish a PEFT adapter",
            )
        with _refusing(f"PEFT cannot load {release.label} on this model"):
            config = lora.read_config(config_file)
            check_method(config)
            vocabulary = self._vocabularies.find(release.path)
            mapped = map_tensors(weights_file, self._devices[0])
            tree = self._trees.take(config, mapped.tensors)
            return LoadedModel(release.label, tree.bind(mapped.tensors), mapped, tree, vocabulary)

    @_on_passing_thread
    def probe(self, loaded: LoadedModel) -> None:
        """Read every value, and run the model if its structure is new or its values have jumped."""
        blueprint = loaded.tree.blueprint
        with _refusing(f"{loaded.label} fails when it runs"):
            peak = sum(map(_peak, loaded.mapped.runs))
            if not math.isfinite(peak):
                key = next(k for k, t in loaded.tensors.items() if not math.isfinite(_peak(t)))
                raise RefusedError(f"{key} holds NaN or infinity", _GO_BACK)
            if peak > 2 * blueprint.proven_peak:
                _try_out(loaded.model)
                blueprint.proven_peak = peak

    def unload(self, loaded: LoadedModel) -> None:
        for device in self._devices:
            if device.type == "cuda":
                # A lease can end while its kernels are still queued, on any stream.
                torch.cuda.synchronize(device)
        with torch.inference_mode(False):
            self._trees.give_back(loaded.tree)

    def lost(self, loaded: Collection[LoadedModel]) -> Collection[LoadedModel]:
        return ()

    async def answer(
        self, loaded: LoadedModel, endpoint: Endpoint, request: dict[str, Any]
    ) -> Answer:
        return await respond(
            loaded.model, loaded.vocabulary, loaded.label, endpoint, request, self._worker
        )

    def close(self) -> None:
        self._worker.shutdown()
        self._vocabularies.close()
        self._trees.clear()


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    """PEFT meets a bad adapter with any exception at all. Only a lack of resources may pass."""
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    except InputError as error:
        raise RefusedError(error.message, error.hint) from error
    except (EpaupError, OSError) as error:
        raise explain(error) from error.__cause__
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise UnavailableError(f"{what}: out of memory", "lower --max-loaded") from error
    except Exception as error:
        raise RefusedError(
            f"{what}: {type(error).__name__}: {' '.join(str(error).split()):.300}",
            "serve the base that the adapter was trained on, as the same model class",
        ) from error


def _peak(values: Tensor) -> float:
    """The largest magnitude, or NaN, in one pass and with no memory."""
    if not values.is_floating_point() or not values.numel():
        return 0.0
    low, high = (values.float() if values.element_size() == 1 else values).aminmax()
    return float(high.maximum(-low))


def _try_out(model: Any) -> None:
    """Run two tokens through a model that needs no other input."""
    base = model.get_base_model()
    is_text = getattr(base, "main_input_name", None) == "input_ids"
    classifies = "Classification" in type(base).__name__
    if not is_text or not (
        base.can_generate() or (classifies and not base.config.is_encoder_decoder)
    ):
        return
    inputs = {"input_ids": torch.tensor([[0, 1]], device=base.device)}
    if base.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    if model.peft_type in ("POLY", "MULTITASK_PROMPT_TUNING"):
        inputs["task_ids"] = torch.tensor([0], device=base.device)
    logits = model(**inputs, return_dict=True).logits
    if logits.isnan().any() or logits.isposinf().any():
        raise RefusedError("the model's logits are NaN or infinite", _GO_BACK)
