import os

import pytest

from tests.cluster.servers import new_backends


def require_servers():
    if not os.environ.get("EPAUP_TEST_CLUSTER"):
        pytest.skip("needs PostgreSQL, SeaweedFS, nginx, grpcurl and Node: run `make test-cluster`")


def use_cluster(monkeypatch):
    """Point this process at new back ends, with none of the user's own AWS or libpq settings."""
    require_servers()
    for key in [key for key in os.environ if key.startswith(("AWS_", "PG"))]:
        monkeypatch.delenv(key)
    variables = new_backends()
    for key, value in variables.items():
        monkeypatch.setenv(key, value)
    return variables
