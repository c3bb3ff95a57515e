"""The part of coding a delta that depends only on its source, done between steps."""

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from epaup.codec import by_exponent
from epaup.codec.buffers import Buffers
from epaup.codec.by_exponent import Order
from epaup.codec.frames import WORD_BYTES, kept_spans, read_spans
from epaup.errors import CorruptError
from epaup.formats.release import PlacedFrame, Release, place_frames
from epaup.limits import MIB
from epaup.system.threads import join_threads, start_thread
from epaup_proto.v1.release_pb2 import Frame

MOST_BYTES = 512 * MIB
"""Of memory, at two bytes a value. The frames past that are sorted when they are coded."""
_NAMES = 2
_PAUSE_SECONDS = 0.1  # The rest of the step comes first.
_KEPT_SECONDS = 1800


class Orders:
    """One release's words, sorted by exponent, for the delta that will follow it.

    A frame that is not found here gives the same bytes, but takes about twice as long.

    Threads: one thread calls `prepare`. Any may call `find` meanwhile.
    """

    def __init__(
        self,
        release: Release,
        files: Mapping[str, Path | bytes | memoryview],
        *,
        for_decoding: bool = False,
    ) -> None:
        self.release = release
        self._files = files
        self._for_decoding = for_decoding
        self._orders: dict[Hashable, Order] = {}

    def prepare(self, stop: Callable[[], bool] = lambda: False) -> None:
        """Sort each frame, since the next step will be cut as this one was."""
        recipes = [recipe for recipe in self.release.record.recipes if not recipe.embedding]
        buffers, room = Buffers(), MOST_BYTES
        for place in place_frames(self.release, recipes[0]) if recipes else ():
            frame = place.frame
            # With no payload, it was frozen or only repeats.
            if frame.coding not in WORD_BYTES or not frame.coded_size:
                continue
            if room <= 0 or stop():
                return
            try:
                order = self._sort(place, buffers)
            except CorruptError:
                return  # The release has been deleted since.
            self._orders[_key(place.file.name, place.offset, frame)] = order
            room -= order.places.nbytes

    def find(self, file: str, frame: Frame) -> Order | None:
        """For a frame of a delta from this release."""
        if len(frame.reference) != 1:
            return None
        return self._orders.get(_key(file, frame.reference[0].offset, frame))

    def _sort(self, place: PlacedFrame, buffers: Buffers) -> Order:
        kept = kept_spans(place.frame.size, place.frame.repeats)
        spans = [(place.offset + start, size) for start, size in kept]
        space = buffers.take("piece", sum(size for _, size in spans))
        data = read_spans(self._files[place.file.name], spans, space)
        words = data.view(f"<u{WORD_BYTES[place.frame.coding]}")
        if self._for_decoding:
            return by_exponent.sort(words, buffers).inverted()
        return by_exponent.sort(words)


class PreparedOrders:
    """Those of the last few names to have taken a step, each sorted on a thread. Thread-safe."""

    def __init__(self, *, for_decoding: bool) -> None:
        self._for_decoding = for_decoding
        self._by_name: dict[str, _Preparing] = {}
        self._lock = threading.Lock()

    def prepare(self, release: Release, files: Mapping[str, Path | bytes | memoryview]) -> None:
        preparing = _Preparing(Orders(release, files, for_decoding=self._for_decoding))
        with self._lock:
            self._stop(release.name)
            if len(self._by_name) == _NAMES:
                self._stop(next(iter(self._by_name)))
            self._by_name[release.name] = preparing
            preparing.thread = start_thread(lambda: self._run(preparing), "epaup-orders")

    def take(self, name: str, release: str) -> Orders | None:
        """As far as they have got, if they are of the release with this digest."""
        with self._lock:
            preparing = self._stop(name)
        return (
            preparing.orders if preparing and preparing.orders.release.digest == release else None
        )

    def close(self) -> None:
        with self._lock:
            stopped = [self._stop(name) for name in list(self._by_name)]
        join_threads([each.thread for each in stopped if each and each.thread])

    def _stop(self, name: str) -> "_Preparing | None":
        preparing = self._by_name.pop(name, None)
        if preparing:
            preparing.stop.set()
        return preparing

    def _run(self, preparing: "_Preparing") -> None:
        name = preparing.orders.release.name
        if not preparing.stop.wait(_PAUSE_SECONDS):
            preparing.orders.prepare(preparing.stop.is_set)
        preparing.stop.wait(_KEPT_SECONDS)
        with self._lock:
            if self._by_name.get(name) is preparing:
                self._stop(name)


@dataclass
class _Preparing:
    orders: Orders
    stop: threading.Event = field(default_factory=threading.Event)
    thread: threading.Thread | None = None


def _key(file: str, offset: int, frame: Frame) -> Hashable:
    return file, offset, frame.coding, *kept_spans(frame.size, frame.repeats)
