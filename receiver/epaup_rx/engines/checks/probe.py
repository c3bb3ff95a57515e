"""Shows that an engine applies all of an adapter. They answer 200 while they ignore any part.

Each kind of module is proven once for each run of an engine, with a trial: a made-up adapter that
changes that kind alone, and strongly. Its answer must differ from that of a trial that changes
nothing. The adapter itself is then asked for one token, to see that it computes numbers. Later
steps of the same name are asked again only if their values jump.

Probes may overlap. Only those that have something to prove wait for each other.
"""

import itertools
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from epaup.errors import RefusedError, UnavailableError
from epaup.lora.compatibility import is_in_tower
from epaup.transport.inference.client import Response
from epaup_rx.engines.checks.questions import (
    ABOUT_TEXT,
    Ask,
    Scores,
    about_an_image,
    distance,
    is_finite,
    read_scores,
)
from epaup_rx.engines.checks.structure import kind_of
from epaup_rx.engines.checks.values import Values
from epaup_rx.engines.checks.vetting import Vetted
from epaup_rx.engines.convert.low_rank import Updates

_TRIAL_RANK = 8
_TRIAL_GAIN = 4.0  # How large its outputs are beside its inputs. A base's own are about 1.
_TRIAL_SPREAD = 1 / 32  # Of its values, so that A x fits in 16 bits.
_EXPERT_LAYERS = 4

_BEYOND_ROUNDING = 0.25  # Of a log-probability. Batching alone moves a 16-bit model by less.
_BEYOND_NOISE = 4.0
_LEAST_CHANGE = 1e-3
_REPEATS = 3


@dataclass(frozen=True)
class Subject:
    """The ways to question an engine about one loaded adapter."""

    adapter: Ask
    base: Ask
    trial: Callable[[str, bool], AbstractContextManager[Ask]]
    """Holds the trial of a kind of module in the engine. With False, it changes nothing."""
    how_to_enable: Callable[[str], str]
    """What to tell the operator about a kind of module that is ignored."""


class Prober:
    """Remembers what one run of an engine has been seen to do."""

    def __init__(self) -> None:
        self._proving = threading.Lock()
        self._proven: set[str] = set()
        self._last_probed: dict[str, tuple[int, Values]] = {}

    def trials_needed(self, adapter: Vetted) -> list[str]:
        """The kinds whose trial `probe` may ask for."""
        unproven = self._unproven(adapter)
        if unproven or not self._has_jumped(adapter):
            return unproven
        return adapter.trained(adapter.structure.kinds)[:1]

    def probe(self, adapter: Vetted, subject: Subject) -> None:
        has_unproven = bool(self._unproven(adapter))
        if not has_unproven and not self._has_jumped(adapter):
            return
        answer = read_scores(subject.adapter(ABOUT_TEXT))
        if not is_finite(answer):
            raise _not_a_number(adapter, subject)
        if has_unproven:
            with self._proving:
                self._prove(self._unproven(adapter), adapter, subject)
        elif answer == read_scores(subject.base(ABOUT_TEXT)):
            # Rounding may hide an early step. Or the engine is not what it was.
            self._prove(self.trials_needed(adapter), adapter, subject)
        self._last_probed[adapter.release.name] = (adapter.structure.identity, adapter.values)

    def _unproven(self, adapter: Vetted) -> list[str]:
        """A kind that is all zeros needs no proof: ignoring it changes nothing."""
        return adapter.trained(kind for kind in adapter.structure.kinds if kind not in self._proven)

    def _has_jumped(self, adapter: Vetted) -> bool:
        last = self._last_probed.get(adapter.release.name)
        if last is None:
            return True
        structure, values = last
        return structure != adapter.structure.identity or adapter.values.jumped_from(values)

    def _prove(self, kinds: Sequence[str], adapter: Vetted, subject: Subject) -> None:
        if not kinds:
            return
        # Not against the base: in a batch, vLLM's CPU kernels give the base some adapter.
        with subject.trial(kinds[0], False) as unchanged:
            first_answers: dict[str, Scores] = {}
            for kind in kinds:
                question = about_an_image() if is_in_tower(kind) else ABOUT_TEXT
                if question.route not in first_answers:
                    first_answers[question.route] = read_scores(unchanged(question))
                with subject.trial(kind, True) as changed:
                    asks = partial(changed, question), partial(unchanged, question)
                    is_applied = _answers_differ(*asks, first_answers[question.route])
                if not is_applied:
                    self._proven.discard(kind)
                    raise RefusedError(
                        f"the engine accepts {adapter.release.label}, but with a LoRA on {kind} "
                        "it answers as the base model does",
                        subject.how_to_enable(kind),
                    )
                self._proven.add(kind)


def make_trial(updates: Updates, kind: str, is_active: bool = True) -> Updates:
    """Modules of the same shapes, whose updates are large in this kind and zero elsewhere.

    The factors are views of one buffer, as a file's are.
    """
    kept = _with_few_experts(updates, kind)
    tried = {name for name in kept if is_active and kind_of(name) == kind}
    ranks = {name: min(update.rank, _TRIAL_RANK) for name, update in kept.items()}
    sizes = [ranks[n] * kept[n].experts * (kept[n].inputs + kept[n].outputs) for n in tried]
    noise = np.random.default_rng(0).standard_normal(max(sizes, default=0), np.float32)
    noise *= _TRIAL_SPREAD
    zero = np.zeros((), np.float32)
    trial = {}
    for name, update in kept.items():
        width = ranks[name] * update.experts
        a = np.broadcast_to(zero, (width, update.inputs))
        b = np.broadcast_to(zero, (update.outputs, width))
        if name in tried:
            a, b = noise[: a.size].reshape(a.shape), noise[-b.size :].reshape(b.shape)
        inputs_summed = 1 if update.is_embedding else update.inputs
        scale = _TRIAL_GAIN / (_TRIAL_SPREAD**2 * math.sqrt(inputs_summed * ranks[name]))
        trial[name] = replace(update, a=a, b=b, scale=scale)
    return trial


def _with_few_experts(updates: Updates, kind: str) -> Updates:
    """There can be tens of thousands. Even their own trial needs only a few layers of them."""
    layers = {name: name.partition(".experts.")[0] for name in updates if ".experts." in name}
    tried = dict.fromkeys(layer for name, layer in layers.items() if kind_of(name) == kind)
    few = list(tried)[:_EXPERT_LAYERS]
    return {name: up for name, up in updates.items() if name not in layers or layers[name] in few}


def _answers_differ(
    changed: Callable[[], Response], unchanged: Callable[[], Response], first_without: Scores
) -> bool:
    with_change, without = [], [first_without]
    # In turns, so that other requests in the batch cannot disturb one side alone.
    for repeat in range(_REPEATS):
        if repeat:
            without.append(read_scores(unchanged()))
        if not is_finite(without[-1]):
            raise _base_is_broken()
        with_change.append(read_scores(changed()))
        # Where all tokens are about as likely, a large change shows in which of them lead.
        has_other_tokens = with_change[-1].keys().isdisjoint(without[-1])
        if has_other_tokens or distance(with_change[-1], without[-1]) > _BEYOND_ROUNDING:
            return True
    repeats = [*itertools.combinations(with_change, 2), *itertools.combinations(without, 2)]
    noise = max(distance(*pair) for pair in repeats)
    change = min(distance(*pair) for pair in itertools.product(with_change, without))
    return change > _BEYOND_NOISE * noise + _LEAST_CHANGE


def _not_a_number(adapter: Vetted, subject: Subject) -> Exception:
    if not is_finite(read_scores(subject.base(ABOUT_TEXT))):
        return _base_is_broken()
    return RefusedError(
        f"with {adapter.release.label} the engine computes NaN",
        "check the adapter's scale, and that the engine's dtype is wide enough for it",
    )


def _base_is_broken() -> UnavailableError:
    return UnavailableError(
        "the engine computes NaN with no adapter", "check its dtype and its log"
    )
