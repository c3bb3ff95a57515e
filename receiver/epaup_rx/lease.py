"""What `use` gives: one version of an adapter, held until the block ends."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from epaup.errors import InputError, require_extra

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Lease:
    name: str
    version: int
    digest: str
    path: Path
    """A stock PEFT folder. It is neither changed nor deleted while the lease is held."""
    device: str = "cpu"
    loaded: Any = field(default=None, repr=False)
    """The engine's own handle on it."""
    labels: Mapping[str, str] = field(default_factory=dict, hash=False)
    """What its publisher said of it, such as the training step."""
    is_canary: bool = False
    _tensors: dict[str, Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def label(self) -> str:
        return f"{self.name}@{self.version}"

    @property
    def engine_name(self) -> str:
        """What a request sent straight to vLLM or SGLang must call this version."""
        return str(self.loaded.engine_name) if self.loaded else ""

    @property
    def model(self) -> Any:
        """The base model with this version applied, as a `PeftModel`."""
        model = getattr(self.loaded, "model", None)
        if model is None:
            raise InputError("this receiver has no model of its own", "make it with model=...")
        return model

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """The adapter's tensors: views of the file's mapping, or of one buffer on a GPU.

        They are this lease's own. Writing to them changes neither the file nor any other lease.
        """
        if not self._tensors:
            require_extra("torch", "mapping tensors")
            from epaup_rx.mapping.tensors import map_tensors

            device = getattr(self.loaded, "device", self.device)
            tensors: dict[str, Tensor] = {}
            for file in sorted(self.path.glob("*.safetensors")):
                tensors.update(map_tensors(file, device).tensors)
            self._tensors.update(tensors)
        return self._tensors
