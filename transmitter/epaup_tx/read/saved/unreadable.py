"""Whole, sound files that cannot be published as they are, each named for what it is."""

from pathlib import Path

from epaup.errors import InputError
from epaup.formats.safetensors import LFS_POINTER

_UNPACK = "unpack it, and give the folder"

# The offset of a format's signature, the signature, what it is, and what to do.
_SIGNATURES = (
    (
        0,
        b"GGUF",
        "a GGUF file",
        "give the PEFT folder: llama.cpp's receivers convert it themselves",
    ),
    (0, b"PK\3\4", "a zip archive", _UNPACK),
    (0, b"\x1f\x8b\x08", "a gzip archive", _UNPACK),
    (0, b"BZh", "a bzip2 archive", _UNPACK),
    (0, b"\xfd7zXZ", "an xz archive", _UNPACK),
    (0, b"\x28\xb5\x2f\xfd", "a zstd archive", _UNPACK),
    (0, b"7z\xbc\xaf", "a 7z archive", _UNPACK),
    (257, b"ustar", "a tar archive", _UNPACK),
    (0, b"\x93NUMPY", "one numpy array", "give the folder that save_pretrained() wrote"),
)
# A glob that gives a folder away, what the folder is, and what to do.
_FOLDERS = (
    ("pytorch_adapter.bin", "an adapter of AdapterHub's library", "only PEFT's can be published"),
    ("adapter.safetensors", "an adapter of AdapterHub's library", "only PEFT's can be published"),
    (
        "model_world_size_*_rank_*.pt",
        "a sharded checkpoint of verl",
        "run `python -m verl.model_merger merge` on it, and give the folder that it writes",
    ),
    ("*.distcp", "a distributed checkpoint of PyTorch", "export it with save_pretrained()"),
    ("*_model_states.pt", "a checkpoint of DeepSpeed", "export it with save_pretrained()"),
    ("*.gguf", "a folder of GGUF files", _SIGNATURES[0][3]),
)


def refuse_other_file(path: Path) -> None:
    """Refuse a file that does not begin as safetensors does."""
    with path.open("rb") as file:
        opening = file.read(512)
    could_be_weights = opening[8:9] == b"{" or opening.startswith(LFS_POINTER)
    if could_be_weights:
        return
    for offset, signature, what, hint in _SIGNATURES:
        if opening.startswith(signature, offset):
            raise InputError(f"{path} is {what}, not an adapter's weights", hint)
    if path.suffix != ".safetensors":
        raise InputError(
            f"{path} is not a safetensors file", "give the folder that save_pretrained() wrote"
        )


def refuse_other_folder(folder: Path) -> None:
    """Refuse a folder with no adapter's weights, if it holds something that we can name."""
    has_weights = any(folder.glob("*model*.safetensors*")) or any(folder.glob("pytorch_model*.bin"))
    if has_weights and (folder / "config.json").exists():
        raise InputError(
            f"{folder} is a whole model, not an adapter",
            f"make one with `epaup-tx extract --base BASE --tuned {folder} --out DIR`",
        )
    if any(folder.glob("[!.]*/adapter_config.json")):
        return
    for glob, what, hint in _FOLDERS:
        if any(folder.glob(glob)):
            raise InputError(f"{folder} is {what}, not a PEFT adapter", hint)
