"""A model's forward pass over some batches, paused wherever a matrix is about to be applied."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from samebits.calibration.program import Executables, Live, Program
from samebits.layers.dequantized import substitute
from samebits.layers.placement import on_one_device
from samebits.layers.probes import matrix_inputs
from samebits.layers.slots import Slot, slots
from samebits.models.base import Model
from samebits.tasks import custom

Weights = Callable[[str], Array]
"""The value of a quantized slot, by its path."""
Forward = Callable[[Any, Any], Any]
"""`forward(model, batch)` runs the model. Its result is not used."""


def predict(model: Any, batch: Any) -> Any:
    """The usual `Forward`: a family's `predict`, or a call of a user's own model."""
    return model.predict(batch) if isinstance(model, Model) else custom.outputs(model, batch)


def forward_for(model: nnx.Module, user_loss: Forward | None) -> Forward:
    """A user's own model is run through the user's loss, if there is one, which knows how to call it."""
    return predict if user_loss is None or isinstance(model, Model) else user_loss


def current_value(slot: Slot) -> Array:
    w = on_one_device(slot.weight.unquantized())
    return w if slot.quantizer is None else slot.quantizer.decoded(w)


def rounding_error(slot: Slot) -> float:
    """`|Q(W) - W|^2 / |W|^2`, or 0 for a weight of zeros."""
    return float(_relative_squared_error(on_one_device(slot.weight.unquantized()), current_value(slot)))


@jax.jit
def _relative_squared_error(w: Array, rounded: Array) -> Array:
    return jnp.nan_to_num(jnp.square(rounded - w).sum() / jnp.square(w).sum(), posinf=0)


class Tracer:
    """Traces functions of a model, once for each shape of batch, with its quantized weights as inputs."""

    def __init__(
        self, model: nnx.Module, batches: Sequence[Any], executables: Executables, forward: Forward = predict
    ) -> None:
        model = nnx.clone(model)
        model.eval()
        self.batches, self.forward, self._executables = batches, forward, executables
        self._graph, self._variables = nnx.split(model)
        self._weights = {
            path: jax.ShapeDtypeStruct(slot.shape, jnp.float32)
            for path, slot in slots(model).items()
            if slot.quantizer is not None
        }

    def programs(
        self, function: Callable[[Any, Any], Mapping[str, Array]], batches: Sequence[Any]
    ) -> list[Program]:
        """`function(model, batch)` for each batch. Batches of one shape get the same program."""

        def with_weights(weights: Mapping[str, Array], variables: Any, batch: Any) -> Mapping[str, Array]:
            model = nnx.merge(self._graph, variables, copy=True)
            substitute(model, weights)
            return function(model, batch)

        shapes = [str(jax.tree.map(jax.typeof, batch)) for batch in batches]
        traced = {
            key: Program(with_weights, self._weights, self._variables, batch, self._executables)
            for key, batch in dict(zip(shapes, batches, strict=True)).items()
        }
        return [traced[key] for key in shapes]


class Stages:
    """The forward pass in stages. A stage is the matrices that share an input; its piece computes that."""

    def __init__(self, tracer: Tracer) -> None:
        self.paths: list[list[str]] = []
        self.batches, self._forward = tracer.batches, tracer.forward
        self.programs = tracer.programs(self._trace, tracer.batches)
        for program in dict.fromkeys(self.programs):
            program.cut([[program.outputs[paths[0]]] for paths in self.paths])

    def _trace(self, model: nnx.Module, batch: Any) -> dict[str, Array]:
        inputs = matrix_inputs(model, lambda copy: self._forward(copy, batch))
        if not self.paths:
            sharing: dict[int, list[str]] = {}
            for path, x in inputs.items():
                sharing.setdefault(id(x), []).append(path)
            self.paths = list(sharing.values())
        return {paths[0]: inputs[paths[0]] for paths in self.paths}


class Pass:
    """One run of `Stages` on all of its batches. `live` is all that it holds."""

    def __init__(self, stages: Stages, weights: Weights) -> None:
        self.stages, self._weights = stages, weights
        self.live: list[Live] = list(map(Program.start, stages.programs, stages.batches))

    def advance(self, stage: int) -> list[Array]:
        """Goes on from the stage before, and returns each batch's inputs to this one."""
        weight, names = functools.cache(self._weights), self.stages.paths[stage][:1]
        runs = zip(self.stages.programs, self.live, strict=True)
        return [program.run(stage, live, weight, names)[0] for program, live in runs]
