"""Which adapter a path means, what it is called, and what tells it from its namesakes."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from epaup.errors import InputError
from epaup.lora import CONFIG
from epaup_tx.read.e_paup.settings import FACTORS
from epaup_tx.read.saved.unreadable import refuse_other_folder
from epaup_tx.read.saved.weights import INDEX, SHARD, WEIGHT_FILES

_NAMED_BY_ITS_RUN = re.compile(r"(checkpoint-|epoch_|step_)\d+")
_CHECKPOINT = re.compile(r"(checkpoint|ckpt|epoch|(global[-_])?step|iter)[-_]\d+")
_VERL_ADAPTER = "lora_adapter"
_LISTED = 12


def find_adapter(path: Path) -> Path:
    """An adapter's folder, or its file of weights."""
    if path.is_file():
        stands_for_folder = path.name in (CONFIG, INDEX) or SHARD.fullmatch(path.name)
        return path.parent if stands_for_folder else path
    if not path.is_dir():
        raise InputError(f"{path} is neither a file nor a folder", "give an adapter's folder")
    if any(os.path.lexists(path / name) for name in (CONFIG, FACTORS, *WEIGHT_FILES)):
        return path
    # verl's merger writes the unchanged base around the adapter.
    if (path / _VERL_ADAPTER / CONFIG).exists():
        return path / _VERL_ADAPTER
    refuse_other_folder(path)
    return path / only_choice(str(path), _adapters_inside(path))


def only_choice(place: str, choices: Iterable[str]) -> str:
    """The one adapter inside `place`. Several are listed, never guessed among."""
    # Shorter first puts checkpoint-500 before checkpoint-1000.
    names = sorted(choices, key=lambda name: (len(name), name))
    if len(names) == 1:
        return names[0]
    if not names:
        raise InputError(
            f"{place} holds no adapter: it has no {CONFIG}, nor has a folder inside it",
            "give the folder that save_pretrained() wrote",
        )
    shown = ", ".join(names[-_LISTED:])
    if len(names) > _LISTED:
        shown = f"..., {shown}"
    raise InputError(
        f"{place} holds {len(names)} adapters: {shown}", f"name one, as in {place}/{names[-1]}"
    )


def label_of(path: Path) -> str:
    """What a user would call the adapter at this path."""
    path = _absolute(path)
    if path.is_file():
        if (path.parent / CONFIG).exists() or path.stem == "pytorch_lora_weights":
            return label_of(path.parent)
        return path.stem
    if path.parent.name == "snapshots":
        return path.parent.parent.name.rpartition("--")[2]
    if _NAMED_BY_ITS_RUN.fullmatch(path.name):
        return label_of(path.parent)
    return path.name


def location_of(path: Path) -> str:
    """The same for every checkpoint of one run, and for every revision of a Hub repository."""
    path = _absolute(path)
    parts = (path.parent.resolve() / path.name).parts
    for place, part in enumerate(parts):
        if part.startswith("models--") and parts[place + 1 : place + 2] == ("snapshots",):
            return "/".join([*part.split("--")[1:], *parts[place + 3 :]])
    return str(Path(*(part for part in parts if not _CHECKPOINT.fullmatch(part))))


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (a link keeps its own name)


def _adapters_inside(folder: Path) -> list[str]:
    # Two levels reach checkpoint-N/NAME, and snapshots/REVISION in the Hub's cache.
    configs = [*folder.glob(f"[!.]*/{CONFIG}"), *folder.glob(f"[!.]*/[!.]*/{CONFIG}")]
    found = [config.parent for config in configs] or list(folder.glob("*.safetensors"))
    return [str(path.relative_to(folder)) for path in found]
