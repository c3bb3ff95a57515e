"""Examples as token ids, with labels on what is to be learned."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from epaup.errors import InputError
from epaup.system.progress import Progress, silent
from epaup_tx.method.losses import IGNORED
from epaup_tx.method.training.chats import ChatWriter
from epaup_tx.method.training.records import Example
from epaup_tx.read.text import reading

log = logging.getLogger("epaup.train")


@dataclass(frozen=True)
class Tokens:
    ids: Tensor
    learned: Tensor
    """True at each token that the loss covers."""
    chat: int | None = None
    """The same for all the sequences of one chat, which are held out together."""

    def __getitem__(self, part: slice) -> "Tokens":
        return Tokens(self.ids[part], self.learned[part])


def tokenize(
    examples: Sequence[Example], tokenizer: Any, length: int, progress: Progress = silent
) -> list[Tokens]:
    """Sequences of at most `length` tokens. Plain text is split, and an answer's end is cut."""
    sequences, cut, writer = [], 0, ChatWriter(tokenizer)
    for done, example in enumerate(examples):
        progress("tokenizing", done, len(examples))
        if not (example.prompt or example.messages):
            whole = _text(example, tokenizer)
            # Pieces share one token, since nothing predicts the first of each.
            starts = range(0, len(whole.ids) - 1, length - 1)
            sequences += [whole[at : at + length] for at in starts]
            continue
        with reading(example.place):
            kept, is_cut = _fitting(_answered(example, tokenizer, writer), length)
        chat = hash(repr(example.messages)) if example.messages else None
        sequences += [replace(sequence, chat=chat) for sequence in kept]
        cut += is_cut
    if writer.ignored:
        log.warning("the base's chat template ignores %s", ", ".join(sorted(writer.ignored)))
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


def _fitting(sequences: Iterator[Tokens], length: int) -> tuple[list[Tokens], bool]:
    """As much of one example as fits, and whether any of it was cut."""
    kept, is_cut = [], False
    for sequence in sequences:
        is_cut |= len(sequence.ids) > length
        if sequence.learned[1:length].any():
            kept.append(sequence[:length])
        elif is_cut:
            break
    if not kept:
        raise InputError(
            f"the prompt leaves none of {length} tokens for the answer",
            "shorten it, or raise --max-length",
        )
    return kept, is_cut


def _answered(example: Example, tokenizer: Any, writer: ChatWriter) -> Iterator[Tokens]:
    if not example.messages:
        yield _text(example, tokenizer)
        return
    for text, spans in writer.texts(example):
        found = tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ends = torch.tensor([end for _, end in found["offset_mapping"]])
        learned = torch.zeros(len(ends), dtype=torch.bool)
        for start, stop in spans:
            learned |= (ends > start) & (ends <= stop)
        yield Tokens(torch.tensor(found["input_ids"], dtype=torch.int32), learned)


def _text(example: Example, tokenizer: Any) -> Tokens:
    # The prompt is tokenized alone, just as it will be when it is served.
    prompt = tokenizer.encode(example.prompt, verbose=False)
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if prompt[-1:] == end and tokenizer.eos_token_id != tokenizer.bos_token_id:
        prompt.pop()
    text = _following(example.prompt, example.text, tokenizer)
    text += end if text[-1:] != end else []
    ids = torch.tensor(prompt + text, dtype=torch.int32)
    return Tokens(ids, torch.arange(len(ids)) >= len(prompt))


def _following(prompt: str, text: str, tokenizer: Any) -> list[int]:
    """SentencePiece puts a space before a text that stands alone, so it is given a lead.

    That is the prompt, unless a token would then span the two.
    """
    for lead in (prompt, "\n", ""):
        before, both = tokenizer([lead, lead + text], add_special_tokens=False, verbose=False)[
            "input_ids"
        ]
        if both[: len(before)] == before:
            break
    return list(both[len(before) :])
