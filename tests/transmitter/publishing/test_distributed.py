import os
import subprocess
import sys
from pathlib import Path

from tests.transmitter.method import tiny


def test_two_ranks_publish_under_ddp_fsdp_and_zero3(tmp_path):
    script = Path(__file__).with_name("ranks.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = []
    for rank in "01":
        with (tmp_path / f"{rank}.log").open("w") as log:
            command = [sys.executable, script, rank, tiny.saved(), tmp_path]
            ranks.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    try:
        codes = [rank.wait(400) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert codes == [0, 0], "".join(log.read_text() for log in tmp_path.glob("*.log"))
