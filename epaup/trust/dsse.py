"""ECDSA P-256 signatures in DSSE envelopes."""

import functools
import hashlib

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from epaup.errors import TrustError
from epaup.names import digest_of
from epaup_proto.v1.trust_pb2 import Envelope, Signature

KEYRING_TYPE = "application/vnd.epaup.keyring.v1+protobuf"
HEAD_TYPE = "application/vnd.epaup.head.v1+protobuf"
DRAFT_TYPE = "application/vnd.epaup.draft.v1+protobuf"
DRAFT_FRAMES_TYPE = "application/vnd.epaup.draft-frames.v1+protobuf"
_SIGNATURE_BYTES = 72  # The longest in DER. Anything longer is wrong, and must not fill the cache.

PrivateKey = ec.EllipticCurvePrivateKey


def new_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def public_bytes(key: PrivateKey) -> bytes:
    """The public half, as keyrings and invites carry it. Its digest is the key's id."""
    return key.public_key().public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )


def load_public(der: bytes) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_der_public_key(der)
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name != "secp256r1":
        raise TrustError("a public key is not ECDSA P-256", "make one with `epaup-tx keys make`")
    return key


def sign(payload_type: str, payload: bytes, *keys: PrivateKey) -> Envelope:
    message = _to_sign(payload_type, payload)
    signatures = [
        Signature(
            sig=key.sign(message, ec.ECDSA(hashes.SHA256())), keyid=digest_of(public_bytes(key))
        )
        for key in keys
    ]
    return Envelope(payload=payload, payload_type=payload_type, signatures=signatures)


def is_signed_by(envelope: Envelope, payload_type: str, public: bytes) -> bool:
    keyid = digest_of(public)
    signature = next((s.sig for s in envelope.signatures if s.keyid == keyid), None)
    if signature is None or len(signature) > _SIGNATURE_BYTES:
        return False
    if envelope.payload_type != payload_type:
        return False
    digest = hashlib.sha256(_to_sign(payload_type, envelope.payload)).digest()
    return _is_valid(signature, digest, public)


@functools.lru_cache(maxsize=256)  # One keyring and one head are judged at several points.
def _is_valid(signature: bytes, digest: bytes, public: bytes) -> bool:
    try:
        load_public(public).verify(signature, digest, ec.ECDSA(utils.Prehashed(hashes.SHA256())))
    except InvalidSignature:
        return False
    return True


def _to_sign(payload_type: str, payload: bytes) -> bytes:
    kind = payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)


def public_pem(key: PrivateKey) -> bytes:
    return key.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
