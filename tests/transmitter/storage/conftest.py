import contextlib

import pytest

from epaup_tx.fleet.home import Home
from epaup_tx.fleet.setup import ensure_set_up
from tests.cluster.fixtures import use_cluster


@pytest.fixture(params=["embedded", "cluster"])
def home(request, private_home, apart, tmp_path, monkeypatch):
    """A fleet's home, on SQLite and a folder or on PostgreSQL and S3."""
    if request.param == "cluster":
        use_cluster(monkeypatch)
    home = Home(tmp_path / "home")
    ensure_set_up(home)
    return home


@pytest.fixture
def repository(home):
    with contextlib.closing(home.open_repository()) as opened:
        yield opened
