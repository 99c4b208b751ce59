"""A model's traced forward pass, cut into pieces that are compiled and run one at a time.

Calibration changes each matrix between computing its inputs and using it. So a *piece* ends wherever some
matrices are about to be applied, and pausing there costs one forward pass in all. Pieces also end where
the fewest values are needed later, as between a transformer's attention and its MLP. A *block* reaches from
one such place to the next. Equal layers give equal pieces, so compiling does not grow with the depth.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from samebits.errors import InputError
from samebits.layers.compiled import lean_options
from samebits.layers.probes import Probed

Values = dict[int, Array]
"""Some variables of one run, by their numbers."""
Executables = dict[str, Callable[..., Any]]
"""Jitted functions by the text of their programs, so that equal pieces share one."""

_MOST_PIECES = 4
"""In a block of a model whose activations never narrow."""


@dataclasses.dataclass
class Step:
    """One piece of a traced pass, as a function of the jaxpr's variables. Its first call compiles it."""

    function: Callable[..., Any]
    inputs: list[Any]
    """The variables that it takes, of which those without a number are weights or constants."""
    shapes: list[Any]
    executables: Executables
    _jitted: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._jitted is None:
            jitted = jax.jit(self.function, keep_unused=True, compiler_options=lean_options())
            self._jitted = self.executables.setdefault(jitted.lower(*self.shapes).as_text(), jitted)
        return self._jitted(*arguments)


@dataclasses.dataclass
class Piece:
    equations: list[Any]
    kept: set[Any]
    """The variables that exist after it, and are still needed."""
    step: Step
    made: list[Any]
    """What `step` returns."""
    ends_block: bool


@dataclasses.dataclass
class Backward:
    """The backward pass of a block, which computes its forward pass again.

    `step` takes its `inputs` and then the gradients of `results`. It returns those of `wanted`.
    """

    step: Step
    results: list[Any]
    wanted: list[Any]


class TracedPass:
    """`function(weights, constants, batch)`, traced for the shapes of one batch. Its result is one number.

    `weights` has only shapes: a piece is given their values when it runs. A program that is `like` another
    has as many pieces and blocks.
    """

    def __init__(
        self,
        function: Callable[[Any, Any, Any], Probed],
        weights: Mapping[str, jax.ShapeDtypeStruct],
        constants: Any,
        batch: Any,
        executables: Executables,
        like: "TracedPass | None" = None,
    ) -> None:
        order: list[str] = []

        def traced(*arguments: Any) -> Probed:
            order.extend((probed := function(*arguments)).inputs)
            return probed

        closed, shapes = jax.make_jaxpr(traced, return_shape=True)(dict(weights), constants, batch)
        self._jaxpr, self._executables = closed.jaxpr, executables
        jaxpr, leaves = closed.jaxpr, jax.tree.leaves(constants)
        self.result, self.inputs, self.zeros = jax.tree.unflatten(jax.tree.structure(shapes), jaxpr.outvars)
        self.weights = dict(zip(jaxpr.invars, sorted(weights), strict=False))
        """The path of each variable that is a weight."""
        self.constants = dict(zip(jaxpr.invars[len(weights) :], leaves, strict=False))
        self.constants |= zip(jaxpr.constvars, closed.consts, strict=True)
        self.batch = jaxpr.invars[len(weights) + len(leaves) :]
        self._makers = {v: equation for equation in jaxpr.eqns for v in equation.outvars}
        self.numbers = {v: number for number, v in enumerate([*self.batch, *self._makers])}

        sharing: dict[Any, list[str]] = {}
        for path in order:
            sharing.setdefault(self.inputs[path], []).append(path)
        self.stages = list(sharing.values())
        """The matrices in the order of their use. Those of one stage share an input."""
        self.pieces: list[Piece] = []
        self.piece_before: dict[str, int] = {}
        """For each matrix, the piece after which its input exists."""
        self._splits: list[bool] = []
        self._cut([*sharing, self.result], like)

    def _cut(self, ends: Sequence[Any], like: "TracedPass | None") -> None:
        runs = self._equations_for(ends)
        sizes = self._bytes_needed(runs, ends)
        narrowest = [len(held) - 1 - int(np.argmin(held[::-1])) for held in sizes]
        self._splits = like._splits if like else _local_minima([min(held) for held in sizes])
        parts: list[tuple[list[Any], list[Any], bool]] = []
        for number, (run, end, cut, splits) in enumerate(
            zip(runs, ends, narrowest, self._splits, strict=True)
        ):
            if splits:
                parts.append((run[:cut], [], True))
            parts.append((run[cut * splits :], [end], number == len(runs) - 1))
            self.piece_before |= dict.fromkeys(
                itertools.chain(*self.stages[number : number + 1]), len(parts) - 1
            )
        later: set[Any] = set()
        for equations, own, ends_block in reversed(parts):
            later = {v for v in (*later, *_variables(own)) if v in self.numbers}
            inputs, made = _reads(equations), [v for v in _made(equations) if v in later]
            step = self._step(self._function(equations, inputs, made), inputs)
            self.pieces.insert(0, Piece(equations, later, step, made, ends_block))
            later = (later - set(made)) | set(inputs)

    def _equations_for(self, ends: Sequence[Any]) -> list[list[Any]]:
        """For each variable, the equations that it needs beyond those of the variables before it."""
        place, done, runs = {id(e): index for index, e in enumerate(self._jaxpr.eqns)}, set(), []
        for end in ends:
            found, missing = {}, _variables([end])
            while missing:
                equation = self._makers.get(missing.pop())
                if equation is not None and id(equation) not in done:
                    done.add(id(equation))
                    found[place[id(equation)]] = equation
                    missing += _variables(equation.invars)
            runs.append([found[index] for index in sorted(found)])
        return runs

    def _bytes_needed(self, runs: Sequence[list[Any]], ends: Sequence[Any]) -> list[list[int]]:
        """For each run, what has to be held before its first equation and after each one."""
        needed: set[Any] = set()
        sizes = []
        for run, end in zip(reversed(runs), reversed(ends), strict=True):
            needed |= set(_variables([end]))
            held = [self.bytes_of(needed)]
            for equation in reversed(run):
                needed = (needed - set(equation.outvars)) | set(_variables(equation.invars))
                needed = {v for v in needed if v in self.numbers}
                held.append(self.bytes_of(needed))
            sizes.append(held[::-1])
        return sizes[::-1]

    def bytes_of(self, variables: Iterable[Any]) -> int:
        return sum(math.prod(v.aval.shape) * v.aval.dtype.itemsize for v in variables if v in self.numbers)

    def _function(self, equations: list[Any], inputs: list[Any], outputs: list[Any]) -> Callable[..., Any]:
        jaxpr = self._jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, eqns=equations)
        return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, ()))

    def _step(self, function: Callable[..., Any], inputs: list[Any], more: Sequence[Any] = ()) -> Step:
        shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in (*inputs, *more)]
        return Step(function, inputs, shapes, self._executables)

    @property
    def blocks(self) -> list[range]:
        """The indices of each block's pieces."""
        stops = [index + 1 for index, piece in enumerate(self.pieces) if piece.ends_block]
        return list(itertools.starmap(range, itertools.pairwise([0, *stops])))

    def backward(self, sources: Iterable[Any]) -> list[Backward]:
        """For each block, what carries the gradient of the result back to `sources`: zeros or weights."""
        sources = set(sources)
        active = set(sources)
        for equation in (equation for piece in self.pieces for equation in piece.equations):
            if equation.primitive.name != "stop_gradient" and active.intersection(
                _variables(equation.invars)
            ):
                active.update(v for v in equation.outvars if jnp.issubdtype(v.aval.dtype, jnp.floating))
        return [self._backward(block, sources, active) for block in self.blocks]

    def _backward(self, block: range, sources: set[Any], active: set[Any]) -> Backward:
        every = [equation for index in block for equation in self.pieces[index].equations]
        equations = [equation for equation in every if not sources.intersection(equation.outvars)]
        reads = _reads(equations)
        wanted = [v for v in reads if v in active]
        inputs = [v for v in reads if v not in sources or v in self.weights]
        results = [v for v in _made(equations) if v in active and v in self.pieces[block[-1]].kept]
        forward = self._function(equations, reads, results)

        def gradients(*arguments: Array) -> list[Array]:
            given = dict(zip(inputs, arguments, strict=False))
            given |= {v: jnp.zeros(v.aval.shape) for v in reads if v not in given}

            def of_wanted(*values: Array) -> list[Array]:
                known = given | dict(zip(wanted, values, strict=True))
                return forward(*(known[v] for v in reads))

            try:
                pull = jax.vjp(of_wanted, *(given[v] for v in wanted))[1]
                return list(pull(list(arguments[len(inputs) :])))
            except (ValueError, NotImplementedError) as error:
                raise InputError(
                    f"guided rounding needs the model's gradient ({error}); turn it off"
                ) from None

        return Backward(self._step(gradients, inputs, results), results, wanted)

    def residual(self, path: str) -> Any | None:
        """The variable that a matrix's product is added to, if that exists before the matrix is applied."""
        if path not in self.zeros:
            return None
        known, v = self.pieces[self.piece_before[path]].kept, self.zeros[path]
        after = self.pieces[self.piece_before[path] + 1 :][:2]
        equations = [equation for piece in after for equation in piece.equations]
        for _ in range(4):  # The zeros are added, and perhaps a bias.
            users = [equation for equation in equations if v in _variables(equation.invars)]
            if len(users) != 1 or (v is not self.zeros[path] and users[0].primitive.name != "add"):
                return None
            for other in _variables(users[0].invars):
                if other in known and other.aval.shape == v.aval.shape:
                    return other
            v = users[0].outvars[0]
        return None


def _local_minima(sizes: Sequence[int]) -> list[bool]:
    """Which runs a block ends in. Never the first, at the batch, nor the last, at the one-number result."""
    inner, found, since = sizes[1:-1], [], 0
    for index, size in enumerate(inner):
        since += 1
        found.append(size <= min(inner[max(index - 1, 0) : index + 2]) or since >= _MOST_PIECES)
        since *= not found[-1]
    return [False, *found, False][: len(sizes)]


def _made(equations: Sequence[Any]) -> list[Any]:
    return [v for equation in equations for v in equation.outvars]


def _reads(equations: Sequence[Any]) -> list[Any]:
    """The variables that the equations take from outside."""
    made = set(_made(equations))
    used = _variables(v for equation in equations for v in equation.invars)
    return [v for v in dict.fromkeys(used) if v not in made]


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return [v for v in atoms if isinstance(v, core.Var)]
