"""Whether other machines may have a folder mounted too."""

import re
from pathlib import Path

_MOUNTS = Path("/proc/self/mounts")
_NETWORKED = re.compile(r"nfs4?|cifs|smb3|lustre|gpfs|ceph|beegfs|panfs|wekafs|afs|fuse\..+")


def is_networked(path: Path) -> bool:
    """False where the system does not say, as on macOS."""
    try:
        table = _MOUNTS.read_text(errors="surrogateescape")
    except OSError:
        return False
    path = path.resolve()
    kinds = {}
    for line in table.splitlines():  # Of two mounts at one place, the later hides the earlier.
        _, place, kind, *_ = line.split(" ")
        kinds[place.replace("\\040", " ")] = kind
    nearest = next((str(folder) for folder in (path, *path.parents) if str(folder) in kinds), "")
    return bool(_NETWORKED.fullmatch(kinds.get(nearest, "")))
