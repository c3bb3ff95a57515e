"""model.sig: the OpenSSF model signature, so that a folder can be verified with no epaup code."""

import base64
import json

from epaup.names import digest_of
from epaup.trust.dsse import PrivateKey, public_pem, sign
from epaup_proto.v1.release_pb2 import Manifest

_PAYLOAD_TYPE = "application/vnd.in-toto+json"


def sign_model(name: str, manifest: Manifest, key: PrivateKey) -> bytes:
    """A Sigstore bundle, around a DSSE envelope, around an in-toto statement of the files."""
    digests = b"".join(bytes.fromhex(file.sha256) for file in manifest.files)
    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": name, "digest": {"sha256": digest_of(digests)}}],
        "predicateType": "https://model_signing/signature/v1.0",
        "predicate": {
            "serialization": {"method": "files", "hash_type": "sha256", "allow_symlinks": False},
            "resources": [
                {"name": f.name, "algorithm": "sha256", "digest": f.sha256} for f in manifest.files
            ],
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
