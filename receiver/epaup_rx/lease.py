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
    _mapped: dict[str, Any] = field(default_factory=dict, repr=False)
    labels: Mapping[str, str] = field(default_factory=dict)
    is_canary: bool = False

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
        if not hasattr(self.loaded, "model"):
            raise InputError("this receiver has no model of its own", "make it with model=...")
        return self.loaded.model

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """The adapter's tensors: views of the file's mapping, or of one buffer on a GPU."""
        tensors: Mapping[str, Tensor] | None = getattr(self.loaded, "tensors", None)
        if tensors is not None:
            return tensors
        if not self._mapped:
            require_extra("torch", "mapping tensors")
            from epaup_rx.mapping.tensors import map_tensors

            files = sorted(self.path.glob("*.safetensors"))
            self._mapped.update(
                {k: t for f in files for k, t in map_tensors(f, self.device).tensors.items()}
            )
        return self._mapped
