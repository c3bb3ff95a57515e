"""What a receiver tells Prometheus."""

from __future__ import annotations

from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

from epaup.status import phase_name

if TYPE_CHECKING:
    from epaup_rx.receiver import Stats


def render(stats: Stats) -> bytes:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    for name, summary, value in [
        ("connected", "Whether the transmitter is connected", stats.connected),
        ("loaded", "Releases in the engine", stats.loaded),
        ("leases", "Requests under way", stats.leases),
    ]:
        Gauge(f"epaup_rx_{name}", summary, registry=registry).set(value)
    version = Gauge("epaup_rx_live_version", "The version serving", ["name"], registry=registry)
    state = Gauge("epaup_rx_state", "1 for each name's state", ["name", "state"], registry=registry)
    for name, report in stats.reports.items():
        version.labels(name).set(report.live.version)
        state.labels(name, phase_name(report)).set(1)
    Counter("epaup_rx_fetched_bytes", "Bytes fetched", registry=registry).inc(stats.fetched_bytes)
    return generate_latest(registry)
