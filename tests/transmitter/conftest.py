import pytest

from tests.transmitter.steps import Trainer


@pytest.fixture
def trainer(private_home, tmp_path):
    with Trainer(tmp_path / "adapter") as made:
        yield made
