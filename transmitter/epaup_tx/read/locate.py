"""From what a user typed to the one adapter that they mean."""

import os
import re
from pathlib import Path

from epaup.errors import InputError
from epaup.lora import CONFIG, WEIGHTS
from epaup_tx.read.e_paup.folder import FACTORS

WEIGHT_FILES = (WEIGHTS, "adapters.safetensors", "adapter_model.bin", "adapter_model.pt")
"""What PEFT, MLX-LM and torchtune call their weights, in our order of preference."""

COMPANIONS = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
"""The tokenizer and chat template, which ship beside the adapter."""
TEMPLATES = "additional_chat_templates"

HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\S+))?")
_LISTED = 12


def locate(source: str | os.PathLike[str]) -> Path:
    """An adapter's folder, or its file of weights. Only text can be a Hub id."""
    if not os.fspath(source):
        raise InputError("the adapter's path is empty", "give its folder or Hub id")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on an unknown user)
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises on a name that is too long)
        hub_id = HUB_ID.fullmatch(source) if isinstance(source, str) else None
        if not hub_id or Path(path.parts[0]).exists():
            raise InputError(f"{path} does not exist", "give an adapter's folder or Hub id")
        path = _download(hub_id["repo"], hub_id["revision"])
    if path.is_dir():
        return path if _holds_adapter(path) else _only_choice(path)
    if not path.is_file():
        raise InputError(f"{path} is neither a file nor a folder", "give an adapter's folder")
    return path.parent if path.name == CONFIG else path


def label(path: Path) -> str:
    """What a user would call the adapter at this path."""
    path = Path(os.path.abspath(path))  # noqa: PTH100 (a link keeps its own name)
    if path.is_file():
        if (path.parent / CONFIG).exists() or path.stem == "pytorch_lora_weights":
            return label(path.parent)
        return path.stem
    if path.parent.name == "snapshots":
        return path.parent.parent.name.rpartition("--")[2]
    if re.fullmatch(r"(checkpoint-|epoch_|step_)\d+", path.name):
        return label(path.parent)
    return path.name


def _holds_adapter(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in (CONFIG, FACTORS, *WEIGHT_FILES))


def _only_choice(folder: Path) -> Path:
    if (folder / "config.json").exists() and any(folder.glob("*model*.safetensors*")):
        raise InputError(
            f"{folder} is a whole model, not an adapter",
            f"make one with `epaup-tx extract --base BASE --tuned {folder} --out DIR`",
        )
    # Two levels reach checkpoint-N/NAME, and snapshots/REVISION in the Hub's cache.
    choices = [
        path
        for pattern in (f"*/{CONFIG}", f"*/*/{CONFIG}")
        for path in folder.glob(pattern)
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    choices = [path.parent for path in choices] or list(folder.glob("*.safetensors"))
    if len(choices) == 1:
        return choices[0]
    if not choices:
        raise InputError(
            f"{folder} holds no adapter: it has no {CONFIG}, nor has a folder inside it",
            "give the folder that save_pretrained() wrote",
        )
    # Shorter first puts checkpoint-500 before checkpoint-1000.
    names = sorted((str(path.relative_to(folder)) for path in choices), key=lambda n: (len(n), n))
    shown = ", ".join(["..."] * (len(names) > _LISTED) + names[-_LISTED:])
    raise InputError(
        f"{folder} holds {len(names)} adapters: {shown}", f"name one, as in {folder / names[-1]}"
    )


def _download(repo: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    usual = [CONFIG, FACTORS, *WEIGHT_FILES[:2], *COMPANIONS, f"{TEMPLATES}/*.jinja"]
    unusual = [*WEIGHT_FILES[2:], f"*/{CONFIG}", f"*/{WEIGHTS}", "*[Ll][Oo][Rr][Aa]*.safetensors"]
    try:
        folder = Path(snapshot_download(repo, revision=revision, allow_patterns=usual))
        if not any((folder / name).exists() for name in WEIGHT_FILES[:2]):
            snapshot_download(repo, revision=folder.name, allow_patterns=unusual)
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        at = f" at {revision!r}" if revision else ""
        raise InputError(
            f"{repo} is no folder here, and the Hub did not give it{at} ({type(error).__name__})",
            "check the path or id, and log in with `hf auth login` if it is private",
        ) from error
    if not folder.is_dir():
        raise InputError(f"the Hub repository {repo} holds no adapter", "check the id")
    return folder
