"""The fleet's own certificate authority, and the server's TLS certificate."""

import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from epaup.errors import InputError
from epaup.trust.dsse import PrivateKey, new_key
from epaup.trust.invite import SERVER_NAME
from epaup_tx.fleet.key_files import private_pem
from epaup_tx.storage.access import Tls

_AUTHORITY = "epaup fleet"
_AUTHORITY_DAYS = 30 * 365
_SERVER_DAYS = 5 * 365


def issue(authority_key: PrivateKey) -> Tls:
    """A new server key and certificate. Invites trust any that the same authority key issues."""
    key = new_key()
    root = (
        _draft(_AUTHORITY, authority_key, _AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(True, 0), critical=True)
        .sign(authority_key, hashes.SHA256())
    )
    leaf = (
        _draft(SERVER_NAME, key, _SERVER_DAYS)
        .add_extension(x509.BasicConstraints(False, None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(authority_key, hashes.SHA256())
    )
    return Tls(root.public_bytes(Encoding.DER), leaf.public_bytes(Encoding.PEM), private_pem(key))


def _draft(subject: str, key: PrivateKey, days: int) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, _AUTHORITY)]),
        subject_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
    )
    # Backdated, for receivers whose clocks run behind.
    return builder.not_valid_before(now - timedelta(30)).not_valid_after(now + timedelta(days))


def adopt(chain: Path, key: Path, authority: Path) -> Tls:
    """The user's own certificate, if clients that trust `authority` would accept it."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, password=b"")
        leaf, *between = x509.load_pem_x509_certificates(chain.read_bytes())
        root = x509.load_pem_x509_certificate(authority.read_bytes())
        for certificate, issuer in zip([leaf, *between], [*between, root], strict=True):
            certificate.verify_directly_issued_by(issuer)
        names = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        name = names.get_values_for_type(x509.DNSName)[0].replace("*", "epaup")
    except Exception as error:  # Each step has errors of its own, and all mean the same here.
        raise InputError(
            f"cannot use {chain}: {error or type(error).__name__}",
            "give a PEM chain with a DNS name, its unencrypted key, and the CA that issued it",
        ) from None
    return Tls(root.public_bytes(Encoding.DER), chain.read_bytes(), key.read_bytes(), name.encode())


def expiry(chain: bytes) -> datetime:
    return x509.load_pem_x509_certificate(chain).not_valid_after_utc
