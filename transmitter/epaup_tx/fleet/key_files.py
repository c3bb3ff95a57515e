"""Private keys on disk. Only first-run set-up and the signing verbs come here."""

from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from epaup.errors import InputError
from epaup.secrecy import name_of_secret_file
from epaup.system import disk
from epaup.trust.dsse import PrivateKey, load_public, new_key, public_pem


def load_key(path: Path, hint: str) -> PrivateKey:
    pem = disk.read_file(path)
    if pem is None:
        raise InputError(f"there is no key at {name_of_secret_file(path)}", hint)
    try:
        key = serialization.load_pem_private_key(pem, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, PrivateKey) or key.curve.name != "secp256r1":
        raise InputError(f"{path} is not an unencrypted ECDSA P-256 private key in PEM", hint)
    return key


def ensure_key(path: Path) -> PrivateKey:
    """The key at `path`, made if there is none, with its public half beside it as NAME.pub."""
    with disk.lock(disk.make_folder(path.parent, 0o700)):
        if not path.exists():
            disk.write_file(path, private_pem(new_key()))
        key = load_key(path, "move it away, and a new one is made")
        disk.write_file(path.with_suffix(".pub"), public_pem(key), mode=0o644)
    return key


def private_pem(key: PrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())


def read_public(path: Path) -> bytes:
    """A public key's PEM file, as the bytes that a keyring lists."""
    try:
        key = serialization.load_pem_public_key(path.read_bytes())
    except (ValueError, UnsupportedAlgorithm, FileNotFoundError):
        raise InputError(
            f"{path} is not a public key in PEM",
            "give the .pub file that `epaup-tx keys make` names",
        ) from None
    der = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    load_public(der)
    return der
