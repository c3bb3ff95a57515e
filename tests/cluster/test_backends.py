import httpx
import pytest

from epaup import Client
from epaup.errors import InputError
from epaup_rx import Receiver
from epaup_tx import Publisher
from epaup_tx.admin import Admin
from epaup_tx.fleet.home import Home
from epaup_tx.storage.backends import Backends
from epaup_tx.storage.bucket import BucketBlobs
from tests.cluster.servers import CREDENTIALS, PASSWORD, Seaweed, new_backends, running
from tests.fleet import Fleet
from tests.synthetic import Training, weights_of


def flags(backends):
    return ["--catalog", backends["EPAUP_CATALOG"], "--blobs", backends["EPAUP_BLOBS"]]


@pytest.fixture
def unset(backends, monkeypatch):
    """Back ends that no variable names."""
    monkeypatch.delenv("EPAUP_CATALOG")
    monkeypatch.delenv("EPAUP_BLOBS")
    return backends


def test_a_home_remembers_its_back_ends_for_every_verb(unset, tmp_path):
    training = Training()
    with Fleet(tmp_path, *flags(unset)) as fleet:
        for _ in range(2):
            fleet.json("epaup-tx", "publish", training.step().save(tmp_path / "support"))
        pulled = fleet.json("epaup-rx", "pull", "support")
        assert weights_of(pulled["path"]) == weights_of(tmp_path / "support")
        fleet.server.stop()
        for verb in ("rollback support", "status", "invite", "keys rotate-root", "gc", "recover"):
            fleet.json("epaup-tx", *verb.split())
        first, second = ({"EPAUP_HOME": str(tmp_path / name)} for name in ("first", "second"))
        serve = ["serve", "--listen", "127.0.0.1:0", *flags(unset)]
        fleet.spawn("epaup-tx", *serve, env=second).wait_for("listening on")
        for elsewhere in (unset | first, second):
            (listed,) = fleet.json("epaup-tx", "list", env=elsewhere)
            assert listed["version"] == 1
        assert list(tmp_path.glob("*/keys")) == [fleet.home / "keys"]
    assert not (fleet.home / "transmitter/catalog.db").exists()


def test_a_move_takes_everything_and_the_fleet_carries_on(unset, tmp_path):
    training, folder = Training(), tmp_path / "a"
    with Fleet(tmp_path) as fleet, Admin() as admin, Publisher() as unaware:
        invite = admin.invite().invite
        admin.revoke_invite(admin.invite().id)
        with Receiver(store=tmp_path / "store", invite=invite) as receiver:
            for name in ("support", "support", "other"):
                unaware.publish(training.step().save(folder), name, wait=True)
            assert "stop it" in fleet.tx("move", *flags(unset)).stderr
            fleet.server.stop()
            before = admin.invites(), admin.keys(), unaware.history("support")
            moved = fleet.json("epaup-tx", "move", *flags(unset))
            assert moved == {"names": 2, "blobs": 3, "missing_blobs": 0}
            with pytest.raises(InputError, match="has been moved"):
                unaware.retire("other")
            (fleet.home / "transmitter").rename(tmp_path / "old")
            with Admin() as after, Publisher() as publisher:
                assert (after.invites(), after.keys(), after.history("support")) == before
                assert after.status("support")[0].receivers[0].current
                fleet.serve()
                done = publisher.publish(training.step().save(folder), "support")
            assert list(done.recipes) == ["delta"]
            receiver.wait("support", 3)
        with Client(invite=invite) as newcomer:
            assert weights_of(newcomer.fetch("support")) == weights_of(folder)


def test_fleets_are_never_mixed(unset, tmp_path):
    other = new_backends()
    with Fleet(tmp_path, serve=False) as fleet:

        def refusal(*arguments, home="home"):
            done = fleet.tx(*arguments, env={"EPAUP_HOME": str(tmp_path / home)})
            assert done.returncode in (2, 4), done.stderr
            return done.stderr

        serve = ["serve", "--listen", "127.0.0.1:0"]
        fleet.json("epaup-tx", "invite")
        fleet.json("epaup-tx", "invite", env=other | {"EPAUP_HOME": str(tmp_path / "other")})
        assert "epaup-tx move" in refusal(*serve, *flags(unset))
        assert "another fleet" in refusal(*serve, *flags(other))
        assert "already holds a fleet" in refusal("move", *flags(other))
        assert "another fleet's" in refusal("move", *flags(unset)[:2], *flags(other)[2:])
        assert "not that of" in refusal(*serve, *flags(other)[:2], *flags(unset)[2:], home="new")
        assert "no fleet yet" in refusal(*serve, "--replica", *flags(unset), home="new")
    assert list((tmp_path / "new").iterdir()) == []


def test_wrong_credentials_fail_without_being_shown(backends, tmp_path):
    url = backends["EPAUP_CATALOG"].replace("epaup@", "epaup:wrong-secret@")
    with Fleet(tmp_path, serve=False) as fleet:
        for wrong in ({"EPAUP_CATALOG": url}, {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}):
            done = fleet.tx("serve", "--listen", "127.0.0.1:0", env=backends | wrong)
            assert done.returncode == 4 and len(done.stderr.splitlines()) == 2, done.stderr
            assert "secret" not in done.stderr
        right = {"EPAUP_CATALOG": url.replace("wrong-secret", PASSWORD), "PGPASSWORD": ""}
        server = fleet.spawn("epaup-tx", "serve", "--listen", "127.0.0.1:0", env=backends | right)
        server.wait_for("listening on")
        assert "secret" not in server.log


def test_a_blob_is_not_public(backends, tmp_path):

    with Publisher() as publisher:
        publisher.publish(Training().save(tmp_path / "a"), "support")
    blobs = Home(tmp_path / "home").open_blobs()
    link = blobs.presign("support", *blobs.listing("support"))
    assert (
        link.startswith(running(Seaweed).endpoint)
        and CREDENTIALS["AWS_SECRET_ACCESS_KEY"] not in link
    )
    assert httpx.get(link, trust_env=False).status_code == 200
    assert httpx.get(link.partition("?")[0], trust_env=False).status_code == 403


@pytest.mark.parametrize("step", [(BucketBlobs, "put"), (Home, "remember")])
def test_a_move_that_is_cut_short_leaves_the_home_as_it_was(unset, tmp_path, monkeypatch, step):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    target = unset["EPAUP_CATALOG"], unset["EPAUP_BLOBS"]
    with Publisher() as publisher:
        publisher.publish(Training().save(tmp_path / "a"), "support")
    with monkeypatch.context() as patch, Admin() as admin, pytest.raises(KeyboardInterrupt):
        patch.setattr(*step, interrupt)
        admin.move(*target)
    assert Home(tmp_path / "home").backends == Backends()
    with Admin() as admin:
        assert admin.move(*target).blobs == 1
        assert weights_of(admin.fetch("support")) == weights_of(tmp_path / "a")


def test_pull_in_the_home_follows_a_move_to_replicas(unset, tmp_path):
    folder = Training().save(tmp_path / "support")
    with Fleet(tmp_path) as fleet:
        fleet.json("epaup-tx", "publish", folder)
        fleet.server.stop()
        assert "invite --address" in fleet.tx("move", *flags(unset)).stdout
        replica = fleet.spawn("epaup-tx", "serve", "--replica", "--listen", "127.0.0.1:0")
        fleet.json("epaup-tx", "invite", "--address", replica.wait_for(r"listening on (\S+),")[1])
        pulled = fleet.json("epaup-rx", "pull", "support", "--store", tmp_path / "store")
        assert weights_of(pulled["path"]) == weights_of(folder)
