"""A back end that is frozen, and a list of hosts that starts with a standby."""

import contextlib
import os
import signal

import httpx
import psutil
import pytest

from epaup.errors import UnavailableError
from epaup_tx import Publisher
from tests.cluster.servers import Postgres, Seaweed, running
from tests.fleet import Fleet, eventually
from tests.transmitter.steps import Trainer


@contextlib.contextmanager
def frozen(server):
    os.kill(server.process.pid, signal.SIGSTOP)
    family = [psutil.Process(server.process.pid), *psutil.Process(server.process.pid).children()]
    try:
        for process in family:
            process.suspend()
        yield
    finally:
        for process in family:
            process.resume()


@pytest.mark.parametrize("kind", [Postgres, Seaweed])
def test_a_frozen_back_end_shows_in_readyz_and_fails_a_publish(backends, tmp_path, kind):
    with (
        Fleet(tmp_path, "--metrics", "127.0.0.1:0", serve=False) as fleet,
        Trainer(tmp_path / "a") as trainer,
    ):
        fleet.env |= backends
        url = fleet.serve().wait_for(r"health on (\S+)")[1]

        def readyz():
            return httpx.get(f"{url}/readyz", trust_env=False).status_code

        trainer.step()
        trainer.step()
        assert readyz() == 200
        with frozen(running(kind)):
            if kind is Seaweed:
                assert trainer.rollback("a").version == 1
            with pytest.raises(UnavailableError, match="failed"):
                trainer.step()
            eventually(lambda: readyz() == 503)
        eventually(lambda: readyz() == 200)
        assert not trainer.step().unchanged
        assert "Traceback" not in fleet.server.log


def test_of_several_hosts_the_one_that_takes_writes_is_used(backends, tmp_path, monkeypatch):
    with Postgres() as standby:
        primary = running(Postgres)
        database = backends["EPAUP_CATALOG"].rpartition("/")[2]
        standby.execute(f"CREATE DATABASE {database}")
        standby.process.send_signal(signal.SIGINT)  # A standby starts only from a clean stop.
        standby.process.wait()
        (standby.folder / "data/standby.signal").touch()
        standby.start()
        hosts = f"127.0.0.1:{standby.port},127.0.0.1:{primary.port}"
        monkeypatch.setenv("EPAUP_CATALOG", f"postgresql://epaup@{hosts}/{database}")
        with Trainer(tmp_path / "a") as trainer:
            trainer.step()
    monkeypatch.setenv("EPAUP_CATALOG", backends["EPAUP_CATALOG"])
    with Publisher() as publisher:
        assert [head.version for head in publisher.list()] == [1]
