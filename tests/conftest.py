import os
import signal

import pytest
from hypothesis import settings

from epaup_tx import Publisher
from tests.fleet import Fleet, keep_apart

os.environ.pop("CI", None)  # Most tests found a fleet by publishing.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell ignores Ctrl-C in its background jobs, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    """No test can reach the user's own home or fleet."""
    for key in [key for key in os.environ if key.startswith("EPAUP_") and "_TEST_" not in key]:
        monkeypatch.delenv(key)
    monkeypatch.setenv("EPAUP_HOME", str(tmp_path / "home"))


@pytest.fixture
def apart(tmp_path):
    """Every download crosses the link, since no store takes a release from another."""
    keep_apart(tmp_path / "home")


@pytest.fixture
def fleet(tmp_path):
    """A running transmitter, in the home that the SDK finds by default."""
    with Fleet(tmp_path) as running:
        yield running


@pytest.fixture(scope="module")
def shared_fleet(tmp_path_factory):
    """One running transmitter for all of a module's tests, in a home of its own."""
    with Fleet(tmp_path_factory.mktemp("fleet")) as running:
        yield running


@pytest.fixture(scope="module")
def shared_publisher(shared_fleet):
    with Publisher(shared_fleet.home) as publisher:
        yield publisher
