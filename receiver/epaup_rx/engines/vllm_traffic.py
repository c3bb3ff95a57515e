"""Which unloaded adapters vLLM's metrics show to have no request left. The plugin needs none of this.

Its counts of requests are cheap to read. The metric that names adapters is not: it gains a series
for every set of them that ever ran, and drops none. So that one is read only when the counts do
not settle the matter, and more rarely as it grows.
"""

import logging
import re
import time
from collections.abc import Collection, Mapping

from epaup_rx.engines.checks.questions import ABOUT_TEXT, ask_server
from epaup_rx.engines.remote import ASK_SECONDS, TIDY_SECONDS
from epaup_rx.engines.upstream import Upstream

log = logging.getLogger("epaup.engine")

SETTLE_SECONDS = 5.0
"""For a request that was accepted just before the unload to reach the scheduler."""
BYTES_PER_SECOND = 50_000
"""How much of the growing metric we make vLLM write, on average."""
LONG_SECONDS = 600.0
"""The longest pause between readings of that metric, and how long a folder stays unremarked."""

# With the slash, vLLM answers from the route that collects only the metrics that are named.
_COUNTS = (
    "/metrics/?name[]=vllm:num_requests_running&name[]=vllm:num_requests_waiting"
    "&name[]=process_start_time_seconds"
)
_ADAPTERS = "/metrics/?name[]=vllm:lora_requests_info"
# What trainers steer by, and the fleet's throughput.
_LOAD = (
    "vllm:cache_config_info",
    "vllm:kv_cache_usage_perc",
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:num_requests_waiting_by_reason",
    "vllm:num_preemptions_total",
    "vllm:prompt_tokens_total",
    "vllm:generation_tokens_total",
    "vllm:prefix_cache_queries_total",
    "vllm:prefix_cache_hits_total",
)


class Traffic:
    """For one caller at a time."""

    def __init__(self, server: Upstream) -> None:
        self._server = server
        self._next_reading = 0.0
        self._has_warned = False

    def finished_with(self, dropped: Mapping[str, float], base: str) -> Collection[str]:
        """Of names that were unloaded so many seconds ago, those with no request left."""
        settled = {name: age for name, age in dropped.items() if age >= SETTLE_SECONDS}
        if not settled:
            return ()
        finished = self._finished(settled, base)
        kept = [age for name, age in settled.items() if name not in finished]
        if max(kept, default=0) > LONG_SECONDS and not self._has_warned:
            self._has_warned = True
            log.warning(
                "old adapters stay on disk, since %s does not show that their requests have "
                "ended; `pip install epaup` in its environment, so that it does",
                self._server.title,
            )
        return finished

    def _finished(self, dropped: Mapping[str, float], base: str) -> Collection[str]:
        counts = self._server.call(_COUNTS, timeout=TIDY_SECONDS).text
        running = _values(counts, "vllm:num_requests_running")
        waiting = _values(counts, "vllm:num_requests_waiting")
        if running and not any(running + waiting):
            return dropped
        # A request in the queue is not named. Nor, with data parallel, are most ranks' requests.
        if len(running) == 1 and not any(waiting) and time.monotonic() >= self._next_reading:
            in_use = self._adapters_in_use(base)
            if in_use is not None:
                return dropped.keys() - in_use
        started = max(_values(counts, "process_start_time_seconds"), default=0)
        return [name for name, age in dropped.items() if time.time() - age < started]

    def _adapters_in_use(self, base: str) -> set[str] | None:
        """A series' value is the time at which its adapters last ran. None if it does not say."""
        # An adapter is named only from a request's first token on. Prompts are read in order.
        if not ask_server(self._server, base, ABOUT_TEXT, ASK_SECONDS).is_success:
            return None
        self._next_reading = time.monotonic() + LONG_SECONDS  # Stands if this takes too long.
        metrics = self._server.call(_ADAPTERS, timeout=ASK_SECONDS).text
        self._next_reading = time.monotonic() + min(len(metrics) / BYTES_PER_SECOND, LONG_SECONDS)
        series = re.findall(r"^vllm:lora_requests_info\{(.*)\} (\S+)$", metrics, re.M)
        if not series:
            return None
        labels, _ = max(series, key=lambda found: float(found[1]))
        return set(re.split(r'[",]', labels))


async def read_load(server: Upstream) -> bytes:
    """With several API servers, vLLM answers with every metric, so they are chosen here too."""
    path = "/metrics/?" + "&".join(f"name[]={name}" for name in _LOAD)
    response = await server.ask(path, timeout=ASK_SECONDS)
    lines = re.finditer(r"^(?:# (?:HELP|TYPE) )?(vllm:\w+).*$", response.text, re.M)
    return "".join(f"{line[0]}\n" for line in lines if line[1] in _LOAD).encode()


def _values(metrics: str, name: str) -> list[float]:
    """A count has one for each data-parallel rank, and none with --disable-log-stats."""
    return [float(value) for value in re.findall(rf"^{name}(?:\{{.*\}})? (\S+)$", metrics, re.M)]
