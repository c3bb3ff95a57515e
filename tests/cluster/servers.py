"""Real PostgreSQL, SeaweedFS and nginx on loopback, each in a folder of its own."""

import atexit
import contextlib
import functools
import json
import os
import pwd
import re
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import httpx

from tests.fleet import eventually

ROOT = Path(__file__).parents[2]
PASSWORD = "catalog-secret"
# Always given, so that no S3 client goes looking for others.
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "tests",
    "AWS_SECRET_ACCESS_KEY": "bucket-secret",
    "AWS_REGION": "us-east-1",
    "PGPASSWORD": PASSWORD,
}


def program(name):
    """From PATH, or from where Debian keeps servers."""
    debian = [*map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"))), "/usr/sbin"]
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *debian]))
    if not found:
        raise SystemExit(f"{name} is not on PATH; see docs/contributing.md")
    return found


def free_ports(count):
    """Below the range that outgoing connections draw from, so a restart finds its port free."""
    ports = set()
    while len(ports) < count:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port := 20000 + secrets.randbelow(12000)))
            ports.add(port)
    return list(ports)


class Server:
    user = None
    stop_signal = signal.SIGKILL

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="epaup-test-"))
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                self.command(), stdout=log, stderr=log, cwd=self.folder, user=self.user
            )

        def is_up():
            assert self.process.poll() is None, (self.folder / "log").read_text()[-3000:]
            return self.answers()

        eventually(is_up, 120)

    def stop(self):
        """With no chance to shut down cleanly."""
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait()

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Postgres(Server):
    stop_signal = signal.SIGQUIT  # Ends every back end at once. The next start replays the log.

    def __init__(self):
        super().__init__()
        (self.port,) = free_ports(1)
        (self.folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # It refuses to run as root.
            self.user = pwd.getpwnam("nobody").pw_uid
            os.chown(self.folder, self.user, -1)
        options = ["-U", "epaup", "-A", "scram-sha-256", "--pwfile", "password", "-E", "UTF8", "-N"]
        subprocess.run(
            [program("initdb"), "-D", "data", *options],
            cwd=self.folder,
            user=self.user,
            check=True,
            stdout=subprocess.DEVNULL,
        )

    def command(self):
        return [program("postgres"), "-D", "data", "-h", "127.0.0.1", f"-p{self.port}", "-k", ""]

    def answers(self):
        import psycopg

        with contextlib.suppress(psycopg.OperationalError):
            return self.execute("SELECT 1")

    def url(self, database):
        return f"postgresql://epaup@127.0.0.1:{self.port}/{database}"

    def execute(self, statement):
        import psycopg

        with psycopg.connect(self.url("postgres"), password=PASSWORD, autocommit=True) as session:
            return session.execute(statement)

    def new_catalog(self):
        self.execute(f"CREATE DATABASE {(name := 'fleet_' + secrets.token_hex(4))}")
        return self.url(name)


class Seaweed(Server):
    def __init__(self):
        super().__init__()
        self.port, *self._ports = free_ports(8)
        self.endpoint = f"http://127.0.0.1:{self.port}"
        keys = {
            "accessKey": CREDENTIALS["AWS_ACCESS_KEY_ID"],
            "secretKey": CREDENTIALS["AWS_SECRET_ACCESS_KEY"],
        }
        identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def command(self):
        parts = ["filer.port", "master.port", "volume.port"]
        parts += [f"{part}.grpc" for part in [*parts, "s3.port"]]
        return [
            program("weed"),
            *("server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024"),
            *("-volume.max=32", "-volume.minFreeSpace=0", "-filer.localSocket=filer.sock"),
            *("-s3", "-s3.config=s3.json", "-s3.localSocket=s3.sock", "-s3.port.iceberg=0"),
            f"-s3.port={self.port}",
            *(f"-{part}={port}" for part, port in zip(parts, self._ports, strict=True)),
        ]

    def answers(self):
        """A write through the filer makes the bucket, and shows that a volume is up."""
        with contextlib.suppress(httpx.HTTPError):
            url = f"http://127.0.0.1:{self._ports[0]}/buckets/adapters/probe"
            return (
                super().answers()
                and httpx.put(url, content=bytes(4096), trust_env=False).is_success
            )

    def __exit__(self, *exception):
        super().__exit__()
        for port in self._ports:  # It puts these in /tmp, whatever it is told.
            for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                path.unlink()

    def new_blobs(self):
        return f"s3://adapters/{secrets.token_hex(4)}?endpoint={self.endpoint}"


class Nginx(Server):
    """One of the files in deploy/nginx, with its addresses replaced."""

    def __init__(self, block, file, replacements):
        super().__init__()
        (self.port,) = free_ports(1)
        self.address = f"127.0.0.1:{self.port}"
        text = (ROOT / "deploy/nginx" / file).read_text()
        text = re.sub(r"listen \d+", f"listen {self.address}", text)
        for old, new in replacements.items():
            assert old in text
            text = text.replace(old, new)
        if block == "http":
            kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
            text += "".join(f"{kind}_temp_path {kind};" for kind in kinds) + "access_log off;"
        module = Path("/usr/lib/nginx/modules/ngx_stream_module.so")
        load = f"load_module {module};" if program("nginx") == "/usr/sbin/nginx" else ""
        (self.folder / "nginx.conf").write_text(
            f"{load} daemon off; master_process off; pid pid; events {{}} {block} {{\n{text}\n}}"
        )

    def command(self):
        return [program("nginx"), "-p", str(self.folder), "-c", "nginx.conf", "-e", "stderr"]


def balancer(addresses):
    replicas = {f"transmitter-{n}:7443": address for n, address in enumerate(addresses, 1)}
    return Nginx("stream", "balancer.conf", replicas)


class Mirror(Nginx):
    def __init__(self, origin):
        log = "log_format origin '$upstream_bytes_received $http_authorization'; proxy_cache_path cache"
        replacements = {
            "https://s3.us-east-1.amazonaws.com": origin,
            "proxy_ssl_trusted_certificate": "# ",
            "proxy_ssl_verify on;": "",
            "proxy_cache_path /var/cache/nginx/epaup": log,
            "access_log off;": "access_log requests origin; log_subrequest on;",
        }
        super().__init__("http", "mirror.conf", replacements)
        self.url = f"http://{self.address}"

    def requests(self):
        """For each slice: the bytes that the origin sent, and the client's Authorization."""
        lines = (line.split(" ", 1) for line in (self.folder / "requests").read_text().splitlines())
        return [(int(size.strip("-") or 0), login.strip("-")) for size, login in lines]

    def origin_bytes(self):
        return sum(size for size, _ in self.requests())


def metric(server, name):
    """One of a transmitter's own, summed over its labels."""
    page = httpx.get(server.wait_for(r"health on (\S+)")[1] + "/metrics", trust_env=False).text
    return sum(map(float, re.findall(rf"^epaup_tx_{name}\S* (\S+)", page, re.MULTILINE)))


@functools.cache
def running(kind):
    """One server of a kind for the whole process."""
    atexit.register((server := kind().__enter__()).__exit__)
    return server


def new_backends():
    """The variables for an empty catalog and an empty place for blobs."""
    return CREDENTIALS | {
        "EPAUP_CATALOG": running(Postgres).new_catalog(),
        "EPAUP_BLOBS": running(Seaweed).new_blobs(),
    }
