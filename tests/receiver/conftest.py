import pytest


@pytest.fixture(scope="module")
def form(tmp_path_factory):
    from tests.forms import make_form  # It loads torch, which most tests here do without.

    out = tmp_path_factory.mktemp("forms")
    return lambda name: make_form(name, out)
