"""What `epaup-tx train` is asked to do, checked before any model is loaded."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from epaup.errors import InputError
from epaup.system.disk import listing
from epaup_tx.defaults import REPLAY_WEIGHT
from epaup_tx.read.e_paup.settings import Settings, check_count, is_epaup
from epaup_tx.read.e_paup.state import BASIS, read_state

_FEWEST_STEPS = 50


@dataclass(frozen=True)
class Trained:
    path: Path
    examples: int
    held_out: int
    """The sequences that were kept out of training, to measure the two losses."""
    loss_before: float | None
    loss_after: float | None
    steps: int
    parameters: int


@dataclass(frozen=True)
class Job:
    base: str
    data: Path
    out: Path
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Only those of `Settings` that were given."""
    columns: Sequence[str] = ()
    steps: int | None = None
    epochs: float | None = None
    batch_size: int = 8
    rate: float = 1e-3
    replay: float | None = None
    rcra: float = 0.0
    max_length: int = 1024
    held_out: float = 0.1
    device: str | None = None
    seed: int = 0
    resume: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        check_count("--steps", 1 if self.steps is None else self.steps, 1)
        check_count("--batch-size", self.batch_size, 1)
        check_count("--max-length", self.max_length, 2)
        for flag, value, fits, allowed in (
            ("--lr", self.rate, 0 < self.rate <= 1, "above 0, up to 1"),
            ("--epochs", self.epochs, self.epochs is None or 0 < self.epochs < 1e9, "above 0"),
            ("--replay", self.replay, 0 <= (self.replay or 0) < math.inf, "from 0 up"),
            ("--rcra", self.rcra, 0 <= self.rcra < math.inf, "from 0 up"),
            ("--held-out", self.held_out, 0 <= self.held_out <= 0.5, "from 0 to 0.5"),
            ("--seed", self.seed, 0 <= self.seed < 1 << 63, "from 0 to 2^63"),
        ):
            if not fits:
                raise InputError(f"{flag} cannot be {value}", f"use a number {allowed}")
        if self.steps and self.epochs:
            raise InputError("--steps and --epochs both set the length", "give one of them")
        if self.resume and self.overwrite:
            raise InputError("--resume keeps what --overwrite replaces", "give one of them")
        if self.new_settings().form == "vocab" and self.settings.keys() & {"k", "targets"}:
            raise InputError("--k and --targets are not for the vocab form", "leave them out")

    def new_settings(self) -> Settings:
        """With replay, the guard adds nothing."""
        return Settings(**{"guard": 0, **self.settings})

    def replay_weight(self, settings: Settings) -> float:
        if self.replay is not None:
            return self.replay
        return 0 if settings.guard or "guard" in self.settings else REPLAY_WEIGHT

    def steps_for(self, sequences: int) -> int:
        epoch = math.ceil(sequences / self.batch_size)
        if self.epochs:
            return math.ceil(self.epochs * epoch)
        return self.steps or max(epoch, _FEWEST_STEPS)

    def check_out(self) -> None:
        if self.out.exists() and not self.out.is_dir():
            raise InputError(f"{self.out} is a file", "give a folder as --out")
        if self.resume and not is_epaup(self.out):
            raise InputError(f"{self.out} holds no E-PAUP adapter", "leave out --resume")
        if self.resume:
            self._check_resumed()
        if not (self.resume or self.overwrite) and listing(self.out):
            raise InputError(
                f"{self.out} is not empty",
                "give a new folder, or --resume to train on, or --overwrite to start again",
            )

    def _check_resumed(self) -> None:
        """Each setting may be left out, or given again as the adapter has it."""
        state, given = read_state(self.out), self.new_settings()
        saved = asdict(state.settings)
        # What was left to its default may be spelled out.
        if BASIS in state.frozen:
            saved["k"] = state.frozen[BASIS].shape[1]
        if set(given.targets) in (set(saved["targets"]), set(state.targets)):
            saved["targets"] = given.targets
        for name in self.settings:
            ours, theirs = getattr(given, name), saved[name]
            if ours != theirs:
                raise InputError(
                    f"--resume keeps the adapter's --{name}, which is {_shown(theirs)}, "
                    f"not {_shown(ours)}",
                    f"leave out --{name}, or give --overwrite to start again",
                )


def _shown(setting: Any) -> str:
    return (",".join(setting) or "all-linear") if isinstance(setting, tuple) else str(setting)
