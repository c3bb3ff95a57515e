"""The trust rules for drafts: frames that are signed as they are coded, before their record exists.

A draft lets frames be decoded, and nothing more. What comes out is used only if a signed head
names those very files.
"""

import secrets
from collections.abc import Sequence

from epaup.errors import InputError, TrustError
from epaup.formats.release import (
    INVESTIGATE,
    check_files,
    check_format,
    check_frames,
    parse,
    source_of,
)
from epaup.limits import LIMITS, check_limit
from epaup.names import digest_of, is_digest
from epaup.trust.dsse import DRAFT_FRAMES_TYPE, DRAFT_TYPE, PrivateKey, is_signed_by, sign
from epaup.trust.rules import TrustedKeyring, signer
from epaup_proto.v1.release_pb2 import Frame, Manifest, Pointer, Recipe
from epaup_proto.v1.trust_pb2 import Draft, DraftFrames, Envelope


class DraftSigner:
    def __init__(self, draft: Draft, key: PrivateKey) -> None:
        draft.nonce = secrets.token_bytes(16)
        self.opening = sign(DRAFT_TYPE, draft.SerializeToString(), key)
        self.id = digest_of(self.opening.payload)
        self._key = key
        self._count = 0

    def sign(self, frames: Sequence[Frame]) -> Envelope:
        """The next frames."""
        batch = DraftFrames(draft=self.id, first=self._count, frames=frames)
        self._count += len(frames)
        return sign(DRAFT_FRAMES_TYPE, batch.SerializeToString(), self._key)


class TrustedDraft:
    """A draft by a key that may sign its name. It takes no more frames than fill its files."""

    def __init__(self, keyring: TrustedKeyring, name: str, opening: Envelope) -> None:
        check_limit("bytes in a draft's opening", opening.ByteSize(), LIMITS.draft_opening_bytes)
        if not keyring.allows(signer(opening), name):
            raise TrustError(f"a draft of {name!r} is by a key that may not sign it", INVESTIGATE)
        self.name = name
        self.opening = opening
        self.id = digest_of(opening.payload)
        self._key = keyring.publishers[signer(opening)].key
        body = parse(Draft, self._verified(opening, DRAFT_TYPE))
        if (body.fleet, body.name) != (keyring.fleet, name):
            raise TrustError(f"a draft of {name!r} is of another name or fleet", INVESTIGATE)
        self.sequence = body.sequence
        self.manifest: Manifest = body.manifest
        """It has no digests."""
        self._recipe = Recipe(source=body.source if body.HasField("source") else None)
        self.size = sum(file.size for file in self.manifest.files)
        self.coded_bytes = 0
        """Of the frames so far."""
        self._count = self._filled = self._signed_bytes = 0
        check_format(f"a draft of {name!r}", self.manifest.format)
        check_files([file.name for file in self.manifest.files], self.size)
        if self.source is not None and not is_digest(self.source.release):
            raise InputError("a draft's source is not named by a digest")

    @property
    def source(self) -> Pointer | None:
        return source_of(self._recipe)

    @property
    def has_all_frames(self) -> bool:
        return self._filled == self.size

    def accept(self, envelope: Envelope) -> Sequence[Frame]:
        """The next frames."""
        batch = parse(DraftFrames, self._verified(envelope, DRAFT_FRAMES_TYPE))
        if (batch.draft, batch.first) != (self.id, self._count) or not batch.frames:
            raise TrustError(f"frames of a draft of {self.name!r} are out of place", INVESTIGATE)
        check_frames(Recipe(source=self.source, frames=batch.frames))
        self._count += len(batch.frames)
        self._filled += sum(frame.size for frame in batch.frames)
        self.coded_bytes += sum(frame.coded_size for frame in batch.frames)
        self._signed_bytes += envelope.ByteSize()
        check_limit("bytes in a draft", self._filled, self.size)
        check_limit("coded bytes in a draft", self.coded_bytes, 2 * self.size + LIMITS.report_bytes)
        check_limit("bytes in a draft's signatures", self._signed_bytes, LIMITS.message_bytes)
        return batch.frames

    def _verified(self, envelope: Envelope, payload_type: str) -> bytes:
        if not is_signed_by(envelope, payload_type, self._key):
            raise TrustError(f"a signature in a draft of {self.name!r} is wrong", INVESTIGATE)
        return envelope.payload
