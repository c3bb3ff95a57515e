"""Runs examples/trl_grpo.py's trainer in TRL's environment, and reports each step as a JSON line.

After each report it waits for a line on stdin, so that the test can kill or start a sampler.
"""

import json
import runpy
import sys
from pathlib import Path

import torch
from trl import GRPOTrainer

EXAMPLE = Path(__file__).parents[3] / "examples" / "trl_grpo.py"


class Witness:
    """Compares each batch of samples with the trainer's model, as it is and as it was a step ago."""

    def __init__(self, trainer):
        self._trainer = trainer
        self._weights = [weight for weight in trainer.model.parameters() if weight.requires_grad]
        self._earlier = None
        self._failures = 0
        client = trainer.vllm_generation.vllm_client
        client.session.hooks["response"].append(self._count_failures)
        self._generate = client.generate
        client.generate = self.generate

    def generate(self, **request):
        output = self._generate(**request)
        now = [weight.detach().clone() for weight in self._weights]
        report = {
            "samples": len(output["completion_ids"]),
            "failures": self._failures,
            "error": self._error(output, request["n"]),
        }
        if self._earlier:
            self._set_weights(self._earlier)
            report["error_of_the_step_before"] = self._error(output, request["n"])
            self._set_weights(now)
        self._earlier = now
        print("\nreport:", json.dumps(report), flush=True)
        sys.stdin.readline()
        return output

    def _count_failures(self, response, **_):
        """TRL retries a 5xx quietly. Its first unload of each name is meant to find nothing."""
        self._failures += len(response.raw.retries.history)
        self._failures += not response.ok and "unload" not in response.url

    @torch.no_grad()
    def _set_weights(self, values):
        for weight, value in zip(self._weights, values, strict=True):
            weight.copy_(value)

    @torch.no_grad()
    def _error(self, output, per_prompt):
        worst = 0.0
        for number, completion in enumerate(output["completion_ids"]):
            prompt = output["prompt_ids"][number // per_prompt]
            logits = self._trainer.model(torch.tensor([prompt + completion])).logits[0]
            ours = logits[len(prompt) - 1 : -1].log_softmax(-1)[range(len(completion)), completion]
            theirs = torch.tensor([position[0] for position in output["logprobs"][number]])
            worst = max(worst, float((ours - theirs).abs().max()))
        return worst


def main(model, url, steps, output):
    example = runpy.run_path(str(EXAMPLE))
    settings = {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "bf16": False}
    settings |= {"per_device_train_batch_size": 64, "max_completion_length": 8}
    trainer = example["make_trainer"](model, url, int(steps), output, **settings)
    Witness(trainer)
    trainer.train()

    try:
        GRPOTrainer(model, example["share_of_digits"], trainer.args, trainer.train_dataset)
    except RuntimeError as error:
        print("\nreport:", json.dumps({"whole_weights": str(error)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
