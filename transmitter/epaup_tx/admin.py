"""Running a fleet: invites, keys, collection, backup and recovery. It needs the transmitter's home."""

import contextlib
import functools
import os
import socket
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from epaup.client import Client
from epaup.errors import EpaupError, InputError, NotFoundError, TrustError
from epaup.names import check_patterns, digest_of, matches, split_address
from epaup.status import format_time
from epaup.system import disk
from epaup.system.home import given_path
from epaup.system.progress import Progress, silent
from epaup.trust.dsse import KEYRING_TYPE, PrivateKey, public_bytes, sign
from epaup.trust.invite import encode_invite
from epaup.trust.labels import check_text
from epaup.trust.rules import TrustedKeyring, accept_keyring
from epaup_proto.v1.trust_pb2 import Keyring, PublisherKey
from epaup_tx.defaults import LISTEN, UPLOAD_GRACE_SECONDS
from epaup_tx.fleet import certificates
from epaup_tx.fleet.backup import Moved, back_up, move
from epaup_tx.fleet.key_files import ensure_key, load_key, read_public
from epaup_tx.fleet.locator import HomeLocator
from epaup_tx.fleet.setup import make_invite
from epaup_tx.fleet.tokens import new_token, remember_revoked, revoke_again
from epaup_tx.heads.recovery import Recovered, recover
from epaup_tx.heads.revocation import involvements, revoke
from epaup_tx.heads.session import Signer
from epaup_tx.publishing.request import parse_duration
from epaup_tx.storage.access import Grant
from epaup_tx.storage.catalog import reading, writing
from epaup_tx.storage.database.base import Database
from epaup_tx.storage.retention import Collected, collect

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class InviteInfo:
    id: str
    role: str
    names: tuple[str, ...]
    label: str
    created_at: str
    revoked: bool
    expires_at: str | None = None
    expired: bool = False


@dataclass(frozen=True)
class NewInvite:
    id: str
    address: str
    invite: str
    """The secret itself. It cannot be shown again."""
    expires_at: str | None = None


@dataclass(frozen=True)
class KeyInfo:
    id: str
    role: str
    label: str
    names: tuple[str, ...]


class Admin(Client):
    """`root_key` is by default EPAUP_ROOT_KEY, or else the home's."""

    def __init__(
        self,
        home: PathLike | None = None,
        *,
        key: PathLike | None = None,
        root_key: PathLike | None = None,
    ) -> None:
        # Whatever EPAUP_INVITE says, these verbs are about this home.
        self._signer = Signer(HomeLocator(home, None), key)
        super().__init__(_locator=self._signer.locator)
        self._home = self._signer.locator.files
        self._root_path = given_path(
            root_key or os.environ.get("EPAUP_ROOT_KEY") or self._home.root_key
        )

    def invite(
        self,
        role: str = "receive",
        names: str | Iterable[str] = "*",
        *,
        label: str = "",
        address: str | None = None,
        expires: str | float | None = None,
    ) -> NewInvite:
        """Make the string with which another machine joins.

        `address` is where it finds the server, and `expires` is how long it may, such as "7d".
        """
        token, grant = new_token(role, check_patterns(names), label)
        if expires is not None:
            grant = replace(grant, expires_at=grant.created_at + parse_duration(expires))
        reached_at = address or self._public_address()
        split_address(reached_at)
        self._signer.locator.set_up()
        with writing(self._database()) as catalog:
            catalog.set_grant(grant)
            text = encode_invite(make_invite(catalog, token, reached_at))
        if address:
            self._follow_replicas(address)
        return NewInvite(grant.id, reached_at, text, _describe_grant(grant).expires_at)

    def has_served(self) -> bool:
        """Whether `epaup-tx serve` has ever run from this home."""
        return self._home.serving.exists()

    def invites(self) -> list[InviteInfo]:
        with reading(self._database()) as catalog:
            return [_describe_grant(grant) for grant in catalog.grants()]

    def revoke_invite(self, id: str) -> InviteInfo:
        """Its open streams end too."""
        with writing(self._database()) as catalog:
            grants = {grant.hash: grant for grant in catalog.grants()}
            labels = {hash: grant.label for hash, grant in grants.items()}
            grant = grants[_pick("invite", id, labels, "invites")]
            if grant.hash == digest_of(self._locator.invite().token.encode()):
                raise InputError(
                    "that is this home's own invite",
                    f"delete {self._home.invite} and restart the server, which makes another; then revoke it",
                )
            revoked = replace(grant, revoked=True)
            catalog.set_grant(revoked)
        remember_revoked(self._home, revoked)
        return _describe_grant(revoked)

    def keys(self) -> list[KeyInfo]:
        keyring = self._current_keyring()
        publishers = [
            KeyInfo(id, "publisher", p.label, tuple(p.names))
            for id, p in keyring.publishers.items()
        ]
        return [
            KeyInfo(digest_of(keyring.root), "root", f"keyring {keyring.version}", ()),
            *publishers,
        ]

    def enrol(self, public_key: PathLike, names: str | Iterable[str], label: str = "") -> KeyInfo:
        """Let a key sign these names. Enrolling it again replaces its names."""
        public = read_public(given_path(public_key))
        patterns = check_patterns(names)
        label = check_text("the label", label or Path(public_key).stem)
        keyid = digest_of(public)
        lost = [h.name for h in self.list() if h.key == keyid and not matches(patterns, h.name)]
        if lost:
            raise InputError(
                f"this would stop {', '.join(lost)}, which the key has signed",
                "add those with --names, or first publish them with another key",
            )
        entry = PublisherKey(key=public, label=label, names=patterns)
        self._change_keyring(enrol=entry)
        return KeyInfo(keyid, "publisher", entry.label, patterns)

    def signed_by(self, key: str) -> list[str]:
        """The names in service with a head or a release that a key signed. `key` is an id or label."""
        repository = self._signer.locator.repository()
        involved = involvements(repository, self._current_keyring(), self._pick_key(key))
        return [found.name for found in involved if found.is_serving]

    def revoke_key(self, key: str, *, resign: bool) -> list[str]:
        """Gives the names that it was serving. Unless they are signed anew, its releases stop."""
        keyid = self._pick_key(key)
        self._root()  # If it is not at hand, fail before anything is signed.
        remove_key = functools.partial(self._change_keyring, drop=keyid)
        return revoke(self._signer, self._current_keyring(), keyid, resign, remove_key)

    def rotate_root(self) -> KeyInfo:
        """Replace the root key, in its own file. Receivers follow, since the old one signs the new."""
        self._root()
        pending = self._root_path.with_suffix(".next.pem")
        successor = ensure_key(pending)
        self._change_keyring(successor=successor)
        self._root()
        return self.keys()[0]

    def renew_tls(
        self,
        chain: PathLike | None = None,
        key: PathLike | None = None,
        authority: PathLike | None = None,
    ) -> str:
        """Serve a new certificate, our own or the one given, with no restart. Gives its last day."""
        if chain and key and authority:
            tls = certificates.adopt(given_path(chain), given_path(key), given_path(authority))
        elif chain or key or authority:
            raise InputError(
                "a certificate needs its key and its CA", "give --cert, --cert-key and --ca"
            )
        else:
            tls = certificates.issue(
                load_key(self._home.authority_key, "put it back, or give --cert")
            )
        with writing(self._database()) as catalog:
            catalog.set_tls(tls)
        invite = self._locator.invite()
        invite.ca_certificate = tls.tls_authority
        invite.server_name = tls.tls_name.decode()
        disk.write_file(self._home.invite, encode_invite(invite).encode())
        return format_time(certificates.expiry(tls.tls_chain).timestamp())

    def gc(
        self, keep: int | None = None, grace: float = UPLOAD_GRACE_SECONDS, *, dry_run: bool = False
    ) -> Collected:
        """Delete the versions that no one needs. `keep` is the fleet's, unless given for this run."""
        repository = self._signer.locator.repository()
        return collect(
            repository.database, repository.blobs, keep=keep, grace=grace, dry_run=dry_run
        )

    def backup(
        self, folder: PathLike, *, allow_damage: bool = False, progress: Progress = silent
    ) -> Path:
        """Copy the home's catalog, blobs and keys, while it serves. The copy is itself a home.

        Raises CorruptError if a blob is missing or wrong, unless `allow_damage`.
        """
        repository = self._signer.locator.repository()
        return back_up(repository, self._home, given_path(folder), allow_damage, progress)

    def move(
        self, catalog: str | None = None, blobs: str | None = None, progress: Progress = silent
    ) -> Moved:
        """Take the home's catalog and blobs to other back ends, which it then remembers."""
        moved = move(self._home, catalog, blobs, progress)
        self._signer.locator.close_repository()
        return moved

    def recover(self) -> list[Recovered]:
        """After a restore, sign each name again above any head that the fleet can have seen."""
        revoke_again(self._home, self._database())
        return recover(self._signer)

    def _database(self) -> Database:
        return self._signer.locator.repository().database

    def _current_keyring(self) -> TrustedKeyring:
        """Checked against this account's own memory, so the root never signs over an old one."""
        with reading(self._database()) as catalog:
            return self._signer.accept_keyring(catalog.keyrings())

    def _root(self) -> PrivateKey:
        """The root key. A rotation that reached the catalog is finished here."""
        hint = "give the fleet's root key with --root-key"
        root = self._current_keyring().root
        pending = self._root_path.with_suffix(".next.pem")
        if pending.exists() and public_bytes(load_key(pending, hint)) == root:
            with contextlib.suppress(FileNotFoundError):
                pending.with_suffix(".pub").replace(self._root_path.with_suffix(".pub"))
            pending.replace(self._root_path)
            disk.sync(pending.parent)
        key = load_key(self._root_path, hint)
        if public_bytes(key) != root:
            raise TrustError(f"{self._root_path} is not this fleet's root key", hint)
        return key

    def _change_keyring(
        self,
        *,
        enrol: PublisherKey | None = None,
        drop: str = "",
        successor: PrivateKey | None = None,
    ) -> None:
        root = self._root()
        known = self._current_keyring()
        with writing(self._database()) as catalog:
            current = accept_keyring(known, catalog.keyrings())
            publishers = {id: key for id, key in current.publishers.items() if id != drop}
            if enrol:
                publishers[digest_of(enrol.key)] = enrol
            body = Keyring(
                fleet=current.fleet,
                version=current.version + 1,
                root=public_bytes(successor or root),
                publishers=publishers.values(),
            )
            roots = [root, successor] if successor else [root]
            envelope = sign(KEYRING_TYPE, body.SerializeToString(), *roots)
            catalog.add_keyring(accept_keyring(current, [envelope]), successor is not None)
        self._current_keyring()  # So that this account remembers it.

    def _pick_key(self, key: str) -> str:
        labels = {
            id: publisher.label for id, publisher in self._current_keyring().publishers.items()
        }
        return _pick("key", key, labels, "keys list")

    def _follow_replicas(self, address: str) -> None:
        """Nothing else tells a home that has no server of its own where the fleet's servers are."""
        if self._home.backends.catalog and not self._home.is_served():
            invite = self._locator.invite()
            invite.address = address
            disk.write_file(self._home.invite, encode_invite(invite).encode())

    def _public_address(self) -> str:
        """An invite is for another machine, so only a server can make it a loopback address."""
        listen = disk.read_file(self._home.serving) or b"0.0.0.0:%d" % split_address(LISTEN)[1]
        host, port = split_address(listen.decode())
        if host in ("0.0.0.0", "[::]"):
            host = socket.gethostname()
        return f"{host}:{port}"


def _pick(what: str, text: str, labels: dict[str, str], verb: str) -> str:
    """The one id that starts with `text`, or has it as its label."""
    found = {id for id, label in labels.items() if text and text == label}
    if len(text) >= 6:
        found.update(id for id in labels if id.startswith(text))
    if len(found) != 1:
        kind: type[EpaupError] = InputError if found else NotFoundError
        raise kind(f"{text!r} names {len(found)} {what}s", f"take an id from `epaup-tx {verb}`")
    return found.pop()


def _describe_grant(grant: Grant) -> InviteInfo:
    return InviteInfo(
        grant.id,
        grant.role,
        grant.names,
        grant.label,
        format_time(grant.created_at),
        grant.revoked,
        format_time(grant.expires_at) if grant.expires_at else None,
        grant.has_expired,
    )
