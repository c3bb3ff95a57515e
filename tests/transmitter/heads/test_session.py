"""Nothing waits without end behind a suspended trainer, and an upload resumes."""

import contextlib
import itertools
import signal
import subprocess
import sys

import pytest

from epaup.errors import ConflictError
from epaup.transport.connection import Connection, LinkError
from epaup_tx import Admin
from epaup_tx.heads import session
from tests.synthetic import Training, square, weights_of
from tests.system.test_faults import brittle_link
from tests.transmitter.steps import Trainer

SUSPENDED = """
import sys
from epaup_tx import Publisher

def suspend_once(task, done, total, seen=[]):
    if task == "compressing" and not seen:
        seen.append(print(flush=True))
        sys.stdin.read()

print(Publisher().publish(sys.argv[1], "a", progress=suspend_once).version)
"""


def test_a_suspended_trainer_holds_up_no_rollback_and_no_publish_for_ever(trainer, tmp_path):
    trainer.step()
    trainer.step()
    folder = Training(square(2, 256), seed=5).save(tmp_path / "next")
    command = [sys.executable, "-c", SUSPENDED, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as suspended:
        suspended.stdout.readline()
        suspended.send_signal(signal.SIGSTOP)
        try:
            assert trainer.rollback("a").version == 1
            with pytest.raises(ConflictError, match="suspended"):
                trainer.step(timeout=0.1)
        finally:
            suspended.send_signal(signal.SIGCONT)
        assert suspended.communicate()[0] == b"4\n"
    assert weights_of(trainer.fetch("a")) == weights_of(folder)


def test_an_upload_resumes_on_a_link_that_never_lasts_for_a_whole_frame(fleet, tmp_path):
    with brittle_link(fleet.address, 300_000) as address, Admin() as admin:
        far = {
            "home": tmp_path / "far",
            "invite": admin.invite("publish", address=address).invite,
            "key": fleet.home / "keys/publisher.pem",
        }
        with Trainer(tmp_path / "a", width=32768, **far) as trainer:
            assert trainer.step().wire_bytes > 4 * 300_000
        assert weights_of(admin.fetch("a")) == trainer.contents[1]
    assert list(fleet.home.glob("transmitter/blobs/.uploads/*")) == []


@pytest.mark.parametrize("has_time", [True, False])
def test_an_upload_outlasts_drops_that_gain_nothing_until_its_time_is_up(
    fleet, tmp_path, monkeypatch, has_time
):
    attempts, send = itertools.count(), Connection.upload

    def drop_at_first(*arguments):
        if next(attempts) < 6:
            raise LinkError("the link dropped")
        send(*arguments)

    monkeypatch.setattr(Connection, "send_draft", drop_at_first)
    monkeypatch.setattr(Connection, "upload", drop_at_first)
    monkeypatch.setattr(session, "RETRY_SECONDS", 0)
    monkeypatch.setattr(session, "_RECONNECT_SECONDS", 600 if has_time else 0)
    with (
        Admin() as admin,
        Trainer(
            tmp_path / "a", invite=admin.invite("publish", address=fleet.address).invite
        ) as trainer,
        contextlib.nullcontext() if has_time else pytest.raises(LinkError),
    ):
        assert trainer.step().version == 1
