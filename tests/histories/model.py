"""What the manual promises of one name, with no I/O."""

import hashlib
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Version:
    number: int
    content: str
    digest: str
    is_good: bool
    key: str


@dataclass
class Name:
    name: str
    stable: Version | None = None
    canary: Version | None = None
    share: float = 0.0
    earlier: list[Version] = field(default_factory=list)
    """The versions that were stable before, oldest first, less those that were rolled back."""
    ran: set[Version] = field(default_factory=set)
    retired: set[Version] = field(default_factory=set)
    """Only a rollback brings these back. A refused publish does not."""
    pinned: set[Version] = field(default_factory=set)
    withdrawn: list[Version] = field(default_factory=list)
    """Rolled back or deleted. No request gets one, however it asks."""
    deleted: list[Version] = field(default_factory=list)

    def make_stable(self, version):
        if self.stable:
            self.earlier.append(self.stable)
        self.stable, self.canary = version, None

    def retire(self):
        self.make_stable(None)
        self.retired.update(self.earlier)

    def delete(self):
        gone = [*self.earlier, *self.withdrawn, *filter(None, [self.stable, self.canary])]
        self.deleted, self.withdrawn = gone, list(gone)
        self.stable, self.canary, self.earlier, self.pinned = None, None, [], set()

    def roll_back_to(self, version):
        undone = filter(None, [*self.earlier, self.stable, self.canary])
        self.withdrawn += [later for later in undone if later.number > version.number]
        self.retired.discard(version)
        self.earlier = [old for old in self.earlier if old.number < version.number]
        self.stable, self.canary = version, None

    def last_that_ran(self, revoked, without=frozenset()):
        """Of the versions before the stable one."""
        ran = self.ran - without
        good = [old for old in self.earlier if old in ran and old.key not in revoked]
        return good[-1] if good else None

    def fallback(self, revoked):
        last = self.last_that_ran(revoked)
        return None if last in self.retired else last

    def assigned(self, receiver_id):
        if self.canary:
            text = f"{self.name} {self.canary.digest} {receiver_id}"
            if int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) < self.share * 2**64:
                return self.canary
        return self.stable

    def served(self, receiver_id, revoked, has_engine):
        """What a receiver that has heard the newest head must answer with."""
        if self.stable is None:
            return None
        for version in (self.assigned(receiver_id), self.stable):
            if version.is_good or not has_engine:
                return version
        return self.fallback(revoked)
