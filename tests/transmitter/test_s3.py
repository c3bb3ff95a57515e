"""What is sent to S3, and what is made of its answers, against a stand-in on loopback."""

import http.server
import os
import threading

import pytest

from epaup.errors import InputError, NotFoundError, UnavailableError
from epaup_tx.storage.bucket import BucketBlobs
from tests.cluster.servers import CREDENTIALS


class Answering(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.server.asked.append((self.command, self.path, self.headers["Authorization"]))
        status, code = self.server.answer
        body = f"<Error><Code>{code}</Code><Token>secret</Token></Error>".encode() if code else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *arguments):
        pass


@pytest.fixture
def s3(tmp_path, monkeypatch):
    for variable in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(variable)
    for variable, value in CREDENTIALS.items():
        monkeypatch.setenv(variable, value)
    with http.server.HTTPServer(("127.0.0.1", 0), Answering) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", endpoint)
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        server.asked, server.answer = [], (204, "")
        server.open = lambda: BucketBlobs(f"s3://b?endpoint={endpoint}", tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_blob_is_deleted_by_a_plain_delete(s3):
    s3.open().delete("a", "blob")
    assert [asked[:2] for asked in s3.asked] == [("DELETE", "/b/a/blob")]


@pytest.mark.parametrize(
    ("status", "code", "hint"),
    [(404, "NoSuchBucket", "make the bucket"), (403, "RequestTimeTooSkewed", "clock")],
)
def test_a_refusal_is_told_by_its_code_and_is_no_missing_blob(s3, status, code, hint):
    s3.answer = status, code
    for ask in (s3.open().owner, lambda: list(s3.open().read("a", "blob", 0))):
        with pytest.raises(UnavailableError, match=code) as caught:
            ask()
        assert hint in caught.value.hint and "secret" not in str(caught.value)
    s3.answer = 404, "NoSuchKey"
    with pytest.raises(NotFoundError):
        list(s3.open().read("a", "blob", 0))


def test_a_profile_gives_its_keys_and_region_unless_variables_do(s3, tmp_path, monkeypatch):
    keys = "[{0}]\naws_access_key_id = {0}-key\naws_secret_access_key = 100%\n"
    (tmp_path / "credentials").write_text(keys.format("default") + keys.format("work"))
    (tmp_path / "config").write_text("[profile work]\nregion = eu-west-3\n[profile sso]\nsso_x = 1")

    def credential():
        s3.open().delete("a", "blob")
        key, _, region, *_ = s3.asked[-1][2].partition("Credential=")[2].split("/")
        return key, region

    monkeypatch.setenv("AWS_PROFILE", "work")
    assert credential() == ("tests", "us-east-1")
    for variable in CREDENTIALS:
        monkeypatch.delenv(variable)
    assert credential() == ("work-key", "eu-west-3")
    monkeypatch.delenv("AWS_PROFILE")
    assert credential()[0] == "default-key"
    monkeypatch.setenv("AWS_PROFILE", "sso")
    with pytest.raises(InputError, match="export-credentials"):
        s3.open()
