"""vLLM. It reads an adapter's folder again after evicting it, even once the name is unloaded."""

import re
from collections.abc import Collection, Mapping

from epaup_rx.engines.checks import probe
from epaup_rx.engines.remote import TIDY_SECONDS, RemoteEngine

SETTLE_SECONDS = 5.0
"""For a request that was accepted just before the unload to reach the scheduler."""

_LONGEST_QUEUE_SECONDS = 600.0  # When OpenAI's clients give up.


class Vllm(RemoteEngine):
    kind = "vllm"
    load_route, unload_route = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
    set_up = "start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True"

    def finished_with(self, dropped: Mapping[str, float], base: str) -> Collection[str]:
        """Its metrics name the adapters in use, but only from a request's first token on."""
        settled = [name for name, age in dropped.items() if age >= SETTLE_SECONDS]
        if not settled:
            return ()
        metrics = self._metrics()
        waiting, running = _count(metrics, "waiting"), _count(metrics, "running")
        if waiting == 0 and running == 0:
            return settled
        if waiting == 0:
            # Prompts are read in order: after this one, every earlier request has had a token.
            request = {**probe.REQUEST, "model": base}
            if not self.server.call("/v1/completions", request, timeout=TIDY_SECONDS).is_success:
                return ()
            metrics = self._metrics()
        else:
            settled = [name for name in settled if dropped[name] >= _LONGEST_QUEUE_SECONDS]
        return set(settled) - _adapters_in_use(metrics)

    def _metrics(self) -> str:
        return self.server.call("/metrics", timeout=TIDY_SECONDS).text


def _count(metrics: str, state: str) -> float | None:
    values = re.findall(rf"^vllm:num_requests_{state}\{{.*\}} (\S+)$", metrics, re.M)
    return sum(map(float, values)) if values else None


def _adapters_in_use(metrics: str) -> set[str]:
    """Every set of adapters that ever ran is a series, whose value is the time it last did."""
    series = re.findall(r"^vllm:lora_requests_info\{(.*)\} (\S+)$", metrics, re.M)
    labels = max(series, key=lambda found: float(found[1]), default=("", ""))[0]
    return set(re.split(r'[",]', labels))
