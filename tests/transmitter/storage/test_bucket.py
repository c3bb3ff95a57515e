import http.server
import threading
import time

import pytest

from epaup.errors import UnavailableError
from epaup.transport import s3
from epaup_tx.storage import bucket
from tests.cluster.servers import CREDENTIALS


class SlowBucket(http.server.BaseHTTPRequestHandler):
    """Takes its time over each upload."""

    def do_HEAD(self):
        self.send_error(404)

    def do_PUT(self):
        time.sleep(1.5)
        self.server.stored[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("ETag", '"1"')
        self.end_headers()


def test_a_large_upload_may_outlast_the_limit_on_silence(tmp_path, monkeypatch):
    for variable, value in CREDENTIALS.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setitem(s3.CLIENT, "read_timeout", "700ms")
    monkeypatch.setitem(s3.RETRY, "max_retries", 0)
    (file := tmp_path / "blob").write_bytes(bytes(2 << 20))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SlowBucket) as server:
        server.stored = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        blobs = bucket.BucketBlobs(
            f"s3://b?endpoint=http://127.0.0.1:{server.server_port}", tmp_path
        )
        try:
            blobs.put("a", "large", file)
            assert server.stored["/b/a/large"] == file.read_bytes()
            file.write_bytes(b"small")
            with pytest.raises(UnavailableError):
                blobs.put("a", "small", file)
        finally:
            server.shutdown()
