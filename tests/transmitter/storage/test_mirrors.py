"""A mirror that misbehaves costs time, and nothing else."""

import base64
import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from epaup import Client
from epaup.errors import InputError
from epaup.transport import mirror
from epaup.transport.connection import Connection
from epaup.trust.invite import home_invite
from epaup_rx import Receiver
from epaup_tx import Publisher
from epaup_tx.server import links
from epaup_tx.storage.blobs import FolderBlobs
from tests.fleet import Fleet
from tests.synthetic import Training, square, weights_of


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirrored")
    with Fleet(folder, apart=True) as fleet, Publisher(fleet.home) as publisher:
        publisher.publish(Training(square(8, 4096), rank=32).save(folder / "a"), "support")
        (fleet.blob,) = (fleet.home / "transmitter/blobs/support").iterdir()
        yield fleet


@contextlib.contextmanager
def mirror_that(answer):
    """Gives its URL, and the requests that it gets."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, dict(self.headers)))
            with contextlib.suppress(OSError):
                answer(self.wfile.write)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def drip(write, start):
    write(start)
    for _ in range(600):
        write(b"x")
        time.sleep(0.05)


OK = b"HTTP/1.0 200 OK\r\n\r\n"
FAULTS = {
    "lacks it": lambda write, blob: write(b"HTTP/1.0 404 No\r\n\r\n"),
    "fails": lambda write, blob: write(b"HTTP/1.0 503 No\r\n\r\n"),
    "redirects": lambda write, blob: write(b"HTTP/1.0 302 Go\r\nLocation: /elsewhere\r\n\r\n"),
    "speaks no HTTP": lambda write, blob: write(blob[:999]),
    "sends a page": lambda write, blob: write(OK + b"<html>Please log in</html>"),
    "stops half way": lambda write, blob: write(OK + blob[: len(blob) // 2]),
    "flips a bit": lambda write, blob: write(OK + blob[:-9] + bytes([blob[-9] ^ 1]) + blob[-8:]),
    "drips its body": lambda write, blob: drip(write, OK),
    "drips its headers": lambda write, blob: drip(write, b"HTTP/1.0 200 OK\r\nX: "),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_mirror_falls_back_to_the_transmitter(served, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(mirror, "PATIENCE_SECONDS", 1 if "drips" in fault else 60)
    blob = served.blob.read_bytes()
    with (
        mirror_that(lambda write: FAULTS[fault](write, blob)) as (url, seen),
        Client(served.home, mirror=url) as client,
    ):
        assert weights_of(client.fetch("support", tmp_path)) == weights_of(served.folder / "a")
    assert len(seen) <= (2 if fault == "lacks it" else 1)


def test_a_mirror_gets_its_own_login_and_never_the_token(served, tmp_path, caplog):
    caplog.set_level("INFO")
    with mirror_that(lambda write: write(b"HTTP/1.0 500 No\r\n\r\n")) as (url, seen):
        login = url.replace("//", "//fleet:p%40ss@") + "/cache/"
        with Receiver(store=tmp_path / "store", home=served.home, mirror=login) as receiver:
            receiver.wait("support")
    ((path, headers),) = seen
    assert path.startswith(f"/cache/support/{served.blob.name}?")
    assert headers["Authorization"] == "Basic " + base64.b64encode(b"fleet:p@ss").decode()
    assert home_invite(served.home).token not in repr(seen)
    assert "answered 500" in caplog.text
    assert "p%40ss" not in caplog.text and "signature" not in caplog.text


def test_a_read_resumes_at_a_mirror_that_ignores_ranges(served):
    blob = served.blob.read_bytes().swapcase()  # So that it is told from the transmitter's.
    with mirror_that(lambda write: write(OK + blob)) as (url, seen):
        with contextlib.closing(Connection(lambda: home_invite(served.home), url)) as connection:
            assert b"".join(connection.read("support", served.blob.name, 70000)) == blob[70000:]
        assert seen[0][1]["Range"] == "bytes=70000-"


def test_a_link_to_anything_but_the_blob_is_not_followed():
    with mirror_that(lambda write: write(OK)) as (url, seen), pytest.raises(mirror.BypassError):
        list(mirror.Bypass(None).read(f"{url}/admin?/support/abc", "support", "abc", 0))
    assert seen == []


@pytest.mark.parametrize(
    "url", ["cache:80", "ftp://x", "http://", "http://u:se/cret@x", "http://x?a"]
)
def test_a_mirror_must_be_a_url(url):
    with pytest.raises(InputError, match="not a URL") as caught:
        Client(mirror=url)
    assert "cret" not in str(caught.value)


def test_the_mirror_port_answers_only_a_fresh_link_to_that_blob(served, monkeypatch):
    blobs = FolderBlobs(served.blob.parents[1])
    signer = links.Links(blobs, None, lambda: b"secret")
    link = signer.link("support", served.blob.name, mirror.pb.WAY_MIRROR)
    other = signer.link("support", "0" * 64, mirror.pb.WAY_MIRROR)
    monkeypatch.setattr(links, "LINK_SECONDS", -1)
    expired = signer.link("support", served.blob.name, mirror.pb.WAY_MIRROR)
    with (
        signer.serving(blobs, "127.0.0.1:0") as address,
        httpx.Client(base_url=f"http://{address}", trust_env=False) as http,
    ):
        assert http.get(link, headers={"Range": "bytes=5-"}).content == served.blob.read_bytes()[5:]
        assert http.get(other).status_code == 404
        borrowed = other.replace("0" * 64, served.blob.name)
        for refused in (
            expired,
            borrowed,
            link.partition("?")[0],
            link.replace("until=", "until=9"),
        ):
            assert http.get(refused).status_code == 403
