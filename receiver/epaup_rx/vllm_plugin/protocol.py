"""What a receiver and the plugin say to each other. Each may come from another release of epaup."""

from typing import Any

from msgspec import Struct

PROTOCOL = 1
"""Raised with any change to this file that an earlier reader would get wrong."""

OLDEST, NEWEST = (0, 32), (0, 36)
"""The versions of vLLM whose loaders and LoRA manager are known."""

SETTINGS_ROUTE = "/v1/epaup/settings"
CHECK_ROUTE = "/v1/epaup/check"
LOAD_ROUTE = "/v1/epaup/load"
FREE_ROUTE = "/v1/epaup/free"
"""Under /v1, so that vLLM's --api-key guards them."""

PLAN = "epaup_plan.json"
WEIGHTS = "epaup_weights.bin"
"""The files of a folder for the plugin. vLLM's own loader finds no adapter there to misread."""


class LoraSettings(Struct, frozen=True):
    """Under the names of vLLM's LoRAConfig, as its /server_info gives them too."""

    lora_dtype: str | None = None
    max_lora_rank: int | None = None
    max_loras: int | None = None
    enable_mixed_moe_lora_format: bool | None = None


class ModelSettings(Struct, frozen=True):
    """Under the names of vLLM's ModelConfig."""

    logprobs_mode: str | None = None
    revision: str | None = None
    hf_overrides: Any = None
    model_impl: str | None = None


class Settings(Struct):
    """How vLLM was started. None stands for what it does not say."""

    lora_config: LoraSettings = LoraSettings()
    model_config: ModelSettings = ModelSettings()


class Greeting(Settings):
    """The answer at SETTINGS_ROUTE."""

    protocol: int = PROTOCOL
    version: str = ""
    """vLLM's."""
    problem: str = ""
    """Why the plugin stands down, if it does."""
    fuses_gate_and_up: bool = False
    """Whether a slot holds the experts' gate and up projections as one."""


class Factor(Struct, array_like=True):
    """A view of the weights file, as (rows, columns) or (experts, rows, columns)."""

    dtype: str
    """As torch names it."""
    start: int | None
    """In bytes from the start of the file. None stands for zeros."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In values."""
    picks: dict[int, int] = {}
    """For an axis, which of the plan's `orders` lists the positions to take along it."""


class Update(Struct, array_like=True):
    """scale · B A for one module. A layer's experts go by the name of the first."""

    key: str
    """Where a PEFT file for vLLM's own loader would hold its A."""
    a: Factor
    b: Factor
    scale: float


class Plan(Struct):
    """Where an adapter's factors lie in its file. The steps of a training run share one."""

    updates: list[Update]
    orders: list[list[int]]
    start: int
    end: int
    """The bytes of the file that the factors use."""

    def length(self, factor: Factor, axis: int) -> int:
        if axis in factor.picks:
            return len(self.orders[factor.picks[axis]])
        return factor.shape[axis]
