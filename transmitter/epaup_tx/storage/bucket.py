"""Blobs in S3, or in anything that speaks its protocol."""

import contextlib
import functools
import os
import re
from collections.abc import Generator, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from epaup.errors import InputError, UnavailableError
from epaup.names import is_digest, is_name
from epaup.system import disk
from epaup.system.home import make_home
from epaup.transport.channel import CHUNK_BYTES
from epaup_tx.storage.blobs import LINK_SECONDS, OWNER, missing_blob

_URL = re.compile(r"s3://([A-Za-z0-9._-]+)(?:/([^?@]*))?(?:\?([^@]*))?")
# A stream lasts as long as its reader needs, so it is silence that is limited.
_CLIENT: Any = {"connect_timeout": "5s", "read_timeout": "20s", "timeout": "24h"}
# That silence includes the time to send a request's body. This allows the parts in flight 1 Mbit/s.
_SENDING: Any = {"read_timeout": "10m"}
# Short, since a commit asks while it is the catalog's one writer. Callers try again.
_RETRY: Any = {"max_retries": 3, "retry_timeout": timedelta(seconds=10)}
_PART_BYTES = 16 << 20  # S3 takes 10,000 parts, which then hold the largest blob.


class BucketBlobs:
    def __init__(self, url: str, home: Path) -> None:
        found = _URL.fullmatch(url)
        config: Any = dict(parse_qsl(found[3] or "")) if found else {}
        if not found or config.keys() - {"endpoint", "region"}:
            raise InputError(
                "the blobs' URL is not s3://BUCKET/PREFIX, with at most ?endpoint=URL&region=NAME",
                "give credentials as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            )
        variables = (os.environ.get(f"AWS_ENDPOINT{end}") for end in ("_URL_S3", "_URL", ""))
        endpoint = config.pop("endpoint", None) or next(filter(None, variables), "")
        if endpoint and not re.fullmatch(r"https?://[\w.:\[\]/-]+", endpoint, re.ASCII):
            raise InputError("the S3 endpoint is not a URL", "write it as https://HOST:PORT")
        self.is_encrypted = not endpoint.startswith("http:")
        prefix = (found[2] or "").strip("/")
        self._label, self._home = f"s3://{found[1]}/{prefix}", home
        self._open = functools.partial(
            S3Store,
            found[1],
            prefix=prefix or None,
            config=config | ({"aws_endpoint_url_s3": endpoint} if endpoint else {}),
            retry_config=_RETRY,
        )
        self._client = _CLIENT | {"allow_http": not self.is_encrypted}
        with self._asking():
            self._store = self._open(client_options=self._client)

    @functools.cached_property
    def _patient_store(self) -> S3Store:
        return self._open(client_options=self._client | _SENDING)

    def scratch(self) -> contextlib.AbstractContextManager[Path]:
        return disk.scratch_folder(disk.make_folder(make_home(self._home) / "uploads"))

    def put(self, name: str, blob: str, file: Path) -> None:
        with file.open("rb") as content, self._asking():
            store = self._patient_store if file.stat().st_size > CHUNK_BYTES else self._store
            store.put(f"{name}/{blob}", content, chunk_size=_PART_BYTES, max_concurrency=4)

    def read(self, name: str, blob: str, offset: int) -> Generator[bytes, None, None]:
        with self._asking():
            try:
                # S3 refuses a range that starts at the end, where a file gives nothing.
                if offset and offset >= self._store.head(f"{name}/{blob}")["size"]:
                    return
                options: Any = {"range": {"offset": offset}} if offset else None
                result = self._store.get(f"{name}/{blob}", options=options)
            except FileNotFoundError:
                raise missing_blob(name, blob) from None
            yield from map(bytes, result.stream(CHUNK_BYTES))

    def presign(self, name: str, blob: str) -> str | None:
        with self._asking():
            return obstore.sign(self._store, "GET", f"{name}/{blob}", timedelta(0, LINK_SECONDS))

    def has(self, name: str, blob: str) -> bool:
        with self._asking(), contextlib.suppress(FileNotFoundError):
            return bool(self._store.head(f"{name}/{blob}"))
        return False

    def names(self) -> list[str]:
        with self._asking():
            return sorted(filter(is_name, self._store.list_with_delimiter()["common_prefixes"]))

    def listing(self, name: str) -> dict[str, tuple[int, float]]:
        with self._asking():
            return {
                blob: (item["size"], item["last_modified"].timestamp())
                for item in self._store.list(name).collect()
                if is_digest(blob := item["path"].removeprefix(f"{name}/"))
            }

    def delete(self, name: str, blob: str) -> None:
        with self._asking(), contextlib.suppress(FileNotFoundError):
            self._store.delete(f"{name}/{blob}")

    def sweep(self) -> None:
        disk.sweep(self._home / "uploads")

    def owner(self) -> str | None:
        with self._asking(), contextlib.suppress(FileNotFoundError):
            return bytes(self._store.get(OWNER).bytes()).decode(errors="replace")
        return None

    def set_owner(self, fleet: str) -> None:
        with self._asking():
            self._store.put(OWNER, fleet.encode())

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            # The body of a refusal can quote the request, and so a session's token.
            reason = re.split(r"[\n<]", str(error))[0].rstrip(": ")
            raise UnavailableError(
                f"the blob store {self._label} failed: {reason}",
                "check that the bucket exists and can be reached, and the AWS_* credentials",
            ) from None
