"""An adapter on its way to becoming a release."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from epaup.errors import InputError

if TYPE_CHECKING:
    from epaup.base.fingerprint import BaseIdentity
    from epaup.codec.expand import Expansion
    from epaup.codec.grid import Grid
    from epaup.system.disk import Stamp

FileData = Path | bytes | memoryview
"""A file on disk or in memory. A view is read-only, and stays the same while anyone holds it."""


@dataclass(frozen=True)
class Adapter:
    """The files to ship, and what was done to get them."""

    files: Mapping[str, FileData]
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
    live_base: BaseIdentity | None = field(default=None, compare=False)
    """The base as a live model held it. Without this, it is identified from its files."""
    location: str = field(default="", compare=False)
    """Where it was saved: a path, Hub id or URL, without any checkpoint's number."""
    stamps: Mapping[Path, Stamp] = field(default_factory=dict, compare=False)
    """Of each file on disk, from before any was read. See `files.check_one_save`."""

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each file."""
        return {name: size_of(data) for name, data in self.files.items()}


def size_of(data: FileData) -> int:
    return data.stat().st_size if isinstance(data, Path) else len(data)


def not_an_adapter(source: object) -> InputError:
    return InputError(
        f"a {type(source).__name__} is not an adapter",
        "give a folder, a Hub id, a PEFT model, or a pair of tensors and their config",
    )
