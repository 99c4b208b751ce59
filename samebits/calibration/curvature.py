"""Which positions and which outputs of each matrix matter to a model's predictions.

Near the float model, the Hessian of the KL from it is the Fisher information. A backward pass samples that
if it starts from noise whose covariance is the Fisher information of the logits. With `x` a matrix's input
and `g` the gradient of its output at one position, the matrix's block of it is taken to be the Kronecker
product of the sums of `g g^T / |g|` and of `|g| x x^T`. With `|g|^2`, a few positions would
outweigh the rest.
"""

import functools
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from samebits.calibration import rounding, statistics
from samebits.calibration.passes import Tracer, Weights
from samebits.calibration.program import Program, named_values, restore_values
from samebits.calibration.saved import Saved
from samebits.errors import InputError, some
from samebits.layers.probes import matrix_inputs, perturbed
from samebits.layers.slots import slots
from samebits.layers.stack import is_layer_call
from samebits.models.base import LanguageModel, call
from samebits.progress import advance, bar

_log = logging.getLogger(__name__)

_MOST_OUTPUTS = 1 << 14
"""The sum of `g g^T` for a taller matrix would take over a gigabyte."""
GROUP_BYTES = 3 << 29
"""Batches go through the layers together for as long as their activations take less than this."""
_FLOOR = 0.05
"""The least weight of a position, since other data will have gradients where this has few."""
_LOGITS_AT_ONCE = 1 << 24


class Curvature:
    """The sums of all matrices would not fit in memory, so they wait in `saved`."""

    def __init__(self, saved: Saved) -> None:
        self._saved = saved
        self._two_sided: Collection[str] = ()

    def measure(self, tracer: Tracer, weights: Weights, paths: Collection[str]) -> None:
        """Goes on from where it was interrupted or, if it was killed, from the last finished group."""
        stored = self._saved.read("curvature")
        groups_done, first = int(stored.pop("groups", 0)), int(stored.pop("pieces", 0))
        batches = [(batch, np.uint32(seed)) for seed, batch in enumerate(tracer.batches)]
        programs = tracer.programs(functools.partial(_output_gradients, paths), batches)
        for program in dict.fromkeys(programs):
            _cut_at_layers(program)
        self._two_sided = _with_output_side(programs)
        groups, pieces = list(_groups(programs)), len(programs[0])
        with bar("Measuring the curvature", len(groups) * pieces, groups_done * pieces) as show:
            for number, group in list(enumerate(groups))[groups_done:]:
                lives = [programs[index].start(batches[index]) for index in group]
                if first:
                    restore_values(lives, stored)
                    stored.clear()
                for piece in range(first, pieces):
                    before = named_values(lives)
                    try:
                        weight, names = functools.cache(weights), programs[0].made_by(piece)
                        runs = zip((programs[index] for index in group), lives, strict=True)
                        results = [program.run(piece, live, weight, names) for program, live in runs]
                        for path, gradients in zip(names, zip(*results, strict=True), strict=True):
                            self._add(path, gradients, number)
                    except KeyboardInterrupt:
                        if piece > first:
                            self._saved.write("curvature", {"groups": number, "pieces": piece, **before})
                        raise
                    advance((done := number * pieces + piece + 1) / (len(groups) * pieces))
                    show(done, "")
                self._saved.write("curvature", {"groups": number + 1})
                first = 0

    def _add(self, path: str, gradients: Sequence[Array], group: int) -> None:
        earlier = self._saved.read(f"norms-{path}")
        if str(group) in earlier:  # It was added before an interruption.
            return
        norms = statistics.norms(gradients)
        if not np.isfinite(norms).all():
            raise InputError(f"{path}: its gradient is not finite on the calibration data")
        if path in self._two_sided and np.any(norms):
            sums = self._saved.read(f"outputs-{path}")
            if sums.get("group", -1) < group:
                total = statistics.of_outputs(gradients, norms)
                total = total + sums["total"] if sums else total
                self._saved.write(f"outputs-{path}", {"total": total, "group": group})
        self._saved.write(f"norms-{path}", {**earlier, str(group): norms})

    def positions(self, paths: Sequence[str]) -> np.ndarray | None:
        """The weight of each position for matrices that share an input, or None if none has a gradient."""
        weights = []
        for norms in map(self._norms, paths):
            if (heard := norms > 0).any():
                weights.append(np.where(heard, norms / norms[heard].mean() + np.float32(_FLOOR), 0))
        return np.sum(weights, axis=0) if weights else None

    def outputs(self, path: str) -> rounding.Metric | None:
        """The metric of a matrix's outputs, if it has one."""
        if not (sums := self._saved.read(f"outputs-{path}")):
            return None
        return rounding.output_metric(
            jnp.asarray(sums["total"]), statistics.effective_count(self._norms(path))
        )

    def _norms(self, path: str) -> np.ndarray:
        groups = self._saved.read(f"norms-{path}")
        return np.concatenate([np.zeros(0, np.float32), *(groups[key] for key in sorted(groups, key=int))])

    def forget(self, path: str) -> None:
        self._saved.remove(f"outputs-{path}")


def _with_output_side(programs: Sequence[Program]) -> set[str]:
    """The matrices whose sum of `g g^T` is worth having. The user is told of the others."""
    left_out: dict[str, list[str]] = {}
    for path, variable in programs[0].outputs.items():
        height = variable.aval.shape[-1]
        if height > _MOST_OUTPUTS:
            left_out.setdefault(f"over {_MOST_OUTPUTS} outputs", []).append(path)
        elif sum(program.outputs[path].aval.size for program in programs) < 2 * height**2:
            left_out.setdefault("under two positions of data for each output", []).append(path)
    for reason, paths in left_out.items():
        _log.warning(
            "Guided rounding weighs the positions but not the outputs of matrices with %s: %s.",
            reason,
            some(paths, limit=2),
        )
    return set(programs[0].outputs).difference(*left_out.values())


def _groups(programs: Sequence[Program]) -> Iterator[range]:
    size = max(GROUP_BYTES // max(program.peak_bytes for program in programs), 1)
    count = -(-len(programs) // size)
    size = -(-len(programs) // count)
    return (range(len(programs))[start : start + size] for start in range(0, len(programs), size))


def _cut_at_layers(program: Program) -> None:
    """Each layer's forward pass is a piece, and so is its backward pass, which computes the first again."""
    ends = []
    for equation in filter(is_layer_call, program.equations):
        ends += [[v for v in equation.invars if not program.is_filled_constant(v)], equation.outvars]
    made = {id(v) for variables in ends for v in variables}
    program.cut([*ends, [v for v in program.outputs.values() if id(v) not in made]])


def _output_gradients(
    paths: Collection[str], model: nnx.Module, seeded: tuple[Any, Array]
) -> dict[str, Array]:
    batch, key = seeded[0], jax.random.fold_in(jax.random.key(0), seeded[1])
    inputs = jax.eval_shape(lambda: matrix_inputs(model, lambda copy: copy.predict(batch)))
    heights = {path: slot.shape[0] for path, slot in slots(model).items()}
    zeros = {path: jnp.zeros((*x.shape[:-1], heights[path])) for path, x in inputs.items() if path in paths}

    def probe(zeros: Mapping[str, Array]) -> Array:
        copy = perturbed(model, zeros)
        copy.set_attributes(recompute=True, raise_if_not_found=False)
        return _random_projection(copy, batch, key)

    return jax.grad(probe)(zeros)


def _random_projection(model: Any, batch: Any, key: Array) -> Array:
    """A sum of the model's outputs whose gradient has the Fisher information as its covariance."""
    if isinstance(model, LanguageModel):
        hidden, head = call(model.hidden, batch), model.head_matrix()

        def pulled_back(row: tuple[Array, Array]) -> Array:
            logits, pull = jax.vjp(lambda hidden: model.project(hidden, head), row[0])
            return pull(logit_noise(logits, row[1]))[0]

        rows = lax.stop_gradient(hidden).reshape(-1, hidden.shape[-1])
        at_once = max(_LOGITS_AT_ONCE // len(head), 1)
        noise = lax.map(pulled_back, (rows, jax.random.split(key, len(rows))), batch_size=at_once)
        return (hidden * noise.reshape(hidden.shape)).sum()
    outputs = model.predict(batch)
    if isinstance(outputs, tuple):
        logits, mask = outputs
        return jnp.where(mask[..., None], logits * logit_noise(lax.stop_gradient(logits), key), 0).sum()
    # Without a head, the distance is the squared error of the states.
    projected = (outputs * jax.random.rademacher(key, outputs.shape, jnp.float32)).sum(-1)
    if isinstance(batch, Mapping) and "lengths" in batch:
        projected *= jnp.arange(outputs.shape[1]) < model.encoded_lengths(batch["lengths"])[:, None]
    return projected.sum()


def logit_noise(logits: Array, key: Array) -> Array:
    """Noise of covariance `diag(p) - p p^T`. Unlike a sampled label's gradient, it reaches every class."""
    p = jax.nn.softmax(logits.astype(jnp.float32))
    noise = jnp.sqrt(p) * jax.random.rademacher(key, p.shape, jnp.float32)
    return noise - p * noise.sum(-1, keepdims=True)
