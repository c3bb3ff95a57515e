"""Verified releases on disk, and what has been accepted for each name.

format                        the store's format number
link                          why the transmitter cannot be reached, or nothing
keyring, identity             the newest keyring accepted; the secret behind the receiver's id
adapters/NAME/DIGEST/         a release, read-only
adapters/NAME/current         a symlink to the live one
state/NAME/                   the ledger, records by their digests, and the last report
staging/NAME/, derived/NAME/  fetches under way; engines' converted copies
engine/NAME@V-ID/             what a server is told to load, mostly as hard links
claims/                       the releases that `fetch` gave to programs which still run
"""

import contextlib
import logging
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from epaup.errors import ConflictError, CorruptError, InputError, TrustError
from epaup.formats.file_digests import file_matches
from epaup.formats.release import SIGNATURE_FILE, M, Release, check_format, open_release, parse
from epaup.names import digest_of, is_digest, is_name
from epaup.system import claims, disk, ownership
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
from epaup_proto.v1.release_pb2 import Pointer
from epaup_proto.v1.trust_pb2 import Envelope, Keyring, KeyringLine, Ledger, Run

log = logging.getLogger("epaup.store")

STORE_FORMAT = 3
"""Laid out as format 1 is, but its records may have formats 2 and 3."""

_SECRET_BYTES = 32
_TRUSTED_SECONDS = 24 * 3600  # Rot leaves no trace in a file's stamp.


class _Hashed(NamedTuple):
    stamps: dict[Path, disk.Stamp]
    at: float
    share: float
    """Of the time for which it is trusted, so that a store's releases do not all fall due at once."""


def receiver_id(secret: bytes) -> str:
    return digest_of(secret)[:16]


class Store:
    """Names are independent. For one name, one thread at a time may fetch or collect, and one
    at a time may write the ledger.

    The object remembers which folders it has hashed, so keep it for as long as it is needed.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.neighbourhood: Path | None = None
        """Where the stores that it shares releases with are listed. `fetch.sharing` sets it."""
        self._hashed: dict[str, dict[str, _Hashed]] = {}
        check_format(f"the store {root}", self._format(), STORE_FORMAT)

    def create(self) -> "Store":
        """Make the store if it is new, and bring an older one to this format."""
        if self._format() < STORE_FORMAT:
            try:
                disk.write_file(self.root / "format", b"%d\n" % STORE_FORMAT, mode=0o644)
            except OSError:
                # A full disk must not stop what is stored from being served.
                if not (self.root / "format").exists():
                    raise
        disk.make_folder(self.root / "state")
        return self

    @contextlib.contextmanager
    def owned(self, fleet: str) -> Iterator["Store"]:
        """Be the store's one owner, and clear away the last one's drafts."""
        self._keyring_of(fleet)
        with contextlib.ExitStack() as stack:
            try:
                # An owner that writes format 1 holds this lock exclusively.
                stack.enter_context(disk.lock(disk.make_folder(self.root), wait=False, shared=True))
                stack.enter_context(ownership.own(self.root))
            except BlockingIOError:
                raise ConflictError(
                    f"the store {self.root} belongs to another running receiver",
                    "give this one its own --store, or read that one's adapters/NAME/current",
                ) from None
            self.create()
            disk.sweep(self.root)
            yield self

    def secret(self) -> bytes:
        secret = disk.read_file(self.root / "identity") or b""
        if len(secret) != _SECRET_BYTES:
            secret = secrets.token_bytes(_SECRET_BYTES)
            disk.write_file(self.root / "identity", secret)
        return secret

    def keyring(self) -> TrustedKeyring | None:
        line = _read(KeyringLine, self.root / "keyring").keyrings
        if not line:
            return None
        try:
            return open_keyring(*line)
        except TrustError:  # It is damaged, so trust starts again from the invite.
            return None

    def fleet(self) -> str:
        """Empty until it has a keyring."""
        line = _read(KeyringLine, self.root / "keyring").keyrings
        return parse(Keyring, line[-1].payload).fleet if line else ""

    def accept_keyring(self, anchor: Anchor, offered: Sequence[Envelope]) -> TrustedKeyring:
        held = self._keyring_of(anchor.fleet)
        if held and accept_keyring(newer_of(held, anchor), offered) is held:
            return held  # With no lock, which a suspended process might hold.
        with disk.lock(self.root / "state"):
            held = self._keyring_of(anchor.fleet)
            keyring = accept_keyring(newer_of(held, anchor), offered)
            if keyring is not held:
                disk.write_file(self.root / "keyring", keyring.line.SerializeToString(), mode=0o644)
        return keyring

    def names(self) -> list[str]:
        return sorted(filter(is_name, disk.names_in(self.root / "state")))

    def state(self, name: str) -> Path:
        return self.root / "state" / name

    def folder(self, name: str, digest: str) -> Path:
        return self.root / "adapters" / name / digest

    def staging(self, name: str) -> Path:
        return self.root / "staging" / name

    def derived(self, name: str, digest: str) -> Path:
        return self.root / "derived" / name / digest

    def ledger(self, name: str) -> Ledger:
        return _read(Ledger, self.state(name) / "ledger")

    def accept_head(
        self, keyring: TrustedKeyring, name: str, envelope: Envelope, now: float | None
    ) -> TrustedHead:
        """Apply the trust rules, and remember the head so that no older one is accepted."""
        head = judge_head(keyring, name, envelope, self.ledger(name), now)
        self.save_head(head)
        return head

    def save_head(self, head: TrustedHead) -> None:
        """Remember an accepted head."""
        ledger = self.ledger(head.body.name)
        if head.envelope not in ledger.floors:
            self.write_ledger(head.body.name, with_head(ledger, head))

    def set_live(self, head: TrustedHead, pointer: Pointer) -> None:
        """Note in the ledger that a flushed release is live, and which head names it."""
        ledger = self.ledger(head.body.name)
        if (updated := with_live(ledger, head, pointer)) != ledger:
            self.write_ledger(head.body.name, updated)

    def set_retired(self, head: TrustedHead) -> None:
        """Forget what ran, so that `collect` deletes it. The accepted heads stay."""
        ledger = self.ledger(head.body.name)
        if (updated := with_head(Ledger(floors=ledger.floors), head)) != ledger:
            self.write_ledger(head.body.name, updated)

    def write_ledger(self, name: str, ledger: Ledger) -> None:
        disk.write_file(self.state(name) / "ledger", ledger.SerializeToString(), mode=0o644)

    def current(self, name: str) -> str | None:
        """The digest that `current` links to."""
        try:
            return self.folder(name, "current").readlink().name
        except OSError:
            return None

    def has_state(self, name: str, live: Pointer) -> bool:
        """Whether the link, the ledger and the record of a live release are all in place."""
        files = (self.state(name) / "ledger", self.state(name) / live.record)
        return self.current(name) == live.release and all(file.is_file() for file in files)

    def point(self, name: str, digest: str | None) -> None:
        """Set or remove `current`. It is rebuilt from the ledger at each start."""
        link = self.folder(name, "current")
        if digest is None:
            link.unlink(missing_ok=True)
        elif self.current(name) != digest:
            # Made without a folder of its own, for which a full disk has no room.
            draft = self.state(name) / ".current"
            draft.unlink(missing_ok=True)
            draft.symlink_to(digest)
            draft.replace(link)

    def held(self, name: str) -> set[str]:
        """The digests of the releases on disk."""
        folders = disk.listing(self.root / "adapters" / name)
        return {folder.name for folder in folders if is_digest(folder.name)}

    def release(self, name: str, pointer: Pointer) -> Release | None:
        """The stored record that a trusted pointer names."""
        encoded = disk.read_file(self.state(name) / pointer.record)
        if not encoded:
            return None
        try:
            return open_release(name, pointer, encoded)
        except CorruptError:
            return None

    def is_untouched(self, name: str, digest: str) -> bool:
        """Whether a release's files stand as they did when this object lately hashed them."""
        hashed = self._hashed.get(name, {}).get(digest)
        if hashed is None or time.monotonic() - hashed.at > hashed.share * _TRUSTED_SECONDS:
            return False
        try:
            return all(disk.stamp(path) == stamp for path, stamp in hashed.stamps.items())
        except OSError:
            return False

    def is_intact(self, release: Release) -> bool:
        """Whether the files are the signed ones. They are hashed again if touched, and daily."""
        if self.is_untouched(release.name, release.digest):
            return True
        folder = self.folder(release.name, release.digest)
        files = release.manifest.files
        try:
            stamps = _stamps(folder, release)
            if _files_in(folder) - {file.name for file in files} - {SIGNATURE_FILE}:
                return False
            if not all(file_matches(folder / file.name, file) for file in files):
                return False
        except OSError as error:
            if error.errno not in disk.LOST:
                raise
            return False
        self._note_hashed(release, stamps)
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
        self._note_hashed(release, _stamps(folder, release))

    def remember(self, release: Release) -> None:
        """Keep the record of a held release, and the model.sig that came with it."""
        record = self.state(release.name) / release.pointer.record
        if disk.read_file(record) != release.encoded:
            disk.write_file(record, release.encoded, mode=0o644, durable=False)
        signature = self.folder(release.name, release.digest) / SIGNATURE_FILE
        if disk.read_file(signature) != release.record.model_signature:
            # Drafted elsewhere, since the release's folder must never hold anything else.
            draft = record.with_name(f".{SIGNATURE_FILE}")
            disk.write_file(draft, release.record.model_signature, mode=0o444)
            draft.replace(signature)

    def flush(self, name: str, pointer: Pointer) -> None:
        """Make a release last through a power cut. Do it before `point` and `set_live`."""
        folder = self.folder(name, pointer.release)
        record = self.state(name) / pointer.record
        for path in [*folder.rglob("*"), folder, folder.parent, record]:
            disk.sync(path)

    def claim(self, release: Release) -> claims.Claim:
        """Keep any process from deleting a release, for as long as the claim lives."""
        return claims.Claim(self.root / "claims", release.name, release.digest)

    def is_lent(self, name: str, digest: str) -> bool:
        """Whether a program has borrowed or claimed a release."""
        try:
            with disk.lock(self.folder(name, digest), wait=False):
                return claims.is_claimed(self.root / "claims", name, digest)
        except BlockingIOError:
            return True

    def collect(self, name: str, keep: Collection[Pointer] = ()) -> bool:
        """Delete all releases but these, the live one and the one before.

        What an unfinished fetch has left goes too. False if one is still in use.
        """
        ledger = self.ledger(name)
        return self.keep_only(name, [*keep, ledger.live.release, ledger.previous.release])

    def keep_only(self, name: str, kept: Collection[Pointer], keep_staging: bool = False) -> bool:
        """As `collect`, whatever the ledger says. It needs no room on the disk."""
        disk.sweep(self.state(name))
        unwanted = self.held(name) - {pointer.release for pointer in kept}
        deleted = [self.delete(name, digest) for digest in unwanted]
        records = {pointer.record for pointer in kept}
        for path in disk.listing(self.state(name)):
            if is_digest(path.name) and path.name not in records:
                path.unlink(missing_ok=True)
        if not keep_staging:
            shutil.rmtree(self.staging(name), ignore_errors=True)
        if not any(pointer.release for pointer in kept):
            for kind in ("adapters", "derived"):
                with contextlib.suppress(OSError):
                    (self.root / kind / name).rmdir()
        return all(deleted)

    def delete(self, name: str, digest: str) -> bool:
        """Delete a release, unless a program has borrowed or claimed it."""
        if claims.is_claimed(self.root / "claims", name, digest):
            return False
        folder = self.folder(name, digest)
        try:
            with disk.lock(folder, wait=False):
                shutil.rmtree(self.derived(name, digest), ignore_errors=True)
                # Out of sight first, so that no one ever sees part of a release.
                disk.discard(folder, disk.make_folder(self.state(name)))
        except BlockingIOError:
            return False
        self._hashed.get(name, {}).pop(digest, None)
        return True

    def forget(self, name: str) -> None:
        """Delete the ledger of a name that has no releases here."""
        shutil.rmtree(self.state(name), ignore_errors=True)

    def forget_hashes(self, name: str) -> None:
        self._hashed.pop(name, None)

    def size_of(self, name: str) -> int:
        """The room that a name takes on the disk."""
        kinds = ("adapters", "derived", "staging", "state")
        return disk.room_taken(f"{self.root}/{kind}/{name}" for kind in kinds)

    def sizes_in_engine(self) -> Counter[str]:
        """By name, the room that only a server's folders take."""
        sizes: Counter[str] = Counter()
        for label in disk.names_in(self.root / "engine"):
            folder = f"{self.root}/engine/{label}"
            sizes[label.partition("@")[0]] += disk.room_taken([folder], but_for_links=True)
        return sizes

    def _note_hashed(self, release: Release, stamps: dict[Path, disk.Stamp]) -> None:
        share = 0.5 + secrets.randbelow(1000) / 2000
        hashed = _Hashed(stamps, time.monotonic(), share)
        self._hashed.setdefault(release.name, {})[release.digest] = hashed

    def _format(self) -> int:
        """Zero for a new store, and for one whose number is damaged."""
        found = disk.read_file(self.root / "format")
        if found is not None and found.strip().isdigit():
            return int(found)
        if found is not None and not (self.root / "keyring").is_file():
            raise InputError(f"{self.root} is not an epaup store", "give an empty or new folder")
        return 0

    def _keyring_of(self, fleet: str) -> TrustedKeyring | None:
        held = self.keyring()
        if held and fleet and held.fleet != fleet:
            raise ConflictError(
                f"the store {self.root} belongs to another fleet than the invite",
                "give another --store, or the invite that this one was filled with",
            )
        return held


def with_head(ledger: Ledger, head: TrustedHead) -> Ledger:
    if head.envelope in ledger.floors:
        return ledger
    floors = raise_floor(ledger.floors, head)
    return Ledger(floors=floors, live=_given(ledger.live), previous=_given(ledger.previous))


def with_live(ledger: Ledger, head: TrustedHead, pointer: Pointer) -> Ledger:
    others = [run for run in (ledger.live, ledger.previous) if _given(run)]
    previous = next((run for run in others if run.release.release != pointer.release), None)
    live = Run(head=head.envelope, release=pointer)
    return Ledger(floors=ledger.floors, live=live, previous=previous)


def _given(run: Run) -> Run | None:
    return run if run.HasField("release") else None


def judge_head(
    keyring: TrustedKeyring, name: str, envelope: Envelope, ledger: Ledger, now: float | None
) -> TrustedHead:
    """Apply the trust rules to a head, given what a ledger remembers."""
    if envelope.payload == ledger.live.head.payload:
        now = None  # Expiry blocks acceptance, and never stops what is serving.
    return accept_head(keyring, name, envelope, ledger.floors, now)


def _read(kind: type[M], path: Path) -> M:
    """Empty if the file is missing. A damaged one is too, so that it is written afresh."""
    try:
        return parse(kind, disk.read_file(path) or b"")
    except TrustError:
        log.warning("%s is damaged, and what it remembered is lost", path)
        return kind()


def _files_in(folder: Path) -> set[str]:
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def _stamps(folder: Path, release: Release) -> dict[Path, disk.Stamp]:
    paths = [folder, *(folder / file.name for file in release.manifest.files)]
    return {path: disk.stamp(path) for path in paths}
