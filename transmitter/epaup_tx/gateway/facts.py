"""What the gateway says of "the server": what all the samplers' engines have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from epaup.errors import UnavailableError
from epaup_tx.gateway.sampler import Sampler

_VLLMS_HIGHEST_RANK = 512
_PLENTY_OF_SLOTS = 64


@dataclass(frozen=True)
class EngineFlags:
    """What vLLM was started with, for when it does not say so itself."""

    dtype: str | None = None
    max_lora_rank: int | None = None
    max_loras: int | None = None
    logprobs_mode: str | None = None


class ServerFacts:
    def __init__(self, samplers: Sequence[Sampler], flags: EngineFlags) -> None:
        """At least one sampler must have answered."""
        self._cards = [sampler.base for sampler in samplers if sampler.base]
        self._flags = flags
        names = {sampler.base["id"] for sampler in samplers if sampler.base and sampler.is_up}
        if len(names) != 1:
            raise UnavailableError(
                f"the samplers call their base models {' and '.join(sorted(names))}",
                "start all on one model, with the same --served-model-name",
            )
        self.base_name: str = names.pop()

    @property
    def dtype(self) -> str | None:
        """What they all compute in, if that is known."""
        return self._common("dtype", self._flags.dtype)

    def base_card(self) -> dict[str, Any]:
        return {
            "id": self.base_name,
            "object": "model",
            "created": 0,
            "owned_by": "epaup",
            "root": self._cards[0].get("root"),
            "parent": None,
            "max_model_len": self._least("max_model_len", None),
        }

    def vllm_config(self) -> dict[str, Any]:
        """The part of vLLM's /server_info that trainers read."""
        # If nobody says, the first load finds out whether the rank fits.
        rank = self._least("max_lora_rank", self._flags.max_lora_rank) or _VLLMS_HIGHEST_RANK
        # Nor need a trainer hold back: with too few slots its versions only take turns.
        slots = self._least("max_loras", self._flags.max_loras) or _PLENTY_OF_SLOTS
        return {
            "model_config": {
                "model": self._cards[0].get("root") or self.base_name,
                "served_model_name": self.base_name,
                "max_model_len": self._least("max_model_len", None),
                "dtype": f"torch.{self.dtype}" if self.dtype else "auto",
                "logprobs_mode": self._common("logprobs_mode", self._flags.logprobs_mode),
                "quantization": None,
                "return_sampling_mask": False,
            },
            "lora_config": {"max_lora_rank": rank, "max_loras": slots},
            # One load reaches every sampler, which is what trainers ask this to learn.
            "parallel_config": {"data_parallel_size": 1},
            "weight_transfer_config": None,
        }

    def _common(self, key: str, flag: str | None) -> str | None:
        values = {card.get(key) or flag for card in self._cards}
        return values.pop() if len(values) == 1 else None

    def _least(self, key: str, flag: int | None) -> int | None:
        values = [card.get(key) or flag for card in self._cards]
        return min(filter(None, values), default=None)
