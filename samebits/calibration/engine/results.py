"""The matrices that calibration has rounded so far.

They are kept on the disk, and go into the model only when all are done.
"""

from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from samebits.calibration.engine.saved import Saved
from samebits.calibration.methods import Solution
from samebits.layers.quantizer import Quantizer
from samebits.layers.slots import Slot
from samebits.quant.format import Format, State, decode, encode


class Results:
    def __init__(self, saved: Saved, chosen: Mapping[str, Slot]) -> None:
        self._saved, self._slots = saved, chosen

    def __contains__(self, path: str) -> bool:
        return self._saved.has(f"rounded-{path}")

    def _quantizer(self, path: str) -> Quantizer:
        quantizer = self._slots[path].quantizer
        assert quantizer is not None
        return quantizer

    def format(self, path: str) -> Format:
        return self._quantizer(path).format

    def add(self, path: str, solution: Solution) -> None:
        """Keeps the solution's state, and what gives latent values that round to it."""
        if self._quantizer(path).mode == "tuned":
            # From the middle of its cell, a code changes only when many steps agree, and not by their noise.
            arrays = {"codes": encode(self.format(path), solution.rounded, solution.state)}
        else:
            latent = latent_values(solution)
            # A format that fits its state at each call may fit another one to these latent values.
            arrays = {"latent": _mended(latent, self._value(path, solution.state, latent), solution.rounded)}
        trees = {"state": solution.state, **arrays}
        leaves = {
            f"{name}.{i}": x for name, tree in trees.items() for i, x in enumerate(jax.tree.leaves(tree))
        }
        self._saved.write(f"rounded-{path}", leaves)

    def _read(self, path: str) -> tuple[State, Array]:
        stored, quantizer = self._saved.read(f"rounded-{path}"), self._quantizer(path)

        def tree(name: str, structure: jax.tree_util.PyTreeDef) -> State:
            return structure.unflatten(
                [jnp.asarray(stored[f"{name}.{i}"]) for i in range(structure.num_leaves)]
            )

        state = tree("state", quantizer.structure)
        if "latent.0" in stored:
            return state, jnp.asarray(stored["latent.0"])
        shape = jax.ShapeDtypeStruct(self._slots[path].shape, jnp.float32)
        codes = tree("codes", jax.tree.structure(encode.eval_shape(quantizer.format, shape, state)))
        return state, decode(quantizer.format, codes, state)

    def value(self, path: str) -> Array:
        """What the model will compute with."""
        state, latent = self._read(path)
        return latent if self._quantizer(path).mode == "tuned" else self._value(path, state, latent)

    def _value(self, path: str, state: State, latent: Array) -> Array:
        return Quantizer(self.format(path), self._quantizer(path).mode, state, trainable=False).decoded(
            latent
        )

    def adopt(self, paths: Iterable[str]) -> None:
        for path in paths:
            state, latent = self._read(path)
            self._quantizer(path).restart(state)
            self._slots[path].set_unquantized(latent)


@jax.jit
def latent_values(solution: Solution) -> Array:
    """Returns the real-valued weights that training goes on from.

    Each keeps its place between its neighbouring codes. One that was clipped from far outside takes its
    code's value.
    """
    miss = jnp.abs(solution.targets - solution.rounded)
    usual = miss.mean(range(1, miss.ndim), keepdims=True)
    return jnp.where(miss <= 3 * usual, solution.targets, solution.rounded)


@jax.jit
def _mended(latent: Array, value: Array, rounded: Array) -> Array:
    return jnp.where((value != rounded).any(range(1, value.ndim), keepdims=True), rounded, latent)
