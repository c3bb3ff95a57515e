"""Blobs in S3, or in anything that speaks its protocol."""

import contextlib
from collections.abc import Generator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import obstore

from epaup.names import is_digest, is_name
from epaup.system import disk
from epaup.system.home import make_home
from epaup.system.threads import Workers
from epaup.transport.channel import CHUNK_BYTES
from epaup.transport.s3 import Bucket, error_code
from epaup_tx.storage.blobs import LINK_SECONDS, OWNER, Stored, missing_blob, sweep_abandoned

_PART_BYTES = 16 << 20  # S3 takes 10,000 parts, which then hold the largest blob.


class BucketBlobs:
    def __init__(self, url: str, home: Path) -> None:
        self._bucket = Bucket(url)
        self._store = self._bucket.store
        self._asking = self._bucket.asking
        self._home = home
        self.is_encrypted = self._bucket.is_encrypted

    def uploads(self) -> Path:
        return disk.make_folder(make_home(self._home) / "uploads")

    def put(self, name: str, blob: str, file: Path) -> None:
        with file.open("rb") as content, self._asking():
            store = self._store
            if file.stat().st_size > CHUNK_BYTES:
                # A store that is frozen already is found out first, by a short request.
                self._find(f"{name}/{blob}")
                store = self._bucket.patient_store
            store.put(f"{name}/{blob}", content, chunk_size=_PART_BYTES, max_concurrency=4)

    def read(self, name: str, blob: str, offset: int) -> Generator[bytes, None, None]:
        with self._asking():
            try:
                # S3 refuses a range that starts at the end, where a file gives nothing.
                if offset and offset >= self._store.head(f"{name}/{blob}")["size"]:
                    return
                options: Any = {"range": {"offset": offset}} if offset else None
                result = self._store.get(f"{name}/{blob}", options=options)
            except FileNotFoundError as error:
                if error_code(error) == "NoSuchBucket":
                    raise
                raise missing_blob(name, blob) from None
            yield from map(bytes, result.stream(CHUNK_BYTES))

    def presign(self, name: str, blob: str) -> str | None:
        with self._asking():
            return obstore.sign(self._store, "GET", f"{name}/{blob}", timedelta(0, LINK_SECONDS))

    def find(self, name: str, blobs: Sequence[str]) -> dict[str, Stored]:
        with self._asking(), Workers(40, "epaup-bucket") as pool:
            found = list(pool.map(self._find, [f"{name}/{blob}" for blob in blobs]))
        return {blob: stored for blob, stored in zip(blobs, found, strict=True) if stored}

    def names(self) -> list[str]:
        with self._asking():
            return sorted(filter(is_name, self._store.list_with_delimiter()["common_prefixes"]))

    def listing(self, name: str) -> dict[str, Stored]:
        with self._asking():
            items = self._store.list(name).collect()
        found = {}
        for item in items:
            blob = item["path"].removeprefix(f"{name}/")
            if is_digest(blob):
                found[blob] = _as_stored(item)
        return found

    def delete(self, name: str, blob: str) -> None:
        with self._asking(), contextlib.suppress(FileNotFoundError):
            self._store.delete(f"{name}/{blob}")

    def sweep(self) -> None:
        disk.sweep(self._home / "uploads")
        sweep_abandoned(self._home / "uploads")

    def owner(self) -> str | None:
        with self._asking():
            try:
                return bytes(self._store.get(OWNER).bytes()).decode(errors="replace")
            except FileNotFoundError as error:
                if error_code(error) == "NoSuchBucket":
                    raise
                return None

    def set_owner(self, fleet: str) -> None:
        with self._asking():
            self._store.put(OWNER, fleet.encode())

    def _find(self, path: str) -> Stored | None:
        try:
            return _as_stored(self._store.head(path))
        except FileNotFoundError:
            return None


def _as_stored(item: Any) -> Stored:
    return Stored(item["size"], item["last_modified"].timestamp())
