"""Founding a fleet: its keys, keyring, certificate and first token."""

import contextlib
import socket

from epaup.names import digest_of
from epaup.system import disk
from epaup.system.home import make_home
from epaup.trust.dsse import KEYRING_TYPE, public_bytes, sign
from epaup.trust.invite import encode_invite
from epaup.trust.rules import open_keyring
from epaup_proto.v1.trust_pb2 import Invite, Keyring, PublisherKey
from epaup_tx.fleet import certificates
from epaup_tx.fleet.home import Home, no_fleet
from epaup_tx.fleet.key_files import ensure_key
from epaup_tx.fleet.tokens import new_token
from epaup_tx.storage.blobs import claim
from epaup_tx.storage.catalog import Catalog
from epaup_tx.storage.restores import witnessed_writing


def ensure_set_up(home: Home, *, may_found: bool = True) -> bool:
    """Make the home a transmitter's. True if that founded a fleet.

    The invite is written last, so a run that is cut short is finished by the next.
    """
    make_home(home.path)
    if home.invite.exists():
        return False
    with disk.lock(home.path):
        if home.invite.exists():
            return False
        with (
            contextlib.closing(home.open_repository()) as repository,
            witnessed_writing(repository.database) as catalog,
        ):
            is_new = not catalog.keyrings()
            if is_new:
                if not may_found:
                    raise no_fleet(repository)
                _found_fleet(home, catalog)
                if home.backends.blobs:
                    claim(repository.blobs, catalog.keyring().fleet)
            token, grant = new_token("publish", ["*"], f"home on {socket.gethostname()}")
            catalog.set_grant(grant)
            invite = make_invite(catalog, token, "")
        home.remember(home.backends)
        disk.write_file(home.invite, encode_invite(invite).encode())
    return is_new


def make_invite(catalog: Catalog, token: str, address: str) -> Invite:
    keyring = catalog.keyring()
    tls = catalog.tls()
    return Invite(
        address=address,
        ca_certificate=tls.tls_authority,
        server_name=tls.tls_name.decode(),
        fleet=keyring.fleet,
        root=keyring.root,
        keyring_version=keyring.version,
        token=token,
    )


def _found_fleet(home: Home, catalog: Catalog) -> None:
    root = ensure_key(home.root_key)
    publisher = public_bytes(ensure_key(home.publisher_key))
    keyring = Keyring(
        fleet=digest_of(public_bytes(root)),
        version=1,
        root=public_bytes(root),
        publishers=[PublisherKey(key=publisher, label=socket.gethostname(), names=["*"])],
    )
    catalog.add_keyring(open_keyring(sign(KEYRING_TYPE, keyring.SerializeToString(), root)), True)
    catalog.set_tls(certificates.issue(ensure_key(home.authority_key)))
