"""From `publish` of a training step to the first token of that version, beside today's practice.

Today's practice ends in PEFT's `hotswap_adapter`. Both then call `generate` on the same prompt,
in the process that holds the model, and must give the same logit.
"""

import argparse
import contextlib
import math
import statistics
import tempfile
import time
from pathlib import Path

import peft
import torch
from peft.utils.hotswap import hotswap_adapter

from benchmarks.harness import practice
from benchmarks.harness.actors import Actor
from benchmarks.harness.links import RATES, link
from benchmarks.harness.rows import settle
from benchmarks.swap import add_arguments, load_base, save_steps
from epaup.cli.terminal import print_table
from epaup.formats.base_model import download_base
from epaup.system.progress import format_bytes
from epaup_rx import Receiver
from tests.fleet import Fleet

PROMPT = torch.arange(100, 116)[None]


def first_token(model) -> tuple[float, float]:
    """When it was made, and its logit."""
    output = model.generate(
        input_ids=PROMPT,
        attention_mask=torch.ones_like(PROMPT),
        max_new_tokens=1,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return time.monotonic(), float(output.logits[0].max())


class EpaupServer:
    def __init__(self, store, model):
        self._receiver = Receiver(load_base(model), store=store)
        self.close = self._receiver.close

    def answer(self, version):
        self._receiver.wait("support", version, timeout=600)
        with self._receiver.use(f"support@{version}") as adapter:
            return first_token(adapter.model)


class PracticeServer(practice.Fetcher):
    def __init__(self, folder, address, model, first):
        super().__init__(folder, address)
        self._model = peft.PeftModel.from_pretrained(load_base(model), first)

    def answer(self, version, names, zipnn_dtype):
        folder = self.download(version, names, zipnn_dtype)
        hotswap_adapter(self._model, str(folder), "default", "cpu")
        return first_token(self._model)

    def token_alone(self):
        began = time.monotonic()
        return first_token(self._model)[0] - began


def measure(folder: Path, wire, steps: list[Path], arguments) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        site = folder / "practice"
        address = stack.enter_context(practice.web_server(site, wire))
        sender = stack.enter_context(
            Actor("benchmarks.harness.practice:Sender", site, prefix=wire.near)
        )
        peer_class = "benchmarks.first_token:PracticeServer"
        peer = Actor(peer_class, site, address, arguments.model, steps[0], prefix=wire.far)
        stack.enter_context(peer)
        fleet = stack.enter_context(Fleet(folder / "epaup", serve=False))
        listen = ("--listen", f"{wire.host}:0")
        fleet.spawn("epaup-tx", "serve", *listen, prefix=wire.near).wait_for("listening on")
        invite = fleet.json("epaup-tx", "invite")["invite"]
        far = fleet.env | {"EPAUP_HOME": str(folder / "far"), "EPAUP_INVITE": invite}
        trainer = Actor("benchmarks.delivery:Trainer", prefix=wire.near, env=fleet.env)
        stack.enter_context(trainer)
        ours = ("benchmarks.first_token:EpaupServer", folder / "store", arguments.model)
        server = stack.enter_context(Actor(*ours, prefix=wire.far, env=far))

        def by_practice(step: Path, zipnn_dtype: str | None) -> tuple[float, float]:
            settle(step)
            version = str(time.monotonic_ns())
            began, names = sender.call("send", step, version, zipnn_dtype)
            ended, logit = peer.call("answer", version, names, zipnn_dtype)
            return ended - began, logit

        rows = []
        for version, step in enumerate(steps, 1):
            plain, expected = by_practice(step, None)
            zipped, _ = by_practice(step, arguments.dtype)
            alone = peer.call("token_alone")
            settle(step)
            server.start("answer", version)
            began, size = trainer.call("publish", step, "support")
            ended, logit = server.result()
            assert math.isclose(logit, expected, rel_tol=1e-2), "the two servers answer differently"
            rows.append(
                {
                    "plain": plain,
                    "zipnn": zipped,
                    "epaup": ended - began,
                    "alone": alone,
                    "size": size,
                }
            )
    # The first is a whole delivery, and warms both sides up.
    return {key: statistics.median(row[key] for row in rows[1:]) for key in rows[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, steps=9)
    parser.add_argument("--link", choices=RATES, default="1gbit")
    arguments = parser.parse_args()
    arguments.model = str(download_base(arguments.model))  # The two hosts have no Internet.
    with tempfile.TemporaryDirectory() as scratch, link(arguments.link) as wire:
        steps = save_steps(arguments, Path(scratch, "steps"), arguments.steps + 1)
        size = (steps[0] / "adapter_model.safetensors").stat().st_size
        got = measure(Path(scratch), wire, steps, arguments)
    times = [f"{1000 * got[key]:.0f} ms" for key in ("epaup", "plain", "zipnn")]
    ratio = f"{min(got['plain'], got['zipnn']) / got['epaup']:.2f}x"
    print(
        f"{format_bytes(size)} in {arguments.dtype}, {arguments.link}, median of {arguments.steps}"
    )
    print_table(
        ["", "epaup", "practice", "with ZipNN", "ratio"],
        [("publish to first token", *times, ratio)],
    )
    print(
        f"epaup sent {format_bytes(got['size'])}; the token takes {1000 * got['alone']:.0f} ms of each"
    )


if __name__ == "__main__":
    main()
