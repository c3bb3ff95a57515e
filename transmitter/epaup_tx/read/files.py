"""Reading and writing an adapter's files whole."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from epaup.errors import InputError
from epaup.limits import LIMITS, check_limit

BUDGET_KEY = "epaup.budget"
"""In the metadata of weights that were quantised, and so lie on a grid."""


def snapshot(source: Path | bytes) -> bytes:
    """A file's bytes at one moment. A mapping would follow a trainer that is saving over it."""
    if isinstance(source, bytes):
        return source
    with source.open("rb") as file:
        before = os.fstat(file.fileno())
        check_limit(f"bytes in {source}", before.st_size, LIMITS.release_bytes)
        data = file.read()
        after = os.fstat(file.fileno())
    if (before.st_size, before.st_mtime_ns) != (len(data), after.st_mtime_ns):
        raise InputError(f"{source} changed while it was read", "wait until it is fully written")
    return data


def config_bytes(config: Mapping[str, Any]) -> bytes:
    """Bytes that depend only on the content. A pattern's keys keep their order: the first wins."""

    def plain(value: Any) -> Any:
        if isinstance(value, set | frozenset):
            return sorted(value)
        raise InputError(f"the config holds {value!r:.60}, which JSON cannot", "use plain values")

    return json.dumps(dict(sorted(config.items())), indent=2, default=plain).encode() + b"\n"


def write_folder(folder: Path, files: Mapping[str, Path | bytes]) -> None:
    """The folder appears whole, or not at all. It must be new or empty."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".epaup-") as scratch:
        for name, source in files.items():
            (path := Path(scratch, "new", name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(snapshot(source))
        Path(scratch, "new").replace(folder)


def refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            raise InputError(
                f"{path} is a Git LFS pointer ({path.stat().st_size} bytes), not the file itself",
                "run `git lfs pull` in its folder and try again",
            )
