"""Whatever a user has, read into an adapter that stock PEFT loads."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from epaup.system.progress import Progress, silent
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.base_model import check_base_name
from epaup_tx.read.folder import read_saved
from epaup_tx.read.locate import locate

if TYPE_CHECKING:
    from torch.nn import Module

Source: TypeAlias = "str | os.PathLike[str] | Module | tuple[Mapping[str, Any], Any] | Adapter"
"""A folder, a file, a Hub id, a live PEFT model, or a pair of tensors and their config."""


def read_adapter(source: Source, base: str | None = None, progress: Progress = silent) -> Adapter:
    """Find, convert and check an adapter. `base` overrides the base model that it names."""
    if base is not None:
        base = check_base_name(os.fspath(base))
    if isinstance(source, Adapter):
        return dataclasses.replace(source, base=base) if base else source
    if isinstance(source, str | os.PathLike):
        return read_saved(locate(source), base, progress)
    from epaup_tx.read.live import read_live

    return read_live(source, base, progress)
