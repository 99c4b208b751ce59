"""Runs a program op by op in NumPy, where Apple's runtime is absent or cannot show what each op does."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from samebits.errors import InputError
from samebits.targets.coreml.blobs import numpy_dtype
from samebits.targets.coreml.kernels import KERNELS, MOVES, SparseKernel
from samebits.targets.coreml.program import Argument, Constant, Function, MILProgram, Op

Observer = Callable[[Function, Op, np.ndarray], None]
"""Is shown the result of each op that is not a constant, before any rounding."""

_KEPT_BYTES = 1 << 29


class Evaluator:
    """Each op computes in float32. With `fp16`, each result that the program declares as fp16 is rounded.

    It sees edits that have not been saved. Weights are decoded when an op needs them, up to 0.5 GB of them
    is kept for later runs, and a value is freed after its last use. With `float_inputs`, `quantize` and
    `dequantize` change nothing.
    """

    def __init__(self, program: MILProgram, *, float_inputs: bool = False) -> None:
        self.program = program
        self._skipped = ("quantize", "dequantize") if float_inputs else ()
        self._kept: dict[object, tuple[object, np.ndarray]] = {}
        self._sparse: dict[Op, tuple[list[Any], SparseKernel]] = {}
        self._room = _KEPT_BYTES

    def run(
        self,
        name: str,
        inputs: Mapping[str, np.ndarray],
        *,
        fp16: bool = False,
        outputs: Sequence[str] | None = None,
        observe: Observer | None = None,
        state: dict[str, np.ndarray] | None = None,
    ) -> dict[str, np.ndarray]:
        """The function's results by name, or those of any variables in `outputs`. Floats are float32.

        `state` is changed in place. What it lacks starts as zeros.
        """
        state = {} if state is None else state
        function = self.program.functions[name]
        wanted = function.outputs if outputs is None else outputs
        values = {}
        with np.errstate(all="ignore"):
            for var in function.inputs:
                if var.is_state:
                    values[var.name] = state.get(var.name, np.zeros(var.shape, np.float32))
                    continue
                if np.shape(inputs[var.name]) != var.shape:
                    found = list(np.shape(inputs[var.name]))
                    raise InputError(f"{name} takes {var.name} of shape {list(var.shape)}, not {found}")
                wide = var.dtype == "fp16" and not fp16
                values[var.name] = _widen(
                    np.asarray(inputs[var.name], "f4" if wide else numpy_dtype(var.dtype))
                )
            for op, last_uses in _schedule(function, wanted):
                if op.kind == "write_state":
                    target = str(op.inputs["input"][0])
                    values[target] = state[target] = self._value(function, op.inputs["data"][0], values)
                    continue
                for var, result in zip(op.outputs, self._apply(function, op, values), strict=True):
                    if observe is not None:
                        observe(function, op, result)
                    rounds = fp16 and var.dtype == "fp16" and op.kind not in MOVES
                    values[var.name] = _widen(result.astype(np.float16)) if rounds else result
                for used in last_uses:
                    values.pop(used, None)
            return {output: self._value(function, output, values) for output in wanted}

    def constant(self, constant: Constant) -> np.ndarray:
        """Its values, with floats as float32."""
        key = (constant.offset, constant.shape) if constant.data is None else id(constant.data)
        if key in self._kept:
            return self._kept[key][1]
        values = _widen(constant.array())
        if values.nbytes <= self._room:
            self._kept[key] = constant.data, values  # Holding the data keeps its id from being used again.
            self._room -= values.nbytes
        return values

    def _value(self, function: Function, argument: Argument, values: Mapping[str, np.ndarray]) -> np.ndarray:
        if isinstance(argument, Constant):
            return _widen(argument.array())
        if argument in values:
            return values[argument]
        op = function.producer(argument)
        assert op is not None
        return self.constant(op.attributes["val"]) if op.kind == "const" else self._apply(function, op, {})[0]

    def _sparse_kernel(self, function: Function, conv: Op) -> SparseKernel | None:
        """Outliers are 1% of a kernel. As a sparse matrix, they are quick to apply and small to keep."""
        source = function.producer(conv.inputs["weight"][0]) if "weight" in conv.inputs else None
        groups = function.constant(conv, "groups")
        if source is None or source.kind != "constexpr_sparse_to_dense" or (groups and groups.array() != 1):
            return None
        mask, values = (function.constant(source, name) for name in ("mask", "nonzero_data"))
        if mask is None or values is None or mask.shape != source.output.shape:
            return None
        edits = [mask.data, values.data]
        if source not in self._sparse or any(map(operator.is_not, edits, self._sparse[source][0])):
            try:
                self._sparse[source] = edits, SparseKernel.of(mask.array(), _widen(values.array()))
            except ValueError:
                return None  # The general way names the fault.
        return self._sparse[source][1]

    def _apply(self, function: Function, op: Op, values: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        place = f"{op.kind} {op.name} in {function.name}"
        if op.kind not in KERNELS:
            raise InputError(f"{place}: no supported model has this op, so it cannot be evaluated")
        arguments: dict[str, Any] = {}
        if op.kind == "conv" and (kernel := self._sparse_kernel(function, op)) is not None:
            arguments["weight"] = kernel
        for key in op.inputs.keys() - arguments.keys():
            arrays = [self._value(function, argument, values) for argument in op.inputs[key]]
            arguments[key] = arrays if key == "values" else arrays[0]
        try:
            result = arguments["input"] if op.kind in self._skipped else KERNELS[op.kind](**arguments)
        except (ValueError, IndexError, TypeError, ZeroDivisionError) as error:
            raise InputError(f"{place}: cannot be evaluated ({error})") from None
        results = [np.asarray(r) for r in (result if isinstance(result, list) else [result])]
        found, declared = [list(r.shape) for r in results], [list(var.shape) for var in op.outputs]
        if found != declared:
            raise InputError(f"{place}: gives the shape {found[0]}, where the program declares {declared[0]}")
        return results


def _widen(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32, copy=False) if values.dtype.kind == "f" else values


def _schedule(function: Function, outputs: Sequence[str]) -> list[tuple[Op, list[str]]]:
    """The ops that the outputs need, without constants, each with the variables that it is last to read."""
    needed, steps = set(outputs), []
    for op in reversed(function.ops):
        is_needed = op.kind == "write_state" or any(var.name in needed for var in op.outputs)
        if is_needed and not op.kind.startswith("const"):
            last_uses = [name for name in op.variables() if name not in needed]
            needed.update(last_uses)
            steps.append((op, last_uses))
    return steps[::-1]
