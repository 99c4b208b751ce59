"""The backward pass, which finds the positions and the outputs of each matrix that matter to the predictions.

It takes one block at a time over all the batches, from the last, so each statistic is finished and written
once. A block's inputs come from a few checkpoints of the forward pass, which is repeated between them.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from samebits.calibration.engine.program import Backward, TracedPass, Values
from samebits.calibration.engine.room import Held, Room
from samebits.calibration.engine.saved import Saved
from samebits.calibration.engine.streams import Stream, arguments, device_of, fixed_values
from samebits.calibration.statistics import sums
from samebits.calibration.statistics.hessians import OUTPUT_DAMPING, Factored, Hessian
from samebits.errors import InputError
from samebits.machine import release_freed_memory
from samebits.progress import advance, bar

_FLOOR = 0.05
"""The least weight of a position, since other data will have gradients where this has few."""
_FEWEST_CHECKPOINTS = 3
_TABLE = "table:"
"""Before a path, it names the gradient of the weight itself, and not that of its product."""
SAVES = 4
"""The gradients of all the batches are large, so they are saved only at each such part of the way."""


class Curvature:
    """Measures and stores how much each position and each output of a matrix matters.

    The statistics of all matrices would not fit in memory, so they are kept on the disk, in `saved`.
    """

    def __init__(self, saved: Saved, power: float = 1) -> None:
        """A position counts by this `power` of the size of its gradient."""
        self._saved, self._power = saved, power

    def measure(
        self, stream: Stream, room: Room, products: Collection[str], tables: Collection[str] = ()
    ) -> Stream | None:
        """For the `products` of some matrices, and for other uses of `tables`. It goes on from its last save.

        It returns a stream at the start of the last block, if it has come by there.
        """
        blocks = stream.programs[0].blocks
        passes = {program: _Pass(program, products, tables) for program in dict.fromkeys(stream.programs)}
        first = min(own.first for own in passes.values())
        stop = int(self._saved.read("curvature").get("blocks", len(blocks)))
        if stop <= first:
            return None
        gradients = _Gradients(len(stream.programs), room, self._saved, stop)
        size = max(stream.bytes_after(block[-1]) for block in blocks)
        spare = max(int((room.limits.devices + room.limits.host) // max(size, 1)) - 2, _FEWEST_CHECKPOINTS)
        count = len(blocks) - first
        saves = {first + count * part // SAVES for part in range(SAVES)}
        found: dict[str, Any] = {}
        at_end = None
        with bar("Measuring the curvature", count, len(blocks) - stop) as show:
            stream.move_to(blocks[first].start)
            for index, before in _in_reverse(stream, blocks, first, stop, spare):
                for path, batch, g in gradients.through(before, passes, index):
                    if path not in found:
                        found[path] = (
                            _OfTable(path.removeprefix(_TABLE))
                            if path.startswith(_TABLE)
                            else _OfProduct(path, stream.programs, self._power)
                        )
                    found[path].add(batch, g)
                    if len(found[path].batches) == len(stream.programs):
                        self._saved.write(*found.pop(path).finished())
                at_end = before if index == len(blocks) - 1 else at_end
                del before
                if index in saves and (not found or index == first):
                    gradients.save(index, is_last=index == first)
                release_freed_memory()
                advance((len(blocks) - index) / count)
                show(len(blocks) - index, "")
        return at_end

    def positions(self, paths: Sequence[str]) -> np.ndarray | None:
        """The weight of each position for matrices that share an input, or None if none has a gradient."""
        weights = []
        for norms in (self.norms(path) ** self._power for path in paths):
            if (heard := norms > 0).any():
                weights.append(np.where(heard, norms / norms[heard].mean() + np.float32(_FLOOR), 0))
        return np.sum(weights, axis=0) if weights else None

    def norms(self, path: str) -> np.ndarray:
        """`|g|` at each position. It is empty if the matrix's product was not measured."""
        return self._saved.read(f"outputs-{path}", ["norms"]).get("norms", np.zeros(0, np.float32))

    def outputs(self, path: str) -> Factored | None:
        """The block-diagonal Hessian of a matrix's outputs, with a trace of 1, if it has one."""
        stored = self._saved.read(f"outputs-{path}", Factored._fields)
        return Factored(**{name: jnp.asarray(x) for name, x in stored.items()}) if stored else None

    def columns(self, path: str) -> np.ndarray | None:
        """For each column of one of the `tables`, the sum of its squared gradients."""
        return self._saved.read(f"table-{path}").get("columns")


class _Pass:
    """A program's backward pass. `names` has the path for each variable whose gradient is measured."""

    def __init__(self, program: TracedPass, products: Collection[str], tables: Collection[str]) -> None:
        self.names = {v: path for path, v in program.zeros.items() if path in products}
        self.names |= {v: _TABLE + path for v, path in program.weights.items() if path in tables}
        self.blocks: list[Backward] = program.backward(self.names)
        reached = (index for index, block in enumerate(self.blocks) if self.names.keys() & block.wanted)
        self.first = next(reached, len(self.blocks))


class _Gradients:
    """For each batch, the gradient of each value that the blocks after this point read."""

    def __init__(self, batches: int, room: Room, saved: Saved, blocks: int) -> None:
        """It takes up those that were saved with that many `blocks` left to do, if any."""
        self._room, self._saved, self._saved_at = room, saved, blocks
        stored = (saved.read(f"gradients-{blocks}-{batch}") for batch in range(batches))
        self._held: list[Held] = [
            room.hold(jax.device_put({int(n): g for n, g in own.items()}, device_of(batch)), device_of(batch))
            for batch, own in enumerate(stored)
        ]

    def save(self, blocks: int, *, is_last: bool) -> None:
        """Records that this many `blocks` are left. Each batch has its own file, since all may not fit."""
        for batch, held in enumerate([] if is_last else self._held):
            self._saved.write(f"gradients-{blocks}-{batch}", {str(n): g for n, g in held.get().items()})
        self._saved.write("curvature", {"blocks": blocks})
        for batch in range(len(self._held)):
            self._saved.remove(f"gradients-{self._saved_at}-{batch}")
        self._saved_at = blocks

    def through(
        self, before: Stream, passes: dict[TracedPass, _Pass], index: int
    ) -> Iterator[tuple[str, int, Array]]:
        """Moves to the start of a block, and yields each measured gradient in it with its name and batch."""
        fixed, running = fixed_values(before.weights), dict[Any, Any]()
        for batch, program in enumerate(before.programs):
            block, names, device = passes[program].blocks[index], passes[program].names, device_of(batch)
            later: Values = self._held[batch].get()
            jax.block_until_ready(running.pop(device, None))
            given = [
                later.pop(program.numbers[v])
                if program.numbers[v] in later
                else jax.device_put(np.full(v.aval.shape, v is program.result, v.aval.dtype), device)
                for v in block.results
            ]
            known = arguments(program, block.step, before.values(batch), fixed, device)
            running[device] = block.step(*known, *given) if block.wanted else []
            for v, g in zip(block.wanted, running[device], strict=True):
                if v in names:
                    yield names[v], batch, g
                else:
                    number = program.numbers[v]
                    later[number] = later[number] + g if number in later else g
            self._held[batch] = self._room.hold(later, device)


def _in_reverse(
    stream: Stream, blocks: Sequence[range], first: int, stop: int, spare: int
) -> Iterator[tuple[int, Stream]]:
    """Each block from `stop - 1` down to `first`, with a stream at its start. `stream` is at `first`'s.

    It holds at most `spare` more streams, at the places that repeat the least work (Griewank, 1992).
    """
    while (count := stop - first) > 1:
        passes = next(n for n in range(1, count) if math.comb(spare + n, n) >= count)
        middle = first + min(
            math.comb(spare + passes - 1, spare), count - math.comb(spare + passes - 2, spare - 1)
        )
        (ahead := stream.copy()).move_to(blocks[middle].start)
        yield from _in_reverse(ahead, blocks, middle, stop, spare - 1)
        del ahead
        stop = middle
    yield first, stream


class _OfProduct:
    def __init__(self, path: str, programs: Sequence[TracedPass], power: float) -> None:
        shapes = [program.zeros[path].aval.shape for program in programs]
        blocks = sums.output_blocks(shapes[0][-1], sum(math.prod(shape[:-1]) for shape in shapes))
        self._path, self._power, self._sum = path, power, sums.Sum(sums.of_outputs(blocks, power))
        self.batches: dict[int, Any] = {}

    def add(self, batch: int, g: Array) -> None:
        self.batches[batch] = sums.norms(g)
        if (earlier := batch - jax.local_device_count()) in self.batches:  # That device has finished it.
            self.batches[earlier] = np.array(self.batches[earlier])
        self._sum.add(device_of(batch), g)

    def finished(self) -> tuple[str, dict[str, Any]]:
        norms = np.concatenate([np.asarray(self.batches[batch]) for batch in sorted(self.batches)])
        if not np.isfinite(norms).all():
            raise InputError(f"{self._path}: its gradient is not finite on the calibration data")
        arrays: dict[str, Any] = {"norms": norms}
        if norms.any():
            weights = norms**self._power
            total = jnp.stack([sums.symmetric(block.panels) for block in self._sum.total(device_of(0))])
            factored = Hessian(
                total / weights.sum(), sums.effective_count(weights), OUTPUT_DAMPING
            ).factored()
            arrays |= factored._replace(lower=factored.lower.astype(jnp.float16))._asdict()
        return f"outputs-{self._path}", arrays


class _OfTable:
    def __init__(self, path: str) -> None:
        self._path, self._total = path, np.zeros(())
        self.batches: set[int] = set()

    def add(self, batch: int, g: Array) -> None:
        self.batches.add(batch)
        self._total = self._total + np.asarray(_squared_columns(g))

    def finished(self) -> tuple[str, dict[str, Any]]:
        return f"table-{self._path}", {"columns": self._total}


@jax.jit
def _squared_columns(g: Array) -> Array:
    return jnp.square(g).reshape(len(g), -1).sum(0)
