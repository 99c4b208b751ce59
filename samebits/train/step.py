"""One optimizer step as pure functions: quantize once, take gradients over some batches, clip, and AdamW."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax

from samebits.layers.dequantized import substitute
from samebits.layers.placement import sharding_of
from samebits.layers.quantizer import StateOffset
from samebits.layers.slots import Slot, reseed, slots
from samebits.layers.stack import Layer
from samebits.tasks.base import Objective
from samebits.train import devices
from samebits.train.config import TrainConfig

Loss = Callable[[Any, Any, Any, Objective], tuple[Array, Array]]
Values = dict[str, Array]
"""What the forward pass computes with, by weight path."""


_DECAYS = 0.9, 0.999


class State(NamedTuple):
    """A model's variables in the order of `variables_of`, and Adam's moments."""

    parameters: list[Any]
    others: list[Any]
    moments: Any


class Sums(NamedTuple):
    loss: Array
    weight: Array
    gradients: tuple[Values, dict[int, Array]]
    """For the weights' values, and for the parameters that the forward pass reads itself."""


def rate_factor(step: int, config: TrainConfig) -> float:
    """The share of the peak rates for the step that follows `step` finished ones."""
    rising = int(config.warmup * config.steps)
    schedule = optax.warmup_cosine_decay_schedule(0, 1, rising + 1, config.steps + 2)
    return float(schedule(step + 1))


def learning_kind(model: nnx.Module, config: TrainConfig) -> type:
    """The class of the variables that a step changes. At a rate of zero, that is only scales and tables."""
    return StateOffset if not config.learning_rate and variables_of(model, StateOffset)[0] else nnx.Param


def variables_of(
    model: nnx.Module, kind: type = nnx.Param
) -> tuple[list[nnx.Variable[Any]], list[nnx.Variable[Any]]]:
    """The parameters, which are the variables of that `kind`, and the other variables."""
    found = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable)]
    return [v for v in found if isinstance(v, kind)], [v for v in found if not isinstance(v, kind)]


def all_variables(model: nnx.Module) -> list[nnx.Variable[Any]]:
    parameters, others = variables_of(model)
    return parameters + others


def values_of(variables: Sequence[nnx.Variable[Any]]) -> list[Any]:
    return [variable.get_value() for variable in variables]


def assign(variables: Sequence[nnx.Variable[Any]], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set_value(value)


class Step:
    """It holds no arrays, so it can be traced, lowered and measured for a model that was never allocated.

    `teacher` is a plain float model, whose weights have the dtype of the computation.
    """

    def __init__(
        self,
        model: nnx.Module,
        teacher: nnx.Module | None,
        loss: Loss,
        objective: Objective,
        config: TrainConfig,
        mesh: devices.AnyMesh | None = None,
    ) -> None:
        self.loss, self.objective, self.config, self.mesh = loss, objective, config, mesh
        self.kind = kind = learning_kind(model, config)
        self._model, self._teacher = _abstract(model), teacher and _abstract(teacher)
        parameters, others = variables_of(self._model, kind)
        self._is_state = [isinstance(parameter, StateOffset) for parameter in parameters]
        # A matrix that does not learn is decoded inside its layer, and again in the backward pass. Its value
        # and its gradient then live only as long as that layer's activations.
        late = _weights_in_layers(self._model) if kind is StateOffset else set()
        self.recompute = bool(late if config.remat is None else config.remat)
        self._slots = {
            path: slot
            for path, slot in slots(self._model).items()
            if not slot.is_alias and id(slot.weight) not in late
        }
        owned = {id(v) for slot in self._slots.values() for v in variables_of(slot.weight, kind)[0]}
        self._loose = [index for index, parameter in enumerate(parameters) if id(parameter) not in owned]
        self._trained = {path for path, slot in self._slots.items() if variables_of(slot.weight, kind)[0]}
        self.adam = optax.scale_by_adam(*_DECAYS)
        shapes = self._placed(self._model, parameters)
        count = self._placed(self._model, [nnx.Variable(jax.ShapeDtypeStruct((), jnp.int32))])[0]
        self.state = State(
            shapes, self._placed(self._model, others), optax.ScaleByAdamState(count, shapes, shapes)
        )
        """The shapes and shardings of the state."""
        self.teacher = self._teacher and self._placed(self._teacher, all_variables(self._teacher))

    def whole(self, state: State, teacher: Any, batch: Any, step: Array, factor: Array) -> tuple[State, Any]:
        """A step of one batch."""
        sums, others = self.gradient(state, self.values(state, step), teacher, batch, step)
        return self.update(state, others, sums, step, factor)

    def values(self, state: State, step: Array) -> Values:
        """Each weight as the forward pass uses it. With several batches in a step, this runs once."""
        values = self._decode(state.parameters, state.others, step)
        return {path: narrowed(self._slots[path], value, self.config) for path, value in values.items()}

    def gradient(
        self, state: State, values: Values, teacher: Any, batch: Any, count: Array
    ) -> tuple[Sums, Any]:
        """The summed loss, its weight and its gradient; and the other variables that the pass changed."""
        loss, trained = self.loss_function(state, values, teacher, batch, count)
        (total, (weight, changed)), (by_path, loose) = jax.value_and_grad(loss, has_aux=True)(trained)
        by_path = {path: self._spread(path, g).astype(jnp.float32) for path, g in by_path.items()}
        return Sums(total, weight, (by_path, loose)), changed

    def loss_function(
        self, state: State, values: Values, teacher: Any, batch: Any, count: Array
    ) -> tuple[Any, Any]:
        """The summed loss as a function of what trains, and the point at which to take it."""
        if self.config.dtype != "float32":
            batch = {
                name: x.astype(self.config.dtype) if x.dtype == "float32" else x for name, x in batch.items()
            }

        def summed_loss(trained: tuple[Values, dict[int, Array]]) -> tuple[Array, Any]:
            parameters = [trained[1].get(index, value) for index, value in enumerate(state.parameters)]
            model = self._copy(parameters, state.others, count)
            others, before = (variables := variables_of(model, self.kind)[1]), values_of(variables)
            substitute(model, values | trained[0])
            model.train()
            model.set_attributes(recompute=self.recompute, mesh=self.mesh, raise_if_not_found=False)
            guide = self._teacher and nnx.clone(self._teacher)
            if guide is not None:
                assign(all_variables(guide), teacher)
                guide.set_attributes(mesh=self.mesh, raise_if_not_found=False)
            total, weight = self.loss(model, guide, batch, self.objective)
            after = zip(values_of(others), before, strict=True)
            return total, (weight, {index: new for index, (new, old) in enumerate(after) if new is not old})

        by_path = {path: value for path, value in values.items() if path in self._trained}
        return summed_loss, (by_path, {index: state.parameters[index] for index in self._loose})

    def parameter_gradients(self, state: State, sums: Sums, step: Array) -> list[Array]:
        """The mean loss's gradient, taken back through the quantizers."""
        by_path, loose = sums.gradients

        def trained(parameters: list[Any]) -> Any:
            values = self._decode(parameters, state.others, step)
            return {path: values[path] for path in by_path}, {index: parameters[index] for index in loose}

        (gradients,) = jax.vjp(trained, state.parameters)[1]((by_path, loose))
        return [gradient / jnp.maximum(sums.weight, 1) for gradient in gradients]

    def update(
        self, state: State, changed: Mapping[int, Array], sums: Sums, step: Array, factor: Array
    ) -> tuple[State, Any]:
        """The next state; and the loss, the gradient's norm and whether both were finite."""
        # Each stage is a branch of its own. A CPU's kernels have one result each, so XLA would otherwise
        # repeat every stage inside the later ones, from copies of the moments.
        gradients = lax.cond(
            jnp.isfinite(sums.loss),
            lambda: self.parameter_gradients(state, sums, step),
            lambda: [jnp.full_like(x, jnp.nan) for x in state.parameters],
        )
        norm = optax.tree.norm(gradients)
        finite, shrink = jnp.isfinite(norm), jnp.minimum(1, self.config.clip_norm / norm)
        moments = _if(
            finite, lambda old: self.adam.update([g * shrink for g in gradients], old)[1], state.moments
        )
        moved = _if(finite, lambda old: self._moved(old, moments, factor), state.parameters)
        changed = {index: jnp.where(finite, new, state.others[index]) for index, new in changed.items()}
        new = State(moved, changed, moments)  # type: ignore[arg-type]
        if self.mesh is not None:
            like = self.state._replace(others={index: self.state.others[index] for index in changed})  # type: ignore[arg-type]
            new = jax.tree.map(lambda x, shape: lax.with_sharding_constraint(x, shape.sharding), new, like)
        return new, (sums.loss / jnp.maximum(sums.weight, 1), norm, finite)

    def _moved(self, parameters: Sequence[Array], moments: Any, factor: Array) -> list[Array]:
        config, moved = self.config, []
        first, second = (1 / (1 - rate**moments.count) for rate in _DECAYS)
        for is_state, value, mu, nu in zip(self._is_state, parameters, moments.mu, moments.nu, strict=True):
            direction = first * mu / (jnp.sqrt(second * nu) + 1e-8)
            if value.ndim > 1 and config.weight_decay and not is_state:
                direction += config.weight_decay * value
            moved.append(
                value
                - factor * (config.state_learning_rate if is_state else config.learning_rate) * direction
            )
        return moved

    def _copy(self, parameters: Sequence[Any], others: Sequence[Any], count: Array) -> nnx.Module:
        model = nnx.clone(self._model)
        for variables, values in zip(variables_of(model, self.kind), (parameters, others), strict=True):
            assign(variables, values)
        reseed(model, jax.random.fold_in(jax.random.key(self.config.seed), count))
        return model

    def _decode(self, parameters: Sequence[Any], others: Sequence[Any], step: Array) -> Values:
        # Frozen vectors are read in the pass itself, since batch norm's statistics change there.
        return {
            path: self._spread(path, slot.weight.as_head() if slot.is_head else slot.weight())
            for path, slot in slots(self._copy(parameters, others, step)).items()
            if path in self._trained or (path in self._slots and slot.kind != "vector")
        }

    def _spread(self, path: str, value: Array) -> Array:
        if self.mesh is None:
            return value
        return lax.with_sharding_constraint(
            value, sharding_of(value.shape, self.mesh, self._slots[path].format)
        )

    def _placed(self, model: nnx.Module, variables: Sequence[nnx.Variable[Any]]) -> list[Any]:
        """Scales lie with their rows. Tables, and all else that rows share, are on every device."""
        shapes = values_of(variables)
        if self.mesh is None:
            return shapes
        shardings = {}
        for slot in (slot for slot in slots(model).values() if not slot.is_head):
            for variable in all_variables(slot.weight):
                if (shape := variable.get_value().shape)[:1] == slot.shape[:1]:
                    whole = shape == slot.shape
                    shardings[id(variable)] = sharding_of(shape, self.mesh, slot.format if whole else None)
        everywhere = devices.replicated(self.mesh)
        return [
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=shardings.get(id(variable), everywhere))
            for variable, x in zip(variables, shapes, strict=True)
        ]


def narrowed(slot: Slot, value: Array, config: TrainConfig) -> Array:
    """Matrices have the dtype of the computation. Norms, biases and other vectors stay float32."""
    return value if slot.kind == "vector" else value.astype(config.dtype)


def _weights_in_layers(model: nnx.Module) -> set[int]:
    layers = [module for _, module in nnx.iter_modules(model) if isinstance(module, Layer)]
    return {id(slot.weight) for layer in layers for slot in slots(layer).values()}


def _if(condition: Array, change: Callable[[Any], Any], value: Any) -> Any:
    return lax.cond(condition, change, lambda same: same, value)


def _abstract(model: nnx.Module) -> nnx.Module:
    copy = nnx.clone(model)
    variables = all_variables(copy)
    assign(variables, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in values_of(variables)])
    return copy
