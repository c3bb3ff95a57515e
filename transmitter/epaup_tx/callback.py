"""Publishing from inside `transformers.Trainer`, while training goes on."""

import inspect
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from epaup.errors import EpaupError, UnavailableError, explain
from epaup.names import check_name
from epaup_tx.publisher import Published, Publisher
from epaup_tx.read.adapter import Adapter
from epaup_tx.read.e_paup.settings import check_count
from epaup_tx.read.from_e_paup import capture, is_attached
from epaup_tx.read.reader import read_adapter

log = logging.getLogger("epaup.callback")


class PublishCallback(TrainerCallback):
    """Publishes a PEFT or E-PAUP model every `every` steps, and when training ends.

    Training pauses only to copy the adapter. A thread publishes it, and a copy that is still
    waiting gives way to a newer one. The last is tried for `patience` seconds; if it cannot be
    published, it is saved under the Trainer's output folder and the error is raised.

    `options` go to `Publisher.publish`, such as `budget=` or `base=`.
    """

    def __init__(
        self,
        name: str,
        every: int = 100,
        *,
        publisher: Publisher | None = None,
        patience: float = 120,
        **options: Any,
    ) -> None:
        check_count("every", every, 1)
        # Raises now, and not at the first publish, for an option that does not exist.
        inspect.signature(Publisher.publish).bind(None, None, name, **options)
        self.name, self.every = check_name(name), every
        self.published: dict[int, Published] = {}
        """What was published, by training step."""
        self._given, self._patience, self._options = publisher, patience, options
        self._newest: deque[tuple[int, Callable[[], Adapter]]] = deque(maxlen=1)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if state.is_world_process_zero:
            self._copy(kwargs["model"])  # A model that is no adapter fails before the first step.
            self._publisher = self._given or Publisher()
            self._worker = ThreadPoolExecutor(1, "epaup-publish")

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if state.is_world_process_zero and state.global_step % self.every == 0:
            self._newest.append((state.global_step, self._copy(kwargs["model"])))
            self._worker.submit(self._publish_newest)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not state.is_world_process_zero:
            return
        model, step = kwargs["model"], state.global_step
        self._newest.clear()
        self._worker.shutdown()
        try:
            # Even if this step was published: the Trainer may have loaded its best model since.
            self._insist(step, self._copy(model)())
        except (EpaupError, OSError) as failure:
            folder, error = Path(args.output_dir or ".", f"unpublished-{step}"), explain(failure)
            model.save_pretrained(str(folder))
            hint = f"{error.hint}; the adapter is saved in {folder}".removeprefix("; ")
            raise type(error)(error.message, hint) from failure
        finally:
            if not self._given:
                self._publisher.close()

    def _copy(self, model: Any) -> Callable[[], Adapter]:
        if is_attached(model):
            return capture(model, self._options.get("base"))
        adapter = read_adapter(model, self._options.get("base"))
        return lambda: adapter

    def _publish_newest(self) -> None:
        try:
            step, copy = self._newest.pop()
        except IndexError:  # An earlier turn took it.
            return
        try:
            self._publish(step, copy())
        except Exception as error:  # No failure here is worth the training run.
            log.warning("step %d was not published: %s", step, error)

    def _insist(self, step: int, adapter: Adapter) -> None:
        deadline = time.monotonic() + self._patience
        while True:
            try:
                return self._publish(step, adapter)
            except UnavailableError as error:
                if time.monotonic() >= deadline:
                    raise
                log.warning("step %d is not published yet: %s", step, error.message)
                time.sleep(1)

    def _publish(self, step: int, adapter: Adapter) -> None:
        published = self._publisher.publish(adapter, self.name, **self._options)
        if not (published.unchanged and step in self.published):
            self.published[step] = published
            log.info("step %d is %s@%d", step, published.name, published.version)
