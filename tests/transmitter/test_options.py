"""Options that would otherwise be ignored, or do harm."""

import importlib.metadata
import signal

import pytest

from tests.fleet import Fleet
from tests.synthetic import Training


def test_a_divergence_limit_with_no_prompts_publishes_nothing(tmp_path):
    fleet = Fleet(tmp_path)
    done = fleet.tx("publish", Training().save(tmp_path / "a"), "--rank", 1, "--max-kl", 0.1)
    assert done.returncode == 2 and "--check" in done.stderr
    assert not fleet.home.exists()


@pytest.mark.parametrize("command", [("epaup-tx", "gc"), ("epaup-rx", "serve", "--mirror", "?")])
def test_a_negative_grace_is_refused(command, tmp_path):
    done = Fleet(tmp_path).run(*command, "--grace", -1)
    assert done.returncode == 2 and "--grace" in done.stderr


def test_ctrl_c_has_an_exit_code_of_its_own(fleet, tmp_path):
    receiver = fleet.spawn("epaup-rx", "serve")
    receiver.wait_for("connected to")
    receiver.process.send_signal(signal.SIGSTOP)
    waiting = fleet.spawn("epaup-tx", "publish", Training().save(tmp_path / "a"), "--wait")
    fleet.server.wait_for("committed")
    waiting.process.send_signal(signal.SIGINT)
    code = waiting.process.wait()
    receiver.process.send_signal(signal.SIGCONT)
    assert (code, waiting.log) == (130, "")


def test_each_command_names_its_version(fleet):
    for shown in (fleet.tx("--version"), fleet.rx("--version")):
        assert shown.stdout.split()[-1] == importlib.metadata.version("epaup")
