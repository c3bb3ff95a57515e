"""Whatever a user has, read into an adapter that stock PEFT loads."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from epaup.errors import InputError
from epaup.formats.safetensors import write_tensors
from epaup.system.progress import Progress, silent
from epaup_tx.read.adapter import Adapter, not_an_adapter
from epaup_tx.read.base_model import check_base_name
from epaup_tx.read.checks import note_no_effect
from epaup_tx.read.files import check_one_save, config_bytes, snapshot
from epaup_tx.read.live.snapshot import ON_ANOTHER_RANK, Snapshot
from epaup_tx.read.saved.source import read_saved
from epaup_tx.read.stock import stock_adapter
from epaup_tx.read.tokenizer import SavedTokenizer, check_tokenizer
from epaup_tx.read.torch_tensors import as_arrays

if TYPE_CHECKING:
    from torch.nn import Module

    from epaup_tx.read.live.models import LiveModels

Source: TypeAlias = "str | os.PathLike[str] | Module | tuple[Mapping[str, Any], Any] | Adapter"
"""A folder, a file, a Hub id, a live PEFT model, or a pair of tensors and their config."""


def read_adapter(
    source: Source,
    base: str | None = None,
    progress: Progress = silent,
    include: Sequence[str] = (),
) -> Adapter:
    """Find, convert and check an adapter. `base` overrides the base model that it names."""
    return Reader().snapshot(source, base, progress, include).finish(progress)


class Reader:
    """Reads any source. It remembers a live model's structure from one step to the next."""

    _tokenizer: SavedTokenizer | None = None

    def snapshot(
        self,
        source: Source,
        base: str | None,
        progress: Progress,
        include: Sequence[str] = (),
        dtype: str | None = None,
    ) -> Snapshot:
        """A live model is only copied here, and its A and B may be cast to `dtype` on the way."""
        if base is not None:
            base = check_base_name(os.fspath(base))
        if isinstance(source, str | os.PathLike):
            return Snapshot.of(read_saved(source, base, progress, include))
        if include:
            raise InputError("only a folder has files to include", "save the adapter to one first")
        if isinstance(source, Adapter):
            return Snapshot.of(dataclasses.replace(source, base=base or source.base))
        if _is_pair(source):
            return Snapshot.of(_read_pair(source, base, progress))
        if not _is_model(source):
            raise not_an_adapter(source)
        return self._live_models.snapshot(source, base, dtype)

    def copy(
        self,
        source: Source,
        base: str | None,
        progress: Progress,
        include: Sequence[str] = (),
        dtype: str | None = None,
    ) -> Snapshot | None:
        """Like `snapshot`, but files are read into memory. None on ranks other than 0."""
        if _is_model(source) and self._live_models.is_spare_replica(source):
            return None
        taken = self.snapshot(source, base, progress, include, dtype)
        if taken is ON_ANOTHER_RANK:
            return None
        if _is_model(source):
            return taken
        return Snapshot.of(_in_memory(taken.finish(progress)))

    def with_tokenizer(self, taken: Snapshot, tokenizer: Any) -> Snapshot:
        """A live model has no tokenizer, so its trainer may give one."""
        if tokenizer is None:
            return taken
        check_tokenizer(tokenizer)  # On every rank, so that none is left waiting for the first.
        if taken is ON_ANOTHER_RANK:
            return taken
        saved = self._tokenizer
        if saved is None or not saved.is_copy_of(tokenizer):
            try:
                saved = self._tokenizer = SavedTokenizer(tokenizer)
            except Exception as error:
                if not taken.is_gathered:
                    raise
                return Snapshot.failed(error)

        def finish(progress: Progress) -> Adapter:
            return saved.add_to(taken.finish(progress))

        return dataclasses.replace(taken, finish=finish)

    @functools.cached_property
    def _live_models(self) -> LiveModels:
        from epaup_tx.read.live.models import LiveModels  # It imports torch.

        return LiveModels()


def _is_model(source: Source) -> bool:
    return hasattr(source, "named_parameters")


def _in_memory(adapter: Adapter) -> Adapter:
    files = {name: snapshot(data) for name, data in adapter.files.items()}
    check_one_save(adapter.stamps)
    return dataclasses.replace(adapter, files=files, stamps={})


def _is_pair(source: Any) -> bool:
    return isinstance(source, tuple | list) and len(source) == 2 and isinstance(source[0], Mapping)


def _read_pair(source: Any, base: str | None, progress: Progress) -> Adapter:
    """A copy of the tensors as they are now."""
    tensors, config = source
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise InputError("an adapter's config must be a dict or a PeftConfig", "pass one of those")
    text = config_bytes({**config, "inference_mode": True})
    return note_no_effect(stock_adapter(text, write_tensors(as_arrays(tensors)), base, progress))
