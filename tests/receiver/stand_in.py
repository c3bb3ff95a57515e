"""An engine that computes nothing, and checks each call that it gets."""

import threading
from dataclasses import dataclass

from epaup.errors import RefusedError, UnavailableError
from epaup_rx.engines.protocol import StoredRelease


@dataclass(eq=False)
class Held:
    release: StoredRelease
    probed: bool = False
    detail: str = "stand-in"

    @property
    def engine_name(self):
        return f"engine/{self.release.label}"


class StandInEngine:
    def __init__(self):
        self.held, self.calls, self.faults = set(), [], []
        self.refuses, self.fails_probe, self.is_down, self.most = set(), set(), False, 0
        self.errors = {}
        """For a label, what its next load raises."""
        self._gates = {}

    def stall(self, label):
        """Make a release's load wait until the event that this gives is set."""
        self._gates[label] = threading.Event()
        return self._gates[label]

    def labels(self):
        return {held.release.label for held in list(self.held)}

    def embedding(self):
        return None

    def load(self, release):
        self._note("load", release)
        if release.label in self._gates:
            assert self._gates[release.label].wait(60)
        if release.label in self.errors:
            raise self.errors.pop(release.label)
        if release.version in self.refuses:
            raise RefusedError("the rank is too high")
        self.held.add(held := Held(release))
        self.most = max(self.most, len(self.held))
        return held

    def probe(self, held):
        self._note("probe", held.release)
        if held.release.version in self.fails_probe:
            raise RefusedError("it answers nonsense")
        held.probed = True

    def unload(self, held):
        self._note("unload", held.release)
        self.held.remove(held)

    def lost(self, loaded):
        self._note()
        return [held for held in loaded if held not in self.held]

    def close(self):
        assert not self.faults

    def _note(self, call=None, release=None):
        if self.is_down:
            raise UnavailableError("the engine is down")
        if release:
            self.calls.append(f"{call} {release.label}")
        self.faults += [held for held in list(self.held) if self._lacks_folder(held)]

    def _lacks_folder(self, held):
        return not held.release.path.is_dir() and held in self.held
