"""However PostgreSQL comes to lose commits, no version means two things."""

import shutil
import subprocess

import pytest

from epaup_tx import Admin
from tests.cluster.servers import Postgres, program
from tests.transmitter.steps import Trainer


@pytest.fixture
def postgres(backends, monkeypatch):
    with Postgres() as server:
        monkeypatch.setenv("EPAUP_CATALOG", server.url("postgres"))
        yield server


def run(postgres, tool, *arguments):
    command = [program(tool), "-d", postgres.url("postgres"), *arguments]
    subprocess.run(command, cwd=postgres.folder, user=postgres.user, check=True)


def dump(postgres):
    run(postgres, "pg_dump", "--clean", "-f", "dump.sql")
    return lambda: run(postgres, "psql", "-q", "-f", "dump.sql")


def standby(postgres):
    run(postgres, "pg_basebackup", "--checkpoint=fast", "--no-sync", "-D", "standby")

    def fail_over():
        postgres.stop()
        shutil.rmtree(postgres.folder / "data")
        (postgres.folder / "standby").rename(postgres.folder / "data")
        postgres.start()

    return fail_over


def publish(tmp_path, seed):
    """By a trainer that remembers no head."""
    shutil.rmtree(tmp_path / "home/published", ignore_errors=True)
    with Trainer(tmp_path / "a", seed=seed) as trainer:
        return trainer.step().version


@pytest.mark.parametrize("copy", [dump, standby])
def test_a_copy_of_the_database_takes_no_number_that_was_lost(postgres, tmp_path, copy):
    publish(tmp_path, 0)
    restore = copy(postgres)
    assert publish(tmp_path, 1) == 2
    restore()
    first = publish(tmp_path, 2)
    assert first > 2
    assert publish(tmp_path, 3) == first + 1


def test_a_clean_restart_is_no_restore(postgres, tmp_path):
    publish(tmp_path, 0)
    postgres.process.terminate()
    postgres.process.wait()
    postgres.start()
    assert publish(tmp_path, 1) == 2


def test_a_copied_home_is_still_one_after_a_move(backends, tmp_path, monkeypatch):
    monkeypatch.delenv("EPAUP_CATALOG")
    monkeypatch.delenv("EPAUP_BLOBS")
    publish(tmp_path, 0)
    (tmp_path / "home").rename(tmp_path / "original")
    shutil.copytree(tmp_path / "original", tmp_path / "home")
    with Admin() as admin:
        admin.move(backends["EPAUP_CATALOG"], backends["EPAUP_BLOBS"])
    assert publish(tmp_path, 1) > 2
