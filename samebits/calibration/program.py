"""A traced function, cut into pieces that are compiled and run one at a time.

Calibration changes each matrix between computing its inputs and using it. Pausing there costs one forward
pass in all, where starting over for each matrix would cost one pass each. Equal layers give equal pieces, so
the number of compilations does not grow with the depth.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from samebits.layers.compiled import lean_options
from samebits.layers.placement import on_one_device

Live = dict[int, Array]
"""The values of one run that later pieces will read, by the numbers of their variables."""
Executables = dict[str, Any]
"""Compiled pieces by their text, which programs can share."""


@dataclasses.dataclass
class _Piece:
    jaxpr: Any
    kept: set[int]
    """The variables that later pieces read."""
    executable: Any = None


class Program:
    """`function(weights, constants, batch) -> {name: array}`, traced for the shapes of one batch.

    `weights` has only shapes: a piece asks for their values when it runs. Pieces run on one device, so that
    the result does not depend on how many the weights are spread over.
    """

    def __init__(
        self,
        function: Callable[[Any, Any, Any], Mapping[str, Array]],
        weights: Mapping[str, jax.ShapeDtypeStruct],
        constants: Any,
        batch: Any,
        executables: Executables,
    ) -> None:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(dict(weights), constants, batch)
        self._jaxpr = jaxpr = closed.jaxpr
        self._executables = executables
        leaves = jax.tree.leaves(constants)
        self._paths = dict(zip(jaxpr.invars, sorted(weights), strict=False))
        self._constants = dict(zip(jaxpr.invars[len(weights) :], leaves, strict=False))
        self._constants |= zip(jaxpr.constvars, closed.consts, strict=True)
        self._batch = jaxpr.invars[len(weights) + len(leaves) :]
        self._makers = {v: index for index, equation in enumerate(jaxpr.eqns) for v in equation.outvars}
        self._numbers = {v: number for number, v in enumerate([*self._batch, *self._makers])}
        self.equations: Sequence[Any] = jaxpr.eqns
        self.outputs: dict[str, Any] = dict(zip(sorted(shapes), jaxpr.outvars, strict=True))
        self._pieces: list[_Piece] = []
        self.peak_bytes = 0
        """The most that one run holds between two pieces."""

    def __len__(self) -> int:
        return len(self._pieces)

    def cut(self, ends: Sequence[Sequence[Any]]) -> None:
        """Plans one piece for each list of variables. It computes those, and whatever they still lack."""
        done: set[int] = set()
        steps = [self._equations_for(variables, done) for variables in ends]
        later: set[Any] = set()
        results = set(_variables(self.outputs.values()))
        for variables, equations in zip(reversed(ends), reversed(steps), strict=True):
            made = dict.fromkeys(v for equation in equations for v in equation.outvars)
            used = dict.fromkeys(_variables(v for equation in equations for v in equation.invars))
            inputs, outputs = (
                [v for v in used if v not in made],
                [v for v in made if v in later or v in results],
            )
            piece = self._jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, eqns=equations)
            self._pieces.insert(0, _Piece(piece, {self._numbers[v] for v in later}))
            held = sum(math.prod(v.aval.shape) * v.aval.dtype.itemsize for v in {*later, *outputs})
            self.peak_bytes = max(self.peak_bytes, held)
            later = {v for v in {*later, *inputs, *_variables(variables)} - made.keys() if v in self._numbers}

    def _equations_for(self, variables: Sequence[Any], done: set[int]) -> list[Any]:
        found, missing = set(), list(_variables(variables))
        while missing:
            index = self._makers.get(missing.pop())
            if index is not None and index not in done and index not in found:
                found.add(index)
                missing += _variables(self.equations[index].invars)
        done |= found
        return [self.equations[index] for index in sorted(found)]

    def is_filled_constant(self, variable: Any) -> bool:
        """Whether it is made from nothing, as an array of zeros is."""
        index = self._makers.get(variable) if isinstance(variable, core.Var) else None
        return index is not None and not any(_variables(self.equations[index].invars))

    def start(self, batch: Any) -> Live:
        return {self._numbers[v]: x for v, x in zip(self._batch, jax.tree.leaves(batch), strict=True)}

    def run(
        self, index: int, live: Live, weight: Callable[[str], Array], names: Iterable[str]
    ) -> list[Array]:
        """Runs one piece, which updates `live`, and returns those of the function's results."""

        def value(v: Any) -> Array:
            if isinstance(v, core.Literal):
                return v.val
            if v in self._paths:
                return weight(self._paths[v])
            return self._constants[v] if v in self._constants else live[self._numbers[v]]

        piece = self._pieces[index]
        if piece.jaxpr.outvars:
            arguments = [on_one_device(value(v)) for v in piece.jaxpr.invars]
            piece.executable = piece.executable or self._compile(piece.jaxpr, arguments)
            numbers = (self._numbers[v] for v in piece.jaxpr.outvars)
            live.update(zip(numbers, jax.block_until_ready(piece.executable(*arguments)), strict=True))
        results = [value(self.outputs[name]) for name in names]
        for number in live.keys() - piece.kept:
            del live[number]
        return results

    def made_by(self, index: int) -> list[str]:
        """The names of the results that a piece computes."""
        made = set(self._pieces[index].jaxpr.outvars)
        return [name for name, v in self.outputs.items() if isinstance(v, core.Var) and v in made]

    def _compile(self, jaxpr: Any, arguments: Sequence[Array]) -> Any:
        function = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, ()))
        lowered = jax.jit(function, keep_unused=True, compiler_options=lean_options()).lower(*arguments)
        if (text := lowered.as_text()) not in self._executables:
            self._executables[text] = lowered.compile()
        return self._executables[text]


def named_values(lives: Sequence[Live]) -> dict[str, Array]:
    """The values of several runs, as one set of arrays that can be saved."""
    return {f"{index}/{number}": x for index, live in enumerate(lives) for number, x in live.items()}


def restore_values(lives: Sequence[Live], values: Mapping[str, Any]) -> None:
    """Puts the runs back where `named_values` found them."""
    for live in lives:
        live.clear()
    for name, x in values.items():
        index, number = map(int, name.split("/"))
        lives[index][number] = jnp.asarray(x)


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return [v for v in atoms if isinstance(v, core.Var)]
