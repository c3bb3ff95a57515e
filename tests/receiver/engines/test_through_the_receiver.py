"""A real transmitter, receiver and front around each server's stand-in."""

import httpx
import pytest

from epaup.errors import RefusedError
from epaup_rx import Receiver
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
