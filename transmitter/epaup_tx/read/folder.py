from pathlib import Path

from epaup.system.progress import Progress
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.saved import source


def read_saved(path: Path, base: str | None, progress: Progress) -> Adapter:
    return source.read_saved(path, base, progress)
