"""Rollback, canaries, keys, collection, backup and recovery, with real receivers."""

import contextlib
import functools
import json
import shutil
import stat
from dataclasses import replace

import httpx
import pytest

from epaup import Client
from epaup.errors import ConflictError, InputError, NotFoundError, TrustError
from epaup.limits import LIMITS
from epaup.system import disk
from epaup.trust.invite import decode_invite
from epaup_rx import Receiver
from epaup_tx import Admin, Publisher
from epaup_tx.fleet import certificates
from epaup_tx.fleet.key_files import ensure_key
from epaup_tx.heads.next_head import CurrentHead
from epaup_tx.heads.session import Session
from epaup_tx.keys import make_publisher_key
from tests.fleet import Fleet, eventually
from tests.synthetic import weights_of
from tests.transmitter import steps

Trainer = functools.partial(steps.Trainer, layers=4, width=1024)


@pytest.fixture
def trainer(tmp_path):
    with Trainer(tmp_path / "adapter") as made:
        yield made


def running(receiver, name="a"):
    release = receiver.live().get(name)
    return release and release.version


def test_rollback_fetches_nothing_and_skips_what_was_rolled_back(fleet, trainer):
    with Receiver() as receiver:
        for _ in range(3):
            trainer.step(wait=True)
        [arrived] = fleet.json("epaup-tx", "rollback", "a", "--wait")["receivers"]
        assert (arrived["version"], arrived["fetched_bytes"], running(receiver)) == (2, 0, 2)
        assert trainer.step(wait=True).version == 5
        assert [trainer.rollback("a", wait=True).version for _ in range(2)] == [2, 1]
        with pytest.raises(NotFoundError, match="no earlier version"):
            trainer.rollback("a")
        trainer.rollback("a", to=3, wait=True)
        assert weights_of(receiver.live()["a"].path) == trainer.contents[3]
    assert [head["version"] for head in fleet.json("epaup-tx", "history", "a")] == [
        3,
        1,
        2,
        5,
        2,
        3,
        2,
        1,
    ]


def test_a_retired_name_stops_everywhere_until_it_is_brought_back(fleet, trainer, tmp_path):
    with Receiver(store=tmp_path / "store") as receiver:
        trainer.step(wait=True)
        assert "retired" in fleet.tx("retire", "a", "--wait").stdout
        with pytest.raises(NotFoundError, match="retired"), receiver.use("a@1", timeout=0):
            pass
    assert "retired" in fleet.rx("pull", "a").stderr
    with Receiver(store=tmp_path / "store") as receiver:
        assert running(receiver) is None
        trainer.rollback("a", wait=True)
        assert running(receiver) == 1


def test_a_canary_reaches_its_receivers_and_ends_in_each_of_three_ways(fleet, trainer, tmp_path):
    with contextlib.ExitStack() as stack:
        for n in range(6):  # Known ids, so that the same receivers draw each canary in every run.
            disk.write_file(tmp_path / str(n) / "identity", b"%32d" % n)
        receivers = [stack.enter_context(Receiver(store=tmp_path / str(n))) for n in range(6)]
        with pytest.raises(InputError, match="no stable version"):
            trainer.step(canary="50%")
        trainer.step(wait=True)

        def versions():
            return {running(receiver) for receiver in receivers}

        canary = trainer.step(canary="50%", wait=True)
        assert all(r.version == r.assigned_version for r in canary.receivers)
        assert {r.id: r.version for r in canary.receivers} == {r.id: running(r) for r in receivers}
        assert trainer.publish(tmp_path / "adapter", "a", canary="100%", wait=True).version == 2
        assert versions() == {2}
        trainer.rollback("a", wait=True)
        assert versions() == {1}

        canary = trainer.step(canary=0.5, wait=True)
        assert fleet.json("epaup-tx", "promote", "a", "--wait")["canary_version"] is None
        assert versions() == {canary.version}

        trainer.step(canary="50%", wait=True)
        plain = trainer.step(wait=True)
        assert versions() == {plain.version}
        assert all(3 * r.fetched_bytes < plain.size_bytes for r in plain.receivers)
        with pytest.raises(InputError, match="no canary"):
            trainer.promote("a")


def test_a_rollback_that_loses_a_race_fails(fleet, trainer, tmp_path, monkeypatch):
    trainer.step(), trainer.step()
    with Admin() as admin:
        options = {
            "invite": admin.invite("publish").invite,
            "key": fleet.home / "keys/publisher.pem",
        }
    sign = CurrentHead.sign

    def sign_late(current, target, key):
        monkeypatch.setattr(CurrentHead, "sign", sign)
        with Trainer(tmp_path / "rival", home=tmp_path / "elsewhere", **options) as rival:
            rival.step(rate=1e-3)
        return sign(current, target, key)

    monkeypatch.setattr(CurrentHead, "sign", sign_late)
    with pytest.raises(ConflictError):
        trainer.rollback("a")
    assert trainer.list()[0].version == 3


def test_expiry_is_signed_and_carried_through_a_rollback(trainer):
    trainer.step()
    trainer.step(expires="2h")
    assert trainer.list()[0].expires_at and trainer.rollback("a").expires_at
    trainer.step()
    assert trainer.list()[0].expires_at is None


def test_collection_keeps_every_route_that_is_needed(fleet, trainer, tmp_path):
    with Receiver():
        trainer.step(wait=True)  # This receiver goes silent, running version 1.
    for _ in range(24):
        trainer.step(rate=1e-4)
    trainer.step(canary="10%")
    collected = fleet.json("epaup-tx", "gc", "--keep", "3")
    route_start = trainer.kept()[1]
    assert trainer.kept() == [1, *range(route_start, 27)]
    assert route_start > 15 and collected["freed_bytes"] > 0
    for version in (1, 23, 24, 25, 26):
        assert (
            weights_of(trainer.fetch(f"a@{version}", tmp_path / f"s{version}"))
            == trainer.contents[version]
        )
    with pytest.raises(NotFoundError, match="collected"):
        trainer.rollback("a", to=10)
    assert fleet.json("epaup-tx", "gc", "--keep", "3")["blobs"] == 0


def test_a_blob_collected_under_a_publish_is_sent_again(trainer, monkeypatch):
    trainer.step()
    upload = Session.upload

    def upload_then_collect(*arguments):
        upload(*arguments)
        monkeypatch.undo()
        with Admin(trainer.home) as admin:
            assert admin.gc().blobs == 0
            assert admin.gc(grace=0).blobs == 1

    monkeypatch.setattr(Session, "upload", upload_then_collect)
    trainer.step()
    assert weights_of(trainer.fetch("a")) == trainer.contents[2]


def enrolled_key(fleet, folder):
    id, public = make_publisher_key(folder / "trainer.pem")
    fleet.json("epaup-tx", "keys", "enrol", public, "--names", "*")
    return id, folder / "trainer.pem"


@pytest.mark.parametrize(("choice", "serving"), [("--resign", 1), ("--no-resign", None)])
def test_revoking_a_key_lists_its_names_first(fleet, trainer, tmp_path, choice, serving):
    id, key = enrolled_key(fleet, tmp_path)
    with Receiver() as receiver, Trainer(tmp_path / "b", key=key) as other:
        other.step(wait=True)
        assert "serving as a" in fleet.tx("keys", "revoke", "trainer").stderr
        assert fleet.json("epaup-tx", "keys", "revoke", id[:12], choice)["names"] == ["a"]
        assert id not in fleet.tx("keys", "list", "--json").stdout
        eventually(lambda: trainer.status("a")[0].receivers[0].current or not serving)
        eventually(lambda: running(receiver) == serving)
        with pytest.raises(TrustError, match="revoked"):
            other.step()
        assert trainer.step(rate=1e-3, wait=True).version == running(receiver) > 1


def test_a_name_retired_by_a_revoked_key_stays_retired(fleet, trainer, tmp_path):
    _, key = enrolled_key(fleet, tmp_path)
    with Receiver(store=tmp_path / "store"), Trainer(tmp_path / "b", key=key) as other:
        trainer.step(wait=True)
        other.retire("a", wait=True)
        fleet.json("epaup-tx", "keys", "revoke", "trainer", "--no-resign")
        eventually(lambda: trainer.status("a")[0].receivers[0].sequence == 3)
    fleet.server.stop()
    with (
        Receiver(store=tmp_path / "store") as receiver,
        pytest.raises(NotFoundError, match="retired"),
    ):
        receiver.use("a", timeout=1).__enter__()


def test_a_revoked_keys_release_stops_under_another_keys_canary(fleet, trainer, tmp_path):
    _, key = enrolled_key(fleet, tmp_path)
    with Trainer(tmp_path / "b", key=key) as other:
        other.step(), trainer.step(rate=1e-3, canary="10%")
        trainer.step("b"), other.step("b", rate=1e-3, canary="10%")
        trainer.publish(tmp_path / "b", "b", canary="20%")
    assert fleet.json("epaup-tx", "keys", "revoke", "trainer", "--no-resign")["names"] == ["a", "b"]
    assert [(h.version, h.canary_version, h.problem) for h in trainer.list()] == [
        (None, None, None),
        (1, None, None),
    ]


def test_enrolling_again_cannot_stop_a_name_by_accident(fleet, tmp_path):
    _, key = enrolled_key(fleet, tmp_path)
    with Trainer(tmp_path / "b", key=key) as other:
        other.step()
    command = ["keys", "enrol", key.with_suffix(".pub"), "--names", "b"]
    assert "would stop a" in fleet.tx(*command).stderr
    assert fleet.json("epaup-tx", *command, "--names", "a")["names"] == ["b", "a"]


def test_a_name_is_won_back_from_a_key_that_exhausted_it(fleet, trainer, tmp_path, monkeypatch):
    _, key = enrolled_key(fleet, tmp_path)
    with Receiver() as receiver, Trainer(tmp_path / "b", key=key) as thief:
        trainer.step(wait=True)
        read = Session._read_current
        with monkeypatch.context() as patch:
            patch.setattr(
                Session,
                "_read_current",
                lambda session: replace(read(session), next_sequence=LIMITS.sequence),
            )
            thief.step(rate=1e-3, wait=True)
        with pytest.raises(TrustError, match="exhausted"):
            trainer.step()
        fleet.json("epaup-tx", "keys", "revoke", "trainer", "--no-resign")
        eventually(lambda: running(receiver) is None)
        assert trainer.head().action == "resign"
        # The thief's versions are unknown, so the clock gives the next number.
        assert 10**12 < trainer.step(wait=True).version == running(receiver) < 10**13


def test_old_invites_outlive_a_new_root_and_a_new_certificate(fleet, trainer, tmp_path):
    old = fleet.json("epaup-tx", "invite")["invite"]
    shutil.move(fleet.home / "keys/root.pem", root := tmp_path / "root.pem")
    shutil.copy(root, first_root := tmp_path / "first.pem")
    with Receiver(invite=old) as receiver:
        assert "--root-key" in fleet.tx("keys", "rotate-root").stderr
        for _ in range(2):
            fleet.json("epaup-tx", "keys", "rotate-root", "--root-key", root)
        assert (
            "not this fleet's root"
            in fleet.tx("keys", "rotate-root", "--root-key", first_root).stderr
        )
        before = served_certificate(fleet)
        fleet.json("epaup-tx", "keys", "renew-tls")
        eventually(lambda: served_certificate(fleet) != before)
        trainer.step(wait=True)
        assert running(receiver) == 1
    for number, invite in enumerate([old, fleet.json("epaup-tx", "invite")["invite"]]):
        with Client(invite=invite) as client:
            assert weights_of(client.fetch("a", tmp_path / str(number))) == trainer.contents[1]


def served_certificate(fleet):
    import socket
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    host, port = fleet.address.split(":")
    with context.wrap_socket(socket.create_connection((host, int(port)))) as connection:
        return connection.getpeercert(binary_form=True)


def test_the_users_own_certificate_is_served(fleet, trainer, tmp_path):
    import ssl

    own = certificates.issue(ensure_key(tmp_path / "own-authority.pem"))
    files = {
        "cert": own.tls_chain,
        "cert-key": own.tls_key,
        "ca": ssl.DER_cert_to_PEM_cert(own.tls_authority).encode(),
    }
    options = []
    for option, content in files.items():
        (tmp_path / option).write_bytes(content)
        options += [f"--{option}", tmp_path / option]
    assert (
        "cannot use"
        in fleet.tx(
            "keys", "renew-tls", *options[:3], tmp_path / "own-authority.pem", *options[4:]
        ).stderr
    )
    fleet.json("epaup-tx", "keys", "renew-tls", *options)
    eventually(
        lambda: served_certificate(fleet) == ssl.PEM_cert_to_DER_cert(own.tls_chain.decode())
    )
    assert trainer.step().version == 1


def test_a_revoked_invite_is_cut_off_but_keeps_serving(fleet, trainer):
    made = fleet.json("epaup-tx", "invite", "--label", "edge")
    with Receiver(invite=made["invite"]) as receiver:
        trainer.step(wait=True)
        fleet.json("epaup-tx", "uninvite", "edge")
        eventually(lambda: not trainer.status("a")[0].receivers[0].connected)
        assert "silent" in fleet.tx("status").stdout
        assert trainer.step().followers == 0
        assert running(receiver) == 1
    assert [i["revoked"] for i in fleet.json("epaup-tx", "invites")] == [False, True]


def test_recover_brings_back_a_catalog_restored_from_an_old_backup(fleet, tmp_path):
    id, _ = enrolled_key(fleet, tmp_path)
    invite = fleet.json("epaup-tx", "invite")["invite"]
    with Receiver(invite=invite, store=tmp_path / "store") as receiver:
        with Trainer(tmp_path / "adapter") as trainer:
            trainer.step(), trainer.step()
            fleet.json("epaup-tx", "backup", tmp_path / "backup")
            kept = dict(trainer.contents)
            trainer.step(), trainer.step(wait=True), trainer.step("late", wait=True)
            fleet.json("epaup-tx", "keys", "rotate-root")
            fleet.json("epaup-tx", "keys", "revoke", id)
            trainer.retire("late", wait=True)
        fleet.server.stop()
        shutil.rmtree(fleet.home)
        shutil.copytree(tmp_path / "backup", fleet.home)
        fleet.serve()
        eventually(lambda: "older than head 4" in fleet.tx("status", "a").stdout)
        assert running(receiver) == 4

        a, late = fleet.json("epaup-tx", "recover")
        assert (a["name"], a["version"], a["lost_version"]) == ("a", 2, 4)
        assert (late["name"], late["version"]) == ("late", None)
        assert id not in fleet.tx("keys", "list", "--json").stdout
        eventually(lambda: running(receiver) == 2)
        assert weights_of(receiver.live()["a"].path) == kept[2]
        assert fleet.json("epaup-tx", "recover") == []
        with Trainer(tmp_path / "adapter") as trainer:
            assert trainer.step(rate=1e-3, wait=True).version == a["sequence"] + 1 > 5


def test_status_tells_of_a_name_that_a_restored_catalog_lacks(fleet, tmp_path):
    invite = fleet.json("epaup-tx", "invite", "--role", "publish")["invite"]
    with Receiver(invite=invite, store=tmp_path / "store"):
        with Trainer(tmp_path / "adapter") as trainer:
            trainer.step(wait=True)
            fleet.json("epaup-tx", "backup", tmp_path / "backup")
            trainer.step("late", wait=True)
        fleet.server.stop()
        shutil.rmtree(fleet.home)
        shutil.copytree(tmp_path / "backup", fleet.home)
        fleet.serve()
        eventually(lambda: "lost: late" in fleet.tx("status").stdout)
        assert fleet.tx("status").stdout.startswith("1 problem")
        with Client(invite=invite) as client:  # Over gRPC, in pages.
            assert [bool(name.problem) for name in client.status()] == [False, True]
        assert "late" not in fleet.tx("status", "a*").stdout

        assert "run `epaup-tx recover`" not in fleet.tx("recover").stderr
        eventually(lambda: fleet.tx("status").stdout.startswith("all is well"))


def test_a_publisher_does_not_sign_over_a_catalog_that_went_back(trainer, tmp_path):
    trainer.step()
    with Admin() as admin:
        admin.backup(tmp_path / "backup")
    trainer.step()
    trainer.close()
    shutil.rmtree(trainer.home / "transmitter")
    shutil.copytree(tmp_path / "backup/transmitter", trainer.home / "transmitter")
    with Publisher() as publisher, pytest.raises(TrustError, match="recover"):
        publisher.publish(tmp_path / "adapter", "a")
    with Admin() as admin, Publisher() as publisher:
        [recovered] = admin.recover()
        assert publisher.publish(tmp_path / "adapter", "a").version == recovered.sequence + 1 > 3


def test_both_daemons_are_observable_and_keep_their_secrets(tmp_path):
    with (
        Fleet(tmp_path, "--metrics", "127.0.0.1:0", "--log-json") as fleet,
        Trainer(tmp_path / "adapter") as trainer,
    ):
        invite = fleet.json("epaup-tx", "invite")["invite"]
        receiver = fleet.spawn(
            "epaup-rx",
            "serve",
            "--listen",
            "127.0.0.1:0",
            env={"EPAUP_INVITE": invite, "EPAUP_LOG_JSON": "1"},
        )
        tx, rx = (daemon.wait_for(r"on (http://[\d.:]+)")[1] for daemon in (fleet.server, receiver))
        published = trainer.step(wait=True)
        watch = fleet.spawn("epaup-tx", "status", "a", "--watch")
        watch.wait_for("version 1; 1 of 1 receivers current")
        trainer.step(wait=True)
        watch.wait_for("version 2; 1 of 1 receivers current")

        assert all(
            httpx.get(url + path).status_code == 200
            for url in (tx, rx)
            for path in ("/healthz", "/readyz")
        )
        assert "epaup_tx_watchers 1.0" in httpx.get(f"{tx}/metrics").text
        assert 'epaup_rx_live_version{name="a"} 2.0' in httpx.get(f"{rx}/metrics").text
        assert fleet.json("epaup-rx", "status")["names"][0]["version"] == published.version + 1
        secrets = [
            *fleet.home.glob("keys/*.pem"),
            *fleet.home.glob("transmitter/catalog.db*"),
            fleet.home / "invite",
            fleet.home / "store/identity",
        ]
        assert {stat.S_IMODE(path.stat().st_mode) for path in secrets} == {0o600}
        assert stat.S_IMODE(fleet.home.stat().st_mode) == 0o700
        token = decode_invite(invite, "").token
        assert all(
            token.encode() not in path.read_bytes()
            for path in fleet.home.glob("transmitter/catalog.db*")
        )
        for daemon in (watch, receiver, fleet.server):
            assert daemon.stop() == 0
        for daemon in (receiver, fleet.server):
            assert [json.loads(line)["message"] for line in daemon.log.splitlines()][
                -1
            ] == "stopped"
            assert token not in daemon.log and invite not in daemon.log
