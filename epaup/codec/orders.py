"""The part of coding a delta that depends only on its source, done between steps."""

from collections.abc import Callable, Hashable, Mapping
from pathlib import Path

from epaup.codec import by_exponent
from epaup.codec.buffers import Buffers
from epaup.codec.by_exponent import Order
from epaup.codec.frames import WORD_BYTES, kept_spans, read_spans
from epaup.errors import CorruptError
from epaup.formats.release import PlacedFrame, Release, place_frames
from epaup.limits import MIB
from epaup_proto.v1.release_pb2 import Frame

MOST_BYTES = 512 * MIB
"""Of memory, at two bytes a value. The frames past that are sorted when they are coded."""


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


def _key(file: str, offset: int, frame: Frame) -> Hashable:
    return file, offset, frame.coding, *kept_spans(frame.size, frame.repeats)
