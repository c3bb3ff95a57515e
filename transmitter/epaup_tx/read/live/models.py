"""Snapshots of live models: PEFT's, transformers' own and E-PAUP's.

The first snapshot of a model makes a plan, which holds while the model's structure is the same.
Each snapshot copies the adapter's tensors, its layers' settings and a few values of the base.
That is the trainer's whole pause: they are judged by the thread that finishes the snapshot.

Threads: any thread may call, but not while the model is being changed.
"""

import threading
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch.nn import Module

from epaup_tx.read.live.plans import EpaupPlan, PeftPlan
from epaup_tx.read.live.ranks import is_first_rank
from epaup_tx.read.live.sharding import Weights, open_weights, times_written
from epaup_tx.read.live.snapshot import Snapshot
from epaup_tx.read.live.tree import active_adapter, layers_around, unwrap
from epaup_tx.read.live.watch import History


@dataclass(frozen=True)
class _Planned:
    plan: PeftPlan | EpaupPlan
    signature: list[Any]
    writes: list[int]

    def holds(self, signature: list[Any], weights: Weights) -> bool:
        return signature == self.signature and _writes(self.plan, weights) == self.writes


@dataclass(frozen=True)
class _Known:
    plans: dict[tuple[str, str | None], _Planned] = field(default_factory=dict)
    """By the adapter's name and the dtype."""
    history: History = field(default_factory=History)

    def forget(self, stale: tuple[str, str | None], model: Any) -> None:
        """Free the buffers of a stale plan, and of adapters that have been deleted."""
        for key in list(self.plans):
            if key == stale or key[0] not in model.peft_config:
                del self.plans[key]


class LiveModels:
    """What is known of the models that have been read, each for as long as its model lives."""

    def __init__(self) -> None:
        self._known: WeakKeyDictionary[Module, _Known] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def snapshot(self, source: Any, base: str | None, dtype: str | None) -> Snapshot:
        """`dtype` is one to which A and B may be cast on the way."""
        model = unwrap(source)
        adapter = active_adapter(model)
        weights = open_weights(source)
        with self._lock:
            known = self._known.setdefault(model, _Known())
            plans, history, key = known.plans, known.history, (adapter, dtype)
            signature: list[Any] = [base, weights.signature()]
            if not weights.is_sharded:  # These can differ between ranks, which must not part ways.
                signature += model.peft_config[adapter].to_dict(), history.has_new_tokens
            if key not in plans or not plans[key].holds(signature, weights):
                known.forget(key, model)
                plan: PeftPlan | EpaupPlan
                if hasattr(model, "epaup_state"):
                    plan = EpaupPlan(model, adapter, weights, base, history)
                else:
                    plan = PeftPlan(model, adapter, weights, base, dtype, history)
                plans[key] = _Planned(plan, signature, _writes(plan, weights))
            return plans[key].plan.take(model, weights)

    @staticmethod
    def is_spare_replica(source: Any) -> bool:
        """Whether this is a whole data-parallel copy of the model that rank 0 holds."""
        if is_first_rank():
            return False
        is_replica = any("module" in layer._modules for layer in layers_around(source))
        return is_replica and not open_weights(source).is_sharded


def _writes(plan: PeftPlan | EpaupPlan, weights: Weights) -> list[int]:
    return [times_written(weights.tree.tensors[name]) for name in plan.relies_on]
