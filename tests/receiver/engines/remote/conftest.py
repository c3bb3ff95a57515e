"""An engine before a stand-in for its server: vLLM's, unless a test sets `kind`."""

import contextlib
import math

import pytest

from epaup_rx.engines import vllm_traffic
from epaup_rx.engines.registry import open_engine
from tests.receiver.engines import models
from tests.receiver.engines.standins import SglangStandIn, VllmStandIn

STAND_INS = {"vllm": VllmStandIn, "sglang": SglangStandIn}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.save_model(tmp_path_factory.mktemp("base") / "tiny")


@pytest.fixture
def kind():
    return "vllm"


@pytest.fixture
def server(kind, base, monkeypatch):
    monkeypatch.setattr(vllm_traffic, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(vllm_traffic, "BYTES_PER_SECOND", math.inf)
    with STAND_INS[kind](base, key="key") as server:
        yield server


@pytest.fixture
def connect(kind, server, tmp_path):
    with contextlib.ExitStack() as stack:

        def connect(**options):
            options = {"store": tmp_path / "store", "api_key": "key"} | options
            engine = open_engine(f"{kind}={server.url}", **options)
            return stack.enter_context(contextlib.closing(engine))

        yield connect


@pytest.fixture
def engine(connect):
    return connect()


@pytest.fixture
def make(base, tmp_path):
    return lambda *arguments, **options: models.adapter(base, tmp_path, *arguments, **options)[1]
