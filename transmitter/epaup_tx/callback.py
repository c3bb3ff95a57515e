"""Publishing from inside `transformers.Trainer`, while training goes on."""

import contextlib
import functools
import logging
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from epaup.errors import EpaupError, InputError, explain
from epaup.system import disk
from epaup.system.progress import silent
from epaup.system.retry import retry
from epaup_tx.publisher import Published, Publisher
from epaup_tx.publishing.request import Request
from epaup_tx.read.e_paup.settings import check_count
from epaup_tx.read.files import snapshot
from epaup_tx.read.live.sharding import open_weights
from epaup_tx.read.live.snapshot import Snapshot
from epaup_tx.read.tokenizer import is_tokenizer

log = logging.getLogger("epaup.callback")


class PublishCallback(TrainerCallback):
    """Publishes a PEFT or E-PAUP model every `every` steps, and when training ends.

    Each step is a `Publisher.submit` with the label `step`, so training pauses only to copy the
    adapter. The last is tried for `patience` seconds. If it cannot be published, it is saved
    under the Trainer's output folder and the error is raised.

    `options` are those of `Publisher.publish`, such as `budget=` or `base=`. The `tokenizer` is by
    default the Trainer's.
    """

    def __init__(
        self,
        name: str,
        every: int = 100,
        *,
        publisher: Publisher | None = None,
        patience: float = 120,
        tokenizer: Any = None,
        **options: Any,
    ) -> None:
        check_count("every", every, 1)
        # A wrong option fails now, not at the first step.
        self._request = Request(name, quick_signature=False, **options)
        self.name = name
        self.every = every
        self.published: dict[int, Published] = {}
        """What was published, by training step. Only the first process knows."""
        self._given_publisher = publisher
        self._patience = patience
        self._tokenizer = tokenizer
        self._options = options
        self._takes_part = False
        self._newest: Published | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        model = kwargs["model"]
        if self._tokenizer is None and is_tokenizer(kwargs.get("processing_class")):
            self._tokenizer = kwargs["processing_class"]
        # Gathering shards takes every process.
        self._takes_part = state.is_world_process_zero or open_weights(model).is_sharded
        if not self._takes_part:
            return
        self._publisher = self._given_publisher or Publisher()
        try:
            taken = self._snapshot(model, self._request.plain_cast)
            taken.run_once(functools.partial(_check, taken))
        except InputError:  # No later step would do better, so it fails before the first.
            raise
        except Exception as error:
            log.warning("the model could not be checked: %s", explain(error).line)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        step = state.global_step
        if not self._takes_part or step % self.every:
            return
        options = self._options_at(step) | {"quick_signature": False, "tokenizer": self._tokenizer}
        try:
            future = self._publisher.submit(kwargs["model"], self.name, **options)
        except Exception as error:  # No failure here is worth the training run.
            log.warning("step %d was not published: %s", step, explain(error).line)
        else:
            future.add_done_callback(functools.partial(self._note_submission, step))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not self._takes_part:
            return
        model, step = kwargs["model"], state.global_step
        taken = None
        try:
            # Even if this step was published: the Trainer may have loaded its best model since.
            taken = self._snapshot(model)
            taken.run_once(functools.partial(self._publish_last, taken, step))
        except Exception as failure:
            outcome = _rescue(model, taken, Path(args.output_dir or ".", f"unpublished-{step}"))
            error = explain(failure)
            hint = f"{error.hint}; {outcome}".removeprefix("; ")
            raise type(error)(error.message, hint) from failure
        finally:
            if not self._given_publisher:
                self._publisher.close()

    def _snapshot(self, model: Any, dtype: str | None = None) -> Snapshot:
        reader = self._publisher._reader  # It knows the model from the steps in between.
        taken = reader.snapshot(model, self._request.base, silent, self._request.include, dtype)
        return reader.with_tokenizer(taken, self._tokenizer)

    def _options_at(self, step: int) -> dict[str, Any]:
        labels = {"step": step, **self._request.rollout.labels}
        return {**self._options, "labels": labels}

    def _publish_last(self, taken: Snapshot, step: int) -> None:
        adapter = taken.finish(silent)
        options = self._options_at(step)
        publish = functools.partial(self._publisher.publish, adapter, self.name, **options)
        self._note(step, retry(publish, self._patience, before_pause=_warn_of_delay))

    def _note_submission(self, step: int, future: Future[Published]) -> None:
        # A failure has been logged already, and other ranks than the first get no result.
        if future.exception() is None and future.result():
            self._note(step, future.result())

    def _note(self, step: int, published: Published) -> None:
        gave_way = published is self._newest  # The newer step that took its place heard first.
        if gave_way or (published.unchanged and step in self.published):
            return
        self._newest = self.published[step] = published
        log.info("step %d is %s@%d", step, published.name, published.version)


def _check(taken: Snapshot) -> None:
    taken.finish(silent)


def _warn_of_delay(error: EpaupError) -> None:
    log.warning("the last step is not published yet: %s", error.message)


def _rescue(model: Any, taken: Snapshot | None, folder: Path) -> str:
    """Save the adapter, and say where. The snapshot has what `save_pretrained` would leave out."""
    if taken and not hasattr(model, "epaup_state"):
        with contextlib.suppress(Exception):
            taken.run_once(functools.partial(_save, taken, folder))
            return f"the adapter is saved in {folder}"
    if not open_weights(model).is_sharded:
        with contextlib.suppress(Exception):
            model.save_pretrained(str(folder))
            return f"the adapter is saved in {folder}"
    return "the adapter could not be saved either, so catch this and call trainer.save_model()"


def _save(taken: Snapshot, folder: Path) -> None:
    for name, data in taken.finish(silent).files.items():
        disk.write_file(folder / name, bytes(snapshot(data)), mode=0o644)
