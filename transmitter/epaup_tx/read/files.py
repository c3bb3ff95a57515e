"""Reading and writing an adapter's files whole."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from epaup.errors import InputError
from epaup.formats.model_names import split_revision
from epaup.formats.safetensors import LFS_POINTER, FileData
from epaup.limits import LIMITS, check_limit
from epaup.names import digest_of
from epaup.system.disk import Stamp, stamp
from epaup_tx.read.adapter import Adapter

BUDGET_KEY = "epaup.budget"
"""In the metadata of weights that were quantised, and so lie on a grid."""


def snapshot(source: FileData) -> bytes | memoryview:
    """A file's bytes at one moment. A mapping would follow a trainer that is saving over it."""
    if not isinstance(source, Path):
        return source
    with source.open("rb") as file:
        before = os.fstat(file.fileno())
        check_limit(f"bytes in {source}", before.st_size, LIMITS.release_bytes)
        data = file.read()
        after = os.fstat(file.fileno())
    if (before.st_size, before.st_mtime_ns) != (len(data), after.st_mtime_ns):
        raise InputError(f"{source} changed while it was read", "wait until it is fully written")
    return data


def check_one_save(stamps: Mapping[Path, Stamp]) -> None:
    """Refuse an adapter if a file changed between its stamp and the reading of the last byte."""
    for path, before in stamps.items():
        if not path.exists() or stamp(path) != before:
            raise InputError(
                f"{path} changed while the adapter was read, so its files may be from two saves",
                "publish once it is fully saved, or save each version to a folder of its own",
            )


def location_digest(adapter: Adapter) -> str:
    """What a record keeps of where an adapter was saved. Receivers need not learn the path."""
    return digest_of(os.fsencode(adapter.location)) if adapter.location else ""


def config_bytes(config: Mapping[str, Any]) -> bytes:
    """Bytes that depend only on the content. A pattern's keys keep their order: the first wins."""
    base, revision = split_revision(str(config.get("base_model_name_or_path") or ""))
    if revision:  # PEFT has a key for each.
        config = {**config, "base_model_name_or_path": base, "revision": revision}
    return json.dumps(dict(sorted(config.items())), indent=2, default=_as_json).encode() + b"\n"


def write_folder(folder: Path, files: Mapping[str, FileData]) -> None:
    """The folder appears whole, or not at all. It must be new or empty."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".epaup-") as scratch:
        draft = Path(scratch, "new")
        for name, source in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(snapshot(source))
        draft.replace(folder)


def refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise InputError(
                f"{path} is a Git LFS pointer ({path.stat().st_size} bytes), not the file itself",
                "run `git lfs pull` in its folder and try again",
            )


def _as_json(value: Any) -> list[Any]:
    if isinstance(value, set | frozenset):
        return sorted(value)
    raise InputError(f"the config holds {value!r:.60}, which JSON cannot", "use plain values")
