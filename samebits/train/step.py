"""One optimizer step as pure functions: quantize once, take gradients over some batches, and update."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax

from samebits.layers.dequantized import substitute
from samebits.layers.foreign import set_compute_dtype
from samebits.layers.long_attention import scores_at_once
from samebits.layers.placement import sharding_of, step_mesh, step_on_one_cpu
from samebits.layers.quantizer import StateOffset
from samebits.layers.slots import Slot, reseed, sites, slots
from samebits.layers.stack import Layer
from samebits.layers.variables import Tree, values_of, variables, with_values
from samebits.machine import Device
from samebits.models.base import Model
from samebits.tasks.base import SummedLoss
from samebits.train import devices, grouped
from samebits.train.optimizer import Optimizer
from samebits.train.state import TrainState, abstract, sharded_like, sharded_shapes

Values = dict[str, Array]
"""What the forward pass computes with, by weight path."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepOptions:
    """A step's settings: some fields of `TrainConfig`, the device, and which variables learn."""

    dtype: Literal["float32", "bfloat16"]
    remat: bool | None
    seed: int
    ema_decay: float | None
    quantize_from: int = 0
    accumulate: int = 1
    device: Device
    learning: type = nnx.Param
    """`StateOffset` if only scales and tables do."""


class Sums(NamedTuple):
    """The loss, its weight and its gradients, summed over the batches of one step."""

    loss: Array
    weight: Array
    gradients: tuple[Values, Tree]
    """For the weights' values, and for the parameters that the forward pass reads itself."""


class Step:
    """One training step, as pure functions from a `TrainState` and a batch to the next state.

    It holds shapes and no arrays, so it can be compiled and measured for a model that was never allocated.

    `teacher` is a plain float model, whose weights have the dtype of the computation. Without `quantized`,
    the passes go around every quantizer, and the state is the same.
    """

    def __init__(
        self,
        model: nnx.Module,
        teacher: nnx.Module | None,
        loss: SummedLoss,
        optimizer: optax.GradientTransformation,
        options: StepOptions,
        mesh: devices.AnyMesh | None = None,
        *,
        quantized: bool = True,
    ) -> None:
        self.loss, self.options, self.mesh, self._quantized = loss, options, mesh, quantized
        self._model, self._teacher = abstract(model), None if teacher is None else abstract(teacher)
        learning = variables(self._model, options.learning)
        # A matrix that does not learn is decoded inside its layer, and again in the backward pass. Its value
        # and its gradient then live only as long as that layer's activations.
        late = _weights_in_layers(self._model) if options.learning is StateOffset else set()
        self.recompute = bool(late if options.remat is None else options.remat)
        self.recompute_above = float("inf")
        """A batch with more elements than this is recomputed in any case."""
        self.stacked = options.device.is_accelerator
        """Whether layers and weights that repeat are compiled once. It costs copies, which slow a CPU."""
        self._scores_at_once = options.device.elements_at_once * (1 if mesh is None else mesh.axis_sizes[0])
        self._slots = {
            path: slot
            for path, slot in slots(self._model).items()
            if not slot.is_alias and id(slot.weight) not in late
        }
        owned = {path: variables(slot.weight, options.learning) for path, slot in self._slots.items()}
        self._trained = {path for path, found in owned.items() if found}
        in_slots = {id(variable) for found in owned.values() for variable in found.values()}
        self._read_directly = [path for path, variable in learning.items() if id(variable) not in in_slots]

        buffers = sharded_shapes(self._model, mesh)
        params = {path: buffers.pop(path) for path in learning}
        self.optimizer = Optimizer(optimizer, params)
        moments = sharded_like(params, self.optimizer.state, mesh)
        self.state = TrainState(params, buffers, moments, params if options.ema_decay else {})
        """The shapes and shardings of the state."""
        self.teacher = {} if self._teacher is None else sharded_shapes(self._teacher, mesh)

    def __call__(self, state: TrainState, teacher: Tree, batch: Any, step: Array) -> tuple[TrainState, Any]:
        """A whole step on one batch. It returns what `update` does."""
        sums, changed = self.gradient(state, self.values(state, step), teacher, batch, step)
        return self.update(state, changed, sums, step, teacher, [batch])

    def values(self, state: TrainState, step: Array) -> Values:
        """Quantizes each weight, and casts it for the forward pass. A step does this only once."""
        values = self._decode(state.params | state.buffers, step)
        return {
            path: to_compute_dtype(self._slots[path], x, self.options.dtype) for path, x in values.items()
        }

    def gradient(
        self, state: TrainState, values: Values, teacher: Tree, batch: Any, count: Array
    ) -> tuple[Sums, Tree]:
        """Returns one batch's `Sums`, and the buffers that the pass changed, such as batch norm's."""
        loss, trained = self.loss_function(state, values, teacher, batch, count)
        (total, (weight, changed)), (by_path, direct) = jax.value_and_grad(loss, has_aux=True)(trained)
        by_path = {path: self._shard(path, g).astype(jnp.float32) for path, g in by_path.items()}
        if self.mesh is not None:  # The next pass was compiled for the buffers as they lay.
            changed = lax.with_sharding_constraint(
                changed, {p: self.state.buffers[p].sharding for p in changed}
            )
        return Sums(total, weight, (by_path, direct)), changed

    def loss_function(
        self, state: TrainState, values: Values, teacher: Tree, batch: Any, count: Array
    ) -> tuple[Any, Any]:
        """Returns the summed loss as a function of what trains, and the argument to call it with."""
        dtype = self.options.dtype
        if isinstance(self._model, Model):  # A user's batch may hold targets, which keep their precision.
            batch = jax.tree.map(lambda x: x.astype(dtype) if x.dtype == "float32" else x, batch)

        def summed_loss(trained: tuple[Values, Tree]) -> tuple[Array, Any]:
            model = self._model_with(state.params | state.buffers | trained[1], count)
            buffers = {path: v for path, v in variables(model).items() if path in state.buffers}
            before = values_of(buffers)
            substitute(model, values | trained[0])
            model.train()
            guide = None if self._teacher is None else with_values(self._teacher, teacher)
            self._configure(model, self.recompute or elements(batch) > self.recompute_above)
            if guide is not None:
                self._configure(guide, False)
            is_one_cpu = self.mesh is None and not self.options.device.is_accelerator
            with step_mesh(self.mesh), step_on_one_cpu(is_one_cpu), scores_at_once(self._scores_at_once):
                total, weight = self.loss(model, guide, batch)
            return total, (weight, {p: x for p, x in values_of(buffers).items() if x is not before[p]})

        by_path = {path: value for path, value in values.items() if path in self._trained}
        return summed_loss, (by_path, {path: state.params[path] for path in self._read_directly})

    def parameter_gradients(self, state: TrainState, sums: Sums, step: Array) -> tuple[Tree, Array]:
        """Takes the mean loss's gradient back through the quantizers. Returns it, and its norm."""
        by_path, direct = sums.gradients

        def trained(params: Tree) -> Any:
            values = self._decode(params | state.buffers, step)
            return {path: values[path] for path in by_path}, {path: params[path] for path in direct}

        def mean_gradient(function: Callable[[Any], Any], point: Any) -> Any:
            (summed,) = jax.vjp(function, point)[1]((by_path, direct))
            return jax.tree.map(lambda g: (g / jnp.maximum(sums.weight, 1)).astype(g.dtype), summed)

        if not self.stacked:
            gradients = mean_gradient(trained, state.params)
            return gradients, optax.tree.norm(gradients).astype(jnp.float32)
        # Without the barrier, XLA keeps the first rounding's float32 stacks through both passes.
        params, buffers, _ = lax.optimization_barrier((state.params, state.buffers, sums.loss))
        state = state._replace(params=params, buffers=buffers)
        stacks = grouped.Stacks(state.params)
        stacked = mean_gradient(lambda params: trained(stacks.unstack(params)), stacks.stack(state.params))
        return stacks.unstack(stacked, grouped.hidden_slices), optax.tree.norm(stacked).astype(jnp.float32)

    def update(
        self, state: TrainState, changed: Tree, sums: Sums, step: Array, teacher: Tree, batches: Sequence[Any]
    ) -> tuple[TrainState, Any]:
        """Applies the optimizer. Returns the next state, and the loss, the gradient's norm and a flag.

        The flag is false if the loss or the norm is not finite, and then nothing changes. Of the buffers, the
        state has only the `changed` ones. Only a line search reads `teacher` and `batches`.
        """
        gradients, norm = self._if(
            jnp.isfinite(sums.loss),
            lambda _: self.parameter_gradients(state, sums, step),
            ({path: jnp.zeros_like(x) for path, x in state.params.items()}, jnp.float32(jnp.nan)),
        )
        loss, finite = sums.loss / jnp.maximum(sums.weight, 1), jnp.isfinite(norm)

        def loss_at(params: Tree) -> Array:
            return self._mean_loss(state._replace(params=params), teacher, batches, step)

        params, moments = self._if(
            finite,
            lambda old: self.optimizer.update(gradients, old[1], old[0], loss, norm, loss_at),
            (state.params, state.optimizer),
        )
        average = state.average and self._if(
            finite, lambda old: self._averaged(old, params, step), state.average
        )
        changed = {path: jnp.where(finite, x, state.buffers[path]) for path, x in changed.items()}
        new = TrainState(params, changed, moments, average)
        if self.mesh is not None:
            like = self.state._replace(buffers={path: self.state.buffers[path] for path in changed})
            new = jax.tree.map(lambda x, shape: lax.with_sharding_constraint(x, shape.sharding), new, like)
        return new, (loss, norm, finite)

    def _if(self, condition: Array, change: Callable[[Any], Any], value: Any) -> Any:
        """A GPU's `cond` waits for the host. A CPU's keeps XLA from repeating a stage inside later ones."""
        if self.options.device.is_accelerator:
            return jax.tree.map(lambda new, old: jnp.where(condition, new, old), change(value), value)
        return lax.cond(condition, change, lambda same: same, value)

    def _mean_loss(self, state: TrainState, teacher: Tree, batches: Sequence[Any], step: Array) -> Array:
        values, total, weight = self.values(state, step), jnp.zeros(()), jnp.zeros(())
        for index, batch in enumerate(batches):
            loss, point = self.loss_function(state, values, teacher, batch, step * len(batches) + index)
            part, (count, changed) = loss(point)
            total, weight, state = (
                total + part,
                weight + count,
                state._replace(buffers=state.buffers | changed),
            )
        return total / jnp.maximum(weight, 1)

    def _averaged(self, average: Tree, params: Tree, step: Array) -> Tree:
        """With Adam's correction, so that it has nothing of the start. It begins anew with the quantizer."""
        decay, count = self.options.ema_decay, step + 1 - self._quantized * self.options.quantize_from
        assert decay is not None
        share = jnp.where(count == 1, 1, (1 - decay) / (1 - decay**count))
        return {path: (x + share * (params[path] - x)).astype(x.dtype) for path, x in average.items()}

    def _model_with(self, values: Tree, count: Array) -> nnx.Module:
        model = with_values(self._model, values)
        reseed(model, jax.random.fold_in(jax.random.key(self.options.seed), count))
        if not self._quantized:
            for slot in slots(model).values():
                slot.weight.quantizer = slot.weight.head_quantizer = nnx.data(None)
            for site in sites(model).values():
                site.stop_rounding()
        return model

    def _configure(self, model: nnx.Module, recompute: bool) -> None:
        model.set_attributes(Layer, recompute=recompute, scanned=self.stacked, raise_if_not_found=False)
        if self.options.dtype != "float32":
            set_compute_dtype(model, self.options.dtype)

    def _decode(self, values: Tree, step: Array) -> Values:
        # Frozen vectors are read in the pass itself, since batch norm's statistics change there.
        wanted = {
            path: slot
            for path, slot in slots(self._model_with(values, step)).items()
            if path in self._trained or (path in self._slots and slot.kind != "vector")
        }
        rounded = {p: slot.weight for p, slot in wanted.items() if slot.format and not slot.is_head}
        found = grouped.map_modules(operator.call, rounded) if self.stacked else {}
        for path, slot in wanted.items():
            if path not in found:
                found[path] = slot.weight.as_head() if slot.is_head else slot.weight()
        return {path: self._shard(path, found[path]) for path in wanted}

    def _shard(self, path: str, value: Array) -> Array:
        if self.mesh is None:
            return value
        return lax.with_sharding_constraint(
            value, sharding_of(value.shape, self.mesh, self._slots[path].format)
        )


def elements(batch: Any) -> int:
    """The number of array elements in a batch."""
    return sum(x.size for x in jax.tree.leaves(batch))


def to_compute_dtype(slot: Slot, value: Array, dtype: str) -> Array:
    """Casts a matrix to the dtype of the computation. Norms, biases and other vectors stay float32."""
    return value if slot.kind == "vector" else value.astype(dtype)


def _weights_in_layers(model: nnx.Module) -> set[int]:
    layers = [module for _, module in nnx.iter_modules(model) if isinstance(module, Layer)]
    return {id(slot.weight) for layer in layers for slot in slots(layer).values()}
