"""The samplers' load, in the shape of one vLLM that has an engine for each of them.

Trainers add up its engines' queues and caches, and heed the fullest. A ready-made sum would hide
that one, and its counters would jump whenever a sampler came or went.
"""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families

from epaup_tx.gateway.sampler import Sampler


@dataclass(frozen=True)
class _Page:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        """As prometheus_client calls it."""
        return self.families


async def fleet_metrics(samplers: Sequence[Sampler]) -> bytes:
    """An engine's label is its sampler's place among the --sampler flags, and then its rank."""
    up = {place: sampler for place, sampler in enumerate(samplers) if sampler.is_up}
    pages = await asyncio.gather(*(sampler.engine_metrics() for sampler in up.values()))
    joined: dict[str, Metric] = {}
    for place, page in zip(up, pages, strict=True):
        for family in _families(page):
            new = Metric(family.name, family.documentation, family.type)
            into = joined.setdefault(family.name, new)
            for sample in family.samples:
                engine = f"{place}.{sample.labels.get('engine', 0)}"
                into.add_sample(sample.name, {**sample.labels, "engine": engine}, sample.value)
    return generate_latest(_Page(joined.values()))


def _families(page: str) -> list[Metric]:
    """One sampler's nonsense must not hide the others' load."""
    try:
        return list(text_string_to_metric_families(page))
    except ValueError:
        return []
