import pytest

from epaup import errors
from epaup.errors import InputError
from epaup_tx import Publisher
from epaup_tx.admin import Admin
from epaup_tx.storage.backends import Backends
from tests.synthetic import Training, weights_of


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://epaup:se@cret@127.0.0.1/db",
        "postgresql://epaup:se/cret@127.0.0.1/db",
        "postgresql://epaup:se%cret@127.0.0.1/db",
        "mysql://epaup:secret@127.0.0.1/db",
        "host=127.0.0.1 password=secret",
    ],
)
def test_a_malformed_catalog_url_is_refused_unquoted(url, tmp_path):
    with pytest.raises(InputError, match="PGPASSWORD") as caught:
        Backends(url, "/blobs").open_database(tmp_path)
    assert "cret" not in str(caught.value) + repr(Backends(url, "/blobs"))


@pytest.mark.parametrize(
    "url",
    ["s3://key:secret@bucket", "s3://b?secret=1", "s3://b?endpoint=secret", "gs://b", "blobs"],
)
def test_a_malformed_blobs_url_is_refused_unquoted(url, tmp_path):
    with pytest.raises(InputError) as caught:
        Backends("", url).open_blobs(tmp_path)
    assert "secret" not in str(caught.value)


def test_a_shared_catalog_needs_shared_blobs():
    with pytest.raises(InputError, match="--blobs"):
        Backends("postgresql://127.0.0.1/db")


def test_a_missing_driver_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda module: None)
    with pytest.raises(InputError, match=r"pip install '\.\[postgres\]'"):
        Backends("postgresql://127.0.0.1/db", "/blobs").open_database(tmp_path)


def test_blobs_alone_can_move_to_another_folder(tmp_path):
    with Publisher() as publisher, Admin() as admin:
        publisher.publish(Training().save(tmp_path / "a"), "support")
        assert admin.move(blobs=str(tmp_path / "disk")).blobs == 1
        (tmp_path / "home/transmitter/blobs").rename(tmp_path / "old")
        assert weights_of(admin.fetch("support")) == weights_of(tmp_path / "a")
