"""Examples as token ids, with labels on what is to be learned."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from epaup.errors import InputError
from epaup.system.progress import Progress, silent
from epaup_tx.method.losses import IGNORED
from epaup_tx.method.training.data import Example

log = logging.getLogger("epaup.train")


@dataclass(frozen=True)
class Tokens:
    ids: Tensor
    learned: Tensor
    """True at each token that the loss covers."""

    def __getitem__(self, part: slice) -> "Tokens":
        return Tokens(self.ids[part], self.learned[part])


def tokenize(
    examples: Sequence[Example], tokenizer: Any, length: int, progress: Progress = silent
) -> list[Tokens]:
    """Sequences of at most `length` tokens. Plain text is split, and an answer's end is cut."""
    sequences, cut = [], 0
    for done, example in enumerate(examples):
        progress("tokenizing", done, len(examples))
        ids, learned = (
            _chat(example, tokenizer, length) if example.messages else _text(example, tokenizer)
        )
        whole = Tokens(
            torch.tensor(ids, dtype=torch.int32), torch.tensor(learned, dtype=torch.bool)
        )
        if not (example.prompt or example.messages):
            # Pieces share one token, since nothing predicts the first of each.
            sequences += [whole[at : at + length] for at in range(0, len(ids) - 1, length - 1)]
        elif any(learned[1:length]):
            sequences.append(whole[:length])
            cut += len(ids) > length
        else:
            raise InputError(
                f"{example.place}: the prompt leaves none of {length} tokens for the answer",
                "shorten it, or raise --max-length",
            )
    if not sequences:
        raise InputError("no example is longer than one token", "give more text to learn")
    if cut:
        log.warning("%d of %d examples were cut at --max-length %d", cut, len(examples), length)
    return sequences


def collate(sequences: Sequence[Tokens]) -> dict[str, Tensor]:
    """Padding goes on the right, where a causal model needs no mask and no token of its own."""
    pad = torch.nn.utils.rnn.pad_sequence
    ids = pad([sequence.ids for sequence in sequences], batch_first=True).long()
    learned = pad([sequence.learned for sequence in sequences], batch_first=True)
    return {"input_ids": ids, "labels": ids.where(learned, IGNORED)}


def _text(example: Example, tokenizer: Any) -> tuple[list[int], list[bool]]:
    # The prompt is tokenized alone, just as it will be when it is served.
    prompt = tokenizer.encode(example.prompt, verbose=False)
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if prompt[-1:] == end and tokenizer.eos_token_id != tokenizer.bos_token_id:
        prompt.pop()
    text = tokenizer.encode(example.text, add_special_tokens=False, verbose=False)
    text += end if text[-1:] != end else []
    return prompt + text, [False] * len(prompt) + [True] * len(text)


def _chat(example: Example, tokenizer: Any, length: int) -> tuple[list[int], list[bool]]:
    if not tokenizer.chat_template:
        raise InputError(
            f"{example.place} holds chat messages, but the base model has no chat template",
            "use an instruction-tuned base, or give prompt and completion",
        )

    def render(count: int, opened: bool = False) -> str:
        messages = list(example.messages[:count])
        try:
            return str(
                tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=opened
                )
            )
        except (TemplateError, TypeError) as error:
            raise InputError(
                f"{example.place} does not fit the base's chat template: {error}",
                "check the roles and their order",
            ) from None

    def shared(text: str) -> int:
        return len(os.path.commonprefix([whole, text]))  # noqa: RUF071 (these are no paths)

    whole = render(len(example.messages))
    encoded = tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ends = torch.tensor([end for _, end in encoded["offset_mapping"]])
    learned = torch.zeros(len(ends), dtype=torch.bool)
    for turn, message in enumerate(example.messages):
        if turn and message["role"] == "assistant":
            # A template may write a turn differently once others follow it. Only what the
            # whole chat really holds is learned.
            start = shared(render(turn, opened=True))
            if start > ends[:length][-1]:
                break
            learned |= (ends > start) & (ends <= shared(render(turn + 1)))
    return encoded["input_ids"], learned.tolist()
