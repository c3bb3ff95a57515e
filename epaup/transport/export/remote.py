"""An export in S3, or on a web server that serves plain files."""

import base64
import contextlib
import re
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar
from urllib.parse import unquote

from obstore.exceptions import BaseError, NotSupportedError
from obstore.store import HTTPStore, S3Store

from epaup.errors import InputError
from epaup.system.cancellation import Cancellation
from epaup.system.threads import Workers
from epaup.transport.connection import LinkError
from epaup.transport.s3 import CLIENT, RETRY, Bucket, error_code

T = TypeVar("T")

_WEB_URL = re.compile(r"(https?://)(?:([^/@]+)@)?([\w.:\[\]-]+(?:/[^?#@\s]*)?)", re.ASCII)
_CHUNK_BYTES = 128 << 10
_PART_BYTES = 8 << 20

_callers = Workers(256, "epaup-export")


def open_remote(url: str) -> "Remote":
    if url.startswith("s3://"):
        return InBucket(url)
    found = _WEB_URL.fullmatch(url)
    if not found:
        raise InputError(
            "the export's URL is not https://HOST/PATH or s3://BUCKET/PREFIX",
            "give the URL of the folder that `epaup-tx export` wrote, with no query",
        )
    return OnWeb(found[1] + found[3].rstrip("/"), found[2])


class Remote:
    poll_seconds = 1.0
    label: str
    _store: S3Store | HTTPStore

    def read(
        self, path: str, offset: int, cancellation: Cancellation
    ) -> Generator[bytes, None, None]:
        stream, skip = self._ask(lambda: self._open(path, offset), cancellation)
        while chunk := self._ask(lambda: bytes(next(stream, b"")), cancellation):
            if len(chunk) > skip:
                yield chunk[skip:]
            skip = max(0, skip - len(chunk))

    def size(self, path: str) -> int | None:
        try:
            return self._ask(lambda: self._store.head(path)["size"], Cancellation())
        except FileNotFoundError:
            return None

    def writing(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def sizes(self, folder: str) -> dict[str, int]:
        with self._asking():
            return {item["path"]: item["size"] for item in self._store.list(folder).collect()}

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        # Gathered first, so that a fault in reading them is not taken for the bucket's.
        content = b"".join(chunks)
        with self._asking():
            self._store_for_writing().put(path, content, chunk_size=_PART_BYTES, max_concurrency=4)

    def delete(self, path: str) -> None:
        with self._asking(), contextlib.suppress(FileNotFoundError):
            self._store.delete(path)

    def _store_for_writing(self) -> S3Store | HTTPStore:
        return self._store

    def _asking(self) -> contextlib.AbstractContextManager[None]:
        """Turn a failure into our own error."""
        raise NotImplementedError

    def _open(self, path: str, offset: int) -> tuple[Iterator[Any], int]:
        """The chunks, and how many of their bytes come before the offset."""
        if offset:
            with contextlib.suppress(NotSupportedError):  # The server ignores ranges.
                rest = self._store.get(path, options={"range": {"offset": offset}})
                return iter(rest.stream(_CHUNK_BYTES)), 0
        return iter(self._store.get(path).stream(_CHUNK_BYTES)), offset

    def _ask(self, call: Callable[[], T], cancellation: Cancellation) -> T:
        """On another thread, since nothing can interrupt the call itself."""
        has_ended = threading.Event()
        outcome = _callers.submit(call)
        outcome.add_done_callback(lambda _: has_ended.set())
        with cancellation.interrupting(has_ended.set):
            has_ended.wait()
        cancellation.check()
        error = outcome.exception()
        if isinstance(error, FileNotFoundError) and error_code(error) != "NoSuchBucket":
            raise FileNotFoundError
        with self._asking():
            return outcome.result()


class InBucket(Remote):
    def __init__(self, url: str) -> None:
        self._bucket = Bucket(url)
        self.label = self._bucket.label
        self._store = self._bucket.store

    def _store_for_writing(self) -> S3Store:
        return self._bucket.patient_store

    def _asking(self) -> contextlib.AbstractContextManager[None]:
        return self._bucket.asking()


class OnWeb(Remote):
    def __init__(self, url: str, login: str | None) -> None:
        self.label = url
        headers = {}
        if login:
            user, _, password = map(unquote, login.partition(":"))
            encoded = base64.b64encode(f"{user}:{password}".encode()).decode()
            headers["Authorization"] = f"Basic {encoded}"
        options = {"allow_http": url.startswith("http:"), "default_headers": headers}
        with self._asking():
            self._store = HTTPStore(url, client_options=CLIENT | options, retry_config=RETRY)

    def writing(self) -> contextlib.AbstractContextManager[None]:
        raise InputError(
            "an export cannot be written to a web server's URL",
            "export to the folder that it serves, or to s3://BUCKET/PREFIX",
        )

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            raise LinkError(
                f"cannot read the export at {self.label}: {_cause(error)}",
                "check the URL and its login, and that SSL_CERT_FILE names any private CA",
            ) from None


def _cause(error: Exception) -> str:
    """obstore's text is a page long, and has the cause at its bottom."""
    text = str(error)
    status = re.search(r"status code: (\d{3})", text)
    if status:
        return f"it answered {status[1]}"
    known = re.search(r"InvalidCertificate|ConnectionRefused|dns error|TimedOut", text)
    return known[0] if known else text.splitlines()[0]
