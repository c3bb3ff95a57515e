"""From examples to a saved adapter: load the base, attach, fit, measure."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from random import Random
from typing import Any

import torch
import transformers
from torch import Tensor

from epaup.errors import InputError, UnavailableError
from epaup.formats.pretrained import load_pretrained
from epaup.lora import CONFIG, WEIGHTS
from epaup.system import disk
from epaup.system.progress import Progress, silent
from epaup_tx.method.initial import initial_state
from epaup_tx.method.losses import RCRA, Loss, cross_entropy, labelled, logits_of
from epaup_tx.method.model import EpaupModel, load
from epaup_tx.method.replay import Replay
from epaup_tx.method.training.job import Job, Trained
from epaup_tx.method.training.records import Example
from epaup_tx.method.training.tokens import Tokens, collate, tokenize
from epaup_tx.read.base_model import check_base_name
from epaup_tx.read.e_paup.settings import FACTORS

_MOST_HELD_OUT = 200
_MOST_TEXTS = 512
_BASE_HINT = "give a causal language model with safetensors weights and its tokenizer"

Batch = Mapping[str, Tensor]

_POOLED_BATCHES = 32


def train(job: Job, examples: Sequence[Example], progress: Progress) -> Trained:
    name, device = check_base_name(job.base), _device(job.device)
    config = load_pretrained(transformers.AutoConfig, name, _BASE_HINT).get_text_config()
    length = min(job.max_length, getattr(config, "max_position_embeddings", None) or job.max_length)
    sequences = tokenize(examples, _tokenizer(name), length, progress)
    if max(int(sequence.ids.max()) for sequence in sequences) >= config.vocab_size:
        raise InputError(
            f"the tokenizer of {name} has tokens that its model lacks", "use another base"
        )
    training, held_out = _split(sequences, job.held_out)
    steps = job.steps_for(len(training))
    # Made first, so that a folder that cannot be written costs no training.
    place = job.out if job.out.is_dir() else disk.make_folder(job.out.parent)
    with disk.scratch_folder(place) as draft:
        progress("loading the base", 0, 1)
        half = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = torch.bfloat16 if half else torch.float32
        base = load_pretrained(
            transformers.AutoModelForCausalLM, name, _BASE_HINT, dtype=dtype, use_safetensors=True
        )
        base.name_or_path = name  # transformers keeps no record of a revision.
        try:
            model, losses = _fitted(job, base.to(device), training, held_out, steps, progress)
        except torch.OutOfMemoryError:
            raise UnavailableError(
                f"{device} ran out of memory", "lower --batch-size or --max-length"
            ) from None
        model.save_pretrained(draft)
        disk.make_folder(job.out)
        for file in (CONFIG, WEIGHTS, FACTORS):
            (draft / file).replace(job.out / file)
    before, after = losses or (None, None)
    parameters = model.get_nb_trainable_parameters()[0]
    return Trained(job.out, len(examples), len(held_out), before, after, steps, parameters)


def _fitted(
    job: Job,
    base: Any,
    training: Sequence[Tokens],
    held_out: Sequence[Tokens],
    steps: int,
    progress: Progress,
) -> tuple[EpaupModel, list[float]]:
    def measure() -> list[float]:
        if not held_out:
            return []
        progress("measuring held-out loss", 0, 1)
        return [mean_loss(model, in_order(held_out, job.batch_size))]

    torch.manual_seed(job.seed)
    if job.resume:
        model = load(base, job.out)
    else:
        model = EpaupModel(base, initial_state(base, job.new_settings(), progress=progress))
    loss: Loss = RCRA(model, job.rcra) if job.rcra else cross_entropy
    if weight := job.replay_weight(model.epaup_state().settings):
        # A new text costs about as much as replaying it, and each is good for a few turns.
        texts = min(math.ceil(steps / 2), _MOST_TEXTS)
        loss = Replay(model, weight, texts=texts, task_loss=loss, progress=progress)
    before = measure()
    fit(model, shuffled(training, job.batch_size, job.seed), steps, job.rate, loss, progress)
    return model, before + measure()


def _split(sequences: Sequence[Tokens], share: float) -> tuple[list[Tokens], list[Tokens]]:
    """The same split at every run. Copies of what is held out are not trained on."""
    keys = [each.chat or each.ids.numpy().tobytes() for each in sequences]
    distinct = list(dict.fromkeys(keys))
    count = min(math.ceil(share * len(distinct)), len(distinct) - 1, _MOST_HELD_OUT)
    chosen = set(Random(0).sample(distinct, count))
    training, held = [], {}
    for key, sequence in zip(keys, sequences, strict=True):
        if key in chosen:
            held[sequence.ids.numpy().tobytes()] = sequence
        else:
            training.append(sequence)
    return training, list(held.values())


def _device(name: str | None) -> torch.device:
    try:
        return torch.zeros(
            1, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"the device {name!r} cannot be used: {str(error).splitlines()[0]:.200}",
            "use cpu, or cuda on a machine with a GPU",
        ) from None


def _tokenizer(name: str) -> Any:
    tokenizer = load_pretrained(transformers.AutoTokenizer, name, _BASE_HINT)
    # Without its files, transformers may make a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{name} has no tokenizer", "save its tokenizer in the same folder")
    return tokenizer


def fit(
    model: Any,
    batches: Iterable[Batch],
    steps: int,
    rate: float,
    loss: Loss = cross_entropy,
    progress: Progress = silent,
) -> None:
    """AdamW, with the rate rising over the first tenth of the steps and then falling to zero."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, rate, weight_decay=0, fused=True)
    warmup = math.ceil(steps / 10)
    model.train()
    for step, batch in zip(range(steps), batches, strict=False):
        share = min((step + 1) / warmup, (steps - step) / (steps - warmup + 1))
        optimizer.param_groups[0]["lr"] = rate * share
        value = loss(logits_of(model, batch["input_ids"]), batch["labels"])
        value.backward()
        if not torch.nn.utils.clip_grad_norm_(parameters, 1, foreach=True).isfinite():
            raise InputError(f"training diverged at step {step + 1}", "lower the learning rate")
        optimizer.step()
        optimizer.zero_grad()
        progress(f"training, loss {value.item():.3f}", step + 1, steps)
    model.eval()


@torch.no_grad()
def mean_loss(model: Any, batches: Iterable[Batch]) -> float:
    """Cross-entropy in nats for each labelled token."""
    model.eval()
    total, count = 0.0, 0
    for batch in batches:
        logits, targets = labelled(logits_of(model, batch["input_ids"]), batch["labels"])
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
        count += len(targets)
    return total / count


def in_order(sequences: Sequence[Tokens], size: int) -> Iterator[Batch]:
    """Each sequence once, beside others of its length."""
    return map(collate, _by_length(sequences, size))


def shuffled(sequences: Sequence[Tokens], size: int, seed: int) -> Iterator[Batch]:
    """Epoch after epoch. Batches are cut from sorted pools, so that little of them is padding."""
    random, pool = Random(seed), size * _POOLED_BATCHES
    while True:
        order = random.sample(sequences, len(sequences))
        for start in range(0, len(order), pool):
            groups = _by_length(order[start : start + pool], size)
            yield from map(collate, random.sample(groups, len(groups)))


def _by_length(sequences: Sequence[Tokens], size: int) -> list[list[Tokens]]:
    ordered = sorted(sequences, key=lambda sequence: len(sequence.ids))
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]
