"""A real transmitter, receiver and front around each server's stand-in."""

from unittest.mock import DEFAULT, Mock

import httpx
import pytest

from epaup.errors import RefusedError
from epaup_rx import Receiver
from epaup_rx.engines import remote
from epaup_rx.front.app import serve_front
from epaup_tx import Publisher
from tests.fleet import eventually
from tests.receiver.engines import models
from tests.receiver.engines.standins import SglangStandIn, VllmStandIn


@pytest.mark.parametrize(("kind", "stand_in"), [("vllm", VllmStandIn), ("sglang", SglangStandIn)])
def test_the_live_version_survives_a_refusal_and_both_restarts(fleet, tmp_path, kind, stand_in):
    base = models.save_model(tmp_path / "tiny")

    def publish(seed, **options):
        folder = models.adapter(base, tmp_path, seed, **options)[1].path
        publisher.publish(folder, "support", wait=True)

    def receiver():
        spec, store = f"{kind}={server.url}", tmp_path / "store"
        return Receiver(engine=spec, engine_api_key="key", store=store, home=fleet.home)

    def answer():
        url = f"http://{address}/v1/completions"
        body = httpx.post(url, json={"model": "support", "prompt": "hi"}, trust_env=False).json()
        return body.get("model"), body.get("adapter")

    with stand_in(base, key="key") as server, Publisher(fleet.home) as publisher:
        with receiver() as first, serve_front(first, "127.0.0.1:0", None) as address:
            publish(1)
            publish(2)
            label, name = answer()
            assert label == "support@2" and name.startswith("support@2-")
            assert len(server.paths) == 2
        with receiver() as second, serve_front(second, "127.0.0.1:0", None) as address:
            eventually(lambda: list(server.paths) == [name])
            with pytest.raises(RefusedError, match="rank 32"):
                publish(3, r=32)
            assert answer() == (label, name)
            server.forget()
            eventually(lambda: answer() == (label, name))


def test_passing_faults_and_a_flag_that_is_set_later_need_no_new_publish(
    fleet, tmp_path, monkeypatch
):
    base = models.save_model(tmp_path / "tiny")
    first = models.adapter(base, tmp_path, 1)[1].path
    with_head = models.adapter(base, tmp_path, 2, target_modules=["q_proj", "lm_head"])[1].path
    out_of_memory = Mock(wraps=remote.fill_folder, side_effect=[MemoryError, *[DEFAULT] * 99])
    monkeypatch.setattr(remote, "fill_folder", out_of_memory)
    with (
        VllmStandIn(base) as server,
        Publisher(fleet.home) as publisher,
        Receiver(engine=f"vllm={server.url}", home=fleet.home) as receiver,
    ):
        server.faults["/v1/load_lora_adapter"] = server.error(500, "Internal Server Error")
        server.ignored_modules = ["lm_head"]
        publisher.publish(first, "support")
        assert receiver.wait("support", 1, timeout=60).version == 1
        assert out_of_memory.call_count > 1
        with pytest.raises(RefusedError, match="lm_head"):
            publisher.publish(with_head, "support", wait=True)
        server.ignored_modules = []
        server.forget()
        eventually(lambda: [each.version for each in receiver.live().values()] == [2])
