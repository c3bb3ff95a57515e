"""A publisher of tiny training steps, and receivers that only report."""

import contextlib
import itertools
from pathlib import Path

from epaup.formats.release import blob_id, route_recipe
from epaup.system.home import find_home
from epaup_proto.v1 import transmitter_pb2 as pb
from epaup_proto.v1.release_pb2 import Record
from epaup_proto.v1.trust_pb2 import Head
from epaup_tx import Admin, Publisher
from epaup_tx.fleet.home import Home
from epaup_tx.keys import make_publisher_key
from epaup_tx.storage import presence
from tests.synthetic import Training, square, weights_of


class Trainer(Publisher):
    def __init__(self, folder, seed=0, layers=2, width=256, **options):
        super().__init__(**options)
        self.folder = Path(folder)
        self.contents = {}
        self._trainings = (
            Training(square(layers, width), seed=n) for n in itertools.count(1000 * seed)
        )
        self._training = next(self._trainings)

    def step(self, name="a", *, rate=1e-5, whole=False, **options):
        """A small step, which travels as a delta. With `whole`, an unrelated adapter."""
        if whole:
            self._training = next(self._trainings)
        published = self.publish(self._training.step(rate).save(self.folder), name, **options)
        self.contents[published.version] = weights_of(self.folder)
        return published

    def again(self, name="a", **options):
        return self.publish(self.folder, name, **options)

    def head(self, name="a"):
        return self.history(name, 1)[0]

    def kept(self, name="a"):
        return sorted(version.version for version in self.versions(name))


def enrol(folder, label="other"):
    """Gives the new key's file."""
    _, public = make_publisher_key(folder / f"{label}.pem")
    with Admin() as admin:
        admin.enrol(public, "*")
    return folder / f"{label}.pem"


def open_repository():
    return contextlib.closing(Home(find_home()).open_repository())


def pointer_of(repository, version, name="a"):
    _, vouching = repository.history(name, 1, version).heads
    head = Head.FromString(vouching.head.payload)
    return head.stable if head.stable.version == version else head.canary


def blob_path(version, name="a"):
    """The file with the last step of a version's route."""
    with open_repository() as repository:
        record = repository.record(name, pointer_of(repository, version, name).record)
        return repository.blobs.path(name, blob_id(route_recipe(Record.FromString(record))))


def report(*, runs=None, refuses=None, fetches=None, receiver="r", name="a", untested=False):
    """Record what a receiver says, with no server."""
    with open_repository() as repository:
        said = pb.NameReport(name=name, phase=pb.PHASE_LIVE, untested=untested)
        if runs:
            said.live.CopyFrom(pointer_of(repository, runs, name))
        if fetches:
            said.fetching.CopyFrom(pointer_of(repository, fetches, name))
        if refuses:
            said.phase = pb.PHASE_REFUSED
            said.sequence = refuses
        batch = presence.Batch()
        batch.report(receiver, pb.ReportRequest(reports=[said]))
        batch.write(repository.database)
