import base64
import json
import os
import ssl
import subprocess

from epaup.trust.invite import SERVER_NAME, decode_invite
from epaup_proto.v1.trust_pb2 import Head
from epaup_tx import Publisher
from epaup_tx.admin import Admin
from tests.cluster.servers import ROOT, program
from tests.fleet import Fleet
from tests.synthetic import Training, square, weights_of
from tests.system.test_formats import ARCHIVES, unpack
from tests.system.test_vectors import SETS, each_set


def run(*command, **variables):
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=120
    )


def node(script, *arguments, **variables):
    return run(program("node"), ROOT / "examples/typescript/dist" / script, *arguments, **variables)


@each_set
def test_the_typescript_client_passes_the_vectors(vectors):
    done = node("conformance.js", vectors.folder)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_typescript_client_follows_a_delta_from_a_format_1_release(tmp_path):
    unpack(ARCHIVES[0], tmp_path)
    fleet, adapter = Fleet(tmp_path), Training(square(2, 128), rank=4).save(tmp_path / "adapter")
    fleet.json("epaup-tx", "keys", "renew-tls")
    with fleet:
        published = fleet.json("epaup-tx", "publish", adapter, "--name", "support")
        invite = fleet.json("epaup-tx", "invite")["invite"]
        done = node("fetch.js", "support", tmp_path / "fetched", EPAUP_INVITE=invite)
    assert list(published["recipes"]) == ["delta"]
    assert done.returncode == 0, done.stderr
    assert weights_of(tmp_path / "fetched") == weights_of(adapter)


def test_the_typescript_client_fetches_verifies_and_checks_the_method(fleet, tmp_path):
    training, method = Training(square(3, 4096), rank=32), SETS[-1].folder / "method.json"
    with Publisher() as publisher, Admin() as admin:
        invite = admin.invite().invite
        admin.rotate_root()
        publisher.publish(SETS[-1].build_all(tmp_path / "vectors")[0][0], "method")
        for _ in range(5):
            publisher.publish(training.step(1e-4).save(tmp_path / "a"), "lora")
        admin.gc(keep=2)  # It then has a whole copy.

    def fetch(name, out, *more):
        return node("fetch.js", name, tmp_path / out, *more, EPAUP_INVITE=invite)

    done = fetch("method", "method", method)
    assert done.returncode == 0, done.stderr
    assert len(json.loads(done.stdout)["errors"]) == 2
    assert json.loads(fetch("lora", "lora").stdout)["version"] == 5
    assert weights_of(tmp_path / "lora") == weights_of(tmp_path / "a")

    wrong = json.loads(method.read_text())
    wrong["modules"][0]["P"][0][0] += 0.01
    (tmp_path / "wrong.json").write_text(json.dumps(wrong))
    assert "is off by" in fetch("method", "refused", tmp_path / "wrong.json").stderr
    for blob in (fleet.home / "transmitter/blobs/lora").iterdir():
        blob.write_bytes(blob.read_bytes()[:-9] + bytes(9))
    assert "differs from its digest" in fetch("lora", "refused").stderr
    assert not (tmp_path / "refused").exists()


def test_grpcurl_finds_and_calls_the_service(fleet, tmp_path):
    with Publisher() as publisher, Admin() as admin:
        published = publisher.publish(Training().save(tmp_path / "a"), "support")
        invite = decode_invite(admin.invite().invite, "")
    (tmp_path / "ca.pem").write_text(ssl.DER_cert_to_PEM_cert(invite.ca_certificate))

    def grpcurl(method, *options):
        trust = ["-cacert", tmp_path / "ca.pem", "-authority", SERVER_NAME]
        return run(program("grpcurl"), *trust, *options, invite.address, method, TOKEN=invite.token)

    assert "epaup.v1.Transmitter" in grpcurl("list").stdout
    assert "SERVING" in grpcurl("grpc.health.v1.Health/Check").stdout
    call = ["epaup.v1.Transmitter/List", "-d", '{"patterns": ["*"]}']
    assert "Unauthenticated" in grpcurl(*call).stderr
    state = json.loads(
        grpcurl(*call, "-expand-headers", "-H", "authorization: Bearer ${TOKEN}").stdout
    )
    head = Head.FromString(base64.b64decode(state["heads"][0]["head"]["payload"]))
    assert head.stable.release == published.digest
