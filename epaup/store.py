"""Verified releases on disk, and what has been accepted for each name.

format                        1
link                          why the transmitter cannot be reached, or nothing
keyring, identity             the newest keyring accepted; the secret behind the receiver's id
adapters/NAME/DIGEST/         a release, read-only
adapters/NAME/current         a symlink to the live one
state/NAME/                   the ledger, records by their digests, and the last report
staging/NAME/, derived/NAME/  fetches under way; engines' converted copies
"""

import contextlib
import hashlib
import logging
import secrets
import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from epaup.errors import ConflictError, CorruptError, InputError, TrustError
from epaup.formats.messages import M, parse
from epaup.formats.release import FORMAT, SIGNATURE_FILE, Release, check_format, open_release
from epaup.names import digest_of, is_digest, is_name
from epaup.system import disk
from epaup.trust.rules import (
    Anchor,
    TrustedHead,
    TrustedKeyring,
    accept_head,
    accept_keyring,
    newer_of,
    open_keyring,
    raise_floor,
)
from epaup_proto.v1.release_pb2 import File, Pointer
from epaup_proto.v1.trust_pb2 import Envelope, KeyringLine, Ledger, Run

log = logging.getLogger("epaup.store")

_Stamp = tuple[tuple[int, int, int], ...]
# The folders that this process has hashed, and how their files stood then.
_checked: dict[Path, _Stamp] = {}


def receiver_id(secret: bytes) -> str:
    return digest_of(secret)[:16]


class Store:
    """Work on one name must come from one thread at a time. Names are independent."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        if (found := disk.read_file(self.root / "format")) is not None:
            if not found.strip().isdigit():
                raise InputError(f"{root} is not an epaup store", "give an empty or new folder")
            check_format(f"the store {root}", int(found))

    def create(self) -> "Store":
        if not (self.root / "format").exists():
            disk.write_file(self.root / "format", b"%d\n" % FORMAT, mode=0o644)
        disk.make_folder(self.root / "state")
        return self

    @contextlib.contextmanager
    def owned(self, fleet: str, *, wait: bool = False) -> Iterator["Store"]:
        """Be the store's one owner, and clear away the last one's drafts."""
        self._keyring_of(fleet)
        self.create()
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(disk.lock(self.root, wait=wait))
            except BlockingIOError:
                raise ConflictError(
                    f"the store {self.root} belongs to another running receiver",
                    "give this one its own --store, or read that one's adapters/NAME/current",
                ) from None
            for folder in [self.root, *disk.listing(self.root / "state")]:
                disk.sweep(folder)
            yield self

    def secret(self) -> bytes:
        if (secret := disk.read_file(self.root / "identity")) is None:
            disk.write_file(self.root / "identity", secret := secrets.token_bytes(32))
        return secret

    def keyring(self) -> TrustedKeyring | None:
        line = _read(KeyringLine, self.root / "keyring").keyrings
        with contextlib.suppress(TrustError):  # Damaged: trust starts again from the invite.
            return open_keyring(*line) if line else None
        return None

    def accept_keyring(self, anchor: Anchor, offered: Sequence[Envelope]) -> TrustedKeyring:
        with disk.lock(self.root / "state"):
            held = self._keyring_of(anchor.fleet)
            keyring = accept_keyring(newer_of(held, anchor), offered)
            if keyring is not held:
                disk.write_file(self.root / "keyring", keyring.line.SerializeToString(), mode=0o644)
        return keyring

    def names(self) -> list[str]:
        return [folder.name for folder in disk.listing(self.root / "state") if is_name(folder.name)]

    def state(self, name: str) -> Path:
        return self.root / "state" / name

    def ledger(self, name: str) -> Ledger:
        return _read(Ledger, self.state(name) / "ledger")

    def accept_head(
        self, keyring: TrustedKeyring, name: str, envelope: Envelope, now: float | None
    ) -> TrustedHead:
        """Apply the trust rules, and remember the head before anything is done about it."""
        ledger = self.ledger(name)
        # Expiry blocks acceptance, and never stops what is serving.
        serving = envelope.payload == ledger.live.head.payload
        head = accept_head(keyring, name, envelope, ledger.floors, None if serving else now)
        if envelope not in ledger.floors:
            floors = raise_floor(ledger.floors, head)
            self._write(name, Ledger(floors=floors, live=ledger.live, previous=ledger.previous))
        return head

    def folder(self, name: str, digest: str) -> Path:
        return self.root / "adapters" / name / digest

    def staging(self, name: str) -> Path:
        return self.root / "staging" / name

    def derived(self, name: str, digest: str) -> Path:
        return self.root / "derived" / name / digest

    def held(self, name: str) -> set[str]:
        """The digests of the releases on disk."""
        return {p.name for p in disk.listing(self.root / "adapters" / name) if is_digest(p.name)}

    def release(self, name: str, pointer: Pointer) -> Release | None:
        """The stored record that a trusted pointer names."""
        encoded = disk.read_file(self.state(name) / pointer.record)
        with contextlib.suppress(CorruptError):
            return open_release(name, pointer, encoded) if encoded else None
        return None

    def is_intact(self, release: Release, *, afresh: bool = False) -> bool:
        """Whether the files are the signed ones. They are hashed again only if touched."""
        folder = self.folder(release.name, release.digest)
        try:
            stamp = _stamp(folder, release)
            if afresh or _checked.get(folder) != stamp:
                signed = {file.name for file in release.manifest.files} | {SIGNATURE_FILE}
                if _files_in(folder) - signed or not all(
                    _matches(folder, f) for f in release.manifest.files
                ):
                    return False
        except OSError as error:
            if error.errno not in disk.LOST:
                raise
            return False
        _checked[folder] = stamp
        return True

    def install(self, release: Release, staged: Path) -> None:
        """Move in a folder whose files the caller has just hashed."""
        (staged / SIGNATURE_FILE).write_bytes(release.record.model_signature)
        names = _files_in(staged)
        for name in names:
            (staged / name).chmod(0o444)
        folder = self.folder(release.name, release.digest)
        if folder.exists():
            # A repair. An engine may read this folder at any moment, so it is never absent.
            for name in _files_in(folder) - names:
                (folder / name).unlink()
            for name in names:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (staged / name).replace(folder / name)
            shutil.rmtree(staged)
        else:
            disk.make_folder(folder.parent)
            staged.rename(folder)
        _checked[folder] = _stamp(folder, release)

    def remember(self, release: Release) -> None:
        """Keep the record of a held release, and the model.sig that came with it."""
        record = self.state(release.name) / release.pointer.record
        if disk.read_file(record) != release.encoded:
            disk.write_file(record, release.encoded, mode=0o644, durable=False)
        signature = self.folder(release.name, release.digest) / SIGNATURE_FILE
        if disk.read_file(signature) != release.record.model_signature:
            with disk.scratch_folder(record.parent) as scratch:
                disk.write_file(
                    scratch / SIGNATURE_FILE, release.record.model_signature, mode=0o444
                )
                (scratch / SIGNATURE_FILE).replace(signature)

    def set_live(self, head: TrustedHead, release: Release | None) -> None:
        """Flush a release to the disk, then point the ledger and `current` at it, or at nothing."""
        name = head.body.name
        ledger = self.ledger(name)
        live = Run(head=head.envelope, release=release.pointer) if release else Run()
        if release:
            folder = self.folder(name, release.digest)
            record = self.state(name) / release.pointer.record
            for path in [*folder.rglob("*"), folder, folder.parent, record]:
                disk.sync(path)
        if live != ledger.live:
            changed = ledger.live.release.release not in ("", live.release.release)
            # What ran before a retirement is kept only until the name is back.
            is_back = release is not None and not ledger.live.release.release
            previous = ledger.live if changed or is_back else ledger.previous
            self._write(name, Ledger(floors=ledger.floors, live=live, previous=previous))
        self.point(name, release.digest if release else None)

    def point(self, name: str, digest: str | None) -> None:
        """Set or remove `current`. It is rebuilt from the ledger at each start."""
        current = self.root / "adapters" / name / "current"
        if digest is None:
            current.unlink(missing_ok=True)
            return
        if current.is_symlink() and current.readlink().name == digest:
            return  # So that a start on a full disk writes nothing.
        with disk.scratch_folder(self.state(name)) as scratch:
            (scratch / "current").symlink_to(digest)
            (scratch / "current").replace(current)

    def collect(self, name: str, keep: Collection[Pointer] = ()) -> bool:
        """Delete all releases but these, the live one and the one before. False if one is leased."""
        ledger = self.ledger(name)
        kept = [*keep, ledger.live.release, ledger.previous.release]
        deleted = [self.delete(name, d) for d in self.held(name) - {p.release for p in kept}]
        records = {pointer.record for pointer in kept}
        for path in disk.listing(self.state(name)):
            if is_digest(path.name) and path.name not in records:
                path.unlink()
        shutil.rmtree(self.staging(name), ignore_errors=True)
        return all(deleted)

    def delete(self, name: str, digest: str) -> bool:
        """Delete a release, unless another process has a lease on it."""
        try:
            with disk.lock(self.folder(name, digest), wait=False):
                shutil.rmtree(self.derived(name, digest), ignore_errors=True)
                # Out of sight first, so that no one ever sees part of a release.
                with disk.scratch_folder(disk.make_folder(self.state(name))) as scratch:
                    self.folder(name, digest).rename(scratch / digest)
        except BlockingIOError:
            return False
        _checked.pop(self.folder(name, digest), None)
        return True

    def _keyring_of(self, fleet: str) -> TrustedKeyring | None:
        held = self.keyring()
        if held and fleet and held.fleet != fleet:
            raise ConflictError(
                f"the store {self.root} belongs to another fleet than the invite",
                "give another --store, or the invite that this one was filled with",
            )
        return held

    def _write(self, name: str, ledger: Ledger) -> None:
        disk.write_file(self.state(name) / "ledger", ledger.SerializeToString(), mode=0o644)


def _read(kind: type[M], path: Path) -> M:
    """Empty if the file is missing. A damaged one is too, so that it is written afresh."""
    try:
        return parse(kind, disk.read_file(path) or b"")
    except TrustError:
        log.warning("%s is damaged, and what it remembered is lost", path)
        return kind()


def _files_in(folder: Path) -> set[str]:
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def _stamp(folder: Path, release: Release) -> _Stamp:
    stats = [(folder / file.name).stat() for file in release.manifest.files]
    return tuple((s.st_ino, s.st_size, s.st_mtime_ns) for s in [folder.stat(), *stats])


def _matches(folder: Path, file: File) -> bool:
    with (folder / file.name).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == file.sha256
