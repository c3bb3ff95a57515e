"""model.sig: the OpenSSF model signature, so that a folder can be verified with no epaup code."""

import base64
import json
from collections.abc import Mapping

from epaup.formats.release import SIGNATURE_FILE
from epaup.names import digest_of
from epaup.trust.dsse import PrivateKey, public_pem, sign

_PAYLOAD_TYPE = "application/vnd.in-toto+json"


def sign_model(name: str, digests: Mapping[str, str], algorithm: str, key: PrivateKey) -> bytes:
    """A Sigstore bundle, around a DSSE envelope, around an in-toto statement of the files.

    `digests` has each file's, by "sha256" or "blake3". The digest of them all is always SHA-256.
    """
    joined = b"".join(bytes.fromhex(digest) for digest in digests.values())
    resources = [
        {"name": file, "algorithm": algorithm, "digest": digest} for file, digest in digests.items()
    ]
    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": name, "digest": {"sha256": digest_of(joined)}}],
        "predicateType": "https://model_signing/signature/v1.0",
        "predicate": {
            "serialization": {
                "method": "files",
                "hash_type": algorithm,
                "allow_symlinks": False,
                "ignore_paths": [SIGNATURE_FILE],
            },
            "resources": resources,
        },
    }
    envelope = sign(_PAYLOAD_TYPE, _compact(statement), key)
    return _compact(
        {
            "mediaType": "application/vnd.dev.sigstore.bundle.v0.3+json",
            "verificationMaterial": {
                "publicKey": {"hint": digest_of(public_pem(key))},
                "tlogEntries": [],
            },
            "dsseEnvelope": {
                "payload": base64.b64encode(envelope.payload).decode(),
                "payloadType": _PAYLOAD_TYPE,
                "signatures": [{"sig": base64.b64encode(envelope.signatures[0].sig).decode()}],
            },
        }
    )


def _compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
