"""A simulated transmitter and receivers in one process, for tests that need exact heads."""

import contextlib
import threading

from epaup.formats.release import blob_id
from epaup.status import phase_name
from epaup.store import Store
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.release_pb2 import Record
from epaup_rx import Receiver
from tests.fleet import eventually
from tests.simulator import NAME, Simulator, honest_chunks
from tests.synthetic import BASE, Training, square


class Stage(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.tx = Simulator(folder)
        self.callback(self.tx.close)
        self._releases = 0
        self._stalls = {}
        self.tx.chunks = self._chunks

    def release(self, version, base=BASE, layers=1, width=64):
        """A pointer to new weights, stored whole."""
        self._releases += 1
        training = Training(square(layers, width), seed=self._releases)
        saved = training.save(self.folder / f"saved-{self._releases}", base)
        return self.tx.add(saved, version, base=base)

    def offer(self, sequence, stable, name=NAME, **fields):
        self.tx.offer(self.tx.head(sequence, stable, name=name, **fields), name)

    def publish(self, version, name=NAME, **fields):
        pointer = self.release(version)
        self.offer(version, pointer, name, **fields)
        return pointer

    def receiver(self, store="store", **options):
        made = Receiver(invite=self.tx.invite, store=self.folder / store, **options)
        self.callback(made.close)
        return made

    def report(self, name=NAME):
        return self.tx.reports.get(name, pb.NameReport())

    def says(self, state, version=None, name=NAME):
        """Wait for a report of this state, with this version live."""

        def fitting():
            report = self.report(name)
            return phase_name(report) == state and version in (None, report.live.version) and report

        return eventually(fitting)

    def blob_of(self, pointer):
        return blob_id(Record.FromString(self.tx.records[pointer.record]).recipes[0])

    def stall(self, pointer):
        """Hold back a release's blob until the event that this gives is set."""
        gate = self._stalls[self.tx.blobs[self.blob_of(pointer)]] = threading.Event()
        self.callback(gate.set)
        return gate

    def _chunks(self, blob, offset):
        while blob in self._stalls and not self._stalls[blob].is_set():
            yield 0.01
        yield from honest_chunks(blob, offset)


def versions(receiver):
    return {name: release.version for name, release in receiver.live().items()}


def on_disk(receiver, name=NAME):
    return Store(receiver.store).held(name)
