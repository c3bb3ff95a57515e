"""Which unloaded adapters vLLM may still have a request on, by its metrics.

Its counts of requests are cheap to read. The metric that names adapters is not: it gains a series
for every set of them that ever ran, and drops none. So that one is read only when the counts do
not settle the matter, and more rarely as it grows.
"""

import re
import time
from collections.abc import Collection, Mapping

from epaup.errors import UnavailableError
from epaup_rx.engines.checks.questions import ABOUT_TEXT, ask_server
from epaup_rx.engines.remote import ASK_SECONDS, TIDY_SECONDS
from epaup_rx.engines.upstream import Upstream

LONGEST_REQUEST_SECONDS = 600.0
"""When OpenAI's clients give up. A folder goes by then, unless it is seen to be in use."""
BYTES_PER_SECOND = 50_000
"""How much of the growing metric we make vLLM write, on average."""

# With the slash, vLLM answers from the route that collects only the metrics that are named.
_COUNTS = "/metrics/?name[]=vllm:num_requests_running&name[]=vllm:num_requests_waiting"
_ADAPTERS = "/metrics/?name[]=vllm:lora_requests_info"


class Traffic:
    """For one caller at a time."""

    def __init__(self, server: Upstream) -> None:
        self._server = server
        self._next_reading = 0.0

    def finished_with(self, dropped: Mapping[str, float], base: str) -> Collection[str]:
        """Of names that were unloaded so many seconds ago, those with no request left."""
        counts = self._server.call(_COUNTS, timeout=TIDY_SECONDS).text
        running, waiting = _counts(counts, "running"), _counts(counts, "waiting")
        if running and not any(running + waiting):
            return dropped
        old = {name for name, age in dropped.items() if age >= LONGEST_REQUEST_SECONDS}
        # With data parallel, the names are only those of the rank that reported last.
        if len(running) != 1:
            return old
        may_go = old if any(waiting) else set(dropped)
        if not may_go or time.monotonic() < self._next_reading:
            return ()
        if not any(waiting) and not self._wait_for_first_tokens(base):
            return ()
        in_use = self._adapters_in_use()
        return old if in_use is None else may_go - in_use

    def _wait_for_first_tokens(self, base: str) -> bool:
        """An adapter is named only from a request's first token on. Prompts are read in order."""
        return ask_server(self._server, base, ABOUT_TEXT, ASK_SECONDS).is_success

    def _adapters_in_use(self) -> set[str] | None:
        """A series' value is the time at which its adapters last ran. None if it takes too long."""
        try:
            metrics = self._server.call(_ADAPTERS, timeout=ASK_SECONDS).text
        except UnavailableError:
            self._next_reading = time.monotonic() + LONGEST_REQUEST_SECONDS
            return None
        pause = min(len(metrics) / BYTES_PER_SECOND, LONGEST_REQUEST_SECONDS)
        self._next_reading = time.monotonic() + pause
        series = re.findall(r"^vllm:lora_requests_info\{(.*)\} (\S+)$", metrics, re.M)
        if not series:
            return None
        labels, _ = max(series, key=lambda found: float(found[1]))
        return set(re.split(r'[",]', labels))


def _counts(metrics: str, state: str) -> list[float]:
    """One for each data-parallel rank, and none with --disable-log-stats."""
    values = re.findall(rf"^vllm:num_requests_{state}\{{.*\}} (\S+)$", metrics, re.M)
    return [float(value) for value in values]
