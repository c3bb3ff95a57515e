"""The E-PAUP method, by Zymatica: low-rank updates built from a model's own input embedding.

These names import torch, transformers and PEFT when they are first used.
"""

from typing import TYPE_CHECKING

from epaup.errors import require_extra
from epaup.system.lazy import exports

if TYPE_CHECKING:
    from epaup_tx.method.losses import RCRA
    from epaup_tx.method.model import EpaupModel, attach, load
    from epaup_tx.method.replay import Replay
else:
    _model = dict.fromkeys(("EpaupModel", "attach", "load"), "epaup_tx.method.model")
    _losses = {"RCRA": "epaup_tx.method.losses", "Replay": "epaup_tx.method.replay"}
    _export = exports(__name__, {**_model, **_losses})

    def __getattr__(name):
        if name in __all__:
            require_extra("peft", "training with E-PAUP")
        return _export(name)


__all__ = ["RCRA", "EpaupModel", "Replay", "attach", "load"]
