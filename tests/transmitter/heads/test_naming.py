"""A name that is made from a folder replaces only that folder's adapter."""

import itertools

import pytest

from epaup.errors import InputError
from epaup_tx import Publisher
from epaup_tx.read.saved.locate import location_of
from tests.loras import lora_of, random_factors, save

SEEDS = itertools.count()


def new_adapter():
    return lora_of(random_factors([(8, 8)], seed=next(SEEDS)))


@pytest.fixture
def publish(tmp_path):
    """Saves new weights in a folder and publishes it. Gives name@version."""

    def run(folder, name=None, **options):
        done = publisher.publish(save(new_adapter(), tmp_path / folder), name, **options)
        return f"{done.name}@{done.version}"

    with Publisher() as publisher:
        run.publisher = publisher
        yield run


def test_one_folder_is_published_again_and_again(publish, tmp_path, monkeypatch):
    assert [publish("adapter"), publish("adapter")] == ["adapter@1", "adapter@2"]
    monkeypatch.chdir(save(new_adapter(), tmp_path / "adapter"))
    assert publish.publisher.publish(".").version == 3
    assert publish("adapter/checkpoint-500") == "adapter@4"


@pytest.mark.parametrize(
    ("first", "second", "name"),
    [
        ("acme/final", "globex/final", "final"),
        ("客服", "销售", "adapter"),
        ("поддержка-v2", "продажи-v2", "v2"),
        ("acme/Support", "acme/support!", "support"),
    ],
)
def test_another_folder_needs_a_name_of_its_own(publish, first, second, name):
    assert publish(first) == f"{name}@1"
    with pytest.raises(InputError, match=f"{name}@1 was published from another folder"):
        publish(second)
    assert publish(first) == f"{name}@2"
    assert publish(second, "other") == "other@1"


def test_a_name_that_is_given_moves_it_to_the_new_folder(publish):
    publish("old/final")
    assert publish("new/final", "final") == "final@2"
    assert publish("new/final") == "final@3"
    with pytest.raises(InputError, match="such as --name old-final"):
        publish("old/final")


def test_a_release_that_records_no_folder_is_replaced_only_by_its_namesake(publish):
    publish.publisher.publish(new_adapter(), "adapter")
    with pytest.raises(InputError, match="adapter@1 may be another folder's"):
        publish("客服")
    assert publish("adapter") == "adapter@2"


def test_checkpoints_and_revisions_are_one_place(tmp_path):
    def places(*paths):
        return {location_of(tmp_path / path) for path in paths}

    assert len(places("a/global_step_1/actor/lora", "a/global_step_20/actor/lora")) == 1
    assert len(places("a/checkpoint-1", "b/checkpoint-1", "a/checkpoint-1/named")) == 3
    hub = places("x/models--acme--chat/snapshots/0a1b", "y/models--acme--chat/snapshots/2c3d")
    assert hub == {"acme/chat"}
