"""Real runs of two ranks on the CPU. `make test-engines` installs DeepSpeed for those that need it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf
from torch.testing import assert_close

from epaup.errors import RefusedError
from epaup_rx import Receiver
from tests.architectures import TOKENS, saved_base
from tests.transmitter.method import tiny

DEEPSPEED = Path(os.environ.get("EPAUP_TEST_ENGINES", ""), "deepspeed")


def run_two_ranks(script, *arguments, folder, **variables):
    ranks = []
    for rank in "01":
        environment = os.environ | variables | {"GLOO_SOCKET_IFNAME": "lo"}
        with (folder / f"{rank}.log").open("w") as log:
            command = [sys.executable, Path(__file__).with_name(script), rank, *arguments, folder]
            ranks.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    try:
        codes = [rank.wait(400) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert codes == [0, 0], "".join(log.read_text()[-4000:] for log in folder.glob("*.log"))


def test_two_ranks_publish_under_ddp_and_fsdp(tmp_path):
    run_two_ranks("ranks.py", tiny.saved(), saved_base("gpt-oss"), folder=tmp_path)


@pytest.mark.skipif(
    not (DEEPSPEED / ".ready").exists(), reason="needs DeepSpeed, from `make test-engines`"
)
@pytest.mark.filterwarnings("ignore")
def test_a_trainer_under_deepspeed_is_served_as_it_computes(fleet, tmp_path):
    decoder, encoder = saved_base("mixtral"), saved_base("roberta-classifier")
    paths = os.pathsep.join([str(DEEPSPEED), os.environ.get("PYTHONPATH", "")])
    variables = {"PYTHONPATH": paths, "EPAUP_HOME": str(fleet.home)}
    run_two_ranks("deepspeed_ranks.py", decoder, encoder, folder=tmp_path, **variables)

    def served(base, name):
        with Receiver(base, [name], home=fleet.home, store=tmp_path / name) as receiver:
            receiver.wait(name, timeout=120)
            with receiver.use(name) as lease, torch.no_grad():
                return lease.model(input_ids=TOKENS).logits

    for name in ("zero2", "zero3", "rescaled", "short-of-memory", "new-tokens"):
        assert_close(served(str(decoder), name), torch.load(tmp_path / f"{name}.pt"))
    classifier = tf.AutoModelForSequenceClassification.from_pretrained(encoder)
    assert_close(served(classifier, "classifier"), torch.load(tmp_path / "classifier.pt"))
    with pytest.raises(RefusedError, match=r"layers\.1\.self_attn\.o_proj\.weight differs"):
        served(str(decoder), "written")
