import contextlib

import pytest

from epaup import Client
from epaup_rx import Receiver
from epaup_tx import Publisher
from tests.cluster.servers import Mirror, Seaweed, metric, running
from tests.fleet import Fleet
from tests.synthetic import Training, square, weights_of

METRICS = ("--metrics", "127.0.0.1:0")


@pytest.mark.parametrize("option", [(), ("--presign",)])
def test_a_plain_http_bucket_is_read_directly_only_if_asked(backends, tmp_path, option):
    with Fleet(tmp_path, *METRICS, *option, serve=False) as fleet, Publisher() as publisher:
        fleet.env |= backends
        fleet.serve()
        done = publisher.publish(Training().save(tmp_path / "a"), "support")
        with Client() as client:
            assert weights_of(client.fetch("support")) == weights_of(tmp_path / "a")
        assert metric(fleet.server, "sent_bytes_total") == (0 if option else done.recipes["full"])


@pytest.mark.parametrize(
    ("origin", "count", "prefix"), [("bucket", 20, ""), ("bucket", 2, "proxy+"), ("folder", 4, "")]
)
def test_behind_a_cache_the_origin_sends_each_blob_once(request, tmp_path, origin, count, prefix):
    variables = request.getfixturevalue("backends") if origin == "bucket" else {}
    options = () if variables else ("--mirror-listen", "127.0.0.1:0")
    training = Training(square(16, 4096), rank=32)
    with contextlib.ExitStack() as stack:
        fleet = stack.enter_context(Fleet(tmp_path, *METRICS, *options, serve=False))
        fleet.env |= variables
        server = fleet.serve()
        url = running(Seaweed).endpoint if variables else server.wait_for(r"mirrors on (\S+)")[1]
        mirror, publisher = stack.enter_context(Mirror(url)), stack.enter_context(Publisher())
        receivers = [
            stack.enter_context(Receiver(store=tmp_path / str(n), mirror=prefix + mirror.url))
            for n in range(count)
        ]
        published = 0
        for _ in range(2):
            done = publisher.publish(training.step().save(tmp_path / "a"), "support", wait=True)
            published += sum(done.recipes.values())
            assert len(done.receivers) == count
        assert weights_of(receivers[-1].live()["support"].path) == weights_of(tmp_path / "a")
        assert published <= mirror.origin_bytes() <= 1.02 * published
        assert metric(fleet.server, "sent_bytes_total") == 0
        assert not any(login for _, login in mirror.requests())
