"""Refusing an adapter that was trained on another model than the one at hand."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from epaup.errors import BaseMismatchError
from epaup.formats.base_model import Matrix, within_rounding
from epaup.formats.fingerprint import FINGERPRINT_FILE, WINDOW, read_fingerprint
from epaup.formats.model_names import WeightNames, model_identity
from epaup.limits import LIMITS, check_limit
from epaup.names import digest_of
from epaup_proto.v1.release_pb2 import Base, WeightSample

_HINT = "serve the right base, or accept this one with --allow-base-mismatch"
_REMEMBERED = 1024
# Of a row's typical value. Merging an adapter and unmerging it again leaves less than this.
_NOISE = 2**-13


class BaseCheck:
    """Compares by weights where both ends have them, and else by name. Any thread may call it.

    `names` are what the served model is called, the most telling first. `weights` come from
    `saved_weights` or `live_weights`, or are empty.
    """

    def __init__(self, names: Sequence[str], weights: Mapping[str, Matrix]) -> None:
        self._names = names
        self._weights = weights
        self._weight_names = WeightNames(weights)
        self._accepted: set[tuple[bool, str]] = set()

    def check(self, base: Base, folder: Path | None = None) -> None:
        """Raise BaseMismatchError for another base. Given the release's folder, check it all."""
        fingerprint = _fingerprint_in(folder) if folder else b""
        key = (folder is None, digest_of(base.SerializeToString() + fingerprint))
        if key in self._accepted:
            return
        compared = self._compare_weights(base, read_fingerprint(fingerprint) or base.samples)
        # The manifest's few samples may all be quantised here, and the fingerprint's not.
        may_compare_later = folder is None and base.samples and self._weights
        if not compared and not may_compare_later:
            self._compare_names(base)
        if len(self._accepted) >= _REMEMBERED:
            self._accepted.clear()
        self._accepted.add(key)

    def _compare_weights(self, base: Base, samples: Sequence[WeightSample]) -> bool:
        """Whether there was any weight to compare."""
        # A draft head's layers can have the names of the model's own, so one match is enough.
        agrees: dict[str, bool] = {}
        for sample in samples:
            name = self._weight_names.find(sample.tensor)
            if name:
                agrees[name] = agrees.get(name, False) or _agrees(sample, self._weights[name])
        differing = [name for name, same in agrees.items() if not same]
        if differing:
            others = f", as do {len(differing) - 1} more" if len(differing) > 1 else ""
            message = f"{self._describe(base)}, whose {differing[0]} differs{others}"
            raise BaseMismatchError(message, _HINT)
        return bool(agrees)

    def _compare_names(self, base: Base) -> None:
        expected = model_identity(base.name)
        served = {model_identity(name) for name in self._names} - {""}
        if expected and served and expected not in served:
            raise BaseMismatchError(self._describe(base), _HINT)

    def _describe(self, base: Base) -> str:
        served = self._names[0] if self._names else ""
        return f"the adapter was trained on {base.name!r}, but this model is {served!r}"


def _fingerprint_in(folder: Path) -> bytes:
    path = folder / FINGERPRINT_FILE
    if not path.is_file():
        return b""
    check_limit(f"bytes in {FINGERPRINT_FILE}", path.stat().st_size, LIMITS.config_bytes)
    return path.read_bytes()


def _agrees(sample: WeightSample, matrix: Matrix) -> bool:
    rows, columns = matrix.shape
    positions = list(sample.positions or range(len(sample.values)))
    fits = columns == sample.columns and sample.row < rows
    if not fits or len(positions) != len(sample.values) or max(positions, default=0) >= columns:
        return False
    row = matrix.rows(sample.row, sample.row + 1)[0]
    typical = float(np.median(np.abs(row[:WINDOW])))
    return within_rounding(row[positions], sample.values, _NOISE * typical)
