"""Adapters in S3: against a small stand-in in CI, and against SeaweedFS with the cluster's tests."""

import hashlib
import http.server
import os
import tempfile
import threading
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import numpy as np
import pytest

from epaup.errors import InputError
from epaup.formats.safetensors import write_tensors
from epaup.lora import CONFIG, WEIGHTS
from epaup.transport.s3 import Bucket
from epaup_tx.read.reader import read_adapter
from tests.cluster.fixtures import require_servers
from tests.cluster.servers import CREDENTIALS, Seaweed, running
from tests.loras import lora_of, random_factors


class SmallS3(http.server.BaseHTTPRequestHandler):
    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.objects[unquote(self.path).removeprefix("/adapters/")] = body
        self.answer(b"")

    def do_GET(self):
        url = urlsplit(self.path)
        if not url.query:
            self.answer(self.server.objects.get(unquote(url.path).removeprefix("/adapters/")))
            return
        prefix = dict(parse_qsl(url.query))["prefix"]
        rows = [
            f"<Contents><Key>{escape(key)}</Key><Size>{len(body)}</Size>"
            f"<ETag>{hashlib.sha256(body).hexdigest()}</ETag>"
            "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
            for key, body in self.server.objects.items()
            if key.startswith(prefix)
        ]
        self.answer(f"<ListBucketResult>{''.join(rows)}</ListBucketResult>".encode())

    do_HEAD = do_GET

    def do_DELETE(self):
        del self.server.objects[unquote(self.path).removeprefix("/adapters/")]
        self.answer(b"")

    def answer(self, body):
        if body is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


class Place:
    """An empty prefix of a bucket."""

    def __init__(self, url):
        self.prefix, _, self.query = url.partition("?")

    def url(self, folder):
        return f"{self.prefix}/{folder}?{self.query}"

    def upload(self, folder, files):
        store = Bucket(self.url(folder)).store
        for name, data in files.items():
            store.put(name, data)


@pytest.fixture(params=["stand-in", "seaweed"])
def place(request, monkeypatch):
    for variable in [variable for variable in os.environ if variable.startswith("AWS_")]:
        monkeypatch.delenv(variable)
    for variable, value in CREDENTIALS.items():
        monkeypatch.setenv(variable, value)
    if request.param == "seaweed":
        require_servers()
        yield Place(running(Seaweed).new_blobs())
        return
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SmallS3) as server:
        server.objects = {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield Place(f"s3://adapters/runs?endpoint=http://127.0.0.1:{server.server_port}")
        server.shutdown()


def files(seed=0):
    return dict(lora_of(random_factors(seed=seed)).files)


def test_weights_beside_the_adapter_are_seen_in_a_bucket_too(place):
    head = bytes(write_tensors({"head.weight": np.ones((2, 2), "f4")}))
    place.upload("beside", files() | {"head.safetensors": head})
    with pytest.raises(InputError, match=r"s3://.*head\.safetensors holds weights beside"):
        read_adapter(place.url("beside"))


def test_only_the_adapters_files_are_fetched(place, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    shipped = files() | {"tokenizer.json": b"{}", "extra/标签 1.txt": b"a"}
    place.upload("lr=1e-4 支持/checkpoint-5", shipped | {"optimizer.pt": b"x", "logs/a": b"x"})
    totals = set()
    adapter = read_adapter(
        place.url("lr=1e-4 支持"), progress=lambda *step: totals.add(step[2]), include=["extra"]
    )
    assert (adapter.files, totals) == (shipped, {len(shipped)})
    assert (adapter.label, adapter.left_behind) == ("lr=1e-4 支持", ("logs/", "optimizer.pt"))
    assert adapter.location == f"{place.prefix}/lr=1e-4 支持"
    assert not list(tmp_path.glob("epaup-*"))


def test_errors_name_the_url(place):
    with pytest.raises(InputError, match=f"^{place.prefix}/run holds no adapter"):
        read_adapter(place.url("run"))
    place.upload("run/checkpoint-1", {CONFIG: files()[CONFIG]})
    with pytest.raises(InputError, match=f"^{place.prefix}/run/checkpoint-1/{WEIGHTS} is missing"):
        read_adapter(place.url("run"))
    place.upload("run/checkpoint-2", files())
    with pytest.raises(InputError, match="holds 2 adapters: checkpoint-1, checkpoint-2"):
        read_adapter(place.url("run"))


def test_an_upload_during_the_download_is_refused(place):
    def upload_after_the_config(task, done, total):
        if done == 1:
            place.upload("run", files(seed=1))

    place.upload("run", files())
    with pytest.raises(InputError, match="may be from two saves"):
        read_adapter(place.url("run"), progress=upload_after_the_config)
