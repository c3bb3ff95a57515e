import pytest

from tests.cluster.fixtures import require_servers, use_cluster


@pytest.fixture(autouse=True)
def servers(apart):
    require_servers()


@pytest.fixture
def backends(private_home, monkeypatch):
    return use_cluster(monkeypatch)
