"""The HTTP ports of `epaup-rx serve`."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from epaup.transport.http import bind, serve_monitoring
from epaup.transport.inference.access import Access
from epaup_rx.front.app import Front

if TYPE_CHECKING:
    from epaup_rx.receiver import Receiver

log = logging.getLogger("epaup.front")


class Ports:
    """Made before the receiver, so that a bad address or key fails before a model has loaded."""

    def __init__(
        self,
        listen: str | None,
        metrics: str | None,
        api_key: str | None,
        keys_file: Path | None,
        version_wait: float,
        stop_grace: float,
    ) -> None:
        self._listen = listen
        self._metrics = metrics
        self._access = Access(api_key, keys_file)
        self._version_wait = version_wait
        self._stop_grace = stop_grace
        with ExitStack() as trial:
            if listen:
                trial.enter_context(self._access.bind(listen))
            if metrics:
                trial.enter_context(bind(metrics))

    @contextmanager
    def serving(self, receiver: Receiver) -> Iterator[None]:
        """The port for metrics closes last, so that it can tell of the front's stopping."""
        front = Front(receiver, self._access, self._version_wait)
        with ExitStack() as stack:
            if self._metrics:
                monitoring = serve_monitoring(self._metrics, front.metrics, front.is_ready)
                log.info("metrics and health on http://%s", stack.enter_context(monitoring))
            if self._listen:
                api = front.api.serving(self._listen, self._stop_grace)
                log.info("answering on http://%s", stack.enter_context(api))
            yield
