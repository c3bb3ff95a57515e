"""Random events in a real fleet. After each, what it does is compared with the model."""

import copy
import shutil
import time
from collections import Counter
from random import Random

import pytest

from epaup.errors import CorruptError, NotFoundError, RefusedError, TrustError, WaitError
from tests.fleet import eventually
from tests.histories.model import Name, Version
from tests.histories.world import KEEP, OTHER_BASE, content_of
from tests.synthetic import BASE

NAMES = ("a", "b")
OWNER = "owner"
WEIGHTS = {
    "publish": 30,
    "publish_and_wait": 15,
    "publish_canary": 8,
    "promote": 4,
    "rollback": 10,
    "retire": 2,
    "delete": 2,
    "miss_a_rollback": 3,
    "miss_a_deletion": 2,
    "withdraw_on_a_full_disk": 2,
    "publish_for_either_base": 8,
    "hold": 2,
    "pin": 3,
    "collect": 5,
    "revoke": 2,
    "lose_a_blob": 2,
    "restart_receiver": 3,
    "replace_receiver": 5,
    "drop_link": 2,
    "mend_links": 3,
    "restart_transmitter": 1,
    "back_up": 2,
    "restore": 1,
}
_PATIENCE_SECONDS = 30
_BLOBS_ON_A_ROUTE = 10


class History:
    def __init__(self, world, seed):
        self.world = world
        self.random = Random(seed)
        self.names = {name: Name(name) for name in NAMES}
        self.mixed = {}
        """For each base, what it serves as the name that both are published under."""
        self.held = None
        self.revoked = set()
        self.meanings = {}
        """What each version number has ever stood for. It outlives a restore."""
        self.damaged = set()
        self.log = []
        self.counts = Counter()
        self._backup = None

    def step(self, event=None):
        event = event or self.random.choices(list(WEIGHTS), list(WEIGHTS.values()))[0]
        name = self.names[self.random.choice(NAMES)]
        self.log.append(f"{event} {name.name}")
        self.counts[event] += 1
        try:
            getattr(self, event)(name)
            self.check()
        except BaseException as error:
            error.add_note("after:\n  " + "\n  ".join(self.log[-25:]))
            raise

    def check(self):
        """Each receiver that can hear comes to serve what the model says, with the right bytes."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (faults := list(self._faults())) and time.monotonic() < deadline:
            time.sleep(0.005)
        assert not faults, "\n".join([*faults, self.world.fleet.tx("status", "--all").stdout])
        for name in self.names.values():
            engines = [machine for machine in self._followers() if machine.base]
            name.ran.update(self._expected(name, machine) for machine in engines)

    def publish(self, name, *, wait=False, share=None, is_good=None):
        key, publisher = self._someone()
        is_good = self.random.random() < 0.75 if is_good is None else is_good
        folder = self.world.next_adapter(name.name, is_good)
        all_hear = len(self.world.linked) == len(self.world.machines)
        failure = None
        try:
            publisher.publish(folder, name.name, canary=share, wait=wait and all_hear)
        except (RefusedError, WaitError) as error:
            failure = error
        version = self._newest(name, content_of(folder), is_good, key, is_canary=bool(share))
        if share:
            name.canary, name.share = version, share
        else:
            name.make_stable(version)
        if wait and all_hear:
            self._check_wait(name, version, failure)
        return folder

    def publish_and_wait(self, name):
        self.publish(name, wait=True)

    def publish_canary(self, name):
        if name.stable and name.stable.is_good:
            self.publish(name, wait=True, share=self.random.choice([0.1, 0.5, 0.9]))

    def promote(self, name):
        if name.canary:
            _, publisher = self._someone()
            publisher.promote(name.name)
            name.make_stable(name.canary)

    def rollback(self, name):
        _, publisher = self._someone()
        target = name.stable if name.canary else name.last_that_ran(self.revoked)
        if target is None or target.key in self.revoked:
            return
        try:
            reached = publisher.rollback(name.name).version
        except NotFoundError:
            assert target not in self._promised(name), f"{target} was collected"
            return
        if target not in self._promised(name):
            kept = {version.version for version in publisher.versions(name.name)}
            collected = {old for old in name.earlier if old.number not in kept}
            target = name.last_that_ran(self.revoked, without=collected)
        assert reached == target.number
        name.roll_back_to(target)
        self.log[-1] += f" to {target.number}"

    def retire(self, name):
        if name.stable:
            _, publisher = self._someone()
            publisher.retire(name.name)
            name.retire()

    def delete(self, name):
        if name.stable:
            for version in name.pinned:
                self.world.owner.unpin(f"{name.name}@{version.number}")
            self.world.owner.delete(name.name)
            name.delete()
            self._backup = None  # The model does not follow a deletion that a restore forgets.

    def miss_a_rollback(self, name, undo=None):
        """The next head that one machine hears names a version that it cannot run."""
        self.publish(name, is_good=True)
        self.check()
        self.drop_link(name)
        (undo or self.rollback)(name)
        self.check()
        self.publish(name, is_good=False)
        self.mend_links(name)

    def miss_a_deletion(self, name):
        self.miss_a_rollback(name, self.delete)

    def withdraw_on_a_full_disk(self, name):
        machine, filler = self.world.cramped, self.world.filler
        if filler is None or not machine.cable.is_plugged:
            return
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(17 << 20))
        self.random.choice([self.rollback, self.delete])(name)
        eventually(lambda: not list(self._forbidden_answers(machine, name)))
        machine.receiver.close()
        machine.cable.unplug()
        machine.start()
        assert not list(self._forbidden_answers(machine, name))
        filler.unlink()
        machine.cable.is_plugged = True

    def publish_for_either_base(self, _):
        base = self.random.choice([BASE, OTHER_BASE])
        folder = self.world.next_adapter("mixed", True, base)
        self.mixed[base] = self.world.owner.publish(folder, "mixed").version, content_of(folder)
        self._backup = None

    def hold(self, name):
        if name.stable and name.stable.is_good and name.stable.key == OWNER:
            self.held = name.name, name.stable
            self.world.hold(f"{name.name}@{name.stable.number}")
            self._backup = None

    def pin(self, name):
        if len(name.pinned) >= 2:
            oldest = min(name.pinned, key=lambda version: version.number)
            self.world.owner.unpin(f"{name.name}@{oldest.number}")
            name.pinned.remove(oldest)
        elif name.stable and name.stable.key == OWNER:
            self.world.owner.pin(f"{name.name}@{name.stable.number}")
            name.pinned.add(name.stable)

    def collect(self, name):
        """All that is promised can still be fetched from nothing, and little else is kept."""
        self.world.admin.gc(grace=0)
        for version in self._promised(name):
            assert self.world.pull_from_nothing(f"{name.name}@{version.number}") == version.content
        for version in name.pinned - set(name.withdrawn):
            if name.stable and version.is_good:
                found = self.world.steady[0].serves(f"{name.name}@{version.number}")
                assert found == (version.number, version.content)
        # The recent versions mostly share their routes. A pin or a cut-off receiver has its own.
        unplugged = len(self.world.machines) - len(self.world.linked)
        routes = KEEP + len(name.pinned) + unplugged + bool(self.held)
        assert len(self.world.blobs(name.name)) <= routes * _BLOBS_ON_A_ROUTE

    def revoke(self, _):
        guest = self.world.guest_label
        self.world.admin.revoke_key(guest, resign=False)
        self.revoked.add(guest)
        self.world.enrol_guest()
        self._backup = None  # The model does not follow keys that a restore forgets.
        for name in self.names.values():
            if name.stable and name.stable.key == guest:
                fallback = name.fallback(self.revoked - {guest})
                if name.stable not in name.ran and fallback and fallback.key != guest:
                    name.roll_back_to(fallback)
                else:
                    name.retire()
            elif name.canary and name.canary.key == guest:
                name.canary = None

    def lose_a_blob(self, name):
        """A backup tells of it, and publishing the same adapter again mends it."""
        before = self.world.blobs(name.name)
        folder = self.publish(name, is_good=True)
        self.check()
        for blob in self.world.blobs(name.name) - before:
            if self.random.random() < 0.5:
                blob.unlink()
            else:
                blob.write_bytes(bytes(blob.stat().st_size))
        self.damaged.add(name.stable)
        with pytest.raises(CorruptError):
            self.world.admin.backup(self.world.folder / "failed-backup")
        published = self.world.owner.publish(folder, name.name)
        if published.version != name.stable.number:
            name.make_stable(self._newest(name, content_of(folder), True, OWNER))
        assert self.world.pull_from_nothing(name.name) == content_of(folder)

    def restart_receiver(self, _, *, keep_store=True):
        machine = self.random.choice(self.world.linked)
        machine.receiver.close()
        if not keep_store:
            shutil.rmtree(machine.store)
        machine.start()
        self.log[-1] += f" ({machine.label})"
        eventually(lambda: machine.receiver.ready)
        # Once it is ready it takes requests, so it must not need any longer.
        assert not list(self._wrong_answers(machine))

    def replace_receiver(self, name):
        self.restart_receiver(name, keep_store=False)

    def drop_link(self, _):
        self.random.choice(self.world.machines[len(self.world.steady) :]).cable.unplug()

    def mend_links(self, _):
        for machine in self.world.machines:
            machine.cable.is_plugged = True

    def restart_transmitter(self, name):
        """A publish that comes at once still waits for the receivers that were there."""
        self.random.choice([self.world.fleet.server.stop, self.world.fleet.server.kill])()
        self.world.fleet.serve()
        self.publish(name, wait=True)

    def back_up(self, _):
        folder = self.world.folder / "backup"
        shutil.rmtree(folder, ignore_errors=True)
        self._backup = None
        try:
            self._backup = self.world.admin.backup(folder), copy.deepcopy(self.names)
        except CorruptError:
            assert any(name.stable in self.damaged for name in self.names.values())

    def restore(self, name):
        if self._backup is None:
            return
        self.mend_links(name)
        self.check()
        folder, names = self._backup
        self.world.restore(folder)
        self.names, self._backup = names, None
        if self.random.random() < 0.5:
            self.log[-1] += ", and publish before recover"
            try:
                self.publish(self.names[name.name], is_good=True)
            except TrustError as error:
                assert "recover" in error.hint
        eventually(self._all_have_reported)
        self.world.admin.recover()

    def _someone(self):
        if self.random.random() < 0.3:
            return self.world.guest_label, self.world.guest
        return OWNER, self.world.owner

    def _newest(self, name, content, is_good, key, is_canary=False):
        [head] = self.world.owner.list(name.name)
        number = head.canary_version if is_canary else head.version
        self.log[-1] += f" @{number} by {key}{'' if is_good else ', bad'}"
        assert self.meanings.setdefault((name.name, number), content) == content
        digest = self.world.digest_of(name.name, is_canary)
        return Version(number, content, digest, is_good, key)

    def _check_wait(self, name, version, failure):
        """It returned only if the version runs wherever it was assigned, and at least somewhere."""
        chosen = [m for m in self._followers() if name.assigned(m.receiver.id) == version]
        if not chosen:
            assert isinstance(failure, WaitError)
        elif not version.is_good and any(machine.base for machine in chosen):
            assert isinstance(failure, RefusedError)
        else:
            assert failure is None
            for machine in chosen:
                assert machine.serves(name.name) == (version.number, version.content)

    def _promised(self, name):
        """The versions that collection must keep."""
        kept = {name.stable, name.canary, *name.pinned}
        if name.stable and not name.stable.is_good:
            kept.add(name.fallback(self.revoked))
        kept -= set(name.withdrawn)
        return {version for version in kept if version and version.key not in self.revoked}

    def _followers(self):
        """Those that can hear of the names that are not `mixed`."""
        return [machine for machine in self.world.linked if machine.base != OTHER_BASE]

    def _expected(self, name, machine):
        return name.served(machine.receiver.id, self.revoked, bool(machine.base))

    def _wrong_answers(self, machine):
        expected = {"mixed": self.mixed.get(machine.base)}
        for name in self.names.values() if machine.base != OTHER_BASE else ():
            version = self._expected(name, machine)
            expected[name.name] = (version.number, version.content) if version else None
            yield from self._forbidden_answers(machine, name)
        for name, answer in expected.items():
            if (found := machine.serves(name)) != answer:
                yield f"{machine.label} serves {found} as {name}, not {answer}"

    def _forbidden_answers(self, machine, name):
        withdrawn = {(version.number, version.content) for version in name.withdrawn}
        for wanted in (name.name, *(f"{name.name}@{old.number}" for old in name.withdrawn[-2:])):
            if machine.serves(wanted) in withdrawn:
                yield f"{machine.label} serves a withdrawn version as {wanted}"
        if machine.contents() & {version.content for version in name.deleted}:
            yield f"{machine.label} holds deleted weights of {name.name}"

    def _faults(self):
        for machine in self.world.linked:
            yield from self._wrong_answers(machine)
        if self.held:
            name, version = self.names[self.held[0]], self.held[1]
            answer = self.world.held.serves(name.name)
            if name.stable is None or version in name.withdrawn:
                if answer:
                    yield f"the held machine serves {answer}, which has ended"
            elif version not in name.retired and answer != (version.number, version.content):
                yield f"the held machine serves {answer}, not {version.number}"
        linked = {
            machine.receiver.id for machine in self._followers() if not machine.options.get("disk")
        }
        for status in self.world.owner.status():
            settled = {
                receiver.id
                for receiver in status.receivers
                if receiver.connected
                and receiver.state in ("live", "refused", "retired")
                and status.sequence in (receiver.sequence, None)
            }
            if status.name in NAMES and linked - settled:
                yield f"{linked - settled} have not reported on {status.name}"

    def _all_have_reported(self):
        statuses = self.world.owner.status()
        everyone = {machine.receiver.id for machine in self._followers()}
        return all(
            everyone <= {r.id for r in status.receivers if r.connected and r.state != "waiting"}
            for status in statuses
            if status.name in NAMES
        )
