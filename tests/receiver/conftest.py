import pytest


@pytest.fixture(scope="module")
def form(tmp_path_factory):
    from tests.forms import make_form  # It loads torch, which most tests here do without.

    out = tmp_path_factory.mktemp("forms")
    return lambda name: make_form(name, out)


@pytest.fixture
def stage(tmp_path, monkeypatch):
    from epaup_rx.sync import follower
    from tests.receiver.stage import Stage

    monkeypatch.setattr(follower, "_ENGINE_CHECK_SECONDS", 0.05)
    with Stage(tmp_path) as made:
        yield made
