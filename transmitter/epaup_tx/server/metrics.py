"""What a transmitter tells Prometheus and health checks."""

import contextlib
from collections.abc import Callable, Iterator

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    ProcessCollector,
    generate_latest,
)

from epaup.names import split_address
from epaup_tx.server.feed import Feed


class Metrics:
    def __init__(self, feed: Feed) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.calls = Counter("epaup_tx_calls", "gRPC calls", ["method"], registry=registry)
        self.errors = Counter(
            "epaup_tx_errors", "Failed calls", ["method", "status"], registry=registry
        )
        self.sent_bytes = Counter("epaup_tx_sent_bytes", "Bytes of blobs sent", registry=registry)
        self.roll_writes = Counter(
            "epaup_tx_roll_writes", "Transactions that stored receivers' reports", registry=registry
        )
        watchers = Gauge("epaup_tx_watchers", "Open Watch streams", registry=registry)
        watchers.set_function(lambda: len(feed.watchers))
        Gauge("epaup_tx_names", "Names with a head", registry=registry).set_function(
            lambda: len(feed.heads)
        )

    @contextlib.contextmanager
    def serving(self, listen: str, is_ready: Callable[[], bool]) -> Iterator[str]:
        """Answer /metrics, /healthz and /readyz over plain HTTP. Gives the address."""
        from starlette.applications import Starlette
        from starlette.responses import Response
        from starlette.routing import Route

        from epaup.transport.http import bind, serve_http

        routes = [
            Route(
                "/metrics",
                lambda _: Response(generate_latest(self.registry), media_type=CONTENT_TYPE_LATEST),
            ),
            Route("/healthz", lambda _: Response("ok\n")),
            Route(
                "/readyz",
                lambda _: Response("ready\n") if is_ready() else Response("not ready\n", 503),
            ),
        ]
        with bind(listen) as listener, serve_http(Starlette(routes=routes), listener) as port:
            yield f"{split_address(listen)[0]}:{port}"
