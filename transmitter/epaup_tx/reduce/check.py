"""The user's own prompts, run through an adapter before and after it is reduced."""

from __future__ import annotations

import copy
import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from epaup import lora
from epaup.errors import InputError, require_extra
from epaup.formats.base_model import download_base
from epaup.formats.model_names import HEADS, VOCABULARY
from epaup.formats.pretrained import load_pretrained
from epaup.formats.safetensors import read_layout
from epaup.limits import LIMITS
from epaup.lora import CONFIG, WEIGHTS
from epaup.system.progress import Progress, silent
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.files import write_folder
from epaup_tx.read.text import (
    CHAT_FIELDS,
    SYSTEM_FIELDS,
    chat_messages,
    fields_of,
    join_prompt,
    json_records,
    prompt_fields,
    read_text,
    reading,
    template_of,
    with_system,
)

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_MAX_KL = 0.01
REPLY_TOKENS = 32
_BATCH = 8
_MODELS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}

_EXAMPLE = 'write each line as {"prompt": "..."}, or {"messages": [{"role": ..., "content": ...}]}'


@dataclass(frozen=True)
class Check:
    """The original adapter answers each prompt, and both are scored on each token of that answer.

    The result is the mean of KL(original ‖ reduced), in nats a token. A prompt's own tokens are
    left out, so that a long prompt cannot hide a changed answer.
    """

    prompts: Path
    max_kl: float = DEFAULT_MAX_KL

    def __post_init__(self) -> None:
        if not self.max_kl >= 0:
            raise InputError(f"--max-kl must be 0 or more, not {self.max_kl}")

    def run(self, original: Adapter, reduced: Adapter, progress: Progress = silent) -> float:
        """The divergence. Raises InputError if it is over `max_kl`."""
        given = read_prompts(Path(self.prompts))
        if original.files == reduced.files:
            return 0.0
        require_extra("peft", "--check")
        with tempfile.TemporaryDirectory() as scratch:
            pair = _Pair(original, reduced, Path(scratch))
            prompts = sorted((pair.encode(prompt) for prompt in given), key=len)
            divergences: list[float] = []
            for done in range(0, len(prompts), _BATCH):
                progress("checking prompts", done, len(prompts))
                divergences += pair.divergences(prompts[done : done + _BATCH])
        mean = max(sum(divergences) / len(divergences), 0.0)
        if not mean <= self.max_kl:
            raise InputError(
                f"on {len(prompts)} prompts, the reduced adapter diverges by a KL of {mean:.3g} "
                f"nats a token, over the limit of {self.max_kl:g}",
                "allow less error, or accept this much with --max-kl",
            )
        return mean


class _Pair:
    """Both adapters on stock PEFT, over one copy of the base's weights."""

    def __init__(self, original: Adapter, reduced: Adapter, scratch: Path) -> None:
        import peft
        import torch
        import transformers

        config = lora.read_config(original.files[CONFIG])
        self._task = config.get("task_type") or "CAUSAL_LM"
        if self._task not in _MODELS:
            raise InputError(f"--check cannot score the task {self._task}", "leave --check out")
        if not original.base:
            raise InputError("--check needs the base model", "give --base")
        folder, rows = download_base(original.base), _saved_rows(original)
        write_folder(scratch / "original", original.files)
        write_folder(scratch / "reduced", reduced.files)
        own_tokenizer = "tokenizer_config.json" in original.files
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        options = {"num_labels": rows["head"]} if "head" in rows and "CLS" in self._task else {}
        hint = "--check needs the base and its tokenizer; give a model that has both with --base"
        tokenizer = str(scratch / "original") if own_tokenizer else original.base
        self._tokenizer = load_pretrained(transformers.AutoTokenizer, tokenizer, hint)
        # On a CPU, half precision would add a divergence of its own.
        dtype = "auto" if self._device == "cuda" else torch.float32
        kind = getattr(transformers, _MODELS[self._task])
        base = load_pretrained(kind, str(folder), hint, dtype=dtype, **options)
        if "vocabulary" in rows:
            base.resize_token_embeddings(rows["vocabulary"], mean_resizing=False)
        base.to(self._device)
        twin = copy.deepcopy(base, {id(t): t for t in (*base.parameters(), *base.buffers())})
        self._models = [
            peft.PeftModel.from_pretrained(tree, str(scratch / name)).eval()
            for tree, name in ((base, "original"), (twin, "reduced"))
        ]
        self._limit = getattr(base.config.get_text_config(), "max_position_embeddings", None)

    def encode(self, prompt: _Prompt) -> list[int]:
        if isinstance(prompt.content, list):
            with reading(prompt.place):
                text = template_of(self._tokenizer).render(prompt.content, {}, opened=True)
            ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        else:
            ids = self._tokenizer.encode(prompt.content, verbose=False)
        room = self._limit or len(ids) + REPLY_TOKENS
        if self._task == "CAUSAL_LM":
            room -= REPLY_TOKENS
        if not 0 < len(ids) <= room:
            raise InputError(
                f"{prompt.place} has {len(ids):,} tokens, and this model takes 1 to {room:,}",
                "shorten or remove it",
            )
        return list(ids)

    def divergences(self, prompts: list[list[int]]) -> list[float]:
        import torch

        found = []
        with torch.no_grad():
            for inputs, scored in self._inputs(prompts):
                ours, theirs = (
                    torch.atleast_2d(model(**inputs).logits[0])[scored:].double().log_softmax(-1)
                    for model in self._models
                )
                if ours.shape[-1] == 1:
                    raise InputError("--check cannot score a single output", "leave --check out")
                found += (ours.exp() * (ours - theirs)).sum(-1).tolist()
        return found

    def _inputs(self, prompts: list[list[int]]) -> list[tuple[dict[str, Tensor], int]]:
        """For each prompt: what both models are given, and the first position that is scored."""
        if "CLS" in self._task:
            return [({"input_ids": self._tensor([prompt])}, 0) for prompt in prompts]
        if self._task == "SEQ_2_SEQ_LM":
            return [
                ({"input_ids": ids, "decoder_input_ids": self._answers(ids)[:, :-1]}, 0)
                for ids in (self._tensor([prompt]) for prompt in prompts)
            ]
        width = max(map(len, prompts))
        ids = self._tensor([[0] * (width - len(p)) + p for p in prompts])
        mask = self._tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts])
        ends = self._models[0].generation_config.eos_token_id
        ends = set(ends) if isinstance(ends, list) else {ends}
        answers = self._answers(ids, attention_mask=mask)[:, width:-1].tolist()
        replies = (itertools.takewhile(lambda token: token not in ends, a) for a in answers)
        return [
            ({"input_ids": self._tensor([[*prompt, *reply]])}, len(prompt) - 1)
            for prompt, reply in zip(prompts, replies, strict=True)
        ]

    def _answers(self, ids: Tensor, **inputs: Tensor) -> Any:
        return self._models[0].generate(
            input_ids=ids, **inputs, max_new_tokens=REPLY_TOKENS, do_sample=False, pad_token_id=0
        )

    def _tensor(self, rows: list[list[int]]) -> Tensor:
        import torch

        return torch.tensor(rows, device=self._device)


def _saved_rows(adapter: Adapter) -> dict[str, int]:
    """The sizes of a head or a vocabulary that the adapter holds whole."""
    tensors, rows = read_layout(adapter.files[WEIGHTS]).tensors, {}
    for key in sorted(lora.other_tensors(tensors)):
        parts, shape = key.replace(".base_layer", "").split("."), tensors[key].shape
        if parts[-1] == "weight" and len(parts) > 1 and len(shape) == 2:
            if VOCABULARY.fullmatch(parts[-2]):
                rows["vocabulary"] = shape[0]
            elif parts[-2] in {*HEADS, "out_proj"} - {"pre_classifier"}:
                rows["head"] = shape[0]
    return rows


@dataclass(frozen=True)
class _Prompt:
    place: str
    content: str | list[dict[str, Any]]
    """Text, or a chat that is waiting for its next reply."""


def read_prompts(path: Path) -> list[_Prompt]:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(f"there is no file {path}", "give --check a file of prompts")
    if suffix not in (".txt", ".jsonl", ".ndjson"):
        raise InputError(f"{path} is not a .txt or .jsonl file", "put one prompt on each line")
    text = read_text(path, LIMITS.config_bytes)
    if suffix == ".txt":
        prompts = list(_lines(text, str(path)))
    else:
        prompts = []
        for place, record in json_records(text, str(path)):
            with reading(place):
                prompts.append(_Prompt(place, _content(record)))
    if not prompts:
        raise InputError(f"{path} holds no prompts", "put one on each line")
    return prompts


def _lines(text: str, label: str) -> Iterator[_Prompt]:
    for number, line in enumerate(text.split("\n"), 1):
        content = line.lstrip("\ufeff").strip()
        if content:
            yield _Prompt(f"{label}, line {number}", content)


def _content(record: Any) -> str | list[dict[str, Any]]:
    fields = fields_of(record if isinstance(record, dict) else {"prompt": record})
    filled = {name: value for name, value in fields.items() if value != ""}
    chat = next((filled[name] for name in CHAT_FIELDS if name in filled), None)
    if isinstance(filled.get("prompt"), list):
        chat = chat or filled["prompt"]
    if chat:
        messages = with_system(chat_messages(chat), filled)
        # The last reply, if the file has one, is the adapter's to give.
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            messages.pop()
        return messages
    names = prompt_fields(filled)
    if set(names) <= set(SYSTEM_FIELDS):
        raise InputError("the record holds no prompt", _EXAMPLE)
    return join_prompt(names, filled)
