"""Today's practice: sign, copy to a web server, curl, verify, load. Optionally through ZipNN.

It is given every advantage: imports are warm, and the receiver hears of a new version for free.
"""

import contextlib
import os
import shutil
import socket
import ssl
import subprocess
import time
from pathlib import Path

from epaup.system import disk
from epaup.trust.dsse import new_key
from epaup.trust.invite import SERVER_NAME
from epaup_tx.fleet import certificates
from epaup_tx.fleet.key_files import ensure_key
from tests.fleet import eventually
from tests.synthetic import WEIGHTS

_ZIPNN_BYTES = 256 << 20  # At a time, so that a file of any size fits in memory.
_NGINX = """
daemon off; user root; worker_processes 1; pid {0}/nginx.pid; error_log stderr error; events {{}}
http {{
  keepalive_timeout 1h; access_log off; sendfile on; client_body_temp_path {0}/temp; proxy_temp_path {0}/temp;
  fastcgi_temp_path {0}/temp; uwsgi_temp_path {0}/temp; scgi_temp_path {0}/temp;
  server {{
    listen {1}:{2} ssl; root {0}/bucket; ssl_certificate {0}/tls.crt; ssl_certificate_key {0}/tls.key;
    ssl_protocols TLSv1.3; dav_methods PUT; client_max_body_size 0; client_body_buffer_size 1m;
  }}
}}
"""


@contextlib.contextmanager
def web_server(folder, link, tls=None):
    """nginx with TLS on the near host, serving folder/bucket. Gives its HOST:PORT."""
    if not shutil.which("nginx"):
        raise SystemExit("today's practice needs nginx on PATH")
    folder = Path(folder)
    (folder / "bucket").mkdir(parents=True)
    ensure_key(folder / "signing.pem")
    tls = tls or certificates.issue(new_key())
    (folder / "tls.crt").write_bytes(tls.tls_chain)
    (folder / "tls.key").write_bytes(tls.tls_key)
    (folder / "ca.crt").write_text(ssl.DER_cert_to_PEM_cert(tls.tls_authority))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = _NGINX.format(folder, link.host, port)
    (folder / "nginx.conf").write_text(
        config if os.geteuid() == 0 else config.replace("user root;", "")
    )
    with subprocess.Popen(
        [*link.near, "nginx", "-e", "stderr", "-c", folder / "nginx.conf"]
    ) as nginx:
        try:
            eventually((folder / "nginx.pid").exists)
            yield f"{link.host}:{port}"
        finally:
            nginx.terminate()


def curl_command(folder, address, version, names, destination):
    """One curl, and one connection, for all the files."""
    command = ["curl", "-sSf", "--noproxy", "*", "--cacert", Path(folder, "ca.crt")]
    command += [
        "--connect-to",
        f"{SERVER_NAME}:443:{address}",
        "--output-dir",
        destination,
        "--create-dirs",
    ]
    return [
        *command,
        "--remote-name-all",
        *(f"https://{SERVER_NAME}/{version}/{name}" for name in names),
    ]


def _warm_zipnn():
    with contextlib.suppress(ImportError):  # Not every benchmark compares with it.
        import zipnn  # noqa: F401


def _zipnn(dtype):
    from zipnn import ZipNN

    return ZipNN(input_format="byte", bytearray_dtype=dtype, threads=os.cpu_count())


def _compress(source, target, dtype):
    with source.open("rb") as plain, target.open("wb") as packed:
        while piece := plain.read(_ZIPNN_BYTES):
            piece = _zipnn(dtype).compress(piece)
            packed.writelines([len(piece).to_bytes(8, "little"), piece])


def _decompress(source, target, dtype):
    with source.open("rb") as packed, target.open("wb") as plain:
        while size := int.from_bytes(packed.read(8), "little"):
            plain.write(_zipnn(dtype).decompress(packed.read(size)))


class Sender:
    def __init__(self, folder):
        import model_signing

        _warm_zipnn()
        self._folder = Path(folder)
        self._signing = model_signing.signing.Config().use_elliptic_key_signer(
            private_key=self._folder / "signing.pem"
        )

    def send(self, adapter, version, zipnn_dtype=None):
        """Gives when it began, and the files in the bucket."""
        began = time.monotonic()
        target = self._folder / "bucket" / version
        target.mkdir()
        self._signing.sign(adapter, target / "model.sig")
        for file in Path(adapter).iterdir():
            if zipnn_dtype and file.name == WEIGHTS:
                _compress(file, target / f"{WEIGHTS}.znn", zipnn_dtype)
            else:
                shutil.copyfile(file, target / file.name)
        for path in [*target.iterdir(), target]:
            disk.sync(path)
        return began, [file.name for file in target.iterdir()]


class Fetcher:
    def __init__(self, folder, address):
        import model_signing
        import safetensors.torch

        _warm_zipnn()
        self._folder = Path(folder)
        self._address = address
        self._load = safetensors.torch.load_file
        self._verifying = model_signing.verifying.Config().use_elliptic_key_verifier(
            public_key=self._folder / "signing.pub"
        )

    def download(self, version, names, zipnn_dtype=None):
        """Gives the verified folder."""
        target = self._folder / "received" / version
        subprocess.run(
            curl_command(self._folder, self._address, version, names, target), check=True
        )
        if zipnn_dtype:
            packed = target / f"{WEIGHTS}.znn"
            _decompress(packed, target / WEIGHTS, zipnn_dtype)
            packed.unlink()
        signature = (target / "model.sig").rename(target.with_name(f"{version}.sig"))
        self._verifying.verify(target, signature)
        return target

    def receive(self, version, names, zipnn_dtype=None):
        """Gives when the tensors were loaded, and how many there are."""
        tensors = self._load(self.download(version, names, zipnn_dtype) / WEIGHTS)
        return time.monotonic(), len(tensors)
