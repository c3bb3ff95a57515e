"""An adapter on its way to becoming a release."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from epaup.codec.expand import Expansion
    from epaup.codec.grid import Grid


@dataclass(frozen=True)
class Adapter:
    """The files to ship, and what was done to get them."""

    files: Mapping[str, Path | bytes]
    """By their names in the release. A path is read when packed, a frame at a time."""
    base: str = ""
    """The base model's folder or Hub id, if known."""
    label: str = "adapter"
    """What the source was called. The default name is made from it."""
    error: float = 0.0
    """Relative Frobenius error of the update in `files`, against the source's."""
    changes: tuple[str, ...] = ()
    left_behind: tuple[str, ...] = ()
    grids: Mapping[str, Grid] = field(default_factory=dict)
    """Tensors of WEIGHTS that are integer codes times step sizes, and travel as such."""
    expansions: Mapping[str, Expansion] = field(default_factory=dict)
    """Tensors of WEIGHTS that a receiver can compute from its base's embedding."""

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each file."""
        files = self.files.items()
        return {name: len(f) if isinstance(f, bytes) else f.stat().st_size for name, f in files}
