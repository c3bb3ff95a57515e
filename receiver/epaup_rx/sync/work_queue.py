"""Which names need attention, and when. A name goes to one worker at a time."""

import threading
import time


class WorkQueue:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[str, float] = {}
        self._taken: set[str] = set()
        self._closed = False

    def add(self, name: str, delay: float = 0) -> None:
        with self._changed:
            when = time.monotonic() + delay
            self._due[name] = min(when, self._due.get(name, when))
            self._changed.notify()

    def take(self) -> str | None:
        """Wait for a name that is due. None once the agenda is closed."""
        with self._changed:
            while not self._closed:
                now, soonest = time.monotonic(), None
                for name, when in self._due.items():
                    if name in self._taken:
                        continue
                    if when <= now:
                        del self._due[name]
                        self._taken.add(name)
                        self._changed.notify()  # Another may be due, with no one waiting for it.
                        return name
                    soonest = min(when, soonest or when)
                self._changed.wait(soonest and soonest - now)
            return None

    def done(self, name: str) -> None:
        with self._changed:
            self._taken.discard(name)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
