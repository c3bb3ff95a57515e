"""What a transmitter tells Prometheus and health checks."""

import contextlib
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

from epaup_tx.server.feed import Feed


class Metrics:
    def __init__(self, feed: Feed) -> None:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.registry = registry
        self.calls = Counter("epaup_tx_calls", "gRPC calls", ["method"], registry=registry)
        self.errors = Counter(
            "epaup_tx_errors", "Failed calls", ["method", "status"], registry=registry
        )
        self.sent_bytes = Counter("epaup_tx_sent_bytes", "Bytes of blobs sent", registry=registry)
        self.presence_writes = Counter(
            "epaup_tx_presence_writes",
            "Transactions that stored receivers' reports",
            registry=registry,
        )
        watchers = Gauge("epaup_tx_watchers", "Open Watch streams", registry=registry)
        watchers.set_function(lambda: len(feed.watchers))
        names = Gauge("epaup_tx_names", "Names with a head, deleted ones too", registry=registry)
        names.set_function(lambda: len(feed.heads))

    def serving(
        self, listen: str, is_ready: Callable[[], bool]
    ) -> contextlib.AbstractContextManager[str]:
        """Answer /metrics, /healthz and /readyz over plain HTTP. Gives the address."""
        from epaup.transport.http import serve_monitoring  # It loads a web server.

        return serve_monitoring(listen, lambda: generate_latest(self.registry), is_ready)
