"""Running optimizer steps on the devices at hand."""

import ctypes
import dataclasses
import functools
import platform
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from samebits.layers.compiled import lean_options
from samebits.layers.placement import place
from samebits.layers.slots import slots
from samebits.tasks.base import Batch, Objective
from samebits.train import devices
from samebits.train.config import TrainConfig
from samebits.train.step import (
    Loss,
    State,
    Step,
    all_variables,
    assign,
    narrowed,
    rate_factor,
    values_of,
    variables_of,
)


@dataclasses.dataclass(frozen=True)
class StepResult:
    loss: float
    gradient_norm: float
    applied: bool
    """False if the loss or the gradient was not finite, and nothing changed."""


class _Program:
    """`lean_jit`, which gives the compiler's memory back to the system before a step takes its own."""

    def __init__(self, function: Any, **options: Any) -> None:
        self._jitted = jax.jit(function, compiler_options=lean_options(), **options)
        self._compiled: dict[Any, Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        key = structure, tuple(getattr(x, "shape", ()) for x in leaves)
        if key not in self._compiled:
            self._compiled[key] = self._jitted.lower(*arguments).compile()
            if platform.libc_ver()[0] == "glibc":
                ctypes.CDLL(None).malloc_trim(0)
        return self._compiled[key](*arguments)


class Stepper:
    """Trains a model in place. In one process the model always has the current values; else call `sync`."""

    def __init__(
        self,
        model: nnx.Module,
        teacher: nnx.Module | None,
        loss: Loss,
        objective: Objective,
        config: TrainConfig,
        mesh: jax.sharding.Mesh | None = None,
    ) -> None:
        self.config, self.mesh, self._model = config, mesh, model
        teacher = plain_copy(teacher, config) if teacher is not None and objective.distill else None
        self.step = step = Step(model, teacher, loss, objective, config, mesh)
        self._variables = variables_of(model, step.kind)
        self._local = mesh is None or not mesh.is_multi_process
        self._teacher = teacher
        self._values, self._gradient = _Program(step.values), _Program(step.gradient)
        # Steps write over the memory of the parameters and the moments.
        self._whole, self._update = (
            _Program(_donating(f), donate_argnums=(0, 1)) for f in (step.whole, step.update)
        )
        self._state: State | None = None

    @functools.cached_property
    def teacher(self) -> list[jax.Array] | None:
        if self._teacher is None:
            return None
        return _put(values_of(all_variables(self._teacher)), self.step.teacher)

    @property
    def state(self) -> State:
        if self._state is None:
            shapes, parameters = self.step.state, []
            for variable, shape in zip(self._variables[0], shapes.parameters, strict=True):
                # The teacher or the caller may share the memory that steps write over.
                parameters.append(jnp.copy(devices.put(variable.get_value(), shape.sharding, agree=True)))
                if self._local:
                    variable.set_value(parameters[-1])
            others = _put(values_of(self._variables[1]), shapes.others)
            shardings = jax.tree.map(lambda x: x.sharding, shapes.moments)
            zeros = jax.jit(
                lambda: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes.moments),
                out_shardings=shardings,
            )
            self._state = State(parameters, others, zeros())
        return self._state

    def moments_among_all(self) -> list[int]:
        """Where the leaves of the moments would be if every parameter had some."""
        every, own = variables_of(self._model)[0], set(map(id, self._variables[0]))
        places = [index for index, variable in enumerate(every) if id(variable) in own]
        return [0, *(1 + index for index in places), *(1 + len(every) + index for index in places)]

    def set_moments(self, moments: Any) -> None:
        self._state = self.state._replace(moments=moments)

    def __call__(self, step: int, batches: Sequence[Batch]) -> StepResult:
        state, factor = self.state, rate_factor(step, self.config)
        held = state.parameters, state.moments, state.others
        if len(batches) == 1:
            new, report = self._whole(*held, self.teacher, self.placed(batches[0]), step, factor)
        else:
            new, report = self._update(*held, *reversed(self.sums(step, batches)), step, factor)
        self._state = new._replace(others=_changed(state.others, new.others))
        if self._local:
            self.sync()
        return StepResult(*(x.item() for x in report))

    def sums(self, step: int, batches: Sequence[Batch]) -> tuple[Any, Any]:
        """The sums of `Step.gradient` over the batches, and all that the passes changed."""
        changed: dict[int, Any] = {}
        state, sums = self.state, None
        values = self._values(state, step)
        for number, batch in enumerate(batches, start=step * len(batches)):
            current = state._replace(others=_changed(state.others, changed))
            part, changed = self._gradient(current, values, self.teacher, self.placed(batch), number)
            sums = part if sums is None else _add(sums, part)
        return sums, changed

    def placed(self, batch: Batch) -> Any:
        if self.mesh is None:
            return batch
        return {name: devices.put(x, devices.by_example(self.mesh)) for name, x in batch.items()}

    def sync(self) -> None:
        """Gives the model the current values, one tensor at a time. Every process has to call it."""
        for variables, values in zip(self._variables, self.state[:2], strict=True):
            assign(variables, values if self._local else [place(devices.fetch(x)) for x in values])


def plain_copy(teacher: nnx.Module, config: TrainConfig) -> nnx.Module:
    """The same forward pass from nothing but decoded values, in the dtype of the computation."""
    copy = nnx.clone(teacher)
    for slot in slots(copy).values():
        weight = slot.weight
        if not slot.is_head and weight.head_quantizer is None:
            value = weight.unquantized()
            value = value if weight.quantizer is None else weight.quantizer.decoded(value)
            weight.make_constant(narrowed(slot, value, config))
    return copy


def _donating(function: Any) -> Any:
    return lambda parameters, moments, others, *rest: function(State(parameters, others, moments), *rest)


def _changed(others: Sequence[Any], changed: Any) -> list[Any]:
    return [changed.get(index, value) for index, value in enumerate(others)]


def _put(values: Sequence[Any], shapes: Any) -> list[jax.Array]:
    return [
        devices.put(value, shape.sharding, agree=True) for value, shape in zip(values, shapes, strict=True)
    ]


@functools.partial(jax.jit, donate_argnums=0)
def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)
