"""Compiles a `Step`, keeps its state on the devices, and runs it."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from samebits import schema
from samebits.layers.compiled import lean_options
from samebits.layers.placement import place
from samebits.layers.quantizer import StateOffset
from samebits.layers.slots import Slot, slots
from samebits.layers.variables import Tree, assign, values_of, variables, with_values
from samebits.layers.weight import Weight
from samebits.machine import Device, current_device, release_freed_memory
from samebits.tasks.base import SummedLoss
from samebits.train import compilations, devices, signals
from samebits.train.config import TrainConfig
from samebits.train.optimizer import OptimizerOptions, default_optimizer
from samebits.train.state import TrainState
from samebits.train.step import Step, StepOptions, Sums, to_compute_dtype


class StepResult(NamedTuple):
    """What a step reports. The scalars stay on the device until `fetch`, which waits for the step."""

    loss: Any
    gradient_norm: Any
    applied: Any
    """False if the loss or the gradient was not finite, and nothing changed."""

    def fetch(self) -> "StepResult":
        return StepResult(*(x.item() for x in jax.device_get(self)))


class _Compiled:
    """A function that is compiled once for each shape of its arguments.

    It frees the compiler's memory before the first call, and lets a signal interrupt the compilation.
    """

    def __init__(self, function: Any, **options: Any) -> None:
        self._jitted = jax.jit(function, compiler_options=lean_options(), **options)
        self._compiled: dict[Any, Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        key = structure, tuple(getattr(x, "shape", ()) for x in leaves)
        if key not in self._compiled:
            with signals.deferred(jax.process_count() > 1):
                lowered = self._jitted.lower(*arguments)
                self._compiled[key] = compilations.compiled(
                    lowered, lambda: _in_another_thread(lowered.compile)
                )
            release_freed_memory()
        return self._compiled[key](*arguments)


def _in_another_thread(function: Callable[[], Any]) -> Any:
    """Python handles a signal only between its own instructions, and a compilation can take minutes."""
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(function).result()
    finally:
        pool.shutdown(wait=False)


class Stepper:
    """Trains a model in place, one step for each call.

    Steps reuse the memory of the model's arrays, so call `sync` before using the model again.

    The model gets the moving average of the parameters, if there is one.
    """

    def __init__(self, model: nnx.Module, teacher: nnx.Module | None, step: Step) -> None:
        self.step, self.model, self._teacher = step, model, teacher
        self._variables = variables(model)
        self._is_local = not (isinstance(step.mesh, jax.sharding.Mesh) and step.mesh.is_multi_process)
        self._values, self._gradient = _Compiled(step.values), _Compiled(step.gradient)
        # Steps write over the memory of all but the buffers.
        self._step, self._update = (
            _Compiled(_buffers_apart(f), donate_argnums=0) for f in (step, step.update)
        )
        self._state: TrainState | None = None

    @functools.cached_property
    def teacher(self) -> Tree:
        return {} if self._teacher is None else _put(values_of(variables(self._teacher)), self.step.teacher)

    @property
    def state(self) -> TrainState:
        if self._state is None:
            self.start()
        return self._state  # type: ignore[return-value]

    def start(self, optimizer_state: optax.OptState | None = None, params: Tree | None = None) -> None:
        """Builds the training state from the model, with a new optimizer state unless one is given.

        If the model holds a moving average, `params` are the parameters that it averages.
        """
        shapes, current = self.step.state, {}
        for path, shape in shapes.params.items():
            # The teacher or the caller may share the memory that steps write over.
            current[path] = jnp.copy(
                devices.put(self._variables[path].get_value(), shape.sharding, agree=True)
            )
            if self._is_local:
                self._variables[path].set_value(current[path])
        average = current if shapes.average else {}
        params = params or (jax.tree.map(jnp.copy, current) if average else current)
        if optimizer_state is None:
            shardings = jax.tree.map(lambda x: x.sharding, shapes.optimizer)
            optimizer_state = jax.jit(self.step.optimizer.init, out_shardings=shardings)(params)
        buffers = _put(values_of(self._variables), shapes.buffers)
        self._state = TrainState(params, buffers, optimizer_state, average)

    def __call__(self, step: int, batches: Sequence[Any]) -> StepResult:
        """Starts the step that follows `step` finished ones, and returns without waiting for it."""
        state, batches = self.state, [self._placed(batch) for batch in batches]
        held = state._replace(buffers={}), state.buffers
        if len(batches) == 1:
            new, report = self._step(*held, self.teacher, batches[0], step)
        else:
            searched = batches if self.step.optimizer.calls_loss else []
            new, report = self._update(*held, *self._accumulate(step, batches), step, self.teacher, searched)
        self._state = new._replace(buffers=state.buffers | new.buffers)
        return StepResult(*report)

    def _accumulate(self, step: int, batches: Sequence[Any]) -> tuple[Tree, Sums | None]:
        """The buffers that the passes changed, and the sums of `Step.gradient` over the batches."""
        changed: Tree = {}
        state, sums = self.state, None
        values = self._values(state, step)
        for number, batch in enumerate(batches, start=step * len(batches)):
            current = state._replace(buffers=state.buffers | changed)
            part, changed = self._gradient(current, values, self.teacher, batch, number)
            sums = part if sums is None else _add(sums, part)
        return changed, sums

    def _placed(self, batch: Any) -> Any:
        if (mesh := self.step.mesh) is None:
            return jax.device_put(batch)
        return jax.tree.map(lambda x: devices.put(x, devices.by_example(mesh)), batch)

    def sync(self, *, average: bool = True) -> None:
        """Gives the model the current values, one tensor at a time. Every process has to call it."""
        values = self._current(average)
        assign(
            self._variables,
            values if self._is_local else {p: place(devices.fetch(x)) for p, x in values.items()},
        )

    def snapshot(self) -> nnx.Module:
        """Returns a copy of the model with the current, sharded values. The next step invalidates it."""
        return with_values(self.model, self._current(average=True))

    def _current(self, average: bool) -> Tree:
        return self.state.buffers | self.state.params | (self.state.average if average else {})


def make_stepper(
    model: nnx.Module,
    teacher: nnx.Module | None,
    loss: SummedLoss,
    config: TrainConfig,
    mesh: devices.AnyMesh | None = None,
    optimizer: optax.GradientTransformation | None = None,
    *,
    quantized: bool = True,
    device: Device | None = None,
) -> Stepper:
    """The stepper for those settings, with the default optimizer unless another is given.

    `device` is what the step is compiled for. The default is the one at hand.
    """
    learning: type = nnx.Param
    if optimizer is None:
        offsets = variables(model, StateOffset)
        optimizer = default_optimizer(rates := schema.select(OptimizerOptions, config), set(offsets))
        learning = StateOffset if offsets and not rates.learning_rate else nnx.Param
    teacher = None if teacher is None else plain_copy(teacher, config.dtype)
    options = schema.select(StepOptions, config, learning=learning, device=device or current_device())
    return Stepper(model, teacher, Step(model, teacher, loss, optimizer, options, mesh, quantized=quantized))


def plain_copy(teacher: nnx.Module, dtype: str) -> nnx.Module:
    """Returns a copy of the teacher whose weights are decoded constants, in the dtype of the computation."""
    copy = nnx.clone(teacher)
    for slot in slots(copy).values():
        weight = slot.weight
        if not slot.is_head and weight.head_quantizer is None:
            is_abstract = isinstance(weight.latent.get_value(), jax.ShapeDtypeStruct)
            constant = functools.partial(_constant, slot.path, dtype)
            weight.make_constant(nnx.eval_shape(constant, weight) if is_abstract else constant(weight))
    return copy


def _constant(path: str, dtype: str, weight: Weight) -> jax.Array:
    value = weight.unquantized()
    value = value if weight.quantizer is None else weight.quantizer.decoded(value)
    return to_compute_dtype(Slot(path, weight), value, dtype)


def _buffers_apart(function: Any) -> Any:
    return lambda state, buffers, *rest: function(state._replace(buffers=buffers), *rest)


def _put(values: Tree, shapes: Tree) -> Tree:
    return {path: devices.put(values[path], shape.sharding, agree=True) for path, shape in shapes.items()}


@functools.partial(jax.jit, donate_argnums=0)
def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)
