"""ms-swift's `lora_llm`: a LoRA on the language model, and the vision tower trained whole."""

from pathlib import Path

from epaup import lora
from epaup.errors import InputError
from epaup.formats.safetensors import FileData, read_layout, read_tensors, write_tensors
from epaup.lora import PREFIX
from epaup_tx.read.files import config_bytes, snapshot

VISION_WEIGHTS = "vit.safetensors"


def with_vision_weights(text: bytes, weights: FileData, file: Path) -> tuple[bytes, memoryview]:
    """The config and weights of one adapter that holds both, as PEFT's modules_to_save."""
    config = lora.read_config(text)
    read_layout(weights)  # So that an error names the file.
    read_layout(file)
    tensors, vision = read_tensors(snapshot(weights)), read_tensors(snapshot(file))
    around_the_lora = {parent for key in tensors for parent in _parents(key)}
    towers = set()
    for key in vision:
        tower = next((parent for parent in _parents(key) if parent not in around_the_lora), None)
        if tower is None or not key.startswith(PREFIX):
            raise InputError(
                f"{file} holds {key}, which PEFT cannot keep beside this LoRA",
                "merge it with `swift export --merge_lora true`, then use `epaup-tx extract`",
            )
        towers.add(tower.removeprefix(PREFIX))
    config["modules_to_save"] = [*(config.get("modules_to_save") or ()), *sorted(towers)]
    return config_bytes(config), write_tensors(tensors | vision)


def _parents(key: str) -> list[str]:
    """The modules that hold a tensor, from the outermost in."""
    parts = key.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts))]
