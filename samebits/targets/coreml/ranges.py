"""Which ops of a run leave fp16's range."""

import numpy as np

from samebits.errors import some
from samebits.targets.base import Check
from samebits.targets.coreml.kernels import MOVES
from samebits.targets.coreml.program import Function, Op

OVERFLOW = 65520.0
"""The least magnitude that rounds to infinity."""
UNDERFLOW = 2.0**-17
"""Below this, fp16 has at most 7 of its 11 bits left."""


class RangeWatch:
    """An observer for `Evaluator.run`, in either precision, over any number of runs.

    An op *overflows* if it is the first on its path whose result fp16 cannot hold. Small values vanish all
    the time without harm, as a decay or a softmax weight should. What does harm is dividing by one, so an
    `rsqrt` *underflows* if it scales something by the root of a number below `UNDERFLOW`.
    """

    def __init__(self) -> None:
        self.overflows: dict[tuple[str, Op], float] = {}
        self.underflows: dict[tuple[str, Op], float] = {}
        self._spoiled: set[Op | None] = set()
        self._coarse: dict[Op | None, np.ndarray] = {}

    def __call__(self, function: Function, op: Op, result: np.ndarray) -> None:
        if op.output.dtype != "fp16" or not result.size:
            return
        sources = [function.producer(name) for name in op.variables()]
        inherited = not self._spoiled.isdisjoint(sources)
        if op.kind in MOVES and not inherited:
            self._spoiled.discard(op)
            return
        peak = float(np.abs(result).max())
        if peak < OVERFLOW or _only_exponentiated(function, op, result):
            self._spoiled.discard(op)
        else:
            self._spoiled.add(op)
            if not inherited:
                key = function.name, op
                self.overflows[key] = max(peak, self.overflows.get(key, 0.0))
        if op.kind == "rsqrt" and peak > UNDERFLOW**-0.5:
            self._coarse[op] = result
        for source in sources:
            if source is not None and source in self._coarse:
                self._note_underflow(function, source, result if op.kind == "mul" else None)

    def _note_underflow(self, function: Function, rsqrt: Op, product: np.ndarray | None) -> None:
        factors = self._coarse.pop(rsqrt)
        if product is not None:  # A row of zeros stays exact, whatever it is multiplied by.
            factors = np.where(product != 0, factors, 0)
        if (largest := float(factors.max())) > UNDERFLOW**-0.5:
            key = function.name, rsqrt
            self.underflows[key] = min(largest**-2, self.underflows.get(key, 1.0))

    def faults(self) -> list[str]:
        """A phrase for each op that overflowed or underflowed."""
        return [
            *(f"{op.kind} {op.name} in {f} overflows ({x:.3g})" for (f, op), x in self.overflows.items()),
            *(f"{op.kind} {op.name} in {f} underflows ({x:.3g})" for (f, op), x in self.underflows.items()),
        ]

    def check(self, remedy: str = "") -> Check:
        if faults := self.faults():
            return Check("fp16 range", False, some(faults, limit=12, separator="; ") + remedy)
        return Check("fp16 range", True, "no op overflows or underflows on these inputs")


def _only_exponentiated(function: Function, op: Op, result: np.ndarray) -> bool:
    """Minus infinity is the right value for a masked score, or for the logarithm of a total decay."""
    readers = function.consumers(op.output.name)
    while readers and all(reader.kind == "reshape" for reader in readers):
        readers = [after for reader in readers for after in function.consumers(reader.output.name)]
    exponentiated = bool(readers) and all(reader.kind in ("exp", "softmax") for reader in readers)
    return exponentiated and bool(result.max() < OVERFLOW)
