"""How the adapters of one structure are handed to a server: the files of the folder that it reads.

That is worked out from the first of them. For each later step, it is usually only a link.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from epaup.lora import CONFIG, WEIGHTS
from epaup.lora.compatibility import Verdict
from epaup_rx.engines.checks.vetting import Vetted
from epaup_rx.engines.convert.low_rank import Updates
from epaup_rx.engines.convert.peft_folder import Files, is_uniform, peft_config, peft_files


@dataclass(frozen=True)
class Form:
    verdict: Verdict
    convert: Callable[[Updates], Files]
    """The whole folder for any updates of this structure, such as a trial's."""
    settings: Files | None
    """What goes beside a release's own weights. None if those cannot serve as they are."""
    weights_name: str = WEIGHTS
    load_options: Mapping[str, Any] = field(default_factory=dict)
    route: str = ""
    """For a server that has several ways in: which one this is, and what keeps it from a better."""

    def __str__(self) -> str:
        return f"{self.route}, {self.verdict}" if self.route else str(self.verdict)

    def files(self, adapter: Vetted) -> Files:
        if self.settings is None:
            return self.convert(adapter.updates())
        return {self.weights_name: adapter.release.path / WEIGHTS, **self.settings}


def peft_form(adapter: Vetted, lay_out: Callable[[Updates], Updates], **more: Any) -> Form:
    """A PEFT folder, which is converted only as far as the server needs."""
    structure, saved = adapter.structure, adapter.updates()
    updates, verdict = lay_out(saved), structure.verdict
    settings = None
    if len(updates) != len(saved) or any(updates.get(name) is not saved[name] for name in saved):
        if verdict.outcome == "serves":
            verdict = Verdict("converts", ("factors in the engine's layout",))
    elif verdict.outcome == "serves":
        settings = {CONFIG: (adapter.release.path / CONFIG).read_bytes()}
    elif structure.fills_file and not structure.zeros and is_uniform(updates):
        settings = {CONFIG: peft_config(updates)}
    return Form(verdict, lambda updates: peft_files(lay_out(updates)), settings, **more)
