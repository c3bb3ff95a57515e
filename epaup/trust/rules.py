"""The trust rules, as pure functions. Only what they return can reach a store or a catalog."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from google.protobuf.message import DecodeError

from epaup.errors import InputError, TrustError
from epaup.formats.release import INVESTIGATE, parse
from epaup.limits import LIMITS
from epaup.names import digest_of, is_digest, is_name, matches
from epaup.trust.dsse import HEAD_TYPE, KEYRING_TYPE, is_signed_by
from epaup.trust.labels import check_labels, check_text
from epaup_proto.v1.release_pb2 import Pointer
from epaup_proto.v1.trust_pb2 import Action, Envelope, Head, Keyring, KeyringLine, PublisherKey

RECOVER = (
    "if the transmitter was restored from a backup, run `epaup-tx recover` there; "
    "if this is an export, bring a newer one"
)


@dataclass(frozen=True)
class Anchor:
    """Where trust starts: a root key, and the oldest keyring to accept."""

    fleet: str
    root: bytes
    version: int


@dataclass(frozen=True)
class TrustedKeyring(Anchor):
    publishers: Mapping[str, PublisherKey]
    line: KeyringLine
    """Ends with this one. With it, whoever knows only an earlier root can be brought up to date."""

    @property
    def envelope(self) -> Envelope:
        return self.line.keyrings[-1]

    def allows(self, keyid: str, name: str) -> bool:
        return keyid in self.publishers and matches(self.publishers[keyid].names, name)

    def signers(self, name: str) -> list[str]:
        return [keyid for keyid in self.publishers if self.allows(keyid, name)]


@dataclass(frozen=True)
class TrustedHead:
    body: Head
    envelope: Envelope
    keyid: str

    @property
    def digest(self) -> str:
        return digest_of(self.envelope.payload)

    @property
    def stable(self) -> Pointer | None:
        return self.body.stable if self.body.HasField("stable") else None

    @property
    def canary(self) -> Pointer | None:
        return self.body.canary if self.body.HasField("canary") else None

    @property
    def pointers(self) -> list[Pointer]:
        return [pointer for pointer in (self.stable, self.canary) if pointer is not None]

    @property
    def fallback(self) -> Pointer | None:
        """What a receiver serves if it cannot run what it is assigned."""
        return self.body.fallback if self.body.HasField("fallback") else None

    @property
    def is_deletion(self) -> bool:
        """Whether the name is retired, and its weights are to be erased."""
        return self.body.action == Action.ACTION_DELETE

    def labels_of(self, pointer: Pointer) -> dict[str, str]:
        """The labels of the stable release or of the canary."""
        labels = self.body.canary_labels if pointer == self.canary else self.body.labels
        return dict(sorted(labels.items()))

    def vouches_for(self, version: int) -> Pointer | None:
        """A version for which this head's signer answers, and which it does not just carry over."""
        is_format_1 = self.body.action == Action.ACTION_UNSPECIFIED  # It cannot say which.
        if version not in (self.body.sequence, *self.body.vouched) and not is_format_1:
            return None
        return next((pointer for pointer in self.pointers if pointer.version == version), None)

    def has_deleted(self, version: int) -> bool:
        """Whether a version's weights are to be erased."""
        return self.is_deletion or version < self.body.deleted_at

    def withdraws(self, version: int) -> bool:
        """Whether a version was rolled back or deleted, and so may not be served."""
        is_undone = any(span.first <= version <= span.last for span in self.body.withdrawn)
        return is_undone or self.has_deleted(version)

    def assigned(self, receiver_id: str) -> Pointer | None:
        """The release that the name means on one receiver. None if the name is retired."""
        if self.body.canary_of_requests or not self.draws_canary(receiver_id):
            return self.stable
        return self.canary

    def draws_canary(self, who: str) -> bool:
        """Whether a receiver's id, or a request's session, falls in the canary's share."""
        if self.canary is None:
            return False
        text = f"{self.body.name} {self.canary.release} {who}".encode(errors="replace")
        lot = int.from_bytes(hashlib.sha256(text).digest()[:8], "big")
        return lot < self.body.canary_share * 2**64


def open_keyring(*line: Envelope) -> TrustedKeyring:
    """The last keyring, which its own root signed. `accept_keyring` vouches for that root."""
    envelope = line[-1]
    body = parse(Keyring, envelope.payload)
    if not is_signed_by(envelope, KEYRING_TYPE, body.root):
        raise TrustError(f"keyring {body.version} is not signed by its root key", INVESTIGATE)
    publishers = {digest_of(publisher.key): publisher for publisher in body.publishers}
    return TrustedKeyring(
        body.fleet, body.root, body.version, publishers, KeyringLine(keyrings=line)
    )


def newer_of(held: TrustedKeyring | None, anchor: Anchor) -> Anchor:
    """Where to start from: what was accepted before, unless a later invite has gone further."""
    if held and held.fleet == anchor.fleet and held.version >= anchor.version:
        return held
    return anchor


def accept_keyring(known: Anchor, offered: Sequence[Envelope]) -> TrustedKeyring:
    """Follow the offered keyrings from what is known, each signed by the root before it."""
    if isinstance(known, TrustedKeyring) and offered and offered[-1] == known.envelope:
        return known
    newest = 0
    for envelope in offered:
        keyring = open_keyring(envelope)
        if keyring.fleet != known.fleet:
            raise TrustError("the keyring belongs to another fleet", INVESTIGATE)
        newest = keyring.version
        if newest < known.version:
            continue
        if not is_signed_by(envelope, KEYRING_TYPE, known.root):
            raise TrustError(f"keyring {newest} is not signed by the fleet's root key", INVESTIGATE)
        is_rival = isinstance(known, TrustedKeyring) and envelope.payload != known.envelope.payload
        if newest == known.version and is_rival:
            raise TrustError(f"two different keyrings have version {newest}", RECOVER)
        known = keyring
    if newest < known.version or not isinstance(known, TrustedKeyring):
        raise TrustError(f"keyring {newest} is older than keyring {known.version}", RECOVER)
    return replace(known, line=KeyringLine(keyrings=offered))


def verify_head(keyring: TrustedKeyring, name: str, envelope: Envelope) -> TrustedHead:
    """A well-formed head of this name and fleet, signed by a key that may sign it. Of any age."""
    keyid = signer(envelope)
    if keyid not in keyring.publishers:
        raise TrustError(
            f"the head of {name!r} is signed by key {keyid[:12]}, which is unknown or revoked",
            "publish with an enrolled key, or enrol this one with `epaup-tx keys enrol`",
        )
    if not keyring.allows(keyid, name):
        raise TrustError(
            f"key {keyid[:12]} may not sign {name!r}",
            "run `epaup-tx keys enrol` again, with this name as well as those that it has",
        )
    if not is_signed_by(envelope, HEAD_TYPE, keyring.publishers[keyid].key):
        raise TrustError(f"the signature on the head of {name!r} is wrong", INVESTIGATE)
    head = TrustedHead(parse(Head, envelope.payload), envelope, keyid)
    if head.body.fleet != keyring.fleet:
        raise TrustError(f"the head of {name!r} belongs to another fleet", INVESTIGATE)
    if head.body.name != name:
        raise TrustError(f"the head offered for {name!r} is of {head.body.name!r}", INVESTIGATE)
    if not 1 <= head.body.sequence <= LIMITS.sequence:
        raise TrustError(
            f"sequence {head.body.sequence} of {name!r} is outside 1 to {LIMITS.sequence}",
            "revoke the key that exhausted it, and publish with another",
        )
    if not _is_well_formed(head):
        raise TrustError(f"head {head.body.sequence} of {name!r} is malformed", "publish again")
    return head


def accept_head(
    keyring: TrustedKeyring,
    name: str,
    envelope: Envelope,
    floors: Iterable[Envelope],
    now: float | None,
) -> TrustedHead:
    """A verified head that is no step back. With `now`, it has not expired either."""
    head = verify_head(keyring, name, envelope)
    sequence = head.body.sequence
    floor = highest(keyring, name, floors)
    if floor:
        if sequence < floor.body.sequence:
            raise TrustError(
                f"head {sequence} of {name!r} is older than head {floor.body.sequence}, "
                "which was already accepted",
                RECOVER,
            )
        if sequence == floor.body.sequence and head.digest != floor.digest:
            raise TrustError(f"two different heads of {name!r} have sequence {sequence}", RECOVER)
    if now is not None and 0 < head.body.expires_at <= now:
        raise TrustError(
            f"head {sequence} of {name!r} expired {now - head.body.expires_at:.0f} s ago",
            "publish again, or check this machine's clock",
        )
    return head


def highest(keyring: TrustedKeyring, name: str, floors: Iterable[Envelope]) -> TrustedHead | None:
    """The highest of the heads already accepted whose key is still authorised."""
    heads = [
        TrustedHead(parse(Head, floor.payload), floor, signer(floor))
        for floor in floors
        if keyring.allows(signer(floor), name)
    ]
    return max(heads, key=lambda head: head.body.sequence, default=None)


def raise_floor(floors: Iterable[Envelope], head: TrustedHead) -> list[Envelope]:
    return [*(floor for floor in floors if signer(floor) != head.keyid), head.envelope]


def signer(envelope: Envelope) -> str:
    """The id of the key that a head claims to be signed by."""
    return envelope.signatures[0].keyid if envelope.signatures else ""


def claimed_sequence(envelope: Envelope) -> int:
    """What a head says that its sequence is, true or not."""
    try:
        return Head.FromString(envelope.payload).sequence
    except DecodeError:
        return 0


def _is_well_formed(head: TrustedHead) -> bool:
    body = head.body
    pointers = list(head.pointers)
    if head.fallback is not None:
        pointers.append(head.fallback)
    if pointers and (head.stable is None or head.is_deletion):
        return False
    if len(body.withdrawn) > LIMITS.withdrawn or any(head.withdraws(p.version) for p in pointers):
        return False
    if head.canary is not None and not 0 < body.canary_share <= 1:
        return False
    try:
        check_text("a reason", body.reason, is_new=False)
        check_labels(dict(body.labels), is_new=False)
        check_labels(dict(body.canary_labels), is_new=False)
    except InputError:
        return False
    times = body.signed_at, body.expires_at, body.signed_at + body.stable_lifetime
    return (
        is_name(body.name)
        and all(is_digest(p.release) and is_digest(p.record) and p.version for p in pointers)
        and max(times) < 1 << 37  # Past it, no calendar copes.
    )
