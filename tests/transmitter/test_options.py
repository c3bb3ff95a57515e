"""Options that would otherwise be ignored, or do harm."""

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
