"""A traced function that runs only as far as it is asked to, and goes on from there later.

Calibration changes each matrix between computing its inputs and using it. Pausing there costs one forward
pass in all, where starting over for each matrix would cost one pass each.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core

from samebits.layers.placement import on_one_device


class Plan:
    """Cuts `function(weights, rest) -> {name: array}` into pieces, each of which ends at some names.

    `weights` is a dict of arrays. A piece reads the ones that it needs when it runs, not when it is planned.
    It runs on one device, so that the result does not depend on how many the weights are spread over.
    """

    def __init__(
        self, function: Callable[[Any, Any], Mapping[str, Any]], weights: Mapping[str, Any], rest: Any
    ) -> None:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(dict(weights), rest)
        self._jaxpr = closed.jaxpr
        self._constants = dict(zip(self._jaxpr.constvars, closed.consts, strict=True))
        self._weight_of = dict(zip(self._jaxpr.invars, sorted(weights), strict=False))
        self._rest = self._jaxpr.invars[len(weights) :]
        self.outputs: dict[str, list[Any]] = jax.tree.unflatten(
            jax.tree.structure(shapes), self._jaxpr.outvars
        )
        self._pieces: list[tuple[Any, set[Any]]] = []

    def cut(self, names: Sequence[str]) -> None:
        """Plans one piece for each name, in order."""
        done: set[int] = set()
        steps = [self._equations_for(self.outputs.get(name, []), done) for name in names]
        later: set[Any] = set()
        for name, equations in zip(reversed(names), reversed(steps), strict=True):
            made = dict.fromkeys(v for equation in equations for v in equation.outvars)
            used = [v for equation in equations for v in equation.invars if isinstance(v, core.Var)]
            wanted = later | set(self.outputs.get(name, []))
            inputs = list(dict.fromkeys(v for v in used if v not in made))
            piece = self._jaxpr.replace(
                constvars=[], invars=inputs, outvars=[v for v in made if v in wanted], eqns=equations
            )
            self._pieces.insert(0, (piece, later))
            later = (wanted | set(inputs)) - set(made)
        self._names = list(names)
        self._compiled: dict[int, Any] = {}

    def _equations_for(self, outputs: Sequence[Any], done: set[int]) -> list[Any]:
        needed, equations = set(outputs), []
        for equation in reversed(self._jaxpr.eqns):
            if id(equation) not in done and needed.intersection(equation.outvars):
                done.add(id(equation))
                equations.append(equation)
                needed.update(v for v in equation.invars if isinstance(v, core.Var))
        return equations[::-1]

    def start(self, rest: Any) -> dict[Any, Any]:
        """The live values of a new run."""
        return {**self._constants, **dict(zip(self._rest, jax.tree.leaves(rest), strict=True))}

    def advance(
        self, live: dict[Any, Any], index: int, weights: Mapping[str, Array], programs: dict[str, Any]
    ) -> list[Array]:
        """Runs piece `index` on `live`, and returns its name's arrays. Equal pieces share `programs`."""
        piece, keep = self._pieces[index]
        found = (weights[self._weight_of[v]] if v in self._weight_of else live[v] for v in piece.invars)
        arguments = list(map(on_one_device, found))
        if index not in self._compiled:
            lowered = jax.jit(core.jaxpr_as_fun(core.ClosedJaxpr(piece, ())), keep_unused=True).lower(
                *arguments
            )
            text = lowered.as_text()
            if text not in programs:
                programs[text] = lowered.compile()
            self._compiled[index] = programs[text]
        live.update(zip(piece.outvars, self._compiled[index](*arguments), strict=True))
        results = [live[v] for v in self.outputs.get(self._names[index], [])]
        for variable in live.keys() - keep:
            del live[variable]
        return results
