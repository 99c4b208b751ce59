"""A model's forward pass over all the batches at once, which pauses between pieces.

The batches are dealt out to the devices. Each device gets a copy of the weights of only the present block.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from samebits.calibration.engine.program import Executables, Step, TracedPass, Values
from samebits.calibration.engine.room import Held, Room
from samebits.calibration.statistics.noise import Forward, random_projection
from samebits.layers.dequantized import substitute
from samebits.layers.probes import Probed, probe
from samebits.layers.slots import slots
from samebits.machine import release_freed_memory

Weights = Callable[[str], Array]
"""The value that a model computes with, by its slot's path."""
Fixed = Callable[[TracedPass, Any, Any], Array]
"""`fixed(program, variable, device)`: a weight or a constant."""


def trace(
    model: nnx.Module, batches: Sequence[Any], forward: Forward, executables: Executables
) -> list[TracedPass]:
    """Traces the model's forward pass for each batch, with the weights as inputs.

    Batches of one shape share a trace.
    """
    (model := nnx.clone(model)).eval()
    graph, variables = nnx.split(model)
    weights = {
        path: jax.ShapeDtypeStruct(slot.shape, jnp.float32)
        for path, slot in slots(model).items()
        if not slot.is_alias
    }

    def function(weights: Mapping[str, Array], variables: Any, seeded: tuple[Any, Array]) -> Probed:
        substitute(model := nnx.merge(graph, variables, copy=True), weights)
        key = jax.random.fold_in(jax.random.key(0), seeded[1])
        return probe(model, lambda copy: random_projection(copy, seeded[0], forward, key))

    shapes, traced = [str(jax.tree.map(jax.typeof, batch)) for batch in batches], dict[str, TracedPass]()
    for key, batch in dict(zip(shapes, batches, strict=True)).items():
        like = next(iter(traced.values()), None)
        traced[key] = TracedPass(function, weights, variables, (batch, np.uint32(0)), executables, like)
    return [traced[key] for key in shapes]


def device_of(batch: int) -> Any:
    devices = jax.local_devices()
    return devices[batch % len(devices)]


def fixed_values(weights: Weights) -> Fixed:
    """Returns a function that gives a trace's weights and constants, and copies each to a device once."""
    weight = functools.cache(weights)

    @functools.cache
    def fixed(program: TracedPass, v: Any, device: Any) -> Array:
        return (
            on_device(program.weights[v], device)
            if v in program.weights
            else jax.device_put(program.constants[v], device)
        )

    on_device = functools.cache(lambda path, device: jax.device_put(weight(path), device))
    return fixed


def arguments(program: TracedPass, step: Step, values: Values, fixed: Fixed, device: Any) -> list[Array]:
    return [
        values[program.numbers[v]] if v in program.numbers else fixed(program, v, device) for v in step.inputs
    ]


class Stream:
    """The activations of all the batches, paused at the same point of the forward pass."""

    def __init__(
        self, programs: Sequence[TracedPass], batches: Sequence[Any], weights: Weights, room: Room
    ) -> None:
        self.programs, self.weights, self._batches, self._room = programs, weights, batches, room
        self._position = 0
        self._held: list[Held | None] = [None] * len(batches)

    def copy(self) -> "Stream":
        """One that goes on by itself. They share the values that they have now."""
        other = copy.copy(self)
        other._held = list(self._held)
        return other

    def is_past(self, path: str) -> bool:
        """Whether the input of that matrix is behind it."""
        return self._position > self.programs[0].piece_before[path] + 1

    def bytes_after(self, piece: int) -> int:
        return sum(program.bytes_of(program.pieces[piece].kept) for program in self.programs)

    def values(self, batch: int) -> Values:
        if (held := self._held[batch]) is not None:
            return held.get()
        program, leaves = self.programs[batch], jax.tree.leaves((self._batches[batch], np.uint32(batch)))
        numbered = {program.numbers[v]: x for v, x in zip(program.batch, leaves, strict=True)}
        return jax.device_put(numbered, device_of(batch))

    def move_to(self, position: int) -> None:
        """Runs the pieces before that one, a block at a time."""
        for block in self.programs[0].blocks:
            if self._position < (stop := min(block.stop, position)):
                for _ in self._run(stop, keep=True):
                    pass
                release_freed_memory()

    def inputs(self, path: str) -> Iterator[tuple[Array, Array | None]]:
        """For each batch, what a matrix multiplies, and what its product is added to, if anything.

        The values inside a block are many. If they do not fit, the stream stays at the block's start.
        """
        piece = self.programs[0].piece_before[path]
        self.move_to(next(block.start for block in self.programs[0].blocks if piece in block))
        fixed = fixed_values(self.weights)
        runs = self._run(piece + 1, keep=self.bytes_after(piece) <= self._room.limits.devices / 2)
        residual = functools.cache(lambda program: program.residual(path))
        for batch, (program, values) in enumerate(zip(self.programs, runs, strict=True)):
            x, r = program.inputs[path], residual(program)
            yield (
                values[program.numbers[x]] if x in program.numbers else fixed(program, x, device_of(batch)),
                None if r is None else values[program.numbers[r]],
            )

    def _run(self, stop: int, *, keep: bool) -> Iterator[Values]:
        fixed, start, running = fixed_values(self.weights), self._position, dict[Any, Values]()
        assert start <= stop
        for batch, program in enumerate(self.programs):
            values, device = self.values(batch), device_of(batch)
            jax.block_until_ready(running.pop(device, None))  # The other devices work meanwhile.
            for piece in program.pieces[start:stop]:
                if piece.made:
                    made = piece.step(*arguments(program, piece.step, values, fixed, device))
                    values |= zip((program.numbers[v] for v in piece.made), made, strict=True)
                values = {number: values[number] for number in (program.numbers[v] for v in piece.kept)}
            running[device] = values
            if keep:
                self._held[batch] = None
                self._held[batch] = self._room.hold(values, device)
                self._position = stop if batch + 1 == len(self.programs) else start
            yield values
