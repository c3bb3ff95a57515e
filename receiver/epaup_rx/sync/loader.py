"""The only threads that load, probe and unload. They do what the lease table asks."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from epaup.errors import EpaupError, explain
from epaup.system.threads import join_threads, start_thread
from epaup_rx.engines.protocol import Engine
from epaup_rx.slot import Slot, SlotState
from epaup_rx.slots import Slots

log = logging.getLogger("epaup.receiver")

_CONCURRENT_CALLS = 8
_SHORTEST_PAUSE_SECONDS = 0.02


class Loader:
    """An engine gets one call at a time, unless it says that it is `concurrent`."""

    def __init__(
        self,
        engine: Engine[Any],
        slots: Slots,
        check_seconds: float,
        has_restored: Callable[[], bool],
        after_check: Callable[[str, bool], None],
    ) -> None:
        """`has_restored` says whether all that the last run served has been loaded again.

        `after_check` is told the engine's fault, if any, and whether it has forgotten everything.
        """
        self._engine = engine
        self._slots = slots
        self._check_seconds = check_seconds
        self._has_restored = has_restored
        self._after_check = after_check
        self._has_checked = False
        self._is_hurried = threading.Event()
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        jobs = [self._call_and_check]
        if getattr(self._engine, "concurrent", False):
            jobs = [self._check_only, *[self._call_only] * _CONCURRENT_CALLS]
        self._threads = [start_thread(job, "epaup-loader") for job in jobs]

    def hurry(self) -> None:
        """Check soon, since a check is when a server's old folders are deleted."""
        self._is_hurried.set()

    def stop(self) -> None:
        self._stop.set()
        self._is_hurried.set()
        self._slots.close()
        join_threads(self._threads)

    def _call_and_check(self) -> None:
        while not self._stop.is_set():
            self._check()
            self._make_calls(until=time.monotonic() + self._pause())

    def _call_only(self) -> None:
        self._make_calls(until=float("inf"))

    def _check_only(self) -> None:
        while not self._stop.is_set():
            self._check()
            if not self._stop.wait(_SHORTEST_PAUSE_SECONDS):
                self._is_hurried.wait(self._pause() - _SHORTEST_PAUSE_SECONDS)
                self._is_hurried.clear()

    def _pause(self) -> float:
        return self._check_seconds if self._has_checked else _SHORTEST_PAUSE_SECONDS

    def _make_calls(self, until: float) -> None:
        while slot := self._slots.next_call(until):
            if slot.state is SlotState.LOADING:
                self._load(slot)
            else:
                self._slots.unload_ended(slot, succeeded=self._unload(slot, slot.loaded))

    def _load(self, slot: Slot) -> None:
        loaded = None
        try:
            loaded = self._engine.load(slot.release)
            self._engine.probe(loaded)
        except Exception as error:
            if not isinstance(error, EpaupError | OSError | MemoryError):
                log.exception("loading %s failed", slot.release.label)
            if loaded is not None and self._unload(slot, loaded):
                loaded = None
            # A copy, since the error's traceback would keep the failed load's memory in use.
            failure = explain(error)
            self._slots.load_failed(slot, type(failure)(failure.message, failure.hint), loaded)
        else:
            self._slots.load_succeeded(slot, loaded)

    def _unload(self, slot: Slot, loaded: object) -> bool:
        try:
            self._engine.unload(loaded)
        except Exception as error:
            log.info("%s stays loaded for now: %s", slot.release.label, explain(error).message)
            return False
        return True

    def _check(self) -> None:
        """Notice an engine that is down, or has restarted."""
        # A check unloads what the last run left in the engine, so what is live is adopted first.
        if not self._has_checked and not self._has_restored():
            return
        self._has_checked = True
        handles = self._slots.handles()
        try:
            lost = self._engine.lost(handles)
        except Exception as error:
            self._after_check(explain(error).line, False)
        else:
            self._slots.load_again(lost)
            self._after_check("", 0 < len(handles) == len(lost))
