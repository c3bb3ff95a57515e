"""What a receiver tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

from epaup.status import phase_name
from epaup_rx.sync.follower import Follower


def render(follower: Follower) -> bytes:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    loaded, leases = follower.scene.board.counts()
    for name, summary, value in [
        ("connected", "Whether the transmitter is connected", follower.scene.connected),
        ("loaded", "Releases in the engine", loaded),
        ("leases", "Requests under way", leases),
    ]:
        Gauge(f"epaup_rx_{name}", summary, registry=registry).set(value)
    version = Gauge("epaup_rx_live_version", "The version serving", ["name"], registry=registry)
    state = Gauge("epaup_rx_state", "1 for each name's state", ["name", "state"], registry=registry)
    for name, report in list(follower.reporter.reports.items()):
        version.labels(name).set(report.live.version)
        state.labels(name, phase_name(report)).set(1)
    fetched = sum(updater.fetched_bytes for updater in list(follower.updaters.values()))
    Counter("epaup_rx_fetched_bytes", "Bytes fetched", registry=registry).inc(fetched)
    return generate_latest(registry)
