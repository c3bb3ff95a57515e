"""A real transmitter, and receivers behind links that can be cut."""

import contextlib
import json
import shutil
import socket
import threading
from types import SimpleNamespace

import pytest

from epaup.errors import BaseMismatchError, NotFoundError, RefusedError
from epaup.names import digest_of
from epaup_proto.v1.trust_pb2 import Head
from epaup_rx import Receiver
from epaup_tx import Admin, Publisher
from epaup_tx.fleet.home import Home
from epaup_tx.keys import make_publisher_key
from tests.fleet import Fleet, small_disk
from tests.synthetic import BASE, WEIGHTS, Training, square, weights_of

KEEP = 3
OTHER_BASE = "example/other"
_SMALL_STORE = "170kB"  # For two of the three names.
_REFUSED_ALPHA = 13


def content_of(folder):
    return digest_of(weights_of(folder))


class PickyEngine:
    """A stand-in that runs nothing, and refuses the adapters that are marked as bad."""

    def __init__(self, base):
        self._base = base

    def check_base(self, base):
        if base.name != self._base:
            raise BaseMismatchError(f"it was trained on {base.name}")

    def load(self, release):
        self.check_base(release.base)
        config = json.loads((release.path / "adapter_config.json").read_text())
        if config["lora_alpha"] == _REFUSED_ALPHA:
            raise RefusedError("this adapter is marked as bad", "publish a good one")
        return SimpleNamespace(engine_name="", detail="", content=content_of(release.path))

    def lost(self, loaded):
        return []

    def _do_nothing(self, *arguments):
        pass

    embedding = probe = unload = close = _do_nothing


class Cable:
    """Relays connections from a port of its own, while it is plugged in."""

    def __init__(self, address):
        host, port = address.split(":")
        self.is_plugged = True
        self._target = host, int(port)
        self._open = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def unplug(self):
        self.is_plugged = False
        for end in list(self._open):
            _shut(end)

    def close(self):
        self.unplug()
        _shut(self._listener)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=(near,), daemon=True).start()

    def _relay(self, near):
        with contextlib.suppress(OSError), near, socket.create_connection(self._target) as far:
            self._open.add(near)
            if self.is_plugged:
                back = threading.Thread(target=_pump, args=(far, near), daemon=True)
                back.start()
                _pump(near, far)
                back.join()
        self._open.discard(near)


def _pump(source, target):
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            target.sendall(data)
    _shut(source)
    _shut(target)


def _shut(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


class Machine:
    """With no `base`, it has no engine."""

    def __init__(self, world, label, base=BASE, **options):
        self.label = label
        self.base = base
        self.options = options
        self.store = world.folder / label / "store"
        self.cable = Cable(world.fleet.address)
        self._invite = world.admin.invite(address=self.cable.address).invite
        self.start()

    def start(self):
        self.receiver = Receiver(
            engine=self.base and PickyEngine(self.base),
            store=self.store,
            home=self.store.with_name("home"),
            invite=self._invite,
            label=self.label,
            grace=0,
            **self.options,
        )

    def serves(self, wanted):
        """The version and the content that a request gets, or None."""
        try:
            with self.receiver.use(wanted, 0, 5) as lease:
                return lease.version, lease.loaded.content if self.base else content_of(lease.path)
        except NotFoundError:
            return None

    def contents(self):
        """Of every release on its disk."""
        found = set()
        with contextlib.suppress(FileNotFoundError):
            found.update(content_of(file.parent) for file in self.store.rglob(WEIGHTS))
        return found


class World(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.fleet = self.enter_context(Fleet(folder, "--keep", KEEP))
        self.guests = 0
        self._trainings = {}
        self._open_clients()
        self.callback(self._close_clients)
        self.enrol_guest()
        self.filler = None
        """A file that fills the disk of the machine `cramped`, where one can be mounted."""
        with contextlib.suppress(pytest.skip.Exception):
            self.filler = self.enter_context(small_disk(folder / "cramped"))
        self.steady = [Machine(self, "steady"), Machine(self, "other", OTHER_BASE, follow="mixed")]
        """These are never cut off, so each base has an engine that runs every good version."""
        self.cramped = Machine(self, "cramped")
        self.machines = [
            *self.steady,
            self.cramped,
            Machine(self, "cache", max_loaded=2, disk=_SMALL_STORE),
            Machine(self, "engineless", None, follow=["a", "b"]),
        ]
        self.held = None
        """A machine that stays at one version, and for which no one waits."""
        self.callback(self._stop_machines)

    def hold(self, wanted):
        if self.held:
            self.held.receiver.close()
            self.held.cable.close()
        self.held = Machine(self, "held", follow=wanted)

    @property
    def linked(self):
        return [machine for machine in self.machines if machine.cable.is_plugged]

    def enrol_guest(self):
        """A second trainer, with a home and a key of its own."""
        self.guests += 1
        self.guest_label = f"guest-{self.guests}"
        key = self.folder / "keys" / f"{self.guest_label}.pem"
        self.admin.enrol(make_publisher_key(key)[1], "*", self.guest_label)
        invite = self.admin.invite("publish", address=self.fleet.address).invite
        self.guest = self.enter_context(Publisher(self.folder / "guest", invite, key))

    def next_adapter(self, name, is_good, base=BASE):
        training = self._trainings.setdefault(name, Training(square(2, 64), seed=ord(name[0])))
        folder = training.step(1e-3).save(self.folder / "adapters" / name, base)
        if not is_good:
            config = folder / "adapter_config.json"
            fields = json.loads(config.read_text()) | {"lora_alpha": _REFUSED_ALPHA}
            config.write_text(json.dumps(fields))
        return folder

    def blobs(self, name):
        return set((self.fleet.home / "transmitter" / "blobs" / name).glob("[0-9a-f]*"))

    def digest_of(self, name, is_canary):
        """The canary's is not in status, so it is read from the signed head."""
        with contextlib.closing(Home(self.fleet.home).open_repository()) as repository:
            head = Head.FromString(repository.state([name]).heads[0].head.payload)
        return (head.canary if is_canary else head.stable).release

    def pull_from_nothing(self, wanted):
        store = self.folder / "pulled"
        shutil.rmtree(store, ignore_errors=True)
        return content_of(self.owner.fetch(wanted, store))

    def restore(self, backup):
        """As the manual says: stop the server, and replace its folder with the backup's."""
        self._close_clients()
        self.fleet.server.stop()
        shutil.rmtree(self.fleet.home / "transmitter")
        shutil.copytree(backup / "transmitter", self.fleet.home / "transmitter")
        self.fleet.serve()
        self._open_clients()

    def _open_clients(self):
        self.admin = Admin(self.fleet.home)
        self.owner = Publisher(self.fleet.home)

    def _close_clients(self):
        self.admin.close()
        self.owner.close()

    def _stop_machines(self):
        for machine in filter(None, [*self.machines, self.held]):
            machine.receiver.close()
            machine.cable.close()
