"""One optimizer step: gradients over some batches, clipping and AdamW."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from samebits.layers.compiled import lean_jit
from samebits.layers.quantizer import StateOffset
from samebits.layers.slots import reseed
from samebits.train.config import TrainConfig
from samebits.train.task import Batch, Objective

Loss = Callable[[Any, Any, Any, Objective], tuple[Array, Array]]


@dataclasses.dataclass(frozen=True)
class StepResult:
    loss: float
    gradient_norm: float
    applied: bool
    """False if the loss or the gradient was not finite, and nothing changed."""


def rate_factor(step: int, config: TrainConfig) -> float:
    """The share of the peak rates for the step that follows `step` finished ones."""
    rising = int(config.warmup * config.steps)
    schedule = optax.warmup_cosine_decay_schedule(0, 1, rising + 1, config.steps + 2)
    return float(schedule(step + 1))


class Stepper:
    """Trains a model in place. Between steps the model holds the current values."""

    def __init__(
        self,
        model: nnx.Module,
        teacher: nnx.Module | None,
        loss: Loss,
        objective: Objective,
        config: TrainConfig,
    ) -> None:
        self.model, self.config = model, config
        # Steps write over the parameters' memory, which the teacher or the caller may share.
        variables = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable)]
        self.parameters = [variable for variable in variables if isinstance(variable, nnx.Param)]
        self.others = [variable for variable in variables if not isinstance(variable, nnx.Param)]
        for parameter in self.parameters:
            parameter.set_value(jnp.copy(parameter.get_value()))
        self.teacher = None if teacher is None or not objective.distill else nnx.split(teacher)
        self._gradient = lean_jit(functools.partial(self._trace_gradient, loss, objective))
        self._update = lean_jit(self._trace_update, donate_argnums=(0, 1))
        self._adam = optax.scale_by_adam()
        self.optimizer_state = jax.jit(self._adam.init)(_values(self.parameters))

    def __call__(self, step: int, batches: Sequence[Batch]) -> StepResult:
        parameters, others = _values(self.parameters), _values(self.others)
        teacher = None if self.teacher is None else self.teacher[1]
        sums = None
        for index, batch in enumerate(batches):
            part, changed = self._gradient(parameters, others, teacher, batch, step * len(batches) + index)
            others = [old if new is None else new for old, new in zip(others, changed, strict=True)]
            sums = part if sums is None else _add(sums, part)
        factor = rate_factor(step, self.config)
        parameters, self.optimizer_state, *report = self._update(
            parameters, self.optimizer_state, sums, factor
        )
        result = StepResult(*(x.item() for x in report))
        _assign(self.parameters, parameters)
        if result.applied:
            _assign(self.others, others)
        return result

    def _trace_gradient(
        self,
        loss: Loss,
        objective: Objective,
        parameters: Any,
        others: Any,
        teacher: Any,
        batch: Any,
        count: Array,
    ) -> tuple[Any, Any]:
        """The summed loss, its weight and its gradient; and the other variables that the pass changed."""

        def summed_loss(parameters: Any) -> tuple[Array, Any]:
            model = nnx.clone(self.model)
            variables = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable)]
            rest = [variable for variable in variables if not isinstance(variable, nnx.Param)]
            _assign([variable for variable in variables if isinstance(variable, nnx.Param)], parameters)
            _assign(rest, others)
            model.train()
            reseed(model, jax.random.fold_in(jax.random.key(self.config.seed), count))
            guide = None if self.teacher is None else nnx.merge(self.teacher[0], teacher, copy=True)
            total, weight = loss(model, guide, batch, objective)
            return total, (
                weight,
                [None if new is old else new for new, old in zip(_values(rest), others, strict=True)],
            )

        (total, (weight, changed)), gradients = jax.value_and_grad(summed_loss, has_aux=True)(parameters)
        return (total, weight, gradients), changed

    def _trace_update(self, parameters: Any, state: Any, sums: Any, factor: Array) -> tuple[Any, ...]:
        total, weight, gradients = sums
        config, weight = self.config, jnp.maximum(weight, 1)
        norm = optax.tree.norm(gradients) / weight
        finite = jnp.isfinite(total) & jnp.isfinite(norm)
        shrink = jnp.minimum(1, config.clip_norm / norm) / weight
        directions, new_state = self._adam.update([g * shrink for g in gradients], state)
        moved = []
        for variable, value, direction in zip(self.parameters, parameters, directions, strict=True):  # type: ignore[arg-type]
            if isinstance(variable, StateOffset):
                moved.append(value - factor * config.state_learning_rate * direction)
            else:
                decay = config.weight_decay * value if value.ndim > 1 else 0
                moved.append(value - factor * config.learning_rate * (direction + decay))
        kept = jax.tree.map(
            lambda new, old: jnp.where(finite, new, old), (moved, new_state), (parameters, state)
        )
        return *kept, total / weight, norm, finite


def _values(variables: Sequence[nnx.Variable[Any]]) -> list[Any]:
    return [variable.get_value() for variable in variables]


def _assign(variables: Sequence[nnx.Variable[Any]], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set_value(value)


@functools.partial(jax.jit, donate_argnums=0)
def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)
