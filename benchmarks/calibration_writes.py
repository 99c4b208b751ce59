"""What guided calibration writes to the disk, from shapes alone. A test holds it to a real run's bytes."""

import math
from collections.abc import Sequence

import jax
from flax import nnx

from samebits.calibration.engine.curvature import SAVES
from samebits.calibration.engine.program import TracedPass
from samebits.calibration.sequential import roundable
from samebits.calibration.statistics.sums import output_blocks


def written(model: nnx.Module, programs: Sequence[TracedPass]) -> dict[str, int]:
    """Bytes, for tuned scales and activations that fit in memory. There is a program for each batch."""
    found, first = dict.fromkeys(("output Hessians", "positions", "codes"), 0), programs[0]
    for path, slot in roundable(model).items():
        if path in first.zeros:
            height, positions = slot.shape[0], sum(math.prod(p.zeros[path].aval.shape[:-1]) for p in programs)
            size = -(-height // (blocks := output_blocks(height, positions)))
            found["output Hessians"] += blocks * size * (2 * size + 8)
            found["positions"] += 4 * positions
        if path in first.inputs:
            state = slot.format.abstract_state(slot.shape)
            codes = jax.eval_shape(slot.format.encode, jax.ShapeDtypeStruct(slot.shape, "f4"), state)
            found["codes"] += sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((codes, state)))
    stream = sum(max(p.bytes_of(p.pieces[block[-1]].kept) for block in p.blocks) for p in programs)
    return found | {"gradients": (SAVES - 1) * stream}
