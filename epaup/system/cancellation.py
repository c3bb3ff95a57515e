"""Stopping work from another thread, even while it waits."""

import contextlib
import threading
from collections.abc import Callable, Iterator


class CancelledError(Exception):
    """The work was stopped on purpose. What it had done so far is kept."""


class Cancellation:
    """A request to stop, which any thread may make. It cannot be taken back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_cancelled = False
        self._interrupts: list[Callable[[], object]] = []

    @property
    def is_cancelled(self) -> bool:
        return self._is_cancelled

    def cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            interrupts = list(self._interrupts)
        for interrupt in interrupts:
            interrupt()

    def check(self) -> None:
        """Raise CancelledError if the work should stop."""
        if self._is_cancelled:
            raise CancelledError

    @contextlib.contextmanager
    def interrupting(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Around a wait: `cancel` calls `interrupt`, which must end that wait and not block.

        Whatever the wait then raises is replaced by CancelledError.
        """
        with self._lock:
            self._interrupts.append(interrupt)
        try:
            if self._is_cancelled:
                interrupt()
                raise CancelledError
            yield
        except Exception:
            if self._is_cancelled:
                raise CancelledError from None
            raise
        finally:
            with self._lock:
                self._interrupts.remove(interrupt)
