"""A built wheel and a git URL each install outside the checkout, and run the main job.

The git URL gets the lowest version of each dependency that pyproject.toml allows.
"""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

from tests import fleet as fleets
from tests.forms import make_form
from tests.receiver.in_process import next_step

ROOT = Path(__file__).parents[2]
USE = """
import sys, torch, epaup_rx
assert sys.prefix in epaup_rx.__file__
with epaup_rx.Receiver(model=sys.argv[1]) as receiver, receiver.use("a") as adapter:
    torch.save(adapter.model(**torch.load("inputs.pt")).logits.detach(), "logits.pt")
"""


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    [built] = folder.glob("*.whl")
    return [built]


def git_url(folder):
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return [f"git+{ROOT.as_uri()}", *lowest_bounds()]


def lowest_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [line.partition(",")[0].replace(">=", "==") for line in project["dependencies"]]


@pytest.mark.parametrize("source", [wheel, git_url])
def test_a_clean_install_runs_the_main_job(source, tmp_path, monkeypatch):
    import torch

    environment, entry = tmp_path / "environment", make_form("lora-fp32", tmp_path / "forms")
    venv.create(environment, symlinks=True)
    python = environment / "bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run(
        [*pip, "install", "--quiet", "--no-compile", *source(tmp_path / "dist")], check=True
    )
    monkeypatch.setattr(fleets, "BIN", environment / "bin")
    monkeypatch.chdir(tmp_path)
    with fleets.Fleet(tmp_path) as fleet:
        fleet.spawn("epaup-rx", "serve").wait_for("connected to")
        assert (
            fleet.json("epaup-tx", "publish", entry.path, "--name", "a", "--wait")["version"] == 1
        )
        assert (
            "pip install '.[peft]'"
            in fleet.rx("serve", "--model", entry.base, "--store", "other").stderr
        )

        stepped = next_step(entry.path, tmp_path / "next")
        for options in ([], ["--max-error", "0.1"], ["--dtype", "bfloat16"]):
            published = fleet.json(
                "epaup-tx", "publish", stepped, "--name", "b", "--wait", *options
            )
            assert [receiver["state"] for receiver in published["receivers"]] == ["live"]
        if source is not wheel:
            return  # The transformers that is lent below has lower bounds of its own.

        # In place of installing torch once more, lend it the one that is here.
        [packages] = environment.glob("lib/*/site-packages")
        (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))
        torch.save(entry.inputs, "inputs.pt")
        subprocess.run([python, "-c", USE, entry.base], env=fleet.env, check=True)
    torch.testing.assert_close(torch.load("logits.pt"), entry.logits)
