"""What the front tells Prometheus: requests, errors, tokens and latency, by name and track.

Labels are bounded. A request for a name that is not live counts under an empty name, and a
name's series go when it stops being live. The front's thread counts, and any thread may render.
"""

import asyncio
import bisect
import itertools
import re
import time
from collections import Counter
from collections.abc import AsyncGenerator, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from epaup.transport.http import Connections
from epaup.transport.inference.access import Caller
from epaup.transport.inference.answer import Answer, ClientGoneError, http_status
from epaup.transport.inference.request import ModelRequest
from epaup.transport.inference.routes import OPENAI_ROUTES

STABLE = "stable"
CANARY = "canary"
BASE = "base"
NO_TRACK = "none"
"""The request failed before any version had it."""

_BUCKET_SECONDS = (0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_ERROR_EVENT = re.compile(rb'^(?:event: ?(?:error|response\.failed)|data: ?\{"error")', re.M)
_NAME_LABEL = re.compile(rb'[{,]name="([^"]*)"')

_ROUTES_THAT_MUST_BE_ASKED = (*OPENAI_ROUTES, "/inference/v1/generate")

# Generated text cannot match these: inside a JSON string every quote is escaped.
_USAGE = re.compile(rb'"usage": ?\{')
_COUNT = re.compile(rb'"(prompt|input|completion|output)_tokens": ?([0-9]{1,12})[,}]')
_USAGE_EVENT = re.compile(rb'^data: (?=.*"choices": ?\[\])(?=.*"usage": ?\{).*\n?\n?', re.M)
_LONGEST_USAGE = 1000
_KINDS = {
    b"prompt": "prompt",
    b"input": "prompt",
    b"completion": "completion",
    b"output": "completion",
}


class Measure:
    """One request, as it goes."""

    def __init__(self) -> None:
        self.name = ""
        self.track = NO_TRACK
        self.outcome = "ok"
        self.tokens: dict[str, int] = {}
        self.began = time.perf_counter()
        self.first_token_seconds: float | None = None

    def count_as(self, name: str, track: str = NO_TRACK) -> None:
        self.name = name
        self.track = track

    async def watch(self, answer: Answer, hide_usage: bool) -> AsyncGenerator[bytes, None]:
        """The answer's body, read on its way to the client."""
        self.outcome = _outcome(answer.status)
        is_stream = answer.is_stream
        async for chunk in answer.body:
            if is_stream and self.first_token_seconds is None:
                self.first_token_seconds = time.perf_counter() - self.began
            if is_stream and _ERROR_EVENT.search(chunk):
                self.outcome = "error"
            tokens = tokens_in(chunk)
            self.tokens.update(tokens)
            if tokens and hide_usage and is_stream:
                chunk = without_usage_event(chunk)
            yield chunk


class _Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(_BUCKET_SECONDS) + 1)
        self.seconds = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(_BUCKET_SECONDS, seconds)] += 1
        self.seconds += seconds

    def add_to(self, family: HistogramMetricFamily, labels: list[str]) -> None:
        if any(self.counts):
            bounds = [*(str(float(bound)) for bound in _BUCKET_SECONDS), "+Inf"]
            buckets = list(zip(bounds, itertools.accumulate(self.counts), strict=True))
            family.add_metric(labels, buckets, self.seconds)


@dataclass
class _Totals:
    """Those of one name on one track."""

    outcomes: Counter[str] = field(default_factory=Counter)
    tokens: Counter[str] = field(default_factory=Counter)
    duration: _Histogram = field(default_factory=_Histogram)
    first_token: _Histogram = field(default_factory=_Histogram)


class Traffic:
    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._totals: dict[tuple[str, str], _Totals] = {}

    @contextmanager
    def measuring(self) -> Iterator[Measure]:
        measure = Measure()
        try:
            yield measure
        except (asyncio.CancelledError, ClientGoneError):
            measure.outcome = "cancelled"
            raise
        except Exception as error:
            measure.outcome = _outcome(http_status(error))
            raise
        finally:
            self._record(measure)

    def render(self, live: Container[str]) -> bytes:
        for name, track in list(self._totals):
            if name and track != BASE and name not in live:
                self._totals.pop((name, track), None)
        return generate_latest(self)

    def collect(self) -> list[Metric]:
        """As prometheus_client calls it."""
        by = ["name", "track"]
        requests = CounterMetricFamily(
            "epaup_rx_requests", "Requests that have ended", labels=[*by, "outcome"]
        )
        tokens = CounterMetricFamily("epaup_rx_tokens", "Tokens of requests", labels=[*by, "kind"])
        duration = HistogramMetricFamily(
            "epaup_rx_request_seconds", "From a good request's arrival to its end", labels=by
        )
        first_token = HistogramMetricFamily(
            "epaup_rx_first_token_seconds", "From a stream's request to its first event", labels=by
        )
        for labels, totals in sorted(self._totals.copy().items()):
            # Each is there from the start, so that a ratio of errors is 0 and not absent.
            for outcome in ("ok", "error", "rejected", "cancelled"):
                requests.add_metric([*labels, outcome], totals.outcomes[outcome])
            for kind in ("prompt", "completion"):
                tokens.add_metric([*labels, kind], totals.tokens[kind])
            totals.duration.add_to(duration, list(labels))
            totals.first_token.add_to(first_token, list(labels))
        return [requests, tokens, duration, first_token, *self._connection_metrics()]

    def _connection_metrics(self) -> list[Metric]:
        open_now = GaugeMetricFamily(
            "epaup_rx_connections", "Open connections to the front", len(self._connections)
        )
        closed = CounterMetricFamily(
            "epaup_rx_connections_closed", "Connections that the front closed", labels=["reason"]
        )
        for reason, count in self._connections.closed.items():
            closed.add_metric([reason], count)
        return [open_now, closed]

    def _record(self, measure: Measure) -> None:
        key = (measure.name, measure.track)
        totals = self._totals.get(key) or self._totals.setdefault(key, _Totals())
        totals.outcomes[measure.outcome] += 1
        totals.tokens.update(measure.tokens)
        if measure.outcome == "ok":
            totals.duration.observe(time.perf_counter() - measure.began)
        if measure.first_token_seconds is not None:
            totals.first_token.observe(measure.first_token_seconds)


def visible_to(caller: Caller, page: bytes) -> bytes:
    """A key that is limited to some names sees their series, and no others."""
    if caller.sees_all:
        return page
    lines = []
    for line in page.splitlines(keepends=True):
        label = _NAME_LABEL.search(line)
        if line.startswith(b"#") or (label and caller.may_use(label[1].decode())):
            lines.append(line)
    return b"".join(lines)


def _outcome(status: int) -> str:
    if status >= 500:
        return "error"
    if status >= 400:
        return "rejected"
    return "ok"


def ask_for_usage(request: ModelRequest) -> ModelRequest:
    """A stream tells its usage only if asked. Gives the same request if it needs no change."""
    if request.path not in _ROUTES_THAT_MUST_BE_ASKED or request.get("stream") is not True:
        return request
    options = request.get("stream_options") or {}
    if not isinstance(options, dict) or options.get("include_usage"):
        return request
    # Without include_usage, vLLM ignores the client's continuous_usage_stats too.
    options.pop("continuous_usage_stats", None)
    return request.with_fields(stream_options={**options, "include_usage": True})


def without_usage_event(chunk: bytes) -> bytes:
    """That event has no choices, which would break a client that did not ask for it."""
    return _USAGE_EVENT.sub(b"", chunk)


def tokens_in(chunk: bytes) -> dict[str, int]:
    """The prompt's and the completion's tokens so far, where the chunk tells them."""
    tokens: dict[str, int] = {}
    for usage in _USAGE.finditer(chunk):
        for word, count in _COUNT.findall(chunk, usage.end(), usage.end() + _LONGEST_USAGE):
            kind = _KINDS[word]
            tokens[kind] = max(tokens.get(kind, 0), int(count))
    return tokens
